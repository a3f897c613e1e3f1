package audit

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"maps"
	"net/http"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"offing/internal/testutil/builtin"

	"github.com/google/go-cmp/cmp"
	"github.com/klauspost/compress/zstd"
	"pgregory.net/rapid"

	"offing/internal/api"
	"offing/registry"
	"offing/registry/policy"
	"offing/storage"
	"offing/storage/digest"
)

// memoryBucket is an in-memory storage.Bucket that can simulate an outage.
type memoryBucket struct {
	mu            sync.Mutex
	objects       map[string][]byte
	modified      map[string]time.Time
	isUnavailable bool
	// afterList, if set, is called once, after the next List of segments has collected its result.
	afterList func()
}

func (m *memoryBucket) Get(_ context.Context, key string) (io.ReadCloser, error) {
	m.mu.Lock()
	defer m.mu.Unlock()
	if data, ok := m.objects[key]; ok {
		return io.NopCloser(bytes.NewReader(data)), nil
	}
	return nil, fs.ErrNotExist
}

func (m *memoryBucket) Put(_ context.Context, key string, body io.ReadSeeker) (err error) {
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.isUnavailable {
		return storage.ErrUnavailable
	}
	m.modified[key] = time.Now()
	m.objects[key], err = io.ReadAll(body)
	return err
}

func (m *memoryBucket) List(_ context.Context, prefix string) (objects []storage.Object, _ error) {
	m.mu.Lock()
	for _, key := range slices.Sorted(maps.Keys(m.objects)) {
		if strings.HasPrefix(key, prefix) {
			objects = append(objects, storage.Object{Key: key, Size: int64(len(m.objects[key])), Modified: m.modified[key]})
		}
	}
	var listed func()
	if prefix == keyPrefix {
		listed, m.afterList = m.afterList, nil
	}
	m.mu.Unlock()
	if listed != nil {
		listed()
	}
	return objects, nil
}

func (m *memoryBucket) Delete(_ context.Context, key string) error {
	m.mu.Lock()
	defer m.mu.Unlock()
	delete(m.objects, key)
	return nil
}

var start = time.Date(2026, 3, 31, 10, 0, 0, 0, time.UTC)

type fixture struct {
	*memoryBucket
	now time.Time
}

func newFixture() *fixture {
	return &fixture{&memoryBucket{objects: map[string][]byte{}, modified: map[string]time.Time{}}, start}
}

func (f *fixture) openLog(opts Options) *Log {
	opts.Store, opts.Protocols, opts.Now = f.memoryBucket, builtin.Ecosystems.ListDescriptors(), func() time.Time { return f.now }
	return Open(opts)
}

func (f *fixture) GetEarliestNow() time.Time { return f.now }
func (f *fixture) GetLatestNow() time.Time   { return f.now }

func mustGet[T any](value T, err error) T {
	mustSucceed(err)
	return value
}

func mustSucceed(err error) {
	if err != nil {
		panic(err)
	}
}

var (
	ctx         = context.Background()
	defaultRing = &policy.Ring{Name: policy.DefaultRing}
)

func newRequest(name, session string) *registry.Request {
	return &registry.Request{
		Request: &http.Request{Header: http.Header{"User-Agent": {"npm/10.9.0 node/v22.1.0 linux x64"}}},
		Caller:  &registry.Caller{Name: name, Ring: defaultRing, RemoteAddress: "192.0.2.1", Session: session},
	}
}

func newDelivery(name, version string) registry.Delivery {
	return registry.Delivery{Package: parsePackage("npm:" + name), Version: version, File: version, Digest: digest.Digest("sha1:" + version)}
}

func newSelection(text string) Selection {
	return mustGet(NewTargetSelection(builtin.Ecosystems.ListDescriptors(), mustGet(registry.ParseTarget(builtin.Ecosystems.ListDescriptors(), text))))
}

type exposure struct {
	Fetches []api.Fetch
	Gaps    []api.Gap
}

func findExposure(v View, target string) exposure {
	fetches, gaps, err := v.ListFetches(ctx, newSelection(target))
	mustSucceed(err)
	return exposure{fetches, gaps}
}

func formatSpecs(events []api.Event) (all []string) {
	for _, e := range events {
		all = append(all, e.FormatSpec())
	}
	return all
}

// Every reader gets each event exactly once, for any order of writes, merges and deletions by the replicas.
func TestLog_EveryEventIsReadOnce(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		f := newFixture()
		logs := []*Log{f.openLog(Options{}), f.openLog(Options{})}
		reader, cursor := f.openLog(Options{}), api.EventCursor{}
		var written, followed []string
		for range rapid.IntRange(1, 30).Draw(t, "steps") {
			l := rapid.SampledFrom(logs).Draw(t, "log")
			switch rapid.IntRange(0, 5).Draw(t, "step") {
			case 0:
				mustSucceed(l.compactSegmentsAt(ctx, time.Now().Add(rapid.SampledFrom([]time.Duration{0, time.Minute, time.Hour}).Draw(t, "later"))))
			case 1:
				// Simulate two replicas that saw different listings and merge overlapping groups.
				all := slices.DeleteFunc(mustGet(l.listSegments(ctx)), func(s segment) bool { return s.writer != l.writerID })
				if active, _ := selectCoveringSegments(all); len(active) > 2 {
					cut := rapid.IntRange(1, len(active)-2).Draw(t, "cut")
					mustSucceed(l.mergeSegments(ctx, slices.Clone(active[:cut+1])))
					mustSucceed(l.mergeSegments(ctx, active[cut:]))
				}
			case 2:
				page := mustGet(reader.ViewAll().FollowEvents(ctx, api.EventFilter{Limit: 2}, cursor))
				followed, cursor = append(followed, formatSpecs(page.Events)...), page.Next
			default:
				for range rapid.IntRange(1, 3).Draw(t, "lines") {
					f.now = f.now.Add(time.Second)
					d := newDelivery("lib", fmt.Sprintf("1.0.%d", len(written)))
					l.RecordDelivery(newRequest("alpha", ""), d)
					written = append(written, d.String())
				}
				mustSucceed(l.Flush(ctx))
			}
		}
		if diff := cmp.Diff(written, formatSpecs(mustGet(reader.ViewAll().SearchEvents(ctx, api.EventFilter{})).Events)); diff != "" {
			t.Fatal(diff)
		}
		if actual := formatSpecs(mustGet(reader.ViewAll().SearchEvents(ctx, api.EventFilter{Limit: 2})).Events); !slices.Equal(actual, written[max(len(written)-2, 0):]) {
			t.Fatalf("the newest two events are %v, expected the last two written", actual)
		}
		followed = append(followed, formatSpecs(mustGet(reader.ViewAll().FollowEvents(ctx, api.EventFilter{}, cursor)).Events)...)
		if diff := cmp.Diff(slices.Sorted(slices.Values(written)), slices.Sorted(slices.Values(followed))); diff != "" {
			t.Fatal(diff)
		}
		downloads := int64(0)
		for _, f := range findExposure(reader.ViewAll(), "npm:lib").Fetches {
			downloads += f.Downloads
		}
		if total := mustGet(reader.ViewAll().GetUsage(ctx, start)).GetTotal().Downloads; downloads != int64(len(written)) || total != downloads {
			t.Fatalf("%d events written, but ListFetches counts %d and GetUsage %d", len(written), downloads, total)
		}
	})
}

func TestCompactSegments_ConcurrentReaderAndPlainZstdOutput(t *testing.T) {
	f := newFixture()
	l := f.openLog(Options{})
	// The first segment has frames that are large enough to be copied without recompression.
	for _, lines := range []int{7000, 7000, 1, 1} {
		for range lines {
			l.RecordDelivery(newRequest("alpha", ""), newDelivery("lib", "1.0.0"))
		}
		mustSucceed(l.Flush(ctx))
	}
	f.afterList = func() {
		mustSucceed(l.compactSegmentsAt(ctx, time.Now().Add(time.Hour)))
		mustSucceed(l.compactSegmentsAt(ctx, time.Now().Add(time.Hour)))
	}
	fetches := findExposure(f.openLog(Options{}).ViewAll(), "npm:l*@^1").Fetches
	if len(fetches) != 1 || fetches[0].Downloads != 14002 || len(f.objects) != 1 {
		t.Fatalf("fetches = %+v from %d segments, expected 14002 downloads from 1", fetches, len(f.objects))
	}
	const line = `{"time":"2026-03-31T10:00:00.000000Z","kind":"download","identity":"alpha","ring":"default","source":"192.0.2.1",` +
		`"client":"npm/10.9.0 node/v22.1.0 linux x64","package":"npm:lib","version":"1.0.0","file":"1.0.0","digest":"sha1:1.0.0","verdict":"allowed"}` + "\n"
	for _, data := range f.objects {
		if text := string(mustGet(io.ReadAll(mustGet(zstd.NewReader(bytes.NewReader(data), zstd.WithDecoderConcurrency(1)))))); text != strings.Repeat(line, 14002) {
			t.Errorf("unexpected segment content, starting with %.400q", text)
		}
	}
}

func TestLog_FullBacklogDropsDownloadsAndKeepsRules(t *testing.T) {
	f := newFixture()
	l := f.openLog(Options{Backlog: 1})
	f.isUnavailable = true
	l.RecordDelivery(newRequest("alpha", ""), newDelivery("kept", "1.0.0"))
	if err := l.Flush(ctx); !errors.Is(err, storage.ErrUnavailable) {
		t.Fatal(err)
	}
	l.RecordDelivery(newRequest("alpha", ""), newDelivery("dropped", "1.0.0"))
	l.AddEvents(api.Event{Kind: api.EventRule, Package: "npm:ruled"})
	if actual := formatSpecs(mustGet(l.ViewAll().SearchEvents(ctx, api.EventFilter{})).Events); !slices.Equal(actual, []string{"npm:kept@1.0.0", "npm:ruled"}) {
		t.Errorf("unexpected events in the backlog: %v", actual)
	}
	f.isUnavailable = false
	mustSucceed(l.Flush(ctx))
	events := mustGet(f.openLog(Options{}).ViewAll().SearchEvents(ctx, api.EventFilter{})).Events
	if len(events) != 3 || events[2].Kind != api.EventGap || !strings.HasPrefix(events[2].Reason, "1 events") || l.droppedCount.Load() != 1 {
		t.Errorf("events = %+v, expected two events and a gap of 1", events)
	}
}

func TestCompactSegments_DeletesExpiredSegments(t *testing.T) {
	f := newFixture()
	l := f.openLog(Options{Retention: 48 * time.Hour, RetentionClock: f})
	for _, name := range []string{"old", "new"} {
		l.RecordDelivery(newRequest("alpha", ""), newDelivery(name, "1.0.0"))
		mustSucceed(l.Flush(ctx))
		f.now = f.now.Add(30 * time.Hour)
	}
	mustSucceed(l.CompactSegments(ctx))
	if actual := formatSpecs(mustGet(f.openLog(Options{}).ViewAll().SearchEvents(ctx, api.EventFilter{})).Events); !slices.Equal(actual, []string{"npm:new@1.0.0"}) {
		t.Errorf("events = %v, expected only npm:new@1.0.0", actual)
	}
}

func TestView_AppliesCallerPermissions(t *testing.T) {
	f := newFixture()
	l := f.openLog(Options{})
	otherAnonymous := newRequest(registry.Anonymous, "")
	otherAnonymous.Caller.RemoteAddress = "192.0.2.2"
	for i, r := range []*registry.Request{newRequest("al", ""), newRequest("al/ci", "job"), newRequest("alpha", "job"), newRequest(registry.Anonymous, ""), otherAnonymous} {
		l.RecordDelivery(r, newDelivery([]string{"a", "@s/b", "@s/c", "d", "e"}[i], "1.0.0"))
		f.now = f.now.Add(time.Hour)
	}
	l.AddEvents(api.Event{Kind: api.EventRule, Identity: "alpha", Ring: policy.DefaultRing, Subject: "npm:a"})
	limited := &policy.Ring{Name: "small", Limits: [][]policy.Package{{parsePackage("npm:@s/*")}}}
	for expected, viewer := range map[string]*registry.Caller{
		"npm:a npm:@s/b":                      {Name: "al", Ring: defaultRing},
		"npm:@s/b":                            {Name: "al/ci", Ring: defaultRing},
		"npm:e":                               otherAnonymous.Caller,
		"npm:@s/b npm:@s/c":                   {Name: "al", Ring: limited, Rights: policy.Audit},
		"npm:a npm:@s/b npm:@s/c npm:d npm:e": {Name: "al", Ring: defaultRing, Rights: policy.Audit},
	} {
		view := l.ViewFor(viewer)
		events := mustGet(view.SearchEvents(ctx, api.EventFilter{})).Events
		if actual := strings.TrimSpace(strings.ReplaceAll(strings.Join(formatSpecs(events), " "), "@1.0.0", "")); actual != expected {
			t.Errorf("%s sees %q, expected %q", viewer.Name, actual, expected)
		}
		total, count := mustGet(view.GetUsage(ctx, start)).GetTotal(), len(strings.Fields(expected))
		if fetches := findExposure(view, "npm:*").Fetches; len(fetches) != count || total.Downloads != int64(count) {
			t.Errorf("%s sees %d fetches and counts %d, expected %d", viewer.Name, len(fetches), total.Downloads, count)
		}
		if seesRule := count == 5; (len(events) > count) != seesRule || (total.Changes > 0) != seesRule {
			t.Errorf("%s with %q: wrong visibility of another identity's rule event", viewer.Name, expected)
		}
	}

	usage := mustGet(l.ViewAll().GetUsage(ctx, start.Add(time.Hour)))
	if hours, days := usage.GetSeries(time.Hour), usage.GetSeries(24*time.Hour); len(hours) != 5 || hours[0].Downloads != 1 || hours[4].Downloads != 0 || len(days) != 1 || days[0].Downloads != 4 {
		t.Errorf("unexpected series: hourly %+v, daily %+v", hours, days)
	}
	if sessions := usage.ListSessions(); len(sessions) != 2 || sessions[0].Identity != "alpha" || len(usage.ListIdentities()) != 3 {
		t.Errorf("unexpected activity: sessions %+v, identities %+v", sessions, usage.ListIdentities())
	}
	if actual := formatSpecs(mustGet(l.ViewAll().SearchEvents(ctx, api.EventFilter{Session: "job", Identity: "al", Package: "npm:@s/*@<2"})).Events); !slices.Equal(actual, []string{"npm:@s/b@1.0.0"}) {
		t.Errorf("filtered events = %v, expected npm:@s/b@1.0.0", actual)
	}
}

func TestListFetches_GroupsChildTokensAboveLimit(t *testing.T) {
	f := newFixture()
	mustSucceed(ImportEvents(ctx, f.memoryBucket, func(yield func(api.Event) bool) {
		for i := range MaxFetches + 1 {
			if !yield(api.Event{Time: start, Kind: api.EventDownload, Identity: fmt.Sprint("ci/", i), Package: "npm:lib", Version: "1.0.0", Verdict: "allowed"}) {
				return
			}
		}
	}))
	fetches := findExposure(f.openLog(Options{}).ViewFor(&registry.Caller{Ring: defaultRing, Rights: policy.Audit}), "npm:lib").Fetches
	if len(fetches) != 1 || fetches[0].Identity != "ci/*" || fetches[0].Downloads != MaxFetches+1 {
		t.Errorf("%d rows starting with %+v, expected one row for ci/*", len(fetches), fetches[0])
	}
}

func TestRecordHiddenVersions_DeduplicatesEvents(t *testing.T) {
	f := newFixture()
	l, r := f.openLog(Options{}), newRequest("alpha", "")
	hide := func(kind policy.Kind, expectedCount int) {
		t.Helper()
		l.RecordHiddenVersions(r, parsePackage("npm:lib"), &registry.HiddenVersions{Count: 1, Versions: []registry.VersionVerdict{{Version: "2.0.0", Verdict: kind}}})
		mustSucceed(l.Flush(ctx))
		other := f.openLog(Options{})
		lines, denials := mustGet(other.ViewAll().SearchEvents(ctx, api.EventFilter{})).Events, mustGet(other.ListRecentDenials(ctx, r.Caller, time.Second)).Events
		if len(lines) != expectedCount || len(denials) != 1 || denials[0].Verdict != string(kind) {
			t.Fatalf("%d events, expected %d; recent denials: %+v", len(lines), expectedCount, denials)
		}
	}
	hide(policy.Held, 1)
	f.now = f.now.Add(hiddenDedupInterval - time.Second)
	hide(policy.Held, 1)
	hide(policy.Malware, 2)
	f.now = f.now.Add(time.Hour)
	hide(policy.Malware, 3)
}

func TestRecordDownload_DoesNotAllocate(t *testing.T) {
	l, r, d := newFixture().openLog(Options{}), newRequest("alpha", "job"), newDelivery("lib", "1.0.0")
	hidden := &registry.HiddenVersions{Count: 1, Versions: []registry.VersionVerdict{{Version: "2.0.0", Verdict: policy.Held}}}
	if allocs := testing.AllocsPerRun(2000, func() { l.RecordDelivery(r, d); l.RecordHiddenVersions(r, d.Package, hidden) }); allocs != 0 {
		t.Errorf("%v allocations, expected 0", allocs)
	}
}

// BenchmarkRecordDownload reports the time on the request path and the time to seal, separately.
func BenchmarkRecordDownload(b *testing.B) {
	l := Open(Options{Store: newFixture().memoryBucket})
	var requests []*registry.Request
	var deliveries []registry.Delivery
	for i := range 500 {
		d := newDelivery(fmt.Sprint("lib-", i), "1.0.0")
		d.Digest = digest.Digest("sha512:" + strings.Repeat(newWriterID(), 11)[:128])
		requests, deliveries = append(requests, newRequest(fmt.Sprint("user", i%4), "")), append(deliveries, d)
	}
	var sealing time.Duration
	b.ReportAllocs()
	for i := 0; b.Loop(); i++ {
		if l.RecordDelivery(requests[i%500], deliveries[i%500]); i%sealThreshold == sealThreshold-1 {
			startedAt := time.Now()
			mustSucceed(l.Flush(ctx))
			sealing += time.Since(startedAt)
		}
	}
	b.ReportMetric(float64(sealing)/float64(b.N), "ns/seal")
	b.ReportMetric(float64(b.Elapsed()-sealing)/float64(b.N), "ns/request")
}
