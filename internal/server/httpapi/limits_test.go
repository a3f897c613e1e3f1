package httpapi

import (
	"errors"
	"hash/maphash"
	"net/http"
	"net/http/httptest"
	"net/netip"
	"slices"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"offing/internal/api"
	"offing/internal/testutil/alloctest"
	"offing/registry"
)

func TestConnLimiter_EvictsOldestWithoutRequest(t *testing.T) {
	const connCount = 8000
	for name, testCase := range map[string]struct {
		useConn           func(*connEntry)
		expectedOpenCount int
	}{
		"unfinished header": {func(e *connEntry) { e.addUnadmittedSize(100) }, maxNewConns},
		"large header":      {func(e *connEntry) { e.addUnadmittedSize(60 << 10) }, maxOversizedConns},
		"idle":              {func(e *connEntry) { e.beginRequest(); e.endRequest() }, extraEstablishedConns - 1},
		"large second header": {func(e *connEntry) {
			e.beginRequest()
			e.endRequest()
			e.addUnadmittedSize(60 << 10)
		}, maxOversizedConns},
		"closed": {func(e *connEntry) { e.moveToQueue(nil); e.addUnadmittedSize(60 << 10) }, connCount},
	} {
		limiter, evictionCount := newConnLimiter(0, func() {}), 0
		limiter.oversizedConns.minAge = 0
		busy := limiter.addConn(func() error {
			t.Errorf("%s: a connection with a request in progress was evicted", name)
			return nil
		})
		busy.beginRequest()
		busy.addUnadmittedSize(1 << 20)
		for i := range connCount {
			testCase.useConn(limiter.addConn(func() error {
				if evictionCount++; i != evictionCount-1 {
					t.Fatalf("%s: evicted connection %d, expected %d", name, i, evictionCount-1)
				}
				return nil
			}))
		}
		if openCount := connCount - evictionCount; openCount != testCase.expectedOpenCount {
			t.Errorf("%s: %d connections were not evicted, expected %d", name, openCount, testCase.expectedOpenCount)
		}
	}
}

func TestConnLimiter_KeepsRecentOversizedConnections(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		limiter := newConnLimiter(0, func() {})
		var evicted []int
		for i := range maxOversizedConns + 2 {
			if i > maxOversizedConns {
				time.Sleep(minOversizedAge)
			}
			limiter.addConn(func() error { evicted = append(evicted, i); return nil }).addUnadmittedSize(60 << 10)
		}
		if expected := []int{maxOversizedConns, 0}; !slices.Equal(evicted, expected) {
			t.Errorf("evicted connections = %v, expected %v", evicted, expected)
		}
	})
}

func TestAcquireSlot_ReservesSlotsForOtherCallers(t *testing.T) {
	limiter := &requestLimiter{maxRequests: 100}
	getBucket := func(name string) uint64 { return maphash.String(limiter.seed, name) % callerBucketCount }
	for limiter.seed = maphash.MakeSeed(); getBucket("a") == getBucket("b") || getBucket("a") == getBucket("c") || getBucket("b") == getBucket("c"); {
		limiter.seed = maphash.MakeSeed()
	}
	for _, step := range []struct {
		key           callerKey
		expectedCount int
		expectedErr   error
	}{
		{callerKey{"a", false}, 75, errCallerBusy},
		{callerKey{"b", false}, fairShare, errCallerBusy},
		{callerKey{"c", false}, 25 - fairShare, errBusy},
		{callerKey{"a", true}, maxPriorityRequests, errBusy},
		{callerKey{"b", true}, maxPriorityRequests, errBusy},
	} {
		admittedCount := 0
		_, err := limiter.acquireSlot(step.key)
		for ; err == nil; admittedCount++ {
			_, err = limiter.acquireSlot(step.key)
		}
		if admittedCount != step.expectedCount || !errors.Is(err, step.expectedErr) {
			t.Errorf("%v: %d requests were admitted before %q, expected %d before %q", step.key, admittedCount, err, step.expectedCount, step.expectedErr)
		}
	}
}

func TestReserveMemory_QueuesByCallerAndInTotal(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		limiter := newMemoryLimiter()
		var releases []func()
		for _, step := range []struct {
			key         callerKey
			expectedErr error
		}{
			{callerKey{"a", false}, nil},
			{callerKey{"a", false}, errMemoryBusy},
			{callerKey{"b", false}, nil},
			{callerKey{"c", false}, nil},
			{callerKey{"d", false}, errMemoryBusy},
			{callerKey{"admin", true}, nil},
		} {
			release, err := limiter.reserveMemory(t.Context(), step.key, callerMemory)
			if releases = append(releases, release); !errors.Is(err, step.expectedErr) {
				t.Errorf("%v: error = %v, expected %v", step.key, err, step.expectedErr)
			}
		}
		for _, release := range releases {
			release()
		}
		if len(limiter.budgets) != 0 || !limiter.total.TryAcquire(totalMemory) {
			t.Errorf("memory is still reserved after every release; %d budgets remain", len(limiter.budgets))
		}
	})
}

func TestWaitForPause_EndsWithRequestOrTimeout(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var gate pauseGate
		for _, requestDuration := range []time.Duration{time.Millisecond, time.Minute} {
			start := time.Now()
			time.AfterFunc(requestDuration, gate.beginPause())
			gate.waitForPause()
			gate.waitForPause()
			if waited, expected := time.Since(start), min(requestDuration, maxPause); waited != expected {
				t.Errorf("waited %s for a request of %s, expected %s", waited, requestDuration, expected)
			}
		}
	})
}

func FuzzReadBody(f *testing.F) {
	for _, member := range []string{"events", "versions", "targets", "packages", "kinds"} {
		for _, element := range []string{`{},`, `"",`, `{"name":"a#"}    ,`} {
			f.Add(alloctest.RepeatElement(`{"`+member+`":[`, element, `null]}`))
		}
	}
	f.Add(alloctest.RepeatElement(`{"events":[{"hidden":[`, `{},`, `{}]}]}`))
	f.Add(alloctest.RepeatElement(`{"after":{`, `"#":0,`, `"":0}}`))
	f.Fuzz(func(t *testing.T, body string) {
		for _, decode := range []func(*registry.Request){
			discardBody[api.EventList], discardBody[api.VersionList], discardBody[api.NewBlock], discardBody[api.FollowInput], discardBody[api.ExposureQuery],
		} {
			alloctest.AssertProportional(t, len(body), 16, func() {
				decode(&registry.Request{Request: httptest.NewRequest(http.MethodPost, "/", strings.NewReader(body))})
			})
		}
	})
}

func discardBody[In any](r *registry.Request) { _, _ = readBody[In](r) }

func FuzzRequestHeader(f *testing.F) {
	f.Add("Basic dXNlcjpwYXNz")
	f.Add("/npm/%252e%252e/a")
	f.Add("[::1]:7447")
	f.Add(alloctest.RepeatElement("", ",", ""))
	f.Add(alloctest.RepeatElement("/", "%25", ""))
	access := &Access{TrustedProxies: []netip.Prefix{netip.MustParsePrefix("127.0.0.0/8")}}
	f.Fuzz(func(t *testing.T, value string) {
		r := &http.Request{RemoteAddr: "127.0.0.1:1", Header: http.Header{"Authorization": {value}, "X-Forwarded-For": {value}}}
		alloctest.AssertProportional(t, len(value), 4, func() {
			parseCredential(r.Header, nil)
			parseHostName(value)
			access.getClientAddress(r)
			_ = validatePath(value)
		})
	})
}
