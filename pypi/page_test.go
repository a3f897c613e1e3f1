package pypi

import (
	"bufio"
	"bytes"
	"encoding/json/v2"
	"fmt"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"
	"github.com/google/go-cmp/cmp/cmpopts"
	"pgregory.net/rapid"

	"offing/internal/testutil/alloctest"
	"offing/internal/testutil/fakepypi"
	"offing/registry"
	"offing/storage/digest"
)

const mirrorBase = "https://mirror.test/tools/pypi/"

var (
	sum      = strings.Repeat("ab", 32)
	jsonPage = `{"files":[
		{"filename":"a_b-1.0-py3-none-any.whl","url":"../../f/a_b-1.0-py3-none-any.whl","hashes":{"md5":"` + sum[:32] + `","sha256":"` + strings.ToUpper(sum) + `","blake2b":"x"},
		 "requires-python":"\u003e=3.8","core-metadata":{"sha256":"` + sum + `"},"size":7,"upload-time":"2024-05-06T07:08:09.120000Z","yanked":"a \"bad\" <one>","provenance":"https://up.test/p"},
		{"filename":"a-b-2.0+x.tar.gz","url":"https://files.test/a-b-2.0%2Bx.tar.gz?k=1&l=2","hashes":{},"requires-python":null,"core-metadata":false,"upload-time":"last week","yanked":false,"provenance":"/relative"},
		{"filename":"a-b-2.0+x.tar.gz","url":"https://files.test/again","hashes":{}},
		{"filename":"a-b-3.0.tar.gz","url":"a-b-3.0.tar.gz","hashes":{"sha256":"short"}},
		{"filename":"a-b-latest.tar.gz","url":"a-b-latest.tar.gz","hashes":{}},
		{"filename":"a-b-4.0-<b>-none-any.whl","url":"x","hashes":{}}
		],"meta":{"api-version":"1.4","_last-serial":1},"name":"A.B","versions":["1.0","2.0+x","3.0"]}`
	htmlPage = `<!DOCTYPE html><HTML><head><base href="/f/"><base href="/other/"></head><body><a href="../">up</a>
		<A HREF='a_b-1.0-py3-none-any.whl#sha256=` + sum + `' data-requires-python="&gt;=3.8" data-dist-info-metadata="sha256=` + sum + `" data-size=7
		 data-upload-time="2024-05-06T09:08:09.12+02:00" data-yanked="a &quot;bad&quot; &lt;one>" data-provenance="https://up.test/p">text</A>
		<!-- <a href="a-b-9.0.tar.gz"></a> -->
		<a href="https://files.test/a-b-2.0%2Bx.tar.gz?k=1&amp;l=2" data-upload-time="1970-01-01T00:00:00Z">text</a></body>`
)

func parseText(text string) (*registry.Index, error) {
	return parsePage("a-b", registry.RawIndex{Body: []byte(text), URL: "https://up.test/simple/a-b/"})
}

func renderIndex(index *registry.Index, format registry.IndexFormat, visibility func(file int) registry.Visibility) string {
	view := &registry.View{BaseURL: mirrorBase, Notice: `<a href="a-b-66.tar.gz">"hidden"</a>`}
	for i, file := range index.Files {
		view.Files = append(view.Files, registry.FileView{Visibility: visibility(i), Published: file.Published})
	}
	var out bytes.Buffer
	w := bufio.NewWriter(&out)
	if index.Document.RenderIndex(w, format, view) != nil || w.Flush() != nil {
		return ""
	}
	return out.String()
}

func getAllVisible(int) registry.Visibility { return registry.Visible }

func TestParsePage_JSONAndHTMLAreEquivalent(t *testing.T) {
	digest := digest.Digest("sha256:" + sum)
	expected := []registry.File{{
		Name: "a_b-1.0-py3-none-any.whl", Version: "1.0", Location: "https://up.test/f/a_b-1.0-py3-none-any.whl", Digest: digest,
		Published: time.Date(2024, 5, 6, 7, 8, 9, 120e6, time.UTC), Yanked: true, Sidecar: ".metadata", SidecarDigest: digest,
	}, {Name: "a-b-2.0+x.tar.gz", Version: "2.0+x", Location: "https://files.test/a-b-2.0%2Bx.tar.gz?k=1&l=2"}}
	for _, text := range []string{jsonPage, htmlPage, "\ufeff" + strings.ReplaceAll(jsonPage, "\n", "\r\n")} {
		index, err := parseText(text)
		if err != nil {
			t.Fatal(err)
		}
		if diff := cmp.Diff(expected, index.Files); diff != "" {
			t.Fatal(diff)
		}
		if index.Document.GetManifest(0).InstallScript || !index.Document.GetManifest(1).InstallScript {
			t.Error("expected InstallScript for the sdist only")
		}
		for format, parts := range map[registry.IndexFormat][]string{
			jsonFormat: {
				`"api-version":"1.0"`, `"requires-python":">=3.8"`, `"size":7`, `"upload-time":"2024-05-06T07:08:09.120000Z"`, `"yanked":"a \"bad\" <one>"`,
				`"provenance":"https://up.test/p"`, `"url":"` + mirrorBase + `files/a-b/a-b-2.0%2Bx.tar.gz","hashes":{},"yanked":false}`,
			},
			htmlFormat: {
				`data-requires-python="&gt;=3.8"`, `data-yanked="a &#34;bad&#34; &lt;one&gt;"`, `<a href="` + mirrorBase + `files/a-b/a-b-2.0%2Bx.tar.gz">`,
			},
		} {
			out := renderIndex(index, format, getAllVisible)
			for _, part := range parts {
				if !strings.Contains(out, part) {
					t.Errorf("%s is missing from\n%s", part, out)
				}
			}
		}
	}
}

func TestParsePage_RejectsTruncatedPage(t *testing.T) {
	for _, text := range []string{jsonPage, htmlPage} {
		for end := range len(text) {
			if index, err := parseText(text[:end]); err == nil {
				t.Fatalf("the first %d of %d bytes parsed as %d files, expected an error", end, len(text), len(index.Files))
			}
		}
	}
}

func TestParsePage_AcceptsHTMLFragment(t *testing.T) {
	const fragment = "<!DOCTYPE html>\n<a href='a-b-1.0.tar.gz'>one</a><br>\n<a href='a-b-2.0.tar.gz'>two</a><br>\n"
	if index, err := parseText(fragment); err != nil || len(index.Files) != 2 {
		t.Fatalf("index = %+v, error = %v; expected 2 files", index, err)
	}
	for _, last := range []string{"'a-b-2", "two", "</a"} {
		if _, err := parseText(fragment[:strings.LastIndex(fragment, last)]); err == nil {
			t.Errorf("the page parsed when truncated before %s", last)
		}
	}
}

func TestParsePage_RejectsUnrelatedPage(t *testing.T) {
	for _, text := range []string{
		`<html><body><h1>Service unavailable</h1></body></html>`,
		`<html><body>Please <a href="/login?next=a-b-1.0.tar.gz">sign in</a> for <a href="/a-b-help.html">help</a></body></html>`,
		`<html><head><meta name="pypi:repository-version" content="1.0"></head><body><a href="/simple/a-b/">a-b</a></body></html>`,
		`<html><body><h1>Links for other</h1><a href="other-1.0.tar.gz">x</a></body></html>`,
		`<html><meta name="pypi:repository-version" content="2.0"><a href="a-b-1.0.tar.gz">x</a></html>`,
		`{"message":"rate limited"}`, `{"files":null}`, `{"files":[1]}`, `{"files":[]} x`, `{"files":[],"name":"other"}`,
		`{"files":[],"meta":{"api-version":"2.0"}}`, `[]`,
	} {
		if _, err := parseText(text); err == nil {
			t.Errorf("parsePage(%s) succeeded, expected an error", text)
		}
	}
}

func TestParsePage_EmptyAndQuarantined(t *testing.T) {
	for text, withdrawn := range map[string]bool{
		`{"files":[]}`: false,
		`<html><body><h1>Links for A_B</h1></body></html>`:                                                                  false,
		`{"files":[{"filename":"a-b-1.zip","url":"x"}],"project-status":{"status":"quarantined"}}`:                          true,
		`<meta name="pypi:repository-version" content="1.4"><meta name="pypi:project-status" content="quarantined"></html>`: true,
	} {
		if index, err := parseText(text); err != nil || len(index.Files) != 0 || index.Withdrawn != withdrawn {
			t.Errorf("parsePage(%s) = %+v, %v", text, index, err)
		}
	}
}

// generatePage returns a JSON page with the given number of files, four per version.
func generatePage(files int) string {
	var links []string
	for i := range files {
		name := fmt.Sprintf("a_b-1.%d-cp3%d-abi3-manylinux_2_17_x86_64.whl", i/4, i%4)
		links = append(links, fmt.Sprintf(`{"core-metadata":{"sha256":"%064x"},"data-dist-info-metadata":{"sha256":"%064[1]x"},"filename":%[2]q,"hashes":{"sha256":"%064[1]x"},`+
			`"provenance":null,"requires-python":">=3.9","size":%[1]d,"upload-time":"2024-05-06T07:08:09.%06[1]dZ","url":"https://files.test/packages/%064[1]x/%[2]s","yanked":false}`, i, name))
	}
	return `{"files":[` + strings.Join(links, ",") + `]}`
}

// assertFormatsRoundTrip asserts that each format lists exactly the files that are not Denied, and marks LockfileOnly
// files as yanked.
func assertFormatsRoundTrip(t rapid.TB, index *registry.Index, visibility func(int) registry.Visibility) {
	var expected []registry.File
	var versions []string
	for i, file := range index.Files {
		if visibility(i) != registry.Denied {
			file.Yanked = file.Yanked || visibility(i) == registry.LockfileOnly
			file.Published = file.Published.Truncate(time.Microsecond)
			expected = append(expected, file)
			if !slices.Contains(versions, file.Version) {
				versions = append(versions, file.Version)
			}
		}
	}
	for _, format := range []registry.IndexFormat{jsonFormat, htmlFormat} {
		reparsed, err := parseText(renderIndex(index, format, visibility))
		if err != nil {
			t.Fatalf("%s: %v", format.Name, err)
		}
		if format == htmlFormat && len(reparsed.Files) < len(expected) {
			// HTML has no version list, so the version of a legacy file name may not resolve. The link must still be
			// present.
			for _, file := range expected {
				if !strings.Contains(renderIndex(index, format, visibility), ">"+file.Name+"</a>") {
					t.Fatalf("%s is missing", file.Name)
				}
			}
			continue
		}
		if diff := cmp.Diff(expected, reparsed.Files, cmpopts.EquateEmpty(), cmpopts.IgnoreFields(registry.File{}, "Location", "Version")); diff != "" {
			t.Fatalf("%s: %s", format.Name, diff)
		}
		for _, file := range reparsed.Files {
			if !strings.HasPrefix(file.Location, mirrorBase+"files/a-b/") {
				t.Fatalf("%s links to %s", format.Name, file.Location)
			}
		}
	}
	var page fakepypi.Page
	if err := json.Unmarshal([]byte(renderIndex(index, jsonFormat, visibility)), &page); err != nil || !slices.Equal(page.Versions, versions) {
		t.Fatalf("versions = %v (%v), expected %v", page.Versions, err, versions)
	}
}

func TestRender_ListsExactlyVisibleFiles(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		visibilities := rapid.SliceOfN(rapid.SampledFrom([]registry.Visibility{registry.Denied, registry.LockfileOnly, registry.Visible}), 0, 12).Draw(t, "visibilities")
		index, err := parseText(generatePage(len(visibilities)))
		if err != nil || len(index.Files) != len(visibilities) {
			t.Fatalf("%+v, %v", index, err)
		}
		assertFormatsRoundTrip(t, index, func(i int) registry.Visibility { return visibilities[i] })
	})
}

func FuzzParse(f *testing.F) {
	f.Add(jsonPage)
	f.Add(htmlPage)
	for _, element := range []string{"<a>", "<a href=>", "<meta a>", "<base href=%>", "<a href=a-b-#.zip>", `<a href="a-b-1.#rc1.tar.gz">a-b-1.#rc1.tar.gz</a><br/>      `} {
		f.Add(alloctest.RepeatElement("<html>", element, "</html>"))
	}
	f.Add(alloctest.RepeatElement("<html><a", " a#", "></html>"))
	f.Add(alloctest.RepeatElement(`<base href="/`, "x", `/">`) + strings.Repeat("<a href=a-b-1.zip></a>", 4000))
	f.Add(alloctest.RepeatElement(`{"files":[`, "{},", "{}]}"))
	f.Add(alloctest.RepeatElement(`{`, `"files":[],`, `"files":[]}`))
	f.Add(alloctest.RepeatElement(`{"files":[{"filename":"a-b-0.0.zip"}],"versions":[`, `"1.#",`, `"1"]}`))
	f.Fuzz(func(t *testing.T, text string) {
		alloctest.AssertProportional(t, len(text), 32, func() { _, _ = parseText(text) })
		index, err := parseText(text)
		if err != nil {
			return
		}
		for _, file := range index.Files {
			if !isValidVersion(file.Version) {
				t.Fatalf("%s has the version %q", file.Name, file.Version)
			}
		}
		assertFormatsRoundTrip(t, index, func(i int) registry.Visibility { return registry.Visibility(2 - i%3) })
	})
}

func TestNegotiateFormat(t *testing.T) {
	const v1 = "application/vnd.pypi.simple.v1+"
	for accept, expected := range map[string]registry.IndexFormat{
		"": legacyHTMLFormat, "*/*": legacyHTMLFormat, "image/png": legacyHTMLFormat, "text/html,application/xhtml+xml,*/*;q=0.8": legacyHTMLFormat,
		v1 + "json, " + v1 + "html; q=0.1, text/html; q=0.01": jsonFormat,
		v1 + "json;q=0.2, " + v1 + "html":                     htmlFormat,
		v1 + "json;q=0, */*":                                  legacyHTMLFormat,
		v1 + "json;q=0":                                       legacyHTMLFormat,
		"text/html, " + v1 + "json":                           jsonFormat,
		"application/vnd.pypi.simple.LATEST+json":             jsonFormat,
	} {
		if actual := negotiateFormat(accept); actual != expected {
			t.Errorf("negotiateFormat(%q) = %s, expected %s", accept, actual.Name, expected.Name)
		}
	}
}

func BenchmarkPage(b *testing.B) {
	raw := registry.RawIndex{Body: []byte(generatePage(4000)), URL: "https://up.test/simple/a-b/"}
	index, _ := parsePage("a-b", raw)
	for name, run := range map[string]func(){
		"parse": func() { _, _ = parsePage("a-b", raw) },
		"json":  func() { renderIndex(index, jsonFormat, getAllVisible) },
		"html":  func() { renderIndex(index, htmlFormat, getAllVisible) },
	} {
		b.Run(name, func(b *testing.B) {
			b.ReportAllocs()
			for b.Loop() {
				run()
			}
		})
	}
}
