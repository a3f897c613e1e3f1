package metadata

import (
	"testing"
	"time"

	"offing/internal/testutil/alloctest"
	"offing/registry"
)

// FuzzStoredRecord takes the JSON of a record, because a fuzzer cannot produce valid zstd.
func FuzzStoredRecord(f *testing.F) {
	f.Add([]byte(`{"table":{"sequence":1,"confirmed":"2026-01-01T00:00:00Z","index":{"hash":"ab","size":9},"listing":{"files":[` +
		`{"name":"a","version":"1.0.0","digest":"sha1:da39a3ee5e6b4b0d3255bfef95601890afd80709","first_seen":"2026-01-01T00:00:00Z","sidecar":".m"}]}},` +
		`"notes":{"fetched":{"1.0.0":"2026-01-01T00:00:00Z"}}}`))
	f.Add([]byte(`{"table":{"listing":{"files":[{"name":"a","digest":"sha1:da"}]}}}`))
	f.Add([]byte(alloctest.RepeatElement(`{"table":{"listing":{"files":[`, "{},", "{}]}}}")))
	f.Fuzz(func(t *testing.T, text []byte) {
		data := getZstdEncoder().EncodeAll(text, nil)
		alloctest.AssertProportional(t, len(text), 16, func() { _, _ = decodeRecord(data) })
		stored, err := decodeRecord(data)
		if err != nil {
			return
		}
		at := time.Date(2026, 6, 1, 0, 0, 0, 0, time.UTC)
		merged := mergeRecords(stored.Record, &PackageRecord{CheckedAt: at, FileList: newFileList([]registry.File{{Name: "a", Version: "1.0.0"}}, at)})
		for _, file := range stored.Record.FileList.Files {
			if _, ok := merged.FileList.FindFileOrSidecar(file.Name); !ok {
				t.Errorf("the merge has lost %q", file.Name)
			}
			if file.Digest != "" && len(file.Digest.GetHex()) < 32 {
				t.Errorf("the digest %q is too short for an ETag", file.Digest)
			}
		}
		encoded, err := encodeRecord(storedRecord{Record: merged})
		if err == nil {
			_, err = decodeRecord(encoded)
		}
		if err != nil {
			t.Errorf("the decoded record does not round-trip: %v", err)
		}
	})
}
