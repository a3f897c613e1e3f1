package auditqueue

import (
	"encoding/json/v2"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"sync"
	"testing"

	"offing/internal/api"
)

// fakeMirror accepts events until it has quota of them, and then responds with 502.
type fakeMirror struct {
	mu       sync.Mutex
	quota    int
	subjects []string
}

func newFakeMirror(t *testing.T, quota int) (*fakeMirror, *api.Client) {
	m := &fakeMirror{quota: quota}
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		var report struct {
			Events []api.Event `json:"events"`
		}
		m.mu.Lock()
		defer m.mu.Unlock()
		switch err := json.UnmarshalRead(r.Body, &report); {
		case len(m.subjects) >= m.quota:
			w.WriteHeader(http.StatusBadGateway)
		case err != nil || slices.ContainsFunc(report.Events, func(e api.Event) bool { return e.Kind != api.EventCall }):
			w.WriteHeader(http.StatusBadRequest)
			w.Write([]byte(`{"status":400,"error":"unsupported event kind"}`))
		default:
			for _, event := range report.Events {
				m.subjects = append(m.subjects, event.Subject)
			}
			w.Write([]byte("{}"))
		}
	}))
	t.Cleanup(server.Close)
	return m, &api.Client{Server: server.URL, Token: "open sesame"}
}

func (m *fakeMirror) assertSubjects(t *testing.T, expected []string) {
	t.Helper()
	m.mu.Lock()
	defer m.mu.Unlock()
	if !slices.Equal(m.subjects, expected) {
		t.Fatalf("the mirror has %q, expected %q", m.subjects, expected)
	}
}

func addEvents(q *Queue, from, to int) (subjects []string) {
	for i := from; i < to; i++ {
		subjects = append(subjects, strconv.Itoa(i))
		q.AddEvent(api.Event{Kind: api.EventCall, Subject: strconv.Itoa(i)})
	}
	return subjects
}

func mustFlush(t *testing.T, q *Queue) {
	t.Helper()
	if err := q.FlushEvents(t.Context()); err != nil {
		t.Error(err)
	}
}

func TestFlushEvents_OutageNeitherLosesNorDuplicates(t *testing.T) {
	mirror, client := newFakeMirror(t, batchSize)
	root := t.TempDir()
	expected := addEvents(NewQueueAt(root, client), 0, 250)
	for range 2 {
		if NewQueueAt(root, client).FlushEvents(t.Context()) == nil {
			t.Fatal("FlushEvents returned no error during the outage")
		}
	}
	expected = append(expected, addEvents(NewQueueAt(root, client), 250, 260)...)
	mirror.mu.Lock()
	mirror.quota = 1000
	mirror.mu.Unlock()
	mustFlush(t, NewQueueAt(root, &api.Client{Server: client.Server, Token: "other-token"}))
	mirror.assertSubjects(t, expected[:batchSize])
	mustFlush(t, NewQueueAt(root, client))
	mirror.assertSubjects(t, expected)
}

func TestFlushEvents_ConcurrentWritersAndSenders(t *testing.T) {
	mirror, client := newFakeMirror(t, 1000)
	root := t.TempDir()
	var group sync.WaitGroup
	for n := range 8 {
		group.Go(func() {
			q := NewQueueAt(root, client)
			for i := n * 40; i < n*40+40; i += 10 {
				addEvents(q, i, i+10)
				mustFlush(t, q)
			}
		})
	}
	group.Wait()
	if distinct := slices.Compact(slices.Sorted(slices.Values(mirror.subjects))); len(distinct) != 320 || len(mirror.subjects) != 320 {
		t.Errorf("the mirror has %d events, %d of them distinct; expected 320", len(mirror.subjects), len(distinct))
	}
}

func TestFlushEvents_SkipsCorruptAndRejectedEvents(t *testing.T) {
	mirror, client := newFakeMirror(t, 1000)
	q := NewQueueAt(t.TempDir(), client)
	addEvents(q, 0, 1)
	q.AddEvent(api.Event{Kind: api.EventToken, Subject: "rejected"})
	data, _ := os.ReadFile(q.getPath(eventsFile))
	if err := os.WriteFile(q.getPath(eventsFile), append(data, "\n{\"time\":\"20"...), 0o600); err != nil {
		t.Fatal(err)
	}
	addEvents(q, 1, 2)
	mustFlush(t, q)
	mirror.assertSubjects(t, []string{"0", "1"})
}

func TestAddEvent_FullOrUnwritableDisk(t *testing.T) {
	mirror, client := newFakeMirror(t, 1000)
	q := NewQueueAt(t.TempDir(), client)
	q.maxFileSize = 1000
	expected := addEvents(q, 0, 50)
	if info, err := os.Stat(q.getPath(eventsFile)); err != nil || info.Size() > q.maxFileSize {
		t.Fatalf("the queue file exceeds maxFileSize: %v, %v", info, err)
	}
	mustFlush(t, q)
	unwritable := NewQueueAt(filepath.Join(q.getPath(addLock), "below a file"), client)
	expected = append(expected, addEvents(unwritable, 50, 52)...)
	if err := unwritable.StartSender(nil); err != nil {
		mustFlush(t, unwritable) // StartSender can exceed bufferFlushTimeout on a loaded machine.
	}
	if actual := slices.Compact(slices.Sorted(slices.Values(mirror.subjects))); !slices.Equal(actual, slices.Sorted(slices.Values(expected))) {
		t.Errorf("the mirror has %q, expected %q", actual, expected)
	}
}

func TestAddEvent_MasksSecrets(t *testing.T) {
	_, client := newFakeMirror(t, 0)
	q := NewQueueAt(t.TempDir(), client)
	q.AddEvent(api.Event{Subject: "echo open sesame", Reason: strings.Repeat("x ", maxTextLength/2-10) + "https://me:hunter2hunter2hunter2@host.test"})
	if data, err := os.ReadFile(q.getPath(eventsFile)); err != nil || strings.Contains(string(data), "sesame") || strings.Contains(string(data), "hunter") {
		t.Errorf("expected no secret in the queue file; actual %s, error: %v", data, err)
	}
}
