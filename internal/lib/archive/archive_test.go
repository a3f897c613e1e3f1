package archive

import (
	"archive/tar"
	"archive/zip"
	"bytes"
	"compress/flate"
	"context"
	"errors"
	"fmt"
	"io"
	"slices"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"

	"offing/internal/testutil/archivetest"
)

var (
	tarOptions = Options{StripsRoot: true, MayBeSniffed: true, MaxSize: 1 << 20, MaxEntryCount: 10}
	zipOptions = Options{IsZip: true, MaxSize: 1 << 20, MaxEntryCount: 10}
)

func readFiles(ctx context.Context, data []byte, options Options) (archivetest.Files, []Ambiguity, error) {
	files := archivetest.Files{}
	ambiguities, err := WalkFiles(ctx, bytes.NewReader(data), int64(len(data)), options, func(file File) error {
		content, err := io.ReadAll(file.Content)
		files[file.Path] = string(content)
		return err
	})
	return files, ambiguities, err
}

// formatTarEntry returns a ustar header and its padded content. Unlike tar.Writer, it accepts contradictions.
func formatTarEntry(name string, typeFlag byte, size int, content string) []byte {
	block := make([]byte, tarBlockSize)
	copy(block, name)
	copy(block[124:], fmt.Sprintf("%011o", size))
	copy(block[148:], "        "+string(typeFlag))
	copy(block[257:], "ustar\x0000")
	checksum := 0
	for _, c := range block {
		checksum += int(c)
	}
	copy(block[148:], fmt.Sprintf("%06o\x00", checksum))
	return slices.Concat(block, []byte(content), make([]byte, -len(content)&(tarBlockSize-1)))
}

func formatTarFile(name, content string) []byte {
	return formatTarEntry(name, tar.TypeReg, len(content), content)
}

func formatExtendedHeader(typeFlag byte, record string) []byte {
	text := fmt.Sprintf("%d %s\n", len(record)+4, record)
	return formatTarEntry("extended", typeFlag, len(text), text)
}

// buildRawZip returns a ZIP file with one entry, whose compressed data is stored as given.
func buildRawZip(t *testing.T, header zip.FileHeader, data []byte) []byte {
	var output bytes.Buffer
	w := zip.NewWriter(&output)
	header.CompressedSize64 = uint64(len(data))
	entry, err := w.CreateRaw(&header)
	if err == nil {
		_, err = entry.Write(data)
	}
	if err = errors.Join(err, w.Close()); err != nil {
		t.Fatal(err)
	}
	return output.Bytes()
}

func compressDeflate(text string) []byte {
	var output bytes.Buffer
	w, _ := flate.NewWriter(&output, flate.BestSpeed)
	_, _ = io.WriteString(w, text)
	_ = w.Close()
	return output.Bytes()
}

func TestWalkFiles_OrdinaryArchives(t *testing.T) {
	expected := archivetest.Files{"a.js": "a", "empty": "", "lib/" + strings.Repeat("é", 100): strings.Repeat("b", 100_000)}
	for name, c := range map[string]struct {
		data    []byte
		options Options
	}{
		"tar":                 {expected.BuildTar("package/"), tarOptions},
		"gzip":                {expected.BuildTarGzip("package/"), tarOptions},
		"gzip, zero padding":  {append(expected.BuildTarGzip("package/./"), 0, 0, 0), tarOptions},
		"identical duplicate": {append(formatTarFile(`package\a.js`, "a"), expected.BuildTar("package/")...), tarOptions},
		"global comment":      {append(formatExtendedHeader(tar.TypeXGlobalHeader, "comment=abcdef"), expected.BuildTar("package/")...), tarOptions},
		"zip":                 {expected.Merge(archivetest.Files{"lib/": ""}).BuildZip(), zipOptions},
	} {
		files, ambiguities, err := readFiles(t.Context(), c.data, c.options)
		if diff := cmp.Diff(expected, files); diff != "" || ambiguities != nil || err != nil {
			t.Errorf("%s: got %v, %v, and the difference:\n%s", name, ambiguities, err, diff)
		}
	}
}

func TestWalkFiles_Ambiguities(t *testing.T) {
	files := archivetest.Files{"a.py": "first", "b.py": "second"}
	ordinaryTar, ordinaryZip, hiddenEntry := files.BuildTar("p/"), files.BuildZip(), formatTarFile("p/hidden", "x")
	deflated := zip.FileHeader{Name: "a.py", Method: zip.Deflate, UncompressedSize64: 5}
	for name, c := range map[string]struct {
		data     []byte
		options  Options
		expected string
	}{
		"tar duplicate":           {append(formatTarFile("other/./a.py", "x"), ordinaryTar...), tarOptions, duplicatePath},
		"tar duplicate by case":   {append(formatTarFile("p/A.py", "x"), ordinaryTar...), tarOptions, duplicatePath},
		"tar parent directory":    {files.BuildTar("p/../"), tarOptions, unsafePath},
		"tar absolute path":       {files.BuildTar("/"), tarOptions, unsafePath},
		"tar link":                {formatTarEntry("p/build.rs", tar.TypeSymlink, 0, ""), tarOptions, specialEntry},
		"tar directory with size": {formatTarEntry("p/d", tar.TypeDir, 1024, string(hiddenEntry)), tarOptions, headerConflict},
		"tar extended size":       {slices.Concat(formatExtendedHeader(tar.TypeXHeader, "size=1024"), formatTarFile("p/a", ""), hiddenEntry), tarOptions, headerConflict},
		"tar global path":         {append(formatExtendedHeader(tar.TypeXGlobalHeader, "path=p/other"), ordinaryTar...), tarOptions, headerConflict},
		"tar two long names":      {slices.Concat(formatExtendedHeader(tar.TypeXHeader, "path=p/one"), formatTarEntry("n", tar.TypeGNULongName, 5, "p/two"), hiddenEntry), tarOptions, headerConflict},
		"tar after the marker":    {slices.Concat(ordinaryTar, hiddenEntry), tarOptions, unlistedData},
		"second gzip member":      {slices.Concat(files.BuildTarGzip("p/"), archivetest.CompressGzip(hiddenEntry)), tarOptions, unlistedData},
		"tar that is a zip":       {formatTarFile("p/data", string(ordinaryZip)), tarOptions, secondFormat},
		"zip duplicate":           {bytes.ReplaceAll(ordinaryZip, []byte("b.py"), []byte("a.py")), zipOptions, duplicatePath},
		"zip NUL in a name":       {archivetest.Files{"a.pth\x00.txt": ""}.BuildZip(), zipOptions, unsafePath},
		"zip local name":          {bytes.Replace(ordinaryZip, []byte("b.py"), []byte(".pth"), 1), zipOptions, headerConflict},
		"zip Unicode path":        {buildRawZip(t, zip.FileHeader{Name: "a", Extra: []byte("\x75\x70\x0a\x00\x01crc!a.pth")}, nil), zipOptions, headerConflict},
		"zip longer content":      {buildRawZip(t, deflated, compressDeflate("first and more")), zipOptions, headerConflict},
		"zip after deflate":       {buildRawZip(t, deflated, append(compressDeflate("first"), localHeaderSignature...)), zipOptions, unlistedData},
		"two zip files":           {slices.Concat(archivetest.Files{"a.pth": ""}.BuildZip(), ordinaryZip), zipOptions, unlistedData},
		"zip trailing data":       {slices.Concat(ordinaryZip, []byte("more")), zipOptions, unlistedData},
	} {
		if _, ambiguities, err := readFiles(t.Context(), c.data, c.options); err != nil || len(ambiguities) != 1 || ambiguities[0].Description != c.expected {
			t.Errorf("%s: got %q, %v, expected %q", name, ambiguities, err, c.expected)
		}
	}
}

func TestWalkFiles_UnreadableArchives(t *testing.T) {
	manyFiles, largeFile := archivetest.Files{}, archivetest.Files{"zeros": string(make([]byte, 1<<20+1))}
	for i := range 11 {
		manyFiles[fmt.Sprint(i)] = ""
	}
	for name, c := range map[string]struct {
		data     []byte
		options  Options
		expected error
	}{
		"tar entries":       {manyFiles.BuildTarGzip("p/"), tarOptions, ErrLimit},
		"zip entries":       {manyFiles.BuildZip(), zipOptions, ErrLimit},
		"tar size":          {largeFile.BuildTarGzip("p/"), tarOptions, ErrLimit},
		"zip size":          {largeFile.BuildZip(), zipOptions, ErrLimit},
		"tar padding":       {archivetest.CompressGzip(make([]byte, 2<<20)), tarOptions, ErrLimit},
		"truncated tar":     {formatTarEntry("p/a", tar.TypeReg, 1000, "short"), tarOptions, ErrFormat},
		"truncated gzip":    {manyFiles.BuildTarGzip("p/")[:40], tarOptions, ErrFormat},
		"short zip entry":   {buildRawZip(t, zip.FileHeader{Name: "a", UncompressedSize64: 9}, []byte("short")), zipOptions, ErrFormat},
		"zip method":        {buildRawZip(t, zip.FileHeader{Name: "a", Method: 14}, nil), zipOptions, ErrFormat},
		"text, read as tar": {[]byte("text"), tarOptions, ErrFormat},
		"text, read as zip": {[]byte("text"), zipOptions, ErrFormat},
	} {
		if _, _, err := readFiles(t.Context(), c.data, c.options); !errors.Is(err, c.expected) {
			t.Errorf("%s: got %v, expected %v", name, err, c.expected)
		}
	}
}

type failingReader struct{}

func (failingReader) ReadAt([]byte, int64) (int, error) { return 0, io.ErrClosedPipe }

func TestWalkFiles_FailureIsNotACorruptArchive(t *testing.T) {
	canceledCtx, cancel := context.WithCancel(t.Context())
	cancel()
	for _, options := range []Options{tarOptions, zipOptions} {
		if _, err := WalkFiles(t.Context(), failingReader{}, 100, options, nil); !errors.Is(err, io.ErrClosedPipe) || errors.Is(err, ErrFormat) {
			t.Errorf("got %v for a read error", err)
		}
		if _, _, err := readFiles(canceledCtx, archivetest.Files{"a": "a"}.BuildZip(), options); !errors.Is(err, context.Canceled) || errors.Is(err, ErrFormat) {
			t.Errorf("got %v for a canceled context", err)
		}
	}
}
