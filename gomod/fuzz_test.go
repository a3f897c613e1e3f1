package gomod

import (
	"bufio"
	"io"
	"net/http"
	"testing"

	"offing/registry"
)

func FuzzIndex(f *testing.F) {
	f.Add("v1.0.0\nv1.1.0-rc.1 2020-01-01T00:00:00Z\nv2.0.0+incompatible\n", "module a.test\nretract [v1.0.0, v1.0.5]\nrequire b.test v1.0.0\n", byte(1))
	f.Fuzz(func(t *testing.T, list, goMod string, visibility byte) {
		parseManifest([]byte(goMod))
		index, err := parseVersionList("a.test", []byte(list))
		if err != nil {
			return
		}
		index.setRetractions(selectLatest(index.Versions), []byte(goMod))
		view := &registry.View{}
		for i, file := range index.listFiles() {
			if _, err := formatFilePath("a.test", file.Name); err != nil {
				t.Errorf("the listed file %q has no path: %v", file.Name, err)
			}
			view.Files = append(view.Files, registry.FileView{Visibility: registry.Visibility((int(visibility) + i/filesPerVersion) % 3)})
		}
		for _, format := range []registry.IndexFormat{listFormat, latestFormat} {
			_ = index.RenderIndex(bufio.NewWriter(io.Discard), format, view) // It must not panic.
		}
	})
}

// discardingRepository accepts every request and writes nothing.
type discardingRepository struct{ registry.Repository }

func (discardingRepository) ServeFile(http.ResponseWriter, *registry.Request, string, string) error {
	return nil
}

func TestServeRequest_NoAllocation(t *testing.T) {
	h := &handler{repo: discardingRepository{}}
	r := &registry.Request{Request: &http.Request{Method: http.MethodGet}, Path: "example.test/lib/v2/@v/v2.0.1-0.20200101000000-aaaaaaaaaaaa.zip"}
	var err error
	if count := testing.AllocsPerRun(10, func() { err = h.ServeRequest(nil, r) }); count > 0 || err != nil {
		t.Errorf("parsing a download path made %v allocations, expected none; error: %v", count, err)
	}
}
