package audit

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"offing/internal/api"
	"offing/internal/lib/failure"
	"offing/registry"
	"offing/registry/policy"
	"offing/storage"
	"offing/storage/retention"
)

func (m *memoryBucket) setUnavailable(isUnavailable bool) {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.isUnavailable = isUnavailable
}

// startLog runs a Log on the real clock. kill stops it without closing it, and releases its lock as an exit does.
func (f *fixture) startLog(t *testing.T, opts Options) (l *Log, kill func()) {
	l = f.openLog(opts)
	l.opts.Now, l.storedThrough = time.Now, time.Now()
	l.StartWriter(ctx)
	runCtx, cancel := context.WithCancel(t.Context())
	go l.Run(runCtx)
	t.Cleanup(synctest.Wait)
	return l, func() {
		synctest.Wait()
		l.mu.Lock()
		l.pending = nil
		l.mu.Unlock()
		cancel()
		synctest.Wait()
		if l.spool.lock != nil {
			mustSucceed(l.spool.lock.Close())
		}
	}
}

func (f *fixture) storeDownloads(l *Log, versions ...string) (keys []string) {
	for _, version := range versions {
		l.RecordDelivery(newRequest("alpha", ""), newDelivery("lib", version))
		backlog := l.sealPending()
		keys = append(keys, backlog[len(backlog)-1].getKey())
		mustSucceed(l.Flush(ctx))
		f.now = f.now.Add(time.Minute)
	}
	return keys
}

// assertExposure checks the downloaded versions of npm:lib and the causes of the gaps, such as "1.0.0 crash".
func assertExposure(t *testing.T, l *Log, expected string) exposure {
	t.Helper()
	found := findExposure(l.ViewAll(), "npm:lib")
	var words []string
	for _, f := range found.Fetches {
		words = append(words, f.Version)
	}
	for _, g := range found.Gaps {
		words = append(words, string(g.Cause))
	}
	if actual := strings.Join(words, " "); actual != expected {
		t.Fatalf("exposure = %q, expected %q", actual, expected)
	}
	return found
}

func assertFailures(t *testing.T, failures *failure.Tracker, expected ...string) {
	t.Helper()
	var kinds []string
	for _, f := range failures.ListActive() {
		kinds = append(kinds, f.Kind)
	}
	if !slices.Equal(kinds, expected) {
		t.Errorf("failures = %q, expected %q", kinds, expected)
	}
}

func TestLog_RecoversSpoolAfterKill(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		f, opts := newFixture(), Options{SpoolDirectory: t.TempDir(), Failures: &failure.Tracker{}}
		first, kill := f.startLog(t, opts)
		f.setUnavailable(true)
		first.RecordDelivery(newRequest("alpha", ""), newDelivery("lib", "1.0.0"))
		time.Sleep(time.Second + time.Millisecond)
		sibling, killSibling := f.startLog(t, opts)
		assertExposure(t, sibling, "unconfirmed") // It must not take the spool of a running process.
		first.RecordDelivery(newRequest("alpha", ""), newDelivery("lib", "2.0.0"))
		lostAt := time.Now()
		kill()

		// The process that recovers the spool is killed too, before the store returns.
		time.Sleep(compactionInterval + time.Second)
		assertExposure(t, sibling, "1.0.0 crash")
		killSibling()
		f.setUnavailable(false)
		last, _ := f.startLog(t, opts)
		time.Sleep(time.Second)
		mustSucceed(last.Close(ctx))
		if g := assertExposure(t, f.openLog(Options{}), "1.0.0 crash").Gaps[0]; g.From.After(lostAt) || g.From.Before(lostAt.Add(-time.Second)) || g.To.Before(lostAt) {
			t.Errorf("gap = %+v, expected it to start just before %v", g, lostAt)
		}
		assertFailures(t, opts.Failures, failureGap)
	})
}

func TestClose_SpoolsDuringOutageWithoutGap(t *testing.T) {
	f, opts := newFixture(), Options{SpoolDirectory: t.TempDir()}
	for i, isUnavailable := range []bool{true, false} {
		l := f.openLog(opts)
		l.StartWriter(ctx)
		f.setUnavailable(isUnavailable)
		l.RecordDelivery(newRequest("alpha", ""), newDelivery("lib", fmt.Sprint(i, ".0.0")))
		if err := l.Close(ctx); errors.Is(err, storage.ErrUnavailable) != isUnavailable {
			t.Fatalf("Close returned %v", err)
		}
	}
	assertExposure(t, f.openLog(Options{}), "0.0.0 1.0.0")
	if entries := mustGet(os.ReadDir(opts.SpoolDirectory)); len(entries) > 0 {
		t.Errorf("the spool still has %v", entries)
	}
}

func TestLog_ReportsReplicaWhoseDiskIsLost(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		f, failures := newFixture(), &failure.Tracker{}
		reader, _ := f.startLog(t, Options{Failures: failures})
		_, kill := f.startLog(t, Options{})
		time.Sleep(time.Minute)
		assertExposure(t, reader, "")
		kill()
		time.Sleep(staleAge)
		assertExposure(t, reader, "unconfirmed")
		time.Sleep(2 * failureAge)
		assertFailures(t, failures, failureUnconfirmed)
		f.mu.Lock()
		for key := range f.modified {
			if key != heartbeatPrefix+reader.writerID {
				f.modified[key] = f.modified[key].Add(-abandonedAge)
			}
		}
		f.mu.Unlock()
		time.Sleep(2 * compactionInterval)
		assertExposure(t, reader, "crash")
		if page := mustGet(reader.ViewAll().SearchEvents(ctx, api.EventFilter{Since: time.Now().Add(abandonedAge)})); len(page.Gaps) > 0 {
			t.Errorf("gaps outside the time range: %+v", page.Gaps)
		}
	})
}

func TestLog_ReportsUnwritableSpoolOnlyDuringOutage(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		f, failures, file := newFixture(), &failure.Tracker{}, filepath.Join(t.TempDir(), "file")
		mustSucceed(os.WriteFile(file, nil, 0o600))
		l, _ := f.startLog(t, Options{SpoolDirectory: file, Failures: failures})
		for _, expected := range [][]string{nil, {failureSpool}, nil} {
			f.setUnavailable(expected != nil)
			l.RecordDelivery(newRequest("alpha", ""), newDelivery("lib", "1.0.0"))
			time.Sleep(2 * time.Second)
			assertFailures(t, failures, expected...)
		}
	})
}

// blockedBucket blocks each Put until its context ends.
type blockedBucket struct{ storage.Bucket }

func (blockedBucket) Put(ctx context.Context, _ string, _ io.ReadSeeker) error {
	<-ctx.Done()
	return storage.ErrUnavailable
}

func TestCommitEvents_DoesNotWaitForBacklog(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		directory := t.TempDir()
		l := Open(Options{Store: blockedBucket{newFixture()}, SpoolDirectory: directory})
		go func() { _ = l.CommitEvents(ctx, api.Event{Kind: api.EventCall}) }()
		time.Sleep(time.Second)
		commitCtx, cancel := context.WithTimeout(ctx, 2*commitDelay)
		defer cancel()
		mustSucceed(l.CommitEvents(commitCtx, api.Event{Kind: api.EventRule}))
		if files := mustGet(filepath.Glob(filepath.Join(directory, "*", "*"+keySuffix))); len(files) != 2 || commitCtx.Err() != nil {
			t.Errorf("spooled files = %q, context error = %v", files, commitCtx.Err())
		}
		time.Sleep(2 * commitTimeout)
	})
}

func TestLog_ContinuesPastTruncatedSegment(t *testing.T) {
	// The first length cuts the summary, and the second only the events.
	for _, getLength := range []func([]byte) int{func([]byte) int { return 20 }, func(data []byte) int { return len(data) - 5 }} {
		f, failures := newFixture(), &failure.Tracker{}
		key := f.storeDownloads(f.openLog(Options{}), "1.0.0", "2.0.0", "3.0.0", "4.0.0")[1]
		intact := f.objects[key]
		f.objects[key] = intact[:getLength(intact)]
		l := f.openLog(Options{Failures: failures})
		mustSucceed(l.compactSegmentsAt(ctx, time.Now().Add(time.Hour)))
		assertFailures(t, failures, failureDamaged)
		for _, page := range []api.EventPage{mustGet(l.ViewAll().SearchEvents(ctx, api.EventFilter{})), mustGet(l.ViewAll().FollowEvents(ctx, api.EventFilter{}, nil))} {
			if len(page.Events) != 3 || len(page.Gaps) != 1 || !strings.Contains(page.Gaps[0].Reason, key) {
				t.Errorf("page = %+v, expected three events and a gap that names %s", page, key)
			}
		}
		if getLength(intact) == 20 {
			assertExposure(t, l, "1.0.0 3.0.0 4.0.0 damaged")
		}

		f.objects[key] = intact
		mustSucceed(l.CompactSegments(ctx))
		assertFailures(t, failures)
		if assertExposure(t, l, "1.0.0 2.0.0 3.0.0 4.0.0"); l.GetRecoveryCount() != 1 {
			t.Errorf("the recovery count is %d, expected 1", l.GetRecoveryCount())
		}
	}
}

func TestCompactSegments_KeepsInputsOfDamagedMerge(t *testing.T) {
	f := newFixture()
	l := f.openLog(Options{})
	inputs := f.storeDownloads(l, "1.0.0", "2.0.0")
	mustSucceed(l.compactSegmentsAt(ctx, time.Now().Add(time.Hour)))
	merged := slices.DeleteFunc(mustGet(l.listSegments(ctx)), func(s segment) bool { return slices.Contains(inputs, s.getKey()) })[0].getKey()
	f.objects[merged] = nil
	mustSucceed(l.compactSegmentsAt(ctx, time.Now().Add(time.Hour)))
	delete(f.objects, merged)
	assertExposure(t, l, "1.0.0 2.0.0")
}

func TestLog_ReportsMissingSegment(t *testing.T) {
	f, failures := newFixture(), &failure.Tracker{}
	keys := f.storeDownloads(f.openLog(Options{}), "1.0.0", "2.0.0", "3.0.0")
	delete(f.objects, keys[1])
	f.modified[keys[2]] = start
	l := f.openLog(Options{Failures: failures})
	assertExposure(t, l, "1.0.0 3.0.0 missing")
	mustSucceed(l.CompactSegments(ctx))
	assertExposure(t, l, "1.0.0 3.0.0 missing")
	assertFailures(t, failures, failureGap)
}

func TestLog_MissingGapCoversEventFromBeforePreviousSeal(t *testing.T) {
	f := newFixture()
	writer, eventTime := f.openLog(Options{}), start.Add(-2*time.Millisecond)
	f.storeDownloads(writer, "1.0.0")
	f.now = eventTime
	delete(f.objects, f.storeDownloads(writer, "2.0.0", "3.0.0")[0])
	if g := assertExposure(t, f.openLog(Options{}), "1.0.0 3.0.0 missing").Gaps[0]; g.From.After(eventTime) {
		t.Errorf("gap = %+v, expected it to include %v", g, eventTime)
	}
}

func TestFollowEvents_DoesNotPassRewrittenSegmentAfterGap(t *testing.T) {
	f := newFixture()
	keys := f.storeDownloads(f.openLog(Options{}), "1.0.0", "2.0.0", "3.0.0")
	delete(f.objects, keys[0])
	f.modified[keys[2]] = start
	view := f.openLog(Options{}).ViewAll()
	first := mustGet(view.FollowEvents(ctx, api.EventFilter{}, nil))
	f.modified[keys[1]] = start
	if events := append(first.Events, mustGet(view.FollowEvents(ctx, api.EventFilter{}, first.Next)).Events...); len(events) != 2 {
		t.Errorf("events = %v, expected those of both stored segments", events)
	}
}

func TestLog_ReportsAnyMissingSubset(t *testing.T) {
	versions := []string{"1.0.0", "2.0.0", "3.0.0", "4.0.0"}
	for deletedMask := range 1 << len(versions) {
		f := newFixture()
		writer := f.openLog(Options{})
		keys := f.storeDownloads(writer, versions[:2]...)
		mustSucceed(writer.writeHeartbeat(ctx))
		keys = append(keys, f.storeDownloads(writer, versions[2:]...)...)
		mustSucceed(writer.Close(ctx))
		if extents := mustGet(f.List(ctx, extentPrefix)); len(extents) != 1 {
			t.Fatalf("extents = %v, expected one", extents)
		}
		var deletedTimes []time.Time
		for i, key := range keys {
			if deletedMask>>i&1 == 1 {
				delete(f.objects, key)
				deletedTimes = append(deletedTimes, start.Add(time.Duration(i)*time.Minute))
			}
		}
		gaps := findExposure(f.openLog(Options{}).ViewAll(), "npm:lib").Gaps
		if deletedMask == 0 && len(gaps) > 0 {
			t.Errorf("gaps = %v, although no segment is missing", gaps)
		}
		for _, at := range deletedTimes {
			if !slices.ContainsFunc(gaps, func(g api.Gap) bool { return !at.Before(g.From) && !at.After(g.To) }) {
				t.Errorf("deleted segments %04b: %s is in none of the gaps %v", deletedMask, at, gaps)
			}
		}
	}
}

func TestLog_ReportsSegmentMissingFromJustBeforeKill(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		f, opts := newFixture(), Options{SpoolDirectory: t.TempDir()}
		first, kill := f.startLog(t, opts)
		first.RecordDelivery(newRequest("alpha", ""), newDelivery("lib", "1.0.0"))
		time.Sleep(heartbeatInterval - flushInterval)
		kill()
		segments := mustGet(f.List(ctx, keyPrefix))
		if extents := mustGet(f.List(ctx, extentPrefix)); len(segments) != 1 || len(extents) != 0 {
			t.Fatalf("segments = %v, extents = %v; expected one segment and no extent", segments, extents)
		}
		mustSucceed(f.Delete(ctx, segments[0].Key))
		second, _ := f.startLog(t, opts)
		time.Sleep(time.Second)
		assertExposure(t, second, "missing crash")
	})
}

func TestLog_DistinguishesMissingFromExpiredSegments(t *testing.T) {
	const day = 24 * time.Hour
	for expected, deletedIndex := range map[string]int{"3.0.0 4.0.0": 1, "4.0.0 missing": 2} {
		f, now := newFixture(), start.Add(10*day+12*time.Hour)
		opts := Options{Retention: 7 * day, RetentionClock: mustGet(retention.OpenClock(ctx, f, func() time.Time { return f.now }))}
		writer := f.openLog(opts)
		var keys []string
		for i, version := range []string{"1.0.0", "2.0.0", "3.0.0", "4.0.0"} {
			f.now = start.Add(time.Duration(3*i) * day)
			keys = append(keys, f.storeDownloads(writer, version)...)
			opts.RetentionClock = mustGet(retention.OpenClock(ctx, f, func() time.Time { return f.now }))
		}
		mustSucceed(writer.Close(ctx))
		delete(f.objects, keys[deletedIndex])
		f.now = now
		opts.RetentionClock = mustGet(retention.OpenClock(ctx, f, func() time.Time { return f.now }))
		reader := f.openLog(opts)
		mustSucceed(reader.CompactSegments(ctx))
		assertExposure(t, reader, expected)
	}
}

func TestCompactSegments_DeletesNothingAfterClockStep(t *testing.T) {
	for _, years := range []int{2, -2} {
		f := newFixture()
		clock := mustGet(retention.OpenClock(ctx, f, func() time.Time { return f.now }))
		l := f.openLog(Options{Retention: 400 * 24 * time.Hour, RetentionClock: clock})
		f.storeDownloads(l, "1.0.0")
		f.now = f.now.AddDate(years, 0, 0)
		f.storeDownloads(l, "2.0.0")
		for range 2 {
			mustSucceed(l.compactSegmentsAt(ctx, time.Now().Add(time.Hour)))
			assertExposure(t, l, "1.0.0 2.0.0")
			f.now = start
		}
	}
}

func TestSelectGaps_CombinesOldest(t *testing.T) {
	var gaps []api.Gap
	for i := range int64(2 * maxListedGaps) {
		gaps = append(gaps, newGap(api.GapCrash, i, i+1))
	}
	if gaps = selectGaps(gaps, allTime); len(gaps) != maxListedGaps || gaps[0].From.UnixMicro() != 0 || !gaps[0].To.Equal(gaps[1].From) {
		t.Errorf("%d gaps, starting with %+v", len(gaps), gaps[:2])
	}
}

func TestRecordReportedEvents_SharesQuotaWithChildTokens(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		failures := &failure.Tracker{}
		l := newFixture().openLog(Options{Quota: burstDivisor * 10_000, Failures: failures})
		report := func(name string) error {
			return l.RecordReportedEvents(newRequest(name, "").Caller, []api.Event{{Kind: api.EventCall, Subject: strings.Repeat("x ", 2000)}})
		}
		mustSucceed(errors.Join(report("ci"), report("ci/1"), report("ci/2")))
		quotaErr, _ := errors.AsType[*registry.Error](report("ci/3"))
		if !errors.Is(quotaErr, registry.ErrQuotaExceeded) || len(l.pending) != 3 {
			t.Fatalf("error = %v with %d events, expected ErrQuotaExceeded with 3", quotaErr, len(l.pending))
		}
		assertFailures(t, failures, failureQuota)
		mustSucceed(report("other"))
		time.Sleep(quotaErr.RetryAfter)
		mustSucceed(report("ci"))
	})
}

func TestRecordDelivery_OmitsCallerTextAboveQuota(t *testing.T) {
	l := newFixture().openLog(Options{Quota: burstDivisor * 1000})
	for i := range 100 {
		l.RecordDelivery(newRequest("ci", fmt.Sprint("session-", i)), newDelivery("lib", "1.0.0"))
	}
	l.RecordDenial(newRequest("ci", ""), &registry.DeniedError{Package: parsePackage("npm:evil"), Version: "6.6.6", Verdict: policy.Verdict{Kind: policy.Malware, Findings: []policy.Finding{{Kind: policy.Malware}}}})
	events := mustGet(l.ViewAll().SearchEvents(ctx, api.EventFilter{})).Events
	if first, last := events[0], events[99]; first.Session == "" || last.Session != "" || last.Client != overQuotaText || last.FormatSpec() != "npm:lib@1.0.0" || events[100].FormatSpec() != "npm:evil" {
		t.Errorf("events = %+v ... %+v", first, events[99:])
	}
}

func TestSearchEvents_LimitsResultBytes(t *testing.T) {
	const eventCount, eventBytes = 1500, 2 * maxTextLength
	l, caller := newFixture().openLog(Options{}), newRequest("ci", "").Caller
	text := strings.Repeat("x ", maxTextLength/2-1) + "x"
	for i := range eventCount {
		l.AddEvents(api.Event{Kind: api.EventCall, Identity: "ci", ID: fmt.Sprint(i), Subject: text, Reason: text})
	}
	filter := api.EventFilter{Limit: api.MaxEventLimit}
	page := mustGet(l.ViewFor(caller).SearchEvents(ctx, filter))
	if n := len(page.Events); !page.More || n*eventBytes > maxOwnResultBytes || page.Events[0].ID != fmt.Sprint(eventCount-n) {
		t.Errorf("%d events starting with %s, More = %t", n, page.Events[0].ID, page.More)
	}
	first := mustGet(l.ViewFor(caller).FollowEvents(ctx, filter, nil))
	if second := mustGet(l.ViewFor(caller).FollowEvents(ctx, filter, first.Next)); !first.More || len(first.Events)+len(second.Events) != eventCount {
		t.Errorf("pages of %d and %d events, More = %t", len(first.Events), len(second.Events), first.More)
	}
}
