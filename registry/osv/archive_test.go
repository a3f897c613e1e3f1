package osv

import (
	"archive/zip"
	"bytes"
	"errors"
	"fmt"
	"io"
	"testing"

	"offing/internal/testutil/osvtest"
)

func buildZip(t testing.TB, files map[string][]byte) []byte {
	var archive bytes.Buffer
	zw := zip.NewWriter(&archive)
	for name, body := range files {
		w, err := zw.Create(name)
		assertNoError(t, err)
		_, err = w.Write(body)
		assertNoError(t, err)
	}
	assertNoError(t, zw.Close())
	return archive.Bytes()
}

func newSectionReader(b []byte) *io.SectionReader {
	return io.NewSectionReader(bytes.NewReader(b), 0, int64(len(b)))
}

func TestReadArchive_DetectsEveryCorruption(t *testing.T) {
	read := func(archive []byte) ([]byte, error) {
		actual, err := readArchive(t.Context(), npm, newSectionReader(archive), func(int64) {})
		return encodeIndex("npm", actual.entries, entry.getSince), err
	}
	archive := buildZip(t, map[string][]byte{
		"MAL-1.json":            marshalRecord(osvtest.NewMalware("MAL-1", "npm", "a")),
		"npm/MAL-2.json":        marshalRecord(osvtest.NewMalware("MAL-2", "npm", "b")),
		"__MACOSX/._MAL-1.json": {0, 5},
	})
	expected, err := read(archive)
	assertNoError(t, err)
	if index, _ := openIndex(npm, expected); index.Len() != 2 {
		t.Fatalf("read %d records, expected 2", index.Len())
	}
	for i := range archive {
		if _, err := read(archive[:i]); err == nil {
			t.Fatalf("accepted an archive truncated to %d bytes", i)
		}
		archive[i] ^= 1
		if actual, err := read(archive); err == nil && !bytes.Equal(actual, expected) {
			t.Fatalf("a flipped bit at %d changed the records", i)
		}
		archive[i] ^= 1
	}
}

func TestReadArchive_RejectsCompressionBomb(t *testing.T) {
	half := make([]byte, maxRecordSize*3/4)
	bomb := buildZip(t, map[string][]byte{"A.json": half, "B.json": half})
	if _, err := readArchive(t.Context(), npm, newSectionReader(bomb), func(int64) {}); !errors.Is(err, errTooLarge) {
		t.Errorf("readArchive returned %v, expected errTooLarge", err)
	}
}

// npm's archive has more files than the 16-bit count of the original zip format allows.
func TestWalkZip_Zip64(t *testing.T) {
	const files = 1<<16 + 5
	var archive bytes.Buffer
	zw := zip.NewWriter(&archive)
	for i := range files {
		_, err := zw.CreateRaw(&zip.FileHeader{Name: fmt.Sprint(i, ".json")})
		assertNoError(t, err)
	}
	assertNoError(t, zw.Close())
	visitedCount := 0
	assertNoError(t, walkZip(newSectionReader(archive.Bytes()), func(zipMember) error { visitedCount++; return nil }))
	if visitedCount != files {
		t.Errorf("visited %d files, expected %d", visitedCount, files)
	}
}
