package brew_test

import (
	"bytes"
	"compress/gzip"
	"encoding/json/v2"
	"fmt"
	"io"
	"net/http"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"offing/brew"
	"offing/brew/archive"
	"offing/internal/api"
	"offing/internal/testutil/fake"
	"offing/internal/testutil/fakebrew"
	"offing/internal/testutil/mirrortest"
	"offing/internal/testutil/wait"
	"offing/registry"
)

var descriptors = []*registry.Descriptor{brew.Protocol}

const day = 24 * time.Hour

var indexPath = "/brew" + fakebrew.IndexPath(fakebrew.Platform)

// fixture is a mirror with a fake Homebrew as its upstream. Its requests have the headers that brew 6.0 sends through
// curl.
type fixture struct {
	*mirrortest.Mirror
	t          *testing.T
	homebrew   *fakebrew.Registry
	upstream   *fake.Server
	configText string
}

func newFixture(t *testing.T, platforms ...string) *fixture {
	t.Parallel()
	return newSerialFixture(t, platforms...)
}

func newSerialFixture(t *testing.T, platforms ...string) *fixture {
	f := &fixture{Mirror: mirrortest.New(t), t: t}
	f.homebrew = fakebrew.New(f.Clock.Now, platforms...)
	f.upstream = fake.StartServer(f.homebrew, f.Clock.Now)
	t.Cleanup(f.upstream.Close)
	f.configText = fmt.Sprintf("[brew]\napi = '%s/api'\nbottles = '%[1]s'\nkey = '%s'\n", f.upstream.URL, f.writeTempFile(fakebrew.PublicKey()))
	f.putFormula("filler", "1")
	return f
}

func (f *fixture) writeTempFile(content []byte) string {
	name := filepath.Join(f.t.TempDir(), "file")
	f.requireNoError(os.WriteFile(name, content, 0o600))
	return name
}

func (f *fixture) requireNoError(err error) {
	f.t.Helper()
	if err != nil {
		f.t.Fatal(err)
	}
}

func (f *fixture) putFormula(name, version string) fakebrew.Bottle {
	return f.homebrew.PublishFormula(fakebrew.Formula{Name: name, Version: version})
}

// startMirror starts the mirror and requests the index. extraConfig continues the [brew] section, and may add other
// sections.
func (f *fixture) startMirror(extraConfig string) {
	f.Start(f.configText + "platforms = []\n" + extraConfig)
	f.fetchIndex()
}

// startWithAgedIndex starts the mirror with one index that has reached the minimum age, and returns that index.
func (f *fixture) startWithAgedIndex(extraConfig string) []byte {
	index := f.homebrew.SignIndexAt(f.Clock.Now().Add(-8 * day))
	f.startMirror(extraConfig)
	return index
}

// publishIndex advances the clock by an hour, signs an index, and waits until the mirror has polled it.
func (f *fixture) publishIndex() []byte {
	f.Clock.Advance(time.Hour)
	index := f.homebrew.SignIndex()
	f.advanceAndPoll(10 * time.Minute)
	return index
}

// advanceAndPoll advances the clock by d, and waits until the mirror has polled every platform.
func (f *fixture) advanceAndPoll(d time.Duration) {
	f.t.Helper()
	f.Clock.Advance(d)
	wait.UntilTrue(f.t, "the mirror has polled", func() bool {
		f.Get(indexPath)
		return !slices.ContainsFunc(f.getStatus(), func(s archive.Status) bool { return !s.Confirmed.Equal(f.Clock.Now()) })
	})
}

func (f *fixture) getStatus() (all []archive.Status) {
	f.requireNoError(json.Unmarshal(f.Get("/brew/status", "Authorization", "Bearer "+mirrortest.AdminToken).Body, &all))
	return all
}

// fetchIndex requests the index like `curl --compressed --time-cond`, with the time of brew's last check.
func (f *fixture) fetchIndex(header ...string) []byte {
	f.t.Helper()
	var resp mirrortest.Response
	wait.UntilTrue(f.t, "the first index is archived", func() bool {
		resp = f.Get(indexPath, append(header, "Accept", "*/*", "Accept-Language", "en", "Accept-Encoding", "deflate, gzip, br, zstd",
			"If-Modified-Since", f.Clock.Now().Format(http.TimeFormat))...)
		return !bytes.Contains(resp.Body, []byte("is being fetched"))
	})
	if resp.Status != http.StatusOK || resp.Header.Get("Last-Modified") != "" {
		f.t.Fatalf("index status %d, header %v; expected 200 with no Last-Modified", resp.Status, resp.Header)
	}
	if resp.Header.Get("Content-Encoding") != "gzip" {
		return resp.Body
	}
	reader, err := gzip.NewReader(bytes.NewReader(resp.Body))
	f.requireNoError(err)
	plain, err := io.ReadAll(reader)
	f.requireNoError(err)
	return plain
}

func (f *fixture) assertIndex(expected []byte, header ...string) {
	f.t.Helper()
	if actual := f.fetchIndex(header...); !bytes.Equal(actual, expected) {
		f.t.Fatalf("actual index\n%.200s\nexpected\n%.200s", actual[max(0, bytes.Index(actual, []byte("generated"))):], expected[bytes.Index(expected, []byte("generated")):])
	}
}

func (f *fixture) assertNoIndex(reason string) {
	f.t.Helper()
	if actual := f.fetchIndex(); !bytes.HasPrefix(actual, []byte("Offing has no index")) || !bytes.Contains(actual, []byte(reason)) {
		f.t.Fatalf("index = %.300s; expected an error text with %q", actual, reason)
	}
}

func (f *fixture) assertBottleServed(bottle fakebrew.Bottle, header ...string) {
	f.t.Helper()
	if resp := f.Get("/brew"+bottle.Blob, header...); resp.Status != http.StatusOK || !bytes.Equal(resp.Body, bottle.Body) {
		f.t.Fatalf("%s: %d %s; expected the bottle", bottle.Blob, resp.Status, resp.ReasonPhrase)
	}
}

func (f *fixture) assertBottleDenied(bottle fakebrew.Bottle, reason string, header ...string) {
	f.t.Helper()
	resp := f.Get("/brew"+bottle.Blob, header...)
	if resp.Status != http.StatusForbidden || !strings.Contains(resp.Header.Get("X-Reason"), reason) || !bytes.Contains(resp.Body, []byte(reason)) {
		f.t.Fatalf("%s: %d %s; expected 403 with %q", bottle.Blob, resp.Status, resp.ReasonPhrase, reason)
	}
}

func (f *fixture) newAdminClient() *api.Client { return f.NewAPIClient(mirrortest.AdminToken) }

func (f *fixture) explainPackage(text string) *registry.Explanation {
	f.t.Helper()
	spec, err := registry.ParseSpec(descriptors, text)
	f.requireNoError(err)
	explanation, err := f.newAdminClient().ExplainPackage(f.t.Context(), spec)
	f.requireNoError(err)
	return explanation
}

func (f *fixture) assertAlert(text string) {
	f.t.Helper()
	wait.UntilTrue(f.t, "an alert is raised with "+text, func() bool {
		return f.GetMetric("offing_alerts_total", `kind="brew"`) > 0 && strings.Contains(f.GetLog(), text)
	})
}
