package content_test

import (
	"bytes"
	"fmt"
	"strings"
	"testing"
	"unicode"

	"github.com/google/go-cmp/cmp"

	"offing/registry"
	"offing/registry/inspect/content"
	"offing/registry/policy"
)

func (f format) openArchive(data []byte) *content.Archive {
	return &content.Archive{Layout: f.descriptor.GetArchiveLayout(f.fileName), Content: bytes.NewReader(data), Size: int64(len(data))}
}

func (f format) diffArchives(t *testing.T, baseline, release []byte, pathPattern string, signals ...policy.Signal) registry.ReleaseDiff {
	t.Helper()
	result := registry.ReleaseDiff{Signals: signals}
	if err := content.DiffArchives(t.Context(), &result, f.openArchive(release), f.openArchive(baseline), pathPattern); err != nil {
		t.Fatal(err)
	}
	return result
}

func TestDiffArchives_ListsChangesInReviewOrder(t *testing.T) {
	baseline := files{"lib-1.dist-info/METADATA": "Name: lib\nVersion: 1\n", "same.py": "a\n", "gone.py": "a\n", "b.py": "1\n2\n3\n4\n5\n", "README": "old\n"}
	release := files{"lib-2.dist-info/METADATA": "Name: lib\nVersion: 2\n", "same.py": "a\n", "b.py": "1\n2\n3\n4\n5\n\x00\x1b[2J\u202e\r6\n", "README": "new\r\n", "a.so": elfHeader, "z\n.pth": "", "z.pth": "import a"}
	actual := wheel.diffArchives(t, baseline.BuildZip(), release.BuildZip(), "", policy.Signal{File: "z.pth"})
	expected := []registry.FileChange{
		{Path: ".dist-info/METADATA", Status: "modified", Size: 21, BaselineSize: 21, Patch: "@@ -1,2 +1,2 @@\n Name: lib\n-Version: 1\n+Version: 2\n"},
		{Path: "z.pth", Status: "added", Size: 8, Patch: "@@ -0,0 +1,1 @@\n+import a\n"},
		{Path: "b.py", Status: "modified", Size: 21, BaselineSize: 10, Patch: "@@ -3,3 +3,4 @@\n 3\n 4\n 5\n" + `+\x00\x1b[2J\u202e\r6` + "\n"},
		{Path: "README", Status: "modified", Size: 5, BaselineSize: 4, Patch: "@@ -1,1 +1,1 @@\n-old\n+new\n"},
		{Path: "a.so", Status: "added", Size: 64, OmitReason: "binary file"},
		{Path: `z\n.pth`, Status: "added"},
		{Path: "gone.py", Status: "removed", BaselineSize: 2},
	}
	if diff := cmp.Diff(expected, actual.Changes); diff != "" || actual.Warnings != nil {
		t.Errorf("got the warnings %q, and the difference:\n%s", actual.Warnings, diff)
	}
}

func TestDiffArchives_ShowsCodeAppendedToALongLine(t *testing.T) {
	minified := strings.Repeat("f();", 10_000)
	baseline, release := files{"a.js": minified}, files{"a.js": minified + strings.Repeat(" ", 5000) + "payload();" + minified}
	patch := tarball.diffArchives(t, baseline.BuildTar("p/"), release.BuildTar("p/"), "").Changes[0].Patch
	for _, expected := range []string{"\n+[39960 unchanged bytes]f();", "f();[5000 bytes of white space]payload();", " more bytes]\n"} {
		if !strings.Contains(patch, expected) || len(patch) > 1000 {
			t.Errorf("expected %q in a short patch, got:\n%s", expected, patch)
		}
	}
}

func TestDiffArchives_StatesWhatItOmits(t *testing.T) {
	release := files{"lines.js": strings.Repeat("\n", 200_001)}
	for i := range 40 {
		release[fmt.Sprintf("text/%02d.txt", i)] = strings.Repeat(strings.Repeat("x", 99)+"\n", 400)
	}
	for i := range 5000 {
		release[fmt.Sprint("void/", i)] = ""
	}
	data := release.BuildTar("p/")
	result, outputSize := tarball.diffArchives(t, []byte("not an archive"), data, ""), 0
	for _, change := range result.Changes {
		if outputSize += len(change.Patch); change.Size > 0 && change.OmitReason == "" {
			t.Errorf("%s has no reason for its incomplete patch", change.Path)
		}
	}
	if warnings := strings.Join(result.Warnings, "\n"); outputSize > 1<<20 || len(result.Changes) != 5000 ||
		!strings.Contains(warnings, "the baseline was read only in part") || !strings.Contains(warnings, "41 more changed files") {
		t.Errorf("got %d changes, %d bytes of patches and the warnings %q", len(result.Changes), outputSize, warnings)
	}
	if changes := tarball.diffArchives(t, nil, data, "*/39.txt").Changes; len(changes) != 1 || changes[0].OmitReason != "" || strings.Count(changes[0].Patch, "\n+") != 400 {
		t.Errorf("the selected file is incomplete: %.200v", changes)
	}
}

func FuzzDiff(f *testing.F) {
	f.Add("a\nb\n", "a\n\x1b[2J\xff\u202e\r\n")
	f.Add(strings.Repeat("é", 500), strings.Repeat("é", 499)+strings.Repeat("\t", 100)+"x")
	f.Fuzz(func(t *testing.T, before, after string) {
		changes := tarball.diffArchives(t, files{"a.js": before}.BuildTar("p/"), files{"a.js": after}.BuildTar("p/"), "").Changes
		if (len(changes) == 0) != (before == after) {
			t.Fatalf("got %d changes", len(changes))
		}
		for _, change := range changes {
			if change.Patch+change.OmitReason == "" || strings.ContainsFunc(strings.ToValidUTF8(change.Patch, "\x00"), func(r rune) bool { return r != '\n' && !unicode.IsPrint(r) }) {
				t.Errorf("got the patch %q", change.Patch)
			}
		}
	})
}
