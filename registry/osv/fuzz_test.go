package osv

import (
	"bytes"
	"encoding/binary"
	"fmt"
	"slices"
	"testing"

	"offing/internal/testutil/alloctest"
	"offing/internal/testutil/osvtest"
)

func FuzzChangeList(f *testing.F) {
	f.Add([]byte("2026-01-01T00:00:00.5Z,MAL-2026-1\r\n2025-01-01T00:00:00Z,GHSA-aaaa-bbbb-cccc\n"))
	f.Add([]byte(checkpoint{Serial: 1, Object: "a.b"}.getName()))
	for _, element := range []string{",", "\n", "\"\n", "2026-01-01T00:00:00Z,#\n"} {
		f.Add([]byte(alloctest.RepeatElement("", element, "")))
	}
	f.Fuzz(func(t *testing.T, list []byte) {
		parseCheckpointName(string(list))
		var changes []change
		alloctest.AssertProportional(t, len(list), 10, func() { changes, _, _ = diffChangeList(list, nil) })
		for _, c := range changes {
			// An id becomes part of a URL or a path.
			if bytes.ContainsAny([]byte(c.id), `/\`) {
				t.Errorf("the id %q was accepted", c.id)
			}
		}
	})
}

// recordAllocationFactor includes the garbage of growing slices, which is four times their final size.
const recordAllocationFactor = 64

func FuzzRecord(f *testing.F) {
	f.Add(marshalRecord(osvtest.NewVulnerability("V", "PyPI", "p", "1.0", "2.6.0-NA", "LOW")), "1.5")
	f.Add(marshalRecord(osvtest.NewMalware("MAL-1", "npm", "p", "1.0.0", "1.0.1")), "1.0.0-x")
	const affected = `"affected":[{"package":{"name":"p"},`
	for _, parts := range [][3]string{
		{`"affected":[`, `{},`, `{}]`},
		{`"affected":[`, `{"package":{"name":"#"}},`, `{"package":{"name":"p"}}]`},
		{`"aliases":[`, `"",`, `""]`},
		{`"severity":[`, `{},`, `{}]`},
		{`"details":"`, `a `, `"`},
		{``, `"#":0,`, `"summary":""`},
		{affected + `"versions":[`, `"1",`, `""]}]`},
		{affected + `"ranges":[`, `{},`, `{}]}]`},
		{affected + `"ranges":[`, `{"events":[{},{}]},`, `{}]}]`},
		{affected + `"ranges":[{"events":[`, `{},`, `{}]}]}]`},
		{affected + `"ranges":[{"events":[`, `{"fixed":"1"},`, `{}]}]}]`},
	} {
		f.Add([]byte(alloctest.RepeatElement(`{"id":"V",`+parts[0], parts[1], parts[2]+"}")), "1.0.0")
	}
	f.Fuzz(func(t *testing.T, raw []byte, version string) {
		alloctest.AssertProportional(t, len(raw), recordAllocationFactor, func() { _, _ = readRecord(npm, raw) })
		for _, ecosystem := range testEcosystems {
			if _, err := readRecord(ecosystem, raw); err == nil && len(raw) < 1<<16 {
				index, err := compileRawRecords(ecosystem, raw)
				assertNoError(t, err)
				queryAllRecords(index, version)
			}
		}
	})
}

func FuzzStoredIndex(f *testing.F) {
	manyAliases := osvtest.NewMalware("MAL-1", "npm", "p", "1.0.0", "1.0.1")
	for _, aliasCount := range []int{0, 100_000} {
		manyAliases.Aliases = slices.Repeat([]string{"a"}, aliasCount)
		body, _ := verifyChecksum(compileRecords(f, "npm", manyAliases, osvtest.NewVulnerability("V", "npm", "p", "0", "2.0.0", "LOW")).data)
		f.Add(body)
	}
	f.Fuzz(func(t *testing.T, body []byte) {
		var index *Index
		var err error
		data := appendChecksum(bytes.Clone(body))
		alloctest.AssertProportional(t, len(data), 10, func() { index, err = openIndex(npm, data) })
		if err == nil && len(body) < 1<<16 {
			queryAllRecords(index, "1.0.0")
			if names := listChangedPackages(index, index); names != nil {
				t.Errorf("an index differs from itself in %v", names)
			}
		}
	})
}

func FuzzArchive(f *testing.F) {
	archive := buildZip(f, map[string][]byte{"MAL-1.json": marshalRecord(osvtest.NewMalware("MAL-1", "npm", "p"))})
	f.Add(bytes.Clone(archive))
	// The central directory declares a size that the member cannot have.
	for _, fieldOffset := range []int{20, 24} {
		forged := bytes.Clone(archive)
		binary.LittleEndian.PutUint32(forged[bytes.Index(archive, []byte("PK\x01\x02"))+fieldOffset:], maxRecordSize)
		f.Add(forged)
	}
	emptyFiles := map[string][]byte{}
	for i := range 2 * maxUnreadable {
		emptyFiles[fmt.Sprint(i, ".json")] = nil
	}
	f.Add(buildZip(f, emptyFiles))
	f.Fuzz(func(t *testing.T, archive []byte) {
		var contents archiveContents
		var err error
		// A record can be maxDeflateRatio times as large as the archive.
		alloctest.AssertProportional(t, len(archive), maxDeflateRatio, func() {
			contents, err = readArchive(t.Context(), npm, newSectionReader(archive), func(int64) {})
		})
		if err == nil {
			_, err := openIndex(npm, encodeIndex("npm", contents.entries, entry.getSince))
			assertNoError(t, err)
		}
	})
}
