package osv

import (
	"bytes"
	"context"
	"errors"
	"io"
	"log/slog"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"offing/internal/lib/failure"
	"offing/internal/testutil/osvtest"
	"offing/internal/testutil/wait"
	"offing/storage"
)

var epoch = time.Date(2030, 1, 1, 0, 0, 0, 0, time.UTC)

// fixture has a store, a fake clock, and an export in which MAL-1 affects the npm package "one".
type fixture struct {
	*testing.T
	export  *osvtest.Export
	source  string
	store   storage.Bucket
	elapsed atomic.Int64
	// overrides maps a request's path to a func(http.ResponseWriter).
	overrides sync.Map
	changed   []string
	failures  failure.Tracker
}

func newFixture(t *testing.T) *fixture {
	fx := &fixture{T: t, export: osvtest.NewExport()}
	fx.export.AddRecords(osvtest.NewMalware("MAL-1", "npm", "one"))
	server := httptest.NewServer(http.HandlerFunc(func(rw http.ResponseWriter, r *http.Request) {
		rw.Header().Set("Date", fx.getTime().UTC().Format(http.TimeFormat))
		if respond, ok := fx.overrides.Load(r.URL.Path); ok {
			respond.(func(http.ResponseWriter))(rw)
			return
		}
		fx.export.ServeHTTP(rw, r)
	}))
	t.Cleanup(server.Close)
	store, err := storage.Open(t.Context(), storage.Options{Location: t.TempDir()})
	assertNoError(t, err)
	fx.source, fx.store = server.URL, store.Objects
	return fx
}

func (fx *fixture) getTime() time.Time { return epoch.Add(time.Duration(fx.elapsed.Load())) }

func (fx *fixture) overrideResponse(name string, status int, body []byte) {
	fx.overrides.Store("/npm/"+name, func(rw http.ResponseWriter) {
		rw.WriteHeader(status)
		_, _ = rw.Write(body)
	})
}

func (fx *fixture) buildOptions() Options {
	return Options{Source: fx.source, Ecosystems: []Ecosystem{npm}, Store: fx.store, Now: fx.getTime, Failures: &fx.failures,
		OnChange: func(_ string, names []string) { fx.changed = append(fx.changed, names...) }}
}

func (fx *fixture) newLoadedFeed() *Feed {
	f := New(fx.buildOptions())
	fx.assertSyncSucceeds(f)
	return f
}

// assertSyncSucceeds advances the clock by a minute and expects a sync that advances the sync time.
func (fx *fixture) assertSyncSucceeds(f *Feed) {
	fx.Helper()
	fx.elapsed.Add(int64(time.Minute))
	assertNoError(fx, f.Sync(fx.Context()))
	if _, synced, err := f.GetIndex("npm"); err != nil || !synced.Equal(fx.getTime()) {
		fx.Fatalf("synced at %v, expected %v: %v", synced, fx.getTime(), err)
	}
}

// assertSyncFails advances the clock by a minute and expects a sync that fails with cause and keeps the sync time.
func (fx *fixture) assertSyncFails(f *Feed, cause string) {
	fx.Helper()
	fx.elapsed.Add(int64(time.Minute))
	_, before, _ := f.GetIndex("npm")
	if err := f.Sync(fx.Context()); err == nil || !strings.Contains(err.Error(), cause) {
		fx.Fatalf("Sync returned %v, expected an error that contains %q", err, cause)
	}
	if _, after, _ := f.GetIndex("npm"); !after.Equal(before) {
		fx.Fatalf("a failed sync moved the time from %v to %v", before, after)
	}
}

func (fx *fixture) assertFlagged(f *Feed, expected string) *Index {
	fx.Helper()
	index, _, err := f.GetIndex("npm")
	assertNoError(fx, err)
	actual := slices.DeleteFunc([]string{"one", "two", "three"}, func(name string) bool { return index.GetRecords(name).MatchVersion("1.0.0") == nil })
	if strings.Join(actual, " ") != expected {
		fx.Fatalf("flagged %q, expected %q", actual, expected)
	}
	return index
}

func (fx *fixture) hasDownloadedArchive() bool {
	return slices.Contains(fx.export.DrainRequests(), "GET /npm/all.zip")
}

func TestSync_AppliesChangeList(t *testing.T) {
	fx := newFixture(t)
	f := fx.newLoadedFeed()
	first := fx.assertFlagged(f, "one")
	if !fx.hasDownloadedArchive() || fx.changed != nil {
		t.Fatalf("the first load skipped the archive or reported the changes %v", fx.changed)
	}
	if fx.assertSyncSucceeds(f); fx.assertFlagged(f, "one") != first {
		t.Error("the index was replaced although no record changed")
	}
	backdated := osvtest.NewMalware("MAL-2", "npm", "two")
	backdated.Modified = time.Date(2020, 1, 1, 0, 0, 0, 0, time.UTC) // Older than every synced record.
	fx.export.AddRecords(backdated)
	fx.assertSyncSucceeds(f)
	firstSeenAt := fx.getTime()
	fx.assertFlagged(f, "one two")
	fx.export.WithdrawRecord("MAL-1")
	fx.assertSyncSucceeds(f)
	second := fx.assertFlagged(f, "two")
	if fx.hasDownloadedArchive() || !slices.Equal(fx.changed, []string{"two", "one"}) {
		t.Errorf("downloaded the archive, or changed is %v", fx.changed)
	}

	fx.elapsed.Add(int64(fullReloadInterval))
	if fx.assertSyncSucceeds(f); !fx.hasDownloadedArchive() || fx.assertFlagged(f, "two") != second {
		t.Error("the daily reload did not happen, or replaced the index")
	}
	if since := fx.assertFlagged(fx.newLoadedFeed(), "two").GetRecords("two").MatchVersion("1.0.0")[0].Since; !since.Equal(firstSeenAt) || fx.hasDownloadedArchive() {
		t.Errorf("a restart downloaded, or since is %v, not %v", since, firstSeenAt)
	}
	if n := testing.AllocsPerRun(10, func() { _, _, _ = f.GetIndex("npm") }); n != 0 {
		t.Errorf("GetIndex made %v allocations, expected 0", n)
	}
}

func TestSync_FallsBackToArchive(t *testing.T) {
	for name, breakList := range map[string]func(*fixture){
		"no record files":      func(fx *fixture) { fx.overrideResponse("MAL-2.json", 404, nil) },
		"malformed record":     func(fx *fixture) { fx.overrideResponse("MAL-2.json", 200, []byte("<html>")) },
		"no list":              func(fx *fixture) { fx.overrideResponse(listName, 404, nil) },
		"failing list":         func(fx *fixture) { fx.overrideResponse(listName, 500, nil) },
		"stale list":           func(fx *fixture) { fx.overrideResponse(listName, 200, []byte("\ufeff2020-01-01T00:00:00Z,MAL-1\r\n")) },
		"path traversal in ID": func(fx *fixture) { fx.overrideResponse(listName, 200, []byte("2029-01-01T00:00:00Z,../PyPI/X\n")) },
	} {
		t.Run(name, func(t *testing.T) {
			fx := newFixture(t)
			f := fx.newLoadedFeed()
			fx.export.AddRecords(osvtest.NewMalware("MAL-2", "npm", "two"))
			breakList(fx)
			fx.assertSyncSucceeds(f)
			fx.assertFlagged(f, "one two")
			if requests := strings.Join(fx.export.DrainRequests(), " "); strings.Contains(requests, "PyPI") {
				t.Error(requests)
			}
		})
	}
}

func TestSync_FailureKeepsIndexAndSyncTime(t *testing.T) {
	for fault, cause := range map[osvtest.Fault]string{osvtest.Down: "503", osvtest.Corrupt: "CRC32C", osvtest.Truncated: "truncated"} {
		fx := newFixture(t)
		f := fx.newLoadedFeed()
		original := fx.assertFlagged(f, "one")
		fx.export.WithdrawRecord("MAL-1")
		fx.export.SetFault(fault)
		if fx.assertSyncFails(f, cause); fx.assertFlagged(f, "one") != original {
			t.Errorf("%s: the index was replaced", cause)
		}
		fx.export.SetFault(osvtest.Healthy)
		fx.assertSyncSucceeds(f)
		fx.assertFlagged(f, "")
	}
}

func TestSync_UnreadableRecordDoesNotBlockOthers(t *testing.T) {
	fx := newFixture(t)
	f := fx.newLoadedFeed()
	fx.overrideResponse(listName, 404, nil)
	fx.overrideResponse(archiveName, 200, buildZip(t, map[string][]byte{
		"MAL-1.json": []byte(`{"id":"MAL-1","affec`),
		"MAL-2.json": marshalRecord(osvtest.NewMalware("MAL-2", "npm", "two")),
	}))
	fx.assertSyncFails(f, `"MAL-1"`)
	fx.assertSyncFails(f, `"MAL-1"`)
	fx.assertFlagged(f, "one two")

	options := fx.buildOptions()
	options.Store = nil
	restarted := New(options)
	fx.assertSyncFails(restarted, `"MAL-1"`)
	if _, _, err := restarted.GetIndex("npm"); !errors.Is(err, errUnreadable) {
		t.Errorf("GetIndex returned %v after an incomplete first load, expected errUnreadable", err)
	}
	fx.overrides.Clear()
	fx.assertSyncSucceeds(f)
	fx.assertFlagged(f, "one")
}

func TestSync_FailsIfListedRecordIsUnavailable(t *testing.T) {
	fx := newFixture(t)
	f := fx.newLoadedFeed()
	fx.overrideResponse(listName, 200, []byte("2100-01-01T00:00:00Z,MAL-2\n"))
	fx.assertSyncFails(f, "MAL-2")
	fx.overrideResponse("MAL-2.json", 500, nil)
	fx.assertSyncFails(f, "500")
	fx.overrideResponse("MAL-2.json", 200, marshalRecord(osvtest.NewMalware("MAL-2", "npm", "two")))
	fx.assertSyncSucceeds(f)
	fx.assertFlagged(f, "one two")
}

func TestSync_DirectorySource(t *testing.T) {
	fx := newFixture(t)
	fx.source = t.TempDir()
	assertNoError(t, fx.export.WriteDir(fx.source))
	assertNoError(t, os.RemoveAll(filepath.Join(fx.source, "PyPI")))
	var log bytes.Buffer
	var done, total int64
	options := fx.buildOptions()
	options.Ecosystems, options.Log = testEcosystems, slog.New(slog.NewTextHandler(&log, nil))
	options.Now = func() time.Time { return time.Now().AddDate(1, 0, 0) }
	options.Store = nil
	options.Progress = func(ecosystem string, d, n int64) {
		if ecosystem == "npm" {
			done, total = d, n
		}
	}
	f := New(options)
	if _, _, err := f.GetIndex("npm"); !strings.Contains(err.Error(), "still loading") {
		t.Error(err)
	}
	for range 2 {
		if f.Sync(t.Context()) == nil {
			t.Error("no error for the missing ecosystem")
		}
	}
	fx.assertFlagged(f, "one")
	if _, _, err := f.GetIndex("PyPI"); !strings.Contains(err.Error(), "no PyPI advisories") || !strings.Contains(err.Error(), "--osv off") {
		t.Error(err)
	}
	if index, _, err := f.GetIndex("crates.io"); err != nil || index == nil || index.Len() != 0 {
		t.Errorf("GetIndex returned %v for an empty export, expected an empty index", err)
	}
	if strings.Count(log.String(), "has no records") != 1 || done != total || total == 0 {
		t.Errorf("progress %d of %d, log:\n%s", done, total, &log)
	}

	f = fx.newLoadedFeed()
	replaced := buildZip(t, map[string][]byte{"MAL-2.json": marshalRecord(osvtest.NewMalware("MAL-2", "npm", "two"))})
	assertNoError(t, os.WriteFile(filepath.Join(fx.source, "npm", archiveName), replaced, 0o600))
	for range 2 {
		fx.assertSyncFails(f, "is older than an earlier one")
		fx.assertFlagged(f, "one two")
	}
}

func TestReload_LoadsOtherReplicasIndex(t *testing.T) {
	fx := newFixture(t)
	a, b := fx.newLoadedFeed(), fx.newLoadedFeed()
	fx.export.AddRecords(osvtest.NewMalware("MAL-2", "npm", "two"))
	for range 6 {
		fx.assertSyncSucceeds(a)
	}
	fx.export.SetFault(osvtest.Down)
	for _, f := range []*Feed{b, New(fx.buildOptions())} {
		assertNoError(t, f.Reload(t.Context()))
		fx.assertFlagged(f, "one two")
		if _, synced, _ := f.GetIndex("npm"); !synced.Equal(fx.getTime()) {
			t.Errorf("Reload set the sync time to %v, expected %v", synced, fx.getTime())
		}
	}
	objects, err := fx.store.List(t.Context(), "osv/")
	assertNoError(t, err)
	if len(objects) != retainedCheckpoints+1 || !slices.Equal(fx.changed, []string{"two", "two"}) {
		t.Errorf("changed %v, stored %v", fx.changed, objects)
	}
}

// slowStore calls before once, ahead of the first Put.
type slowStore struct {
	storage.Bucket
	once   sync.Once
	before func()
}

func (s *slowStore) Put(ctx context.Context, key string, body io.ReadSeeker) error {
	s.once.Do(s.before)
	return s.Bucket.Put(ctx, key, body)
}

func TestSync_SlowReplicaDoesNotRevertIndex(t *testing.T) {
	fx := newFixture(t)
	fast := fx.newLoadedFeed()
	options := fx.buildOptions()
	options.Store = &slowStore{Bucket: fx.store, before: func() {
		fx.export.AddRecords(osvtest.NewMalware("MAL-2", "npm", "two"))
		fx.assertSyncSucceeds(fast)
	}}
	slow := New(options)
	fx.elapsed.Add(1)
	assertNoError(t, slow.Sync(t.Context()))
	if _, synced, _ := slow.GetIndex("npm"); !synced.Before(fx.getTime()) {
		t.Error("a stale index has the current sync time")
	}
	for _, f := range []*Feed{fast, slow, New(fx.buildOptions())} {
		assertNoError(t, f.Reload(t.Context()))
		fx.assertFlagged(f, "one two")
	}
}

func TestSync_RebuildsCorruptStore(t *testing.T) {
	for _, kind := range []string{indexPrefix, checkpointPrefix} {
		fx := newFixture(t)
		fx.newLoadedFeed()
		objects, err := fx.store.List(t.Context(), "osv/")
		assertNoError(t, err)
		key := objects[slices.IndexFunc(objects, func(o storage.Object) bool { return strings.Contains(o.Key, kind) })].Key
		data, err := storage.ReadAll(t.Context(), fx.store, key)
		assertNoError(t, err)
		data[len(data)-8] ^= 1
		assertNoError(t, storage.WriteAll(t.Context(), fx.store, key, data))

		f := New(fx.buildOptions())
		assertNoError(t, f.Reload(t.Context()))
		if _, _, err := f.GetIndex("npm"); err == nil {
			t.Errorf("loaded the corrupt object %s", key)
		}
		fx.assertSyncSucceeds(f)
		f = New(fx.buildOptions())
		assertNoError(t, f.Reload(t.Context()))
		fx.assertFlagged(f, "one")
	}
}

func TestSync_DiscardsFutureSyncTime(t *testing.T) {
	fx := newFixture(t)
	fx.elapsed.Store(int64(1000 * time.Hour))
	f := fx.newLoadedFeed()
	fx.elapsed.Store(0)
	fx.assertSyncSucceeds(f)
	fx.newLoadedFeed()
}

func TestRun_RecoversAndSyncsPeriodically(t *testing.T) {
	fx := newFixture(t)
	fx.export.SetFault(osvtest.Down)
	options := fx.buildOptions()
	options.Refresh, options.OnChange = 10*time.Millisecond, nil
	f := New(options)
	ctx, cancel := context.WithCancel(t.Context())
	var wg sync.WaitGroup
	defer wg.Wait()
	defer cancel()
	wg.Go(func() { f.Run(ctx) })
	hasOneRecord := func() bool {
		index, _, _ := f.GetIndex("npm")
		return index.Len() == 1
	}
	wait.UntilTrue(t, "the sync fails", func() bool {
		_, _, err := f.GetIndex("npm")
		return strings.Contains(err.Error(), "503")
	})
	fx.export.SetFault(osvtest.Healthy)
	wait.UntilTrue(t, "the index has one record", hasOneRecord)
	fx.export.AddRecords(osvtest.NewMalware("MAL-2", "npm", "two"))
	assertNoError(t, f.Reload(ctx))
	assertNoError(t, f.Sync(ctx))
	fx.assertFlagged(f, "one two")
	fx.export.WithdrawRecord("MAL-1")
	wait.UntilTrue(t, "the index has one record", hasOneRecord)
}

func TestSync_LocalClockAhead(t *testing.T) {
	fx := newFixture(t)
	options := fx.buildOptions()
	options.Now = func() time.Time { return fx.getTime().AddDate(0, 1, 0) }
	f := New(options)
	assertNoError(t, f.Sync(t.Context()))
	if _, synced, err := f.GetIndex("npm"); err != nil || !synced.Equal(fx.getTime()) {
		t.Errorf("synced at %v (%v), when the source's time is %v", synced, err, fx.getTime())
	}
}

// clockSteppingClient calls step before each request.
type clockSteppingClient struct {
	httpDoer
	step func()
}

func (s clockSteppingClient) Do(r *http.Request) (*http.Response, error) {
	s.step()
	return s.httpDoer.Do(r)
}

func TestSync_LocalClockStepsDuringSync(t *testing.T) {
	for _, days := range [][2]int64{{0, 30}, {30, 0}} {
		fx := newFixture(t)
		var offsetDays atomic.Int64
		offsetDays.Store(days[0])
		options := fx.buildOptions()
		options.Now = func() time.Time { return fx.getTime().AddDate(0, 0, int(offsetDays.Load())) }
		options.Client = clockSteppingClient{http.DefaultClient, func() { offsetDays.Store(days[1]) }}
		f := New(options)
		assertNoError(t, f.Sync(t.Context()))
		if _, synced, err := f.GetIndex("npm"); err != nil || !synced.Equal(fx.getTime()) {
			t.Errorf("ahead by %v days: synced at %v (%v), when the source's time is %v", days, synced, err, fx.getTime())
		}
	}
}
