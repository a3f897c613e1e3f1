package osv

import (
	"context"
	"fmt"
	"net/http"
	"net/http/httptest"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"offing/internal/lib/httpx"
	"offing/internal/testutil/osvtest"
	"offing/internal/testutil/wait"
	"offing/storage"
)

func (fx *fixture) assertFailureKinds(expected ...string) {
	fx.Helper()
	var actual []string
	for _, f := range fx.failures.ListActive() {
		actual = append(actual, f.Kind)
	}
	if !slices.Equal(actual, expected) {
		fx.Fatalf("the active failures are %v, expected the kinds %v", fx.failures.ListActive(), expected)
	}
}

// addFillerRecords adds the records FILLER-0 to FILLER-<count-1>, in ascending order of modification time.
func (fx *fixture) addFillerRecords(count int) {
	for i := range count {
		fx.export.AddRecords(osvtest.NewMalware(fmt.Sprint("FILLER-", i), "npm", fmt.Sprint("filler-", i)))
	}
}

func TestSync_ShrunkenExportKeepsKnownRecords(t *testing.T) {
	old := osvtest.NewMalware("MAL-1", "npm", "one", "0.0.1")
	old.Modified = time.Date(2020, 1, 1, 0, 0, 0, 0, time.UTC)
	for name, shrinkExport := range map[string]func(*fixture){
		"empty export":             func(fx *fixture) { fx.export.SetFault(osvtest.Empty) },
		"empty archive, full list": func(fx *fixture) { fx.overrideResponse(archiveName, 200, buildZip(t, nil)) },
		"old archive, failing list": func(fx *fixture) {
			fx.overrideResponse(listName, 500, nil)
			fx.overrideResponse(archiveName, 200, buildZip(t, map[string][]byte{"MAL-1.json": marshalRecord(old)}))
		},
		"newest record missing": func(fx *fixture) { fx.export.RemoveRecord("FILLER-19") },
		"many deletions": func(fx *fixture) {
			for _, id := range []string{"MAL-1", "FILLER-0", "FILLER-1"} {
				fx.export.RemoveRecord(id)
			}
		},
	} {
		t.Run(name, func(t *testing.T) {
			fx := newFixture(t)
			fx.addFillerRecords(20)
			f := fx.newLoadedFeed()
			shrinkExport(fx)
			// The second feed is a restart.
			for _, f := range []*Feed{f, f, New(fx.buildOptions())} {
				assertNoError(t, f.Reload(t.Context()))
				if fx.assertSyncFails(f, "of the 21 known advisories"); fx.assertFlagged(f, "one").Len() != 21 {
					t.Fatal("a record was removed")
				}
				fx.assertFailureKinds(FailureShrunk)
			}
			fx.overrides.Clear()
			fx.export.SetFault(osvtest.Healthy)
			fx.addFillerRecords(20)
			fx.assertSyncSucceeds(f)
			fx.assertFailureKinds()
		})
	}
}

func TestSync_EmptyArchiveFromOSVLeavesNewStoreUnloaded(t *testing.T) {
	fx := newFixture(t)
	options := fx.buildOptions()
	options.Source = ""
	options.Client = &http.Client{Transport: httpx.RoundTripperFunc(func(r *http.Request) (*http.Response, error) {
		recorder := httptest.NewRecorder()
		fx.export.ServeHTTP(recorder, httptest.NewRequest(r.Method, strings.TrimPrefix(r.URL.String(), DefaultSource), nil))
		return recorder.Result(), nil
	})}
	f := New(options)
	fx.export.SetFault(osvtest.Empty)
	fx.assertSyncFails(f, "has no records")
	if _, _, err := f.GetIndex("npm"); err == nil {
		t.Fatal("GetIndex succeeded with an empty archive")
	}
	fx.export.SetFault(osvtest.Healthy)
	fx.assertSyncSucceeds(f)
	fx.assertFlagged(f, "one")
}

func TestSync_CursorWithoutRevisionDetectsEmptyArchive(t *testing.T) {
	fx := newFixture(t)
	f := fx.newLoadedFeed()
	cursor := &f.syncers[0].current.Load().Cursor
	cursor.Revision, cursor.ArchiveNewest = 0, 0
	fx.overrideResponse(archiveName, 200, buildZip(t, nil))
	fx.assertSyncFails(f, "lacks 1")
}

func TestSync_ShrunkenExportStillAddsAndWithdraws(t *testing.T) {
	fx := newFixture(t)
	fx.addFillerRecords(2)
	f := fx.newLoadedFeed()
	fx.export.RemoveRecord("FILLER-0")
	fx.export.RemoveRecord("FILLER-1")
	fx.assertSyncFails(f, "lacks 2")
	fx.export.AddRecords(osvtest.NewMalware("MAL-2", "npm", "two"))
	fx.export.WithdrawRecord("MAL-1")
	fx.assertSyncFails(f, "lacks 2")
	fx.assertFlagged(f, "two")
}

func TestSync_LaggingArchiveIsNotShrunken(t *testing.T) {
	fx := newFixture(t)
	archive := fx.getArchive()
	f := fx.newLoadedFeed()
	fx.overrideResponse(archiveName, 200, archive)
	fx.addFillerRecords(5)
	fx.assertSyncSucceeds(f)
	for range 2 {
		fx.elapsed.Add(int64(fullReloadInterval))
		if fx.assertSyncSucceeds(f); fx.assertFlagged(f, "one").Len() != 6 {
			t.Fatal("a record was removed")
		}
		fx.overrideResponse(listName, 500, nil)
	}
}

func (fx *fixture) getArchive() []byte {
	recorder := httptest.NewRecorder()
	fx.export.ServeHTTP(recorder, httptest.NewRequest(http.MethodGet, "/npm/"+archiveName, nil))
	return recorder.Body.Bytes()
}

func TestSync_DeletionsAreLimitedPerDay(t *testing.T) {
	fx := newFixture(t)
	fx.addFillerRecords(8)
	a, b := fx.newLoadedFeed(), fx.newLoadedFeed()
	fx.export.RemoveRecord("MAL-1")
	fx.assertSyncSucceeds(a)
	assertNoError(t, b.Reload(t.Context()))
	fx.assertFlagged(a, "")
	fx.assertFlagged(b, "")
	fx.export.RemoveRecord("FILLER-0")
	fx.assertSyncFails(b, "lacks 1 of the 8")
	fx.elapsed.Add(int64(deletionWindow))
	if fx.assertSyncSucceeds(b); fx.assertFlagged(b, "").Len() != 7 {
		t.Error("the deletion was not applied on the next day")
	}
}

func TestAcceptExport_RemovesOnlyWhatWasReported(t *testing.T) {
	fx := newFixture(t)
	fx.addFillerRecords(8)
	a, b := fx.newLoadedFeed(), fx.newLoadedFeed()
	assertNoError(t, a.Reload(t.Context()))
	fx.export.RemoveRecord("MAL-1")
	fx.export.RemoveRecord("FILLER-7")
	fx.assertSyncFails(a, "lacks 2")
	reported := a.GetShrunkError("npm")
	fx.export.SetFault(osvtest.Empty)
	if err := a.AcceptExport(t.Context(), "npm", reported); err == nil {
		t.Fatal("accepted an export that lacks more records than were reported")
	}
	fx.assertFlagged(a, "one")
	fx.export.SetFault(osvtest.Healthy)
	assertNoError(t, a.AcceptExport(t.Context(), "npm", reported))
	for _, f := range []*Feed{a, b, New(fx.buildOptions())} {
		fx.assertSyncSucceeds(f)
		fx.assertFlagged(f, "")
	}
	fx.assertFailureKinds()
}

// unlistableStore fails every List call while isDown is true.
type unlistableStore struct {
	storage.Bucket
	isDown bool
}

func (s *unlistableStore) List(ctx context.Context, prefix string) ([]storage.Object, error) {
	if s.isDown {
		return nil, storage.ErrUnavailable
	}
	return s.Bucket.List(ctx, prefix)
}

func TestReload_ReplicaWithEmptyExportRemovesNothing(t *testing.T) {
	fx := newFixture(t)
	a := fx.newLoadedFeed()
	fx.export.SetFault(osvtest.Empty)
	options, store := fx.buildOptions(), &unlistableStore{Bucket: fx.store, isDown: true}
	options.Store = store
	b := New(options)
	fx.assertSyncSucceeds(b)
	fx.assertFailureKinds("advisories_expired")
	store.isDown = false
	for _, f := range []*Feed{b, a, New(fx.buildOptions())} {
		assertNoError(t, f.Reload(t.Context()))
		fx.assertFlagged(f, "one")
	}
	fx.assertSyncFails(b, "lacks 1")
}

func TestSync_ClockStepBackKeepsStoredRecords(t *testing.T) {
	fx := newFixture(t)
	fx.newLoadedFeed()
	fx.elapsed.Store(int64(-1000 * time.Hour))
	fx.export.SetFault(osvtest.Empty)
	f := New(fx.buildOptions())
	fx.assertSyncFails(f, "lacks 1")
	fx.export.SetFault(osvtest.Healthy)
	fx.assertSyncSucceeds(f)
}

func TestGetExportExpiry_UsesNewestPastRecordOfAnyEcosystem(t *testing.T) {
	const day = 24 * time.Hour
	fx := newFixture(t)
	newest, future := osvtest.NewMalware("MAL-2", "PyPI", "two"), osvtest.NewMalware("MAL-3", "npm", "three")
	newest.Modified, future.Modified = epoch.Add(-6*day), epoch.AddDate(50, 0, 0)
	fx.export.AddRecords(newest, future)
	options := fx.buildOptions()
	options.Ecosystems, options.MaxAge = testEcosystems, 7*day
	f := New(options)
	fx.assertSyncSucceeds(f)
	fx.assertFailureKinds()
	fx.elapsed.Add(int64(day))
	if fx.assertSyncSucceeds(f); !f.GetExportExpiry().Equal(epoch.Add(day)) {
		t.Errorf("the export expires at %v, expected %v", f.GetExportExpiry(), epoch.Add(day))
	}
	fx.assertFailureKinds("advisories_expired")
}

func startFeed(t *testing.T, f *Feed) {
	var wg sync.WaitGroup
	t.Cleanup(wg.Wait)
	wg.Go(func() { f.Run(t.Context()) })
}

func (fx *fixture) waitForRecordCount(f *Feed, expected int) {
	fx.Helper()
	wait.UntilTrue(fx, fmt.Sprintf("the index has %d records", expected), func() bool {
		index, _, _ := f.GetIndex("npm")
		return index.Len() == expected
	})
}

// stalledArchiveClient never completes a download of the archive.
type stalledArchiveClient struct{}

func (stalledArchiveClient) Do(r *http.Request) (*http.Response, error) {
	if r.Method == http.MethodGet && strings.HasSuffix(r.URL.Path, archiveName) {
		<-r.Context().Done()
	}
	return http.DefaultClient.Do(r)
}

func TestRun_AppliesChangeListBeforeAndDuringReload(t *testing.T) {
	fx := newFixture(t)
	fx.newLoadedFeed()
	fx.elapsed.Add(int64(fullReloadInterval))
	fx.export.AddRecords(osvtest.NewMalware("MAL-2", "npm", "two"))
	options := fx.buildOptions()
	options.Client, options.Refresh = stalledArchiveClient{}, 20*time.Millisecond
	f := New(options)
	assertNoError(t, f.Reload(t.Context()))
	startFeed(t, f)
	assertNoError(t, f.WaitForFirstSync(t.Context()))
	fx.assertFlagged(f, "one two")
	if _, synced, _ := f.GetIndex("npm"); !synced.Equal(fx.getTime()) {
		t.Errorf("the sync time is %v, expected %v", synced, fx.getTime())
	}
	fx.export.AddRecords(osvtest.NewMalware("MAL-3", "npm", "three"))
	fx.waitForRecordCount(f, 3)
}

func TestRun_FollowsOtherReplicaWithoutSyncing(t *testing.T) {
	t.Parallel()
	fx := newFixture(t)
	a, options := fx.newLoadedFeed(), fx.buildOptions()
	options.OnChange = nil
	b := New(options)
	startFeed(t, b)
	assertNoError(t, b.WaitForFirstSync(t.Context()))
	fx.export.AddRecords(osvtest.NewMalware("MAL-2", "npm", "two"))
	fx.assertSyncSucceeds(a)
	fx.waitForRecordCount(b, 2)
}
