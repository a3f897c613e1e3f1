package maintenance_test

import (
	"encoding/json/v2"
	"fmt"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"testing"
	"time"

	"offing/internal/server/maintenance"
	"offing/internal/testutil/builtin"
	"offing/internal/testutil/fake"
	"offing/internal/testutil/fakecrates"
	"offing/internal/testutil/fakenpm"
	"offing/internal/testutil/fakepypi"
	"offing/internal/testutil/mirrortest"
	"offing/internal/testutil/s3test"
	"offing/registry"
	"offing/storage"
	"offing/storage/s3"
)

const day = 24 * time.Hour

var objectFormats = maintenance.ListObjectFormats(builtin.Ecosystems)

// fixture is a running mirror, its upstreams, and a shell whose environment points offing at the mirror and its store.
type fixture struct {
	*mirrortest.Mirror
	t           *testing.T
	sh          *mirrortest.Shell
	npm         *fakenpm.Registry
	pypi        *fakepypi.Registry
	crates      *fakecrates.Registry
	upstreams   []*fake.Server
	old, recent time.Time
	options     storage.Options
}

func newFixture(t *testing.T, onS3 bool) *fixture {
	f := &fixture{Mirror: mirrortest.New(t), t: t, sh: mirrortest.NewShell(t), npm: fakenpm.New(), pypi: fakepypi.New(), crates: fakecrates.New()}
	f.old, f.recent = f.Clock.Now().Add(-100*day), f.Clock.Now().Add(-day)
	f.upstreams = []*fake.Server{f.AddUpstream("npm", f.npm, "/"), f.AddUpstream("pypi", f.pypi, "/simple/"), f.AddUpstream("crates", f.crates, "/index/")}
	f.options.Location = f.Storage
	configText := fmt.Sprintf("storage = '%s'\n", f.Storage)
	if onS3 {
		bucket := s3test.New(t)
		bucket.Setenv(t)
		for _, variable := range bucket.GetEnv() {
			key, value, _ := strings.Cut(variable, "=")
			f.sh.Setenv(key, value)
		}
		f.options = storage.Options{Location: bucket.Location, Endpoint: bucket.Endpoint, CacheDir: t.TempDir()}
		configText = fmt.Sprintf("storage = '%s'\n[s3]\nendpoint = '%s'\ncache_dir = '%s'\n", bucket.Location, bucket.Endpoint, f.options.CacheDir)
	}
	f.Start(configText)
	f.sh.WriteFile("mirror.toml", configText)
	f.sh.Setenv("OFFING_CONFIG", f.sh.ResolvePath("mirror.toml"))
	f.sh.Setenv("OFFING_SERVER", f.URL)
	return f
}

func runOnBothBackends(t *testing.T, test func(*testing.T, *fixture)) {
	t.Run("directory", func(t *testing.T) { test(t, newFixture(t, false)) })
	t.Run("s3", func(t *testing.T) { test(t, newFixture(t, true)) })
}

func must[T any](value T, err error) T {
	panicOnError(err)
	return value
}

func panicOnError(err error) {
	if err != nil {
		panic(err)
	}
}

func newSpec(ecosystem, name, version string) registry.Spec {
	return registry.Spec{Ecosystem: ecosystem, Name: name, Version: version}
}

func getTarballPath(name, version string) string {
	return "/npm/" + strings.TrimPrefix(fakenpm.TarballPath(name, version), "/")
}

// runCache runs `offing cache` with args, and expects the exit status and each of texts in the output.
func (f *fixture) runCache(status int, args string, texts ...string) string {
	f.t.Helper()
	result := f.sh.Run(mirrortest.GetBinary(f.t), append([]string{"cache"}, strings.Fields(args)...)...)
	if result.Code != status {
		f.t.Fatalf("cache %s exited with %d, expected %d:\n%s", args, result.Code, status, result.Output)
	}
	for _, text := range texts {
		if !strings.Contains(result.Output, text) {
			f.t.Errorf("the output of cache %s does not contain %q:\n%s", args, text, result.Output)
		}
	}
	return result.Output
}

// runCacheJSON is runCache with --json. It skips the log lines that precede the JSON.
func runCacheJSON[T any](f *fixture, status int, args string) (result T) {
	f.t.Helper()
	output := "\n" + f.runCache(status, args+" --json")
	panicOnError(json.Unmarshal([]byte(output[strings.Index(output, "\n{"):]), &result))
	return result
}

func (f *fixture) assertStatus(status int, path string) []byte {
	f.t.Helper()
	resp := f.Get(path)
	if resp.Status != status || resp.Err != nil {
		f.t.Errorf("GET %s returned %d, expected %d: %v %.300s", path, resp.Status, status, resp.Err, resp.Body)
	}
	return resp.Body
}

// failUpstreams restarts the mirror with every upstream failing.
func (f *fixture) failUpstreams() {
	for _, upstream := range f.upstreams {
		upstream.InjectFault("/", fake.RespondWithStatus(http.StatusInternalServerError))
	}
	f.Restart()
}

// runWhileServing repeatedly downloads version 1.0.0 of the npm packages in names while work runs.
func (f *fixture) runWhileServing(names []string, work func()) {
	stop := make(chan struct{})
	var client sync.WaitGroup
	defer client.Wait()
	defer close(stop)
	client.Go(func() {
		for {
			for _, name := range names {
				if string(f.assertStatus(http.StatusOK, getTarballPath(name, "1.0.0"))) != string(f.npm.GetTarball(name, "1.0.0")) {
					f.t.Errorf("%s has the wrong bytes", name)
					return
				}
			}
			select {
			case <-stop:
				return
			case <-time.After(5 * time.Millisecond):
			}
		}
	})
	work()
}

// openBucket opens the directory or S3 bucket without the mirror's local cache.
func (f *fixture) openBucket() storage.Bucket {
	options := f.options
	options.CacheDir = f.t.TempDir()
	store := must(s3.OpenStore(f.t.Context(), options))
	f.t.Cleanup(func() { _ = store.Close(f.t.Context()) })
	return store.Objects
}

func (f *fixture) listKeys(objects storage.Bucket, prefixes ...string) (keys []string) {
	for _, prefix := range prefixes {
		for _, object := range must(objects.List(f.t.Context(), prefix)) {
			keys = append(keys, object.Key)
		}
	}
	return keys
}

// corruptFile flips one bit in the middle of the file at path.
func corruptFile(path string) {
	data := must(os.ReadFile(path))
	data[len(data)/2] ^= 1
	panicOnError(os.WriteFile(path, data, 0o600))
}

func findFile(t *testing.T, dir, pattern string) string {
	t.Helper()
	found := must(filepath.Glob(filepath.Join(dir, pattern)))
	if len(found) == 0 {
		t.Fatalf("no file in %s matches %s", dir, pattern)
	}
	return found[0]
}
