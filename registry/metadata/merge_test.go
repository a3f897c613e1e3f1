package metadata

import (
	"maps"
	"slices"
	"testing"
	"time"

	"pgregory.net/rapid"

	"offing/registry"
	"offing/storage/digest"
)

// Replicas observe different parts of upstream's history and merge their records in any order. They must agree on the
// listed files and the first-seen times, and the age of replaced content must not start before its replacement.
func TestMergeRecords_AnyOrder(t *testing.T) {
	start := time.Date(2027, 1, 1, 0, 0, 0, 0, time.UTC)
	rapid.Check(t, func(t *rapid.T) {
		var history []*PackageRecord
		firstSeen, firstDigest, changed := map[string]time.Time{}, map[string]digest.Digest{}, map[string]time.Time{}
		var listed map[string]digest.Digest
		for step := range rapid.IntRange(1, 6).Draw(t, "steps") {
			at := start.Add(time.Duration(step) * time.Hour)
			listed = rapid.MapOf(rapid.SampledFrom([]string{"a", "b", "c"}), rapid.SampledFrom([]digest.Digest{"sha1:1", "sha1:2"})).Draw(t, "listed")
			var files []registry.File
			for _, name := range slices.Sorted(maps.Keys(listed)) {
				files = append(files, registry.File{Name: name, Version: name, Digest: listed[name]})
				if _, known := firstSeen[name]; !known {
					firstSeen[name], firstDigest[name] = at, listed[name]
				} else if listed[name] != firstDigest[name] && changed[name].IsZero() {
					changed[name] = at
				}
			}
			history = append(history, &PackageRecord{Sequence: int64(step), CheckedAt: at, FileList: newFileList(files, at)})
		}
		var merged *PackageRecord
		for _, record := range rapid.Permutation(history).Draw(t, "order") {
			merged = mergeRecords(merged, record)
		}
		if len(merged.FileList.Files) != len(firstSeen) {
			t.Fatalf("%d files, expected %d", len(merged.FileList.Files), len(firstSeen))
		}
		for _, r := range merged.FileList.Files {
			digest, isListed := listed[r.Name]
			if isListed != r.Removed.IsZero() || isListed && r.Digest != digest || !r.FirstSeen.Equal(firstSeen[r.Name]) {
				t.Fatalf("%+v; listed %v, first seen %v", r, listed, firstSeen)
			}
			if isListed && r.GetAgeStart().Before(changed[r.Name]) {
				t.Fatalf("%s ages from %v, before its change at %v", r.Name, r.GetAgeStart(), changed[r.Name])
			}
		}
		if again := mergeRecords(merged, merged); again.FileList != merged.FileList {
			t.Fatal("merging a record with itself changed it")
		}
	})
}
