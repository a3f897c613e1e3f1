package alert

import (
	"context"
	"crypto/hmac"
	"crypto/sha256"
	"encoding/json/v2"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"net/http"
	"net/http/httptest"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/prometheus/client_golang/prometheus"

	"offing/internal/api"
	"offing/storage"
)

type fixture struct {
	*testing.T
	store *storage.Store
	url   string
	log   strings.Builder

	mu         sync.Mutex
	status     func(Alert) int
	received   []Alert
	eventCount int
}

func newFixture(t *testing.T) *fixture {
	store, err := storage.Open(t.Context(), storage.Options{Location: t.TempDir()})
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _ = store.Close(context.Background()) })
	f := &fixture{T: t, store: store, status: func(Alert) int { return http.StatusOK }}
	receiver := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, req *http.Request) {
		body, _ := io.ReadAll(req.Body)
		mac := hmac.New(sha256.New, []byte("shared"))
		fmt.Fprintf(mac, "%s.%s", req.Header.Get("Offing-Timestamp"), body)
		var a Alert
		if err := json.Unmarshal(body, &a); err != nil || req.Header.Get("Offing-Signature") != fmt.Sprintf("sha256=%x", mac.Sum(nil)) {
			t.Errorf("invalid body or signature: body %q, error %v", body, err)
		}
		f.mu.Lock()
		defer f.mu.Unlock()
		status := f.status(a)
		if status == http.StatusOK {
			f.received = append(f.received, a)
		}
		w.Header().Set("Location", "/elsewhere")
		w.WriteHeader(status)
	}))
	t.Cleanup(receiver.Close)
	f.url = receiver.URL + "/secret-path"
	return f
}

func (f *fixture) newSender() *Sender {
	return New(Options{
		Store: f.store.Objects, StoreErr: f.store.Err, Webhook: Webhook{URL: f.url, Secret: "shared"},
		RecordEvents: func(...api.Event) { f.mu.Lock(); f.eventCount++; f.mu.Unlock() },
		Now:          time.Now, Metrics: prometheus.NewRegistry(),
	})
}

func (f *fixture) assertDelivered(eventCount int, keys ...string) {
	f.Helper()
	f.mu.Lock()
	defer f.mu.Unlock()
	var actual []string
	for _, a := range f.received {
		actual = append(actual, a.Key)
	}
	if slices.Sort(actual); !slices.Equal(actual, keys) || f.eventCount != eventCount {
		f.Fatalf("delivered keys %v with %d audit events, expected %v with %d", actual, f.eventCount, keys, eventCount)
	}
}

func (f *fixture) setResponseStatus(status func(Alert) int) {
	f.mu.Lock()
	defer f.mu.Unlock()
	f.status = status
}

func TestSender_ConcurrentReplicasDeliverOnce(t *testing.T) {
	f := newFixture(t)
	var wg sync.WaitGroup
	for i := range 3 {
		wg.Go(func() {
			s := f.newSender()
			s.RaiseAlert(Alert{Key: "a", Kind: "exposure"})
			s.RaiseAlert(Alert{Key: "b", Kind: "request"})
			for errors.Is(s.processAlerts(t.Context()), errLeaseHeld) {
				time.Sleep(time.Duration(i+1) * 20 * time.Millisecond)
			}
		})
	}
	wg.Wait()
	f.assertDelivered(2, "a", "b")
}

func TestSender_RetriesAcrossFailuresAndRestarts(t *testing.T) {
	f := newFixture(t)
	first := f.newSender()
	first.RaiseAlert(Alert{Key: "a"})
	first.RaiseAlert(Alert{Key: "b"})
	if err := first.Close(t.Context()); err != nil {
		t.Fatal(err)
	}
	for _, status := range []int{http.StatusBadGateway, http.StatusFound} {
		f.setResponseStatus(func(Alert) int { return status })
		if f.newSender().processAlerts(t.Context()) == nil {
			t.Errorf("status %d was treated as a successful delivery", status)
		}
	}
	f.setResponseStatus(func(a Alert) int { return map[string]int{"a": http.StatusBadRequest, "b": http.StatusOK}[a.Key] })
	_ = f.newSender().processAlerts(t.Context())
	f.assertDelivered(2, "b")
	f.setResponseStatus(func(Alert) int { return http.StatusOK })
	for range 2 {
		s := f.newSender()
		s.RaiseAlert(Alert{Key: "a"})
		_ = s.processAlerts(t.Context())
	}
	f.assertDelivered(2, "a", "b")
}

func TestSender_DeliversWhileStoreUnavailable(t *testing.T) {
	f := newFixture(t)
	s := f.newSender()
	s.opts.StoreErr = func() error { return storage.ErrUnavailable }
	s.RaiseAlert(Alert{Key: "a", Text: "<!channel> @here <https://x.test|click> & npm:@scope/x"})
	_, _ = s.processAlerts(t.Context()), s.processAlerts(t.Context())
	f.assertDelivered(1, "a")
	if expected := "&lt;!channel&gt; @\u200bhere &lt;https:\u200b//x.test|click&gt; &amp; npm:@scope/x"; f.received[0].Text != expected {
		t.Errorf("text = %q, expected %q", f.received[0].Text, expected)
	}
	s.opts.StoreErr = f.store.Err
	if err := s.processAlerts(t.Context()); err != nil || len(s.listQueued()) > 0 {
		t.Errorf("the alert was not persisted after the store recovered: %v", err)
	}
	f.assertDelivered(1, "a")
}

func TestSender_NeverLogsWebhookURL(t *testing.T) {
	f := newFixture(t)
	f.setResponseStatus(func(Alert) int { panic(http.ErrAbortHandler) })
	s := f.newSender()
	s.opts.Log = slog.New(slog.NewTextHandler(&f.log, nil))
	s.RaiseAlert(Alert{Key: "a"})
	_ = s.processAlerts(t.Context())
	if log := f.log.String(); !strings.Contains(log, "webhook failed") || strings.Contains(log, "secret-path") {
		t.Errorf("expected a webhook failure without the URL in the log: %s", log)
	}
}
