package maintenance_test

import (
	"crypto/sha512"
	"fmt"
	"math/rand/v2"
	"net/http"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"
	"time"

	"offing/internal/client/check"
	"offing/registry"

	"offing/internal/api"
	"offing/internal/server/maintenance"
	"offing/internal/testutil/fake"
	"offing/internal/testutil/fakecrates"
	"offing/internal/testutil/fakenpm"
	"offing/internal/testutil/fakepypi"
	"offing/internal/testutil/mirrortest"
	"offing/internal/testutil/osvtest"
	"offing/storage"
	"offing/storage/digest"
)

// publishPackages publishes version 1.0.0 of each npm package in names, with a tarball of about size bytes.
func (f *fixture) publishPackages(at time.Time, size int, names ...string) {
	for _, name := range names {
		payload := make([]byte, size)
		_, _ = rand.NewChaCha8([32]byte{}).Read(payload)
		f.npm.PublishReleases(fakenpm.Release{Name: name, Version: "1.0.0", Published: at, Payload: payload})
	}
}

func (f *fixture) writeLockfile(names ...string) {
	packages := `"": {}`
	for _, name := range names {
		packages += fmt.Sprintf(`, "node_modules/%s": {"version": "1.0.0"}`, name)
	}
	f.sh.WriteFile("package-lock.json", `{"lockfileVersion": 3, "packages": {`+packages+`}}`)
}

func (f *fixture) getBlobKey(name string) string {
	sum := sha512.Sum512(f.npm.GetTarball(name, "1.0.0"))
	return fmt.Sprintf("blobs/sha512/%x/%x", sum[:1], sum)
}

// getPythonLinks returns the URLs of project's files, keyed by file name.
func (f *fixture) getPythonLinks(project string) map[string]string {
	links := map[string]string{}
	for _, match := range regexp.MustCompile(`href="([^"#]+)`).FindAllSubmatch(f.assertStatus(http.StatusOK, "/pypi/simple/"+project+"/"), -1) {
		links[filepath.Base(string(match[1]))] = string(match[1])
	}
	return links
}

func TestWarm_StoresAllowedVersionsForOfflineUse(t *testing.T) {
	runOnBothBackends(t, func(t *testing.T, f *fixture) {
		f.publishPackages(f.old, 10, "lib", "evil")
		f.publishPackages(f.recent, 10, "fresh")
		f.OSV.AddRecords(osvtest.NewMalware("MAL-1", "npm", "evil"))
		f.SyncOSV()
		wheel, _ := f.pypi.PublishFile(fakepypi.File{Project: "tool", Version: "1.0", Published: f.old})
		recentWheel, _ := f.pypi.PublishFile(fakepypi.File{Project: "tool", Version: "1.0", Published: f.recent, Tag: "cp313-cp313-win_amd64"})
		f.crates.PublishCrate(fakecrates.Crate{Name: "part", Version: "1.0.0", Published: f.old})
		f.writeLockfile("lib", "evil", "fresh", "typo")
		f.sh.WriteFile("py/requirements.txt", "Tool==1.0\nloose>=2\n")
		f.sh.WriteFile("rs/Cargo.lock", "version = 4\n[[package]]\nname = \"part\"\nversion = \"1.0.0\"\nsource = \"sparse+"+f.URL+"/crates/\"\n")

		f.runCache(1, "warm", "Stored 3 of 6 versions: 4 files fetched, 0 there already", "npm:evil@1.0.0", "MAL-1", "npm:fresh@1.0.0", "npm:typo", recentWheel, "pypi:loose")
		if secondRun := runCacheJSON[check.WarmResult](f, 1, "warm"); secondRun.Fetched != 0 || secondRun.Present != 4 || len(secondRun.NotAllowed) != 3 {
			t.Errorf("the second run reported %+v, expected 0 fetched, 4 present and 3 not allowed", secondRun)
		}
		for _, upstream := range f.upstreams {
			for _, request := range upstream.GetRequests() {
				if regexp.MustCompile(`evil-1|fresh-1|win_amd64`).MatchString(request.Path) {
					t.Errorf("%s was fetched", request.Path)
				}
			}
		}
		if events := must(f.NewAPIClient(mirrortest.AdminToken).ListEvents(t.Context(), api.EventFilter{Kinds: []api.EventKind{api.EventDownload, api.EventRefusal}})); len(events) > 0 || f.GetMetric("offing_downloads_total") > 0 {
			t.Errorf("warming was recorded as a download: %+v", events)
		}

		if f.Stop(); f.options.CacheDir != "" {
			panicOnError(os.RemoveAll(f.options.CacheDir))
		}
		f.failUpstreams()
		link := f.getPythonLinks("tool")[wheel]
		for _, path := range []string{"/npm/lib", getTarballPath("lib", "1.0.0"), link, link + ".metadata", "/crates/config.json", "/crates/pa/rt/part", "/crates/files/part/1.0.0/download"} {
			f.assertStatus(http.StatusOK, path)
		}
		f.assertStatus(http.StatusForbidden, getTarballPath("fresh", "1.0.0"))
	})
}

func TestWarm_NPMInstallsAcrossAirGap(t *testing.T) {
	f := newFixture(t, false)
	f.publishPackages(f.old, 10, "lib")
	f.writeLockfile("lib")
	f.sh.WriteFile("package.json", `{"dependencies": {"lib": "1.0.0"}}`)
	f.runCache(0, "warm package-lock.json")
	airGappedStore, advisories := t.TempDir(), t.TempDir()
	f.Stop()
	for _, prefix := range []string{"packages", "blobs"} {
		panicOnError(os.CopyFS(filepath.Join(airGappedStore, prefix), os.DirFS(filepath.Join(f.Storage, prefix))))
	}
	panicOnError(f.OSV.WriteDir(advisories))
	for _, upstream := range f.upstreams {
		upstream.Close()
	}
	f.Clock.Advance(30 * day)
	f.Start(fmt.Sprintf("storage = '%s'\n[osv]\nsource = '%s'", airGappedStore, advisories))
	f.sh.MustRun("npm", "ci", "--no-audit", "--registry", f.URL+"/npm/")
	f.sh.ReadFile("node_modules/lib/package.json")
}

func TestWarm_BypassesMemoryCacheAndReportsFailures(t *testing.T) {
	f := newFixture(t, false)
	f.publishPackages(f.old, 10, "lib")
	f.writeLockfile("lib")
	f.assertStatus(http.StatusOK, "/npm/lib")
	f.assertStatus(http.StatusOK, getTarballPath("lib", "1.0.0"))
	f.runCache(0, "warm", "0 files fetched")
	panicOnError(os.Remove(filepath.Join(f.Storage, f.getBlobKey("lib"))))
	panicOnError(os.Remove(findFile(t, f.Storage, "packages/npm/_lib/*.index")))

	clearFault := f.upstreams[0].InjectFault("/lib/-/", fake.CorruptBody)
	f.runCache(2, "warm", "Failed", "Stored 0 of 1")
	clearFault()
	f.runCache(0, "warm", "1 file fetched")
	findFile(t, f.Storage, f.getBlobKey("lib"))
	findFile(t, f.Storage, "packages/npm/_lib/*.index")

	for _, tag := range []string{"py3-none-any", "cp313-cp313-linux_x86_64", "cp313-cp313-win_amd64"} {
		f.pypi.PublishFile(fakepypi.File{Project: "tool", Version: "1.0", Published: f.old, Tag: tag, NoMetadata: true})
	}
	f.sh.WriteFile("requirements.txt", "tool==1.0\n")
	f.runCache(0, "warm requirements.txt --wheels x86_64", "2 files fetched")
	f.runCache(2, "warm absent.lock", "absent.lock")
	f.runCache(2, "warm "+t.TempDir(), "no lockfile")
}

func TestVerify_RepairsWhileServing(t *testing.T) {
	runOnBothBackends(t, func(t *testing.T, f *fixture) {
		f.publishPackages(f.old, 200<<10, "one", "two", "steady")
		f.writeLockfile("one", "two", "steady")
		f.runCache(0, "warm")
		f.Restart()
		f.runCache(0, "verify", "0 repaired, 0 dropped, 0 left damaged")

		objects := f.openBucket()
		corruptKeys := []string{f.getBlobKey("one"), f.listKeys(objects, "packages/npm/_one/")[0], f.listKeys(objects, "packages/npm/_one/")[1]}
		for _, key := range corruptKeys {
			panicOnError(storage.WriteAll(t.Context(), objects, key, []byte("damage")))
		}
		expected := slices.Repeat([]maintenance.RepairResult{maintenance.Dropped}, 3)
		if f.options.CacheDir != "" {
			corruptFile(findFile(t, f.options.CacheDir, "*/"+f.getBlobKey("two")))
			corruptFile(findFile(t, f.options.CacheDir, "*/packages/npm/_two/*.table"))
			expected = slices.Repeat([]maintenance.RepairResult{maintenance.Repaired}, 5)
		}
		f.runWhileServing([]string{"steady"}, func() {
			var actual []maintenance.RepairResult
			for _, object := range runCacheJSON[maintenance.VerifyResult](f, 0, "verify").CorruptObjects {
				actual = append(actual, object.Result)
			}
			if !slices.Equal(actual, expected) {
				t.Errorf("repair results are %v, expected %v", actual, expected)
			}
			f.runCache(0, "verify", "0 repaired, 0 dropped, 0 left damaged")
		})
		f.runWhileServing([]string{"one", "two"}, func() { f.assertStatus(http.StatusOK, "/npm/one") })
	})
}

func TestGC_KeepsFilesCoveredByExceptions(t *testing.T) {
	runOnBothBackends(t, func(t *testing.T, f *fixture) {
		f.publishPackages(f.old, 200<<10, "idle", "busy")
		f.npm.PublishReleases(fakenpm.Release{Name: "bare", Version: "1.0.0", Published: f.recent, NoDigest: true}, fakenpm.Release{Name: "undated", Version: "1.0.0"})
		wheel, _ := f.pypi.PublishFile(fakepypi.File{Project: "fix", Version: "1.0", Published: f.recent})
		admin := f.NewAPIClient(mirrortest.AdminToken)
		for _, excepted := range []string{"npm:bare@1.0.0", "pypi:fix@1.0"} {
			must(admin.CreateException(t.Context(), api.NewException{Package: excepted, Reason: "needed"}))
		}
		f.writeLockfile("idle", "busy", "bare", "undated")
		f.sh.WriteFile("requirements.txt", "fix==1.0\n")
		f.runCache(1, "warm", "Stored 4 of 5")
		// Unlike explain, check does not store a held version in order to inspect it.
		getHeldUntil := func() time.Time {
			return must(admin.CheckVersions(t.Context(), []registry.Spec{newSpec("npm", "undated", "1.0.0")}))[0].Until
		}
		until := getHeldUntil()
		f.Restart()

		objects := f.openBucket()
		before := f.listKeys(objects, "blobs/", "changes/", "packages/")
		f.runCache(0, "gc --unused-for 1d", "Deleted 0 files")
		f.runCache(0, "gc --max-size 1GiB", "Deleted 0 files")
		f.runCache(0, "gc --max-size 300KiB --dry-run", "Would delete 1 file,")
		f.runCache(0, "gc --max-size 1B --dry-run", "Would delete 2 files", "Kept for exceptions: 3 files", "still exceeds")
		if after := f.listKeys(objects, "blobs/", "changes/", "packages/"); !slices.Equal(before, after) {
			t.Fatalf("a dry run changed the keys from %v to %v", before, after)
		}
		f.runWhileServing([]string{"busy"}, func() {
			if actual := runCacheJSON[maintenance.GCResult](f, 0, "gc --max-size 1B"); len(actual.Deleted) != 2 || actual.KeptForExceptions != 3 || actual.Fits {
				t.Errorf("gc reported %+v, expected 2 deleted, 3 kept and a store above the limit", actual)
			}
		})
		if slices.Contains(f.listKeys(objects, "blobs/"), f.getBlobKey("idle")) {
			t.Error("the unused blob was not deleted")
		}

		f.Clock.Advance(time.Hour)
		f.failUpstreams()
		link := f.getPythonLinks("fix")[wheel]
		for _, path := range []string{"/npm/idle", getTarballPath("bare", "1.0.0"), link, link + ".metadata"} {
			f.assertStatus(http.StatusOK, path)
		}
		if after := getHeldUntil(); until.IsZero() || !after.Equal(until) {
			t.Errorf("gc changed the end of the hold from %v to %v", until, after)
		}
	})
}

func TestCollectGarbage_OrdersByLastUse(t *testing.T) {
	dir, ctx := t.TempDir(), t.Context()
	store := must(storage.Open(ctx, storage.Options{Location: dir}))
	defer store.Close(ctx)
	now := time.Date(2026, 6, 30, 9, 0, 0, 0, time.UTC)
	names := map[digest.Digest]string{}
	for name, times := range map[string]struct {
		stored time.Duration
		used   string
	}{"a": {50 * day, ""}, "b": {90 * day, "2026-06-10"}, "c": {25 * time.Hour, ""}, "d": {80 * day, "2026-06-29"}} {
		upload := must(store.Blobs.CreateUpload(""))
		must(upload.Write([]byte(strings.Repeat(name, 100))))
		digest := must(upload.Commit())
		panicOnError(upload.Close())
		names[digest] = name
		panicOnError(os.Chtimes(findFile(t, dir, "blobs/*/*/"+digest.GetHex()), now, now.Add(-times.stored)))
		if times.used != "" {
			panicOnError(storage.WriteAll(ctx, store.Objects, "used/"+times.used+"/A", []byte(digest+"\n")))
		}
	}
	for opts, expected := range map[maintenance.GCOptions]string{
		{UnusedFor: 60 * day}: "", {UnusedFor: 30 * day}: "a", {UnusedFor: day}: "ab", {UnusedFor: 10 * time.Hour}: "abc",
		{MaxSize: 400}: "", {MaxSize: 399}: "a", {MaxSize: 100}: "abc", {MaxSize: 300, UnusedFor: 7 * day}: "ab",
	} {
		opts.Now, opts.DryRun = now, true
		actual := ""
		for _, file := range must(maintenance.CollectGarbage(ctx, store, objectFormats, opts)).Deleted {
			actual += names[file.Digest]
		}
		if actual != expected {
			t.Errorf("%+v deleted %q, expected %q", opts, actual, expected)
		}
	}
}

func TestCacheCommand_InvalidUsage(t *testing.T) {
	f := &fixture{t: t, sh: mirrortest.NewShell(t)}
	f.runCache(2, "verify --storage typo", "there is no store")
	f.runCache(2, "gc --storage typo --max-size 1GB", "there is no store")
	f.runCache(2, "gc", "--max-size", "--unused-for")
	f.runCache(2, "gc --unused-for 30", "unit")
	if _, err := os.Stat(f.sh.ResolvePath("typo")); err == nil {
		t.Error("a store was created at the mistyped path")
	}
	if f.sh.WriteFile("theirs/format", "1\n"); os.Chown(f.sh.ResolvePath("theirs/format"), os.Getuid()+1, -1) == nil {
		f.runCache(2, "verify --storage theirs", "belongs to another user")
	}
}
