package npm

import (
	"bufio"
	"bytes"
	"encoding/base64"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"
	"pgregory.net/rapid"

	"offing/internal/testutil/alloctest"
	"offing/registry"
	"offing/registry/upstream"
	"offing/storage/digest"
)

const (
	testRoot = "https://upstream.test/registry/"
	testBase = "https://mirror.test/npm/"
)

// fatalReporter is the subset of methods that testing.T, testing.B and rapid.T share.
type fatalReporter interface {
	Helper()
	Fatalf(format string, args ...any)
}

func newUpstreamServer(t fatalReporter, root string) *upstream.Server {
	t.Helper()
	client, err := upstream.New(upstream.Options{})
	if err != nil {
		t.Fatalf("%v", err)
	}
	server, err := client.NewServer(root, "")
	if err != nil {
		t.Fatalf("%v", err)
	}
	return server
}

func parsePackument(t fatalReporter, body string) (*registry.Index, error) {
	return source{newUpstreamServer(t, testRoot)}.ParseIndex("p", registry.RawIndex{Body: []byte(body), URL: testRoot + "p"})
}

func mustParse(t fatalReporter, body string) *registry.Index {
	t.Helper()
	index, err := parsePackument(t, body)
	if err != nil {
		t.Fatalf("%v", err)
	}
	return index
}

// newView returns a view in which every version is Visible unless visibilities overrides it.
func newView(index *registry.Index, visibilities map[string]registry.Visibility) *registry.View {
	view := &registry.View{BaseURL: testBase, Notice: `some are "held"`}
	for _, file := range index.Files {
		visibility, ok := visibilities[file.Name]
		if !ok {
			visibility = registry.Visible
		}
		view.Files = append(view.Files, registry.FileView{Visibility: visibility, Published: file.Published})
	}
	return view
}

func renderIndex(index *registry.Index, format registry.IndexFormat, view *registry.View) ([]byte, error) {
	var out bytes.Buffer
	w := bufio.NewWriter(&out)
	if err := index.Document.RenderIndex(w, format, view); err != nil {
		return nil, err
	}
	err := w.Flush()
	return out.Bytes(), err
}

// clientPackument is a rendered packument, decoded by a parser that is independent of the mirror's.
type clientPackument struct {
	Tags         map[string]string `json:"dist-tags"`
	Versions     map[string]map[string]any
	Time         map[string]string
	Restrictions struct {
		Message  string
		Versions map[string]map[string]any
	} `json:"policyRestrictions"`
}

func renderAndDecode(t fatalReporter, index *registry.Index, format registry.IndexFormat, view *registry.View) (doc clientPackument, text string) {
	t.Helper()
	out, err := renderIndex(index, format, view)
	if err != nil {
		t.Fatalf("%v", err)
	}
	decoder := json.NewDecoder(bytes.NewReader(out))
	decoder.UseNumber()
	if err := decoder.Decode(&doc); err != nil {
		t.Fatalf("%v in %s", err, out)
	}
	return doc, string(out)
}

func getSortedKeys[V any](m map[string]V) []string { return slices.Sorted(maps.Keys(m)) }

func buildPackument(tags map[string]string, versions []string) string {
	var manifests, times []string
	for _, v := range versions {
		manifests = append(manifests, fmt.Sprintf(`%q:{"name":"p","version":%[1]q,"dist":{"tarball":"%sp/-/p-%[1]s.tgz"}}`, v, testRoot))
		times = append(times, fmt.Sprintf(`%q:"2020-01-01T00:00:00.000Z"`, v))
	}
	tagText, _ := json.Marshal(tags)
	return fmt.Sprintf(`{"name":"p","dist-tags":%s,"versions":{%s},"time":{%s}}`, tagText, strings.Join(manifests, ","), strings.Join(times, ","))
}

const malformedPackument = "\uFEFF" + `{
  "name": "p", "version": "9.0.0", "dist": {"tarball": "https://upstream.test/9"}, "readme": "caf` + "\xe9" + `",
  "stagedVersions": {"versions": {"9.0.0": {}}}, "_attachments": {"p-9.0.0.tgz": {}},
  "dist-tags": {"latest": "1.0.0", "latest": "9.0.0", "odd": 7, "gone": "nothing"},
  "time": {"1.0.0": "2020-01-01T00:00:00Z", "1.0.0": "2021-01-01T02:00:00+02:00", "0.1.0beta": 17,
    "0.2.0": "1970-01-01T00:00:00Z", "0.3.0": "soon", "9.0.0": "2026-01-01T00:00:00.000Z", "unpublished": null},
  "versions": {"0.0.1": {"dist": {"tarball": "https://upstream.test/shadowed"}}},
  "versions": {
    "0.1.0beta": {"dependencies": ["a"], "engines": [], "scripts": "none", "dist": "none"},
    "0.2.0": {"dist": {"tarball": 7, "shasum": 7, "integrity": null, "attestations": []}},
    "0.3.0": {"dist": {"tarball": "files/3.tgz"}}, "0.4.0": null, "../0.5.0": {}, "": {},
    "1.0.0": {"dist": {"tarball": "https://upstream.test/first"}},
    "1.0.0": {"name": "q", "version": "9.0.0", "_resolved": "https://upstream.test/r",
      "dist": {"tarball": "https://upstream.test/a", "shasum": "stale"},
      "d\u0069st": {"tarball": "https://upstream.test/b", "t\u0061rball": "https://upstream.test/c", "Tarball": "https://upstream.test/d",
        "attestations": {"url": "https://upstream.test/e", "url": "https://upstream.test/f", "provenance": {"predicateType": "x"}}}},
    "9.0.\u0030": {"dist": {"tarball": "https://upstream.test/9"}}
  }
}`

func TestRender_MalformedPackumentLeaksNoHiddenVersion(t *testing.T) {
	index := mustParse(t, malformedPackument)
	expected := []registry.File{
		{Name: "0.1.0beta", Version: "0.1.0beta"},
		{Name: "0.2.0", Version: "0.2.0"},
		{Name: "0.3.0", Version: "0.3.0", Location: testRoot + "files/3.tgz"},
		{Name: "1.0.0", Version: "1.0.0", Location: "https://upstream.test/c", Published: time.Date(2021, 1, 1, 0, 0, 0, 0, time.UTC)},
		{Name: "9.0.0", Version: "9.0.0", Location: "https://upstream.test/9", Published: time.Date(2026, 1, 1, 0, 0, 0, 0, time.UTC)},
	}
	if diff := cmp.Diff(expected, index.Files); diff != "" || index.Withdrawn {
		t.Errorf("withdrawn %v, files (-expected +actual):\n%s", index.Withdrawn, diff)
	}
	view := newView(index, map[string]registry.Visibility{"9.0.0": registry.Denied})
	for _, format := range []registry.IndexFormat{fullFormat, abbreviatedFormat, lockfileFormat} {
		doc, text := renderAndDecode(t, index, format, view)
		// The hidden version appears once in "time" and twice in "policyRestrictions" or in its generated manifest.
		if strings.Contains(text, "upstream.test") || strings.Count(strings.Replace(text, testBase+"p/-/p-9.0.0.tgz", "", 1), "9.0.0") != 3 {
			t.Errorf("the %s format leaks an upstream URL or a hidden version: %s", format.Name, text)
		}
		expectedManifest := map[string]any{"name": "p", "version": "1.0.0", "dist": map[string]any{
			"tarball":      testBase + "p/-/p-1.0.0.tgz",
			"attestations": map[string]any{"url": testBase + "-/npm/v1/attestations/p@1.0.0", "provenance": map[string]any{"predicateType": "x"}},
		}}
		if diff := cmp.Diff(expectedManifest, doc.Versions["1.0.0"]) + cmp.Diff(map[string]string{"latest": "1.0.0"}, doc.Tags); diff != "" {
			t.Errorf("the %s format (-expected +actual):\n%s", format.Name, diff)
		}
	}
}

func TestParse_RejectsInvalidPackument(t *testing.T) {
	complete := buildPackument(map[string]string{"latest": "1.0.0"}, []string{"1.0.0"})
	bodies := []string{`[]`, `{}`, `<html>`, `{"error":"Not found"}`, `{"name":"p"}`, `{"name":"p","versions":[]}`,
		`{"name":"P","versions":{}}`, `{"versions":{}}`, complete + complete, complete + "}"}
	for length := range len(complete) {
		bodies = append(bodies, complete[:length])
	}
	for _, body := range bodies {
		if _, err := parsePackument(t, body); err == nil {
			t.Errorf("ParseIndex(%q) succeeded, expected an error", body)
		}
	}
}

func TestParse_UnpublishedPackageIsWithdrawn(t *testing.T) {
	for _, marker := range []string{`{"time":"2020-01-01T00:00:00Z","versions":["1.0.0"]}`, `null`} {
		index := mustParse(t, `{"name":"p","time":{"unpublished":`+marker+`}}`)
		if _, err := renderIndex(index, fullFormat, newView(index, nil)); !index.Withdrawn || !errors.Is(err, registry.ErrNotFound) {
			t.Errorf("%s: Withdrawn = %v, render error = %v; expected true and ErrNotFound", marker, index.Withdrawn, err)
		}
	}
}

func TestSelectStrongestDigest(t *testing.T) {
	sri := func(algorithm string, size int) string {
		return algorithm + "-" + base64.StdEncoding.EncodeToString(bytes.Repeat([]byte{0xfb}, size))
	}
	shasum := strings.Repeat("AB", 20)
	for _, c := range []struct{ integrity, shasum, expected string }{
		{sri("sha1", 20) + " " + sri("sha512", 64) + "?x " + sri("sha256", 32), shasum, "sha512:" + strings.Repeat("fb", 64)},
		{sri("sha512", 63) + " " + sri("sha256", 32), "", "sha256:" + strings.Repeat("fb", 32)},
		{"md5-AAAA sha512-!", shasum, "sha1:" + strings.ToLower(shasum)},
		{"", "abc", ""},
	} {
		if actual := selectStrongestDigest([]byte(c.integrity), []byte(c.shasum)); actual != digest.Digest(c.expected) {
			t.Errorf("selectStrongestDigest(%q, %q) = %q", c.integrity, c.shasum, actual)
		}
	}
}

func TestResolveFileURL(t *testing.T) {
	for location, expected := range map[string]string{
		"":                                      testRoot + "@s/p/-/p-1.0.0.tgz",
		"http://upstream.test/registry/old.tgz": testRoot + "old.tgz",
		getDefaultUpstream() + "/@s/p/-/p.tgz":  testRoot + "@s/p/-/p.tgz",
		"https://files.test/p.tgz?key=1":        "https://files.test/p.tgz?key=1",
	} {
		actual, err := source{newUpstreamServer(t, testRoot)}.ResolveFileURL(t.Context(), "@s/p", registry.File{Version: "1.0.0", Location: location})
		if actual != expected || err != nil {
			t.Errorf("ResolveFileURL(%q) = %q, %v", location, actual, err)
		}
	}
}

func TestRender_RetainsRequiredMembers(t *testing.T) {
	index := mustParse(t, `{"name":"p","readme":"text","time":{"modified":"2020-01-01T00:00:00Z"},"versions":{"1.0.0":{
		"description":"d","libc":["musl"],"_npmUser":{"name":"u"},"deprecated":"old","scripts":{"test":"t","postinstall":"x"},
		"dist":{"integrity":"sha512-x","signatures":[{"sig":"s"}],"npm-signature":"pgp"}}}}`)
	for format, expected := range map[registry.IndexFormat]string{
		fullFormat:        "_npmUser deprecated description dist libc name scripts version; integrity npm-signature signatures tarball",
		abbreviatedFormat: "_npmUser deprecated dist hasInstallScript libc name version; integrity signatures tarball",
	} {
		doc, text := renderAndDecode(t, index, format, newView(index, nil))
		manifest := doc.Versions["1.0.0"]
		if actual := strings.Join(getSortedKeys(manifest), " ") + "; " + strings.Join(getSortedKeys(manifest["dist"].(map[string]any)), " "); actual != expected {
			t.Errorf("the %s format has the members %s", format.Name, actual)
		}
		if strings.Contains(text, `"readme"`) != (format == fullFormat) || strings.Contains(text, "policyRestrictions") {
			t.Errorf("unexpected %s packument: %s", format.Name, text)
		}
	}
}

func TestResolveTag_FallsBack(t *testing.T) {
	for _, c := range []struct{ tag, upstream, listed, expected string }{
		{"latest", "3.0.1", "3.0.0 4.0.0 3.2.0-preview", "3.0.0"},
		{"latest", "6.0.0", "5.10.0 5.7.0 6.0.0-rc.1", "5.10.0"},
		{"latest", "2.0.0-rc.2", "1.0.0 2.0.0-rc.1 2.0.0", "2.0.0-rc.1"},
		{"latest", "1.0.0", "1.0.0-rc.1 2.0.0", ""},
		{"latest", "", "1.0.0 2.0.0-rc.1", "1.0.0"},
		{"latest", "", "2.0.0-rc.1", "2.0.0-rc.1"},
		{"next", "2.0.0-rc.10", "1.9.0 2.0.0-rc.9 2.0.0-rc.2", "2.0.0-rc.9"},
		{"next", "2.0.0-rc.1", "1.9.0", ""},
		{"legacy", "1.2.0", "1.1.0 1.2.0-rc.1 1.3.0", "1.1.0"},
		{"legacy", "1.2.0", "0.9.0 1.2.0-rc.1", "1.2.0-rc.1"},
		{"legacy", "1.2.0", "0.9.0 1.3.0 2.0.0", "1.3.0"},
	} {
		index := mustParse(t, buildPackument(map[string]string{c.tag: c.upstream}, strings.Fields(c.listed+" "+c.upstream)))
		view := newView(index, map[string]registry.Visibility{c.upstream: registry.Denied})
		if doc, _ := renderAndDecode(t, index, fullFormat, view); doc.Tags[c.tag] != c.expected {
			t.Errorf("%+v: actual tag target = %q", c, doc.Tags[c.tag])
		}
		if _, err := renderIndex(index, newManifestFormat(c.tag), view); c.expected == "" && !errors.Is(err, registry.HiddenFileError(len(index.Files)-1)) {
			t.Errorf("%+v: rendering the tag returned %v, expected the denial of its version", c, err)
		}
	}
}

func TestRender_ListsExactlyVisibleVersions(t *testing.T) {
	version := rapid.Custom(func(t *rapid.T) string {
		return rapid.SampledFrom([]string{"0.", "1.", "10."}).Draw(t, "major") + rapid.SampledFrom([]string{"0.0", "2.1", "10.0"}).Draw(t, "minor and patch") +
			rapid.SampledFrom([]string{"", "", "-rc.2", "-rc.10", "beta"}).Draw(t, "pre")
	})
	rapid.Check(t, func(t *rapid.T) {
		versions := rapid.SliceOfNDistinct(version, 1, 12, rapid.ID).Draw(t, "versions")
		tags := map[string]string{"latest": rapid.SampledFrom(versions).Draw(t, "latest"), "next": version.Draw(t, "next")}
		visibilities := map[string]registry.Visibility{}
		for _, v := range versions {
			visibilities[v] = registry.Visibility(rapid.IntRange(0, 2).Draw(t, "visibility"))
		}
		filterVersions := func(test func(v string) bool) []string {
			return slices.Sorted(slices.Values(slices.DeleteFunc(slices.Clone(versions), func(v string) bool { return !test(v) })))
		}
		index := mustParse(t, buildPackument(tags, versions))
		view := newView(index, visibilities)
		for i, v := range versions {
			if _, err := renderIndex(index, newManifestFormat(v), view); errors.Is(err, registry.HiddenFileError(i)) != (visibilities[v] == registry.Denied) {
				t.Fatalf("rendering the manifest of %s returned %v", v, err)
			}
		}
		if len(filterVersions(func(v string) bool { return visibilities[v] != registry.Denied })) == 0 {
			if _, err := renderIndex(index, fullFormat, view); !errors.Is(err, registry.HiddenFileError(slices.Index(versions, tags["latest"]))) {
				t.Fatalf("error = %v, expected a denial when every version is denied", err)
			}
			return
		}
		for format, minVisibility := range map[registry.IndexFormat]registry.Visibility{fullFormat: registry.Visible, abbreviatedFormat: registry.Visible, lockfileFormat: registry.Denied} {
			doc, text := renderAndDecode(t, index, format, view)
			if !slices.Equal(getSortedKeys(doc.Versions), filterVersions(func(v string) bool { return visibilities[v] >= minVisibility })) ||
				!slices.Equal(getSortedKeys(doc.Restrictions.Versions), filterVersions(func(v string) bool { return visibilities[v] < minVisibility })) ||
				len(doc.Time) != len(versions) {
				t.Fatalf("unexpected %s packument: %s", format.Name, text)
			}
			for v, manifest := range doc.Versions {
				if (manifest["deprecated"] != nil) != (visibilities[v] != registry.Visible) {
					t.Fatalf("unexpected manifest of %s: %v", v, manifest)
				}
			}
			for name, original := range tags {
				candidates := filterVersions(func(v string) bool {
					if name == "latest" && isPrerelease(v) && !isPrerelease(original) || name != "latest" && parseVersion(v).Major() != parseVersion(original).Major() {
						return false
					}
					return visibilities[v] == registry.Visible
				})
				below := slices.DeleteFunc(slices.Clone(candidates), func(v string) bool { return compareVersions(v, original) > 0 })
				if name == "latest" || len(below) > 0 {
					candidates = below
				}
				actual, kept := doc.Tags[name]
				if kept != (len(candidates) > 0) || kept && !slices.Contains(candidates, actual) ||
					kept && name == "latest" && actual != slices.MaxFunc(candidates, compareVersions) {
					t.Fatalf("tag %s moved from %s to %q; candidates: %v", name, original, actual, candidates)
				}
			}
		}
	})
}

func TestGetManifest(t *testing.T) {
	index := mustParse(t, `{"name":"p","versions":{"1.0.0":{"gypfile":true,
		"dependencies":{"a":"^1.0.0","alias":"npm:@s/real@=2.0.0","bare":"npm:@s/any","both":"1.x","tagged":"next","inside":"1.0.0","odd":{},
			"git":"git+https://host.test/r.git","short":"user/repo","file":"file:../f","dir":"..","url":"https://host.test/a.tgz"},
		"optionalDependencies":{"both":"1.2.3"},"devDependencies":{"dev":"1"},"bundleDependencies":["inside"],
		"peerDependencies":{"peer":">=2","maybe":"*"},"peerDependenciesMeta":{"maybe":{"optional":true}}},
		"2.0.0":{"dependencies":{"a":"1"},"bundledDependencies":true,"peerDependencies":[],"scripts":{"prepare":"npm install"}}}}`)
	expected := registry.Manifest{InstallScript: true, Dependencies: []registry.Dependency{
		{Name: "a", Range: "^1.0.0"}, {Name: "@s/real", Range: "2.0.0", Exact: true}, {Name: "@s/any"},
		{Name: "both", Range: "1.2.3", Exact: true, Optional: true}, {Name: "peer", Range: ">=2"}, {Name: "tagged"},
	}, Extras: []registry.Dependency{{Name: "maybe", Range: "*"}}}
	if diff := cmp.Diff(expected, index.Document.GetManifest(0)) + cmp.Diff(registry.Manifest{}, index.Document.GetManifest(1)); diff != "" {
		t.Errorf("(-expected +actual):\n%s", diff)
	}
}

func FuzzParse(f *testing.F) {
	f.Add(malformedPackument, uint64(0b10_01_10_10_00))
	f.Add(buildPackument(map[string]string{"latest": "2.0.0"}, []string{"1.0.0", "2.0.0"}), uint64(2))
	for _, member := range []string{"versions", "time", "dist-tags"} {
		for _, element := range []string{`"1.0.#":{},`, `"#":"x",`, `"1.0.#":{"dist":{"tarball":"relative/path/to/the/tarball-#.tgz"}},`} {
			f.Add(alloctest.RepeatElement(`{"name":"p","versions":{},"`+member+`":{`, element, `"":0}}`), uint64(0))
		}
	}
	f.Add(alloctest.RepeatElement(`{"name":"p","versions":{"1.0.0":{`, `"os":0,"":0,`, `"":0}}}`), uint64(0))
	src := source{newUpstreamServer(f, testRoot)}
	f.Fuzz(func(t *testing.T, text string, bits uint64) {
		body := []byte(text)
		alloctest.AssertProportional(t, len(body), 24, func() { _, _ = src.ParseIndex("p", registry.RawIndex{Body: body, URL: testRoot}) })
		index, err := src.ParseIndex("p", registry.RawIndex{Body: body})
		if string(body) != text {
			t.Fatal("ParseIndex modified the body")
		}
		if err != nil {
			return
		}
		visibilities, listed := map[string]registry.Visibility{}, []string{}
		for i, file := range index.Files {
			index.Document.GetManifest(i)
			if visibilities[file.Name] = registry.Visibility(min(bits>>(2*i%64)&3, 2)); visibilities[file.Name] == registry.Visible {
				listed = append(listed, file.Name)
			}
		}
		if len(visibilities) != len(index.Files) {
			t.Fatalf("duplicate file names in %v", index.Files)
		}
		if slices.Sort(listed); len(listed) == 0 {
			return
		}
		for _, format := range []registry.IndexFormat{fullFormat, abbreviatedFormat} {
			doc, out := renderAndDecode(t, index, format, newView(index, visibilities))
			if !slices.Equal(getSortedKeys(doc.Versions), listed) {
				t.Fatalf("expected versions %v in %s", listed, out)
			}
			for v, manifest := range doc.Versions {
				if manifest["version"] != v || manifest["dist"].(map[string]any)["tarball"] != testBase+"p/-/p-"+v+".tgz" {
					t.Fatalf("unexpected manifest of %s: %v", v, manifest)
				}
			}
			for name, v := range doc.Tags {
				if doc.Versions[v] == nil {
					t.Fatalf("tag %s points to an unlisted version in %s", name, out)
				}
			}
		}
	})
}
