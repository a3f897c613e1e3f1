package fix

import (
	"bytes"
	"io"
	"net/http"
	"strings"
	"sync/atomic"

	"offing/internal/ecosystem"
	"offing/internal/ecosystem/lockfile"
	"offing/registry"
)

// indexFilter is the state of one attempt that applies to the package manager's requests.
type indexFilter struct {
	descriptor *registry.Descriptor
	// pinsByName maps a folded package name to its elements of registry.PinsHeader.
	pinsByName map[string][]string
	updater    *ecosystem.Updater
	file       *lockfile.File
}

func newIndexFilter(file *lockfile.File, pins map[string][]string, updater *ecosystem.Updater) *indexFilter {
	descriptor := file.Format.Descriptor
	f := &indexFilter{descriptor: descriptor, pinsByName: map[string][]string{}, updater: updater, file: file}
	for name, versions := range pins {
		for _, version := range versions {
			key := descriptor.FoldName(name)
			f.pinsByName[key] = append(f.pinsByName[key], name+"@"+version)
		}
	}
	return f
}

// listPins returns the pins of every package whose name is one segment, or two adjacent segments, of urlPath. The
// mirror ignores those of other packages than the requested one.
func (f *indexFilter) listPins(urlPath string) (pins []string) {
	previous := ""
	for segment := range strings.SplitSeq(urlPath, "/") {
		pins = append(pins, f.pinsByName[f.descriptor.FoldName(segment)]...)
		pins = append(pins, f.pinsByName[f.descriptor.FoldName(previous+"/"+segment)]...)
		previous = segment
	}
	return pins
}

// buildSourceResponse answers a request for a source archive with a stub, or denies it.
func (f *indexFilter) buildSourceResponse(urlPath string) *http.Response {
	const reason = "offing check --fix does not build source archives"
	resp, body := &http.Response{StatusCode: http.StatusForbidden, Status: "403 " + reason, Header: http.Header{}}, []byte(reason)
	if f.updater.BuildSourceStub != nil {
		if stub := f.updater.BuildSourceStub(f.file, urlPath); stub != nil {
			resp.StatusCode, resp.Status, body = http.StatusOK, "200 OK", stub
		}
	}
	resp.Body, resp.ContentLength = io.NopCloser(bytes.NewReader(body)), int64(len(body))
	return resp
}

// filteringTransport applies the current indexFilter, if any, to the requests that are sent to the mirror.
type filteringTransport struct {
	http.RoundTripper
	filter atomic.Pointer[indexFilter]
}

func (t *filteringTransport) RoundTrip(r *http.Request) (*http.Response, error) {
	filter := t.filter.Load()
	if filter == nil {
		return t.RoundTripper.RoundTrip(r)
	}
	if isSourceArchive := filter.updater.IsSourceArchive; isSourceArchive != nil && isSourceArchive(r.URL.Path) {
		return filter.buildSourceResponse(r.URL.Path), nil
	}
	if pins := filter.listPins(r.URL.Path); pins != nil {
		r = r.Clone(r.Context())
		r.Header.Set(registry.PinsHeader, strings.Join(pins, " "))
	}
	return t.RoundTripper.RoundTrip(r)
}
