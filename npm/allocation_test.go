package npm

import (
	"bufio"
	"bytes"
	"crypto/sha512"
	"encoding/base64"
	"fmt"
	"strings"
	"testing"

	"offing/registry"
)

// buildLargePackument returns a packument with manifests of about 2 KB, modelled on a compiler's nightly releases.
func buildLargePackument(versions int) []byte {
	out := []byte(`{"name":"p","versions":{`)
	var times []string
	for i := range versions {
		v, sum := fmt.Sprintf("%d.%d.0", i/100, i%100), sha512.Sum512(fmt.Append(nil, i))
		if i%10 != 9 {
			v += fmt.Sprintf("-dev.%d", 20200000+i)
		}
		out = fmt.Appendf(out, `%q:{"name":"p","version":%[1]q,"description":"A language for application scale development","keywords":["a","b","c"],`+
			`"license":"MIT","main":"./lib/p.js","bin":{"p":"bin/p"},"engines":{"node":">=14"},"devDependencies":{`, v)
		for j := range 36 {
			out = fmt.Appendf(out, `"@types/library-%d":"^%d.%d.0",`, j, j, i%7)
		}
		out = fmt.Appendf(out, `"z":"1"},"scripts":{"test":"run tests","build":"run build","lint":"run lint","clean":"run clean"},"gitHead":"%x",`+
			`"dist":{"integrity":"sha512-%s","shasum":"%[1]x","tarball":"%[3]sp/-/p-%[4]s.tgz","fileCount":120,"signatures":[{"keyid":"SHA256:k","sig":"%[2]s"}]},`+
			`"maintainers":[{"name":"a","email":"a@example.test"},{"name":"b","email":"b@example.test"}],"_npmUser":{"name":"a"},"directories":{},"_hasShrinkwrap":false},`,
			sum[:20], base64.StdEncoding.EncodeToString(sum[:]), testRoot, v)
		times = append(times, fmt.Sprintf(`%q:"2020-01-01T00:00:00.000Z"`, v))
	}
	return fmt.Appendf(out[:len(out)-1], `},"dist-tags":{"latest":"%d.99.0"},"time":{%s}}`, versions/100-1, strings.Join(times, ","))
}

// newParseAndRender returns a function that parses body and renders it with the last version denied.
func newParseAndRender(t fatalReporter, body []byte) func() {
	src, out := source{newUpstreamServer(t, testRoot)}, bytes.NewBuffer(make([]byte, 0, 2*len(body)))
	return func() {
		index, err := src.ParseIndex("p", registry.RawIndex{Body: body})
		if err != nil {
			t.Fatalf("%v", err)
		}
		out.Reset()
		view := newView(index, map[string]registry.Visibility{index.Files[len(index.Files)-1].Name: registry.Denied})
		if err := index.Document.RenderIndex(bufio.NewWriterSize(out, 64<<10), fullFormat, view); err != nil {
			t.Fatalf("%v", err)
		}
	}
}

func TestParseAndRender_AllocationLimit(t *testing.T) {
	const versions = 500
	if allocsPerVersion := testing.AllocsPerRun(2, newParseAndRender(t, buildLargePackument(versions))) / versions; allocsPerVersion > 12 {
		t.Errorf("%.1f allocations per version, expected at most 12", allocsPerVersion)
	}
}

func BenchmarkParseAndRender(b *testing.B) {
	body := buildLargePackument(8000)
	run := newParseAndRender(b, body)
	b.SetBytes(int64(len(body)))
	b.ReportAllocs()
	for b.Loop() {
		run()
	}
}
