// Package failure tracks the failures that an operator must know about. A component records them in a Tracker, and the
// server turns each into an alert and a metric.
package failure

import (
	"cmp"
	"maps"
	"slices"
	"sync"
	"time"
)

// transientDuration is how long a failure that was recorded by Report stays active.
const transientDuration = time.Hour

// Failure is one active failure.
type Failure struct {
	// Kind is a constant such as "audit_damaged". It becomes the alert's kind and the metric's label.
	Kind string
	// Subject identifies what failed, such as an ecosystem or an object's key. It is equal on every replica, and may be
	// empty.
	Subject string
	// Text describes the failure, its effect and the next step.
	Text string

	expiresAt time.Time // Zero if the failure is active until Clear.
}

type failureKey struct{ kind, subject string }

// Tracker holds the active failures. Its zero value is ready to use, and a nil *Tracker discards everything. Its
// methods are safe for concurrent use, and do no I/O.
type Tracker struct {
	mu       sync.Mutex
	active   map[failureKey]Failure
	listener func(Failure)
}

// Set records a failure that is active until Clear. Repeated calls only update text.
func (t *Tracker) Set(kind, subject, text string) {
	t.addFailure(Failure{Kind: kind, Subject: subject, Text: text})
}

// Report records a failure that has no observable end. It is active until an hour after the last call.
func (t *Tracker) Report(kind, subject, text string) {
	t.addFailure(Failure{Kind: kind, Subject: subject, Text: text, expiresAt: time.Now().Add(transientDuration)})
}

func (t *Tracker) addFailure(f Failure) {
	if t == nil {
		return
	}
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.active == nil {
		t.active = map[failureKey]Failure{}
	}
	key := failureKey{f.Kind, f.Subject}
	previous, exists := t.active[key]
	t.active[key] = f
	if t.listener != nil && (!exists || previous.isExpired()) {
		t.listener(f)
	}
}

func (f Failure) isExpired() bool { return !f.expiresAt.IsZero() && time.Now().After(f.expiresAt) }

// Clear ends a failure. It does nothing if the failure is not active.
func (t *Tracker) Clear(kind, subject string) {
	if t == nil {
		return
	}
	t.mu.Lock()
	defer t.mu.Unlock()
	delete(t.active, failureKey{kind, subject})
}

// ListActive returns the active failures, sorted by Kind and Subject.
func (t *Tracker) ListActive() []Failure {
	if t == nil {
		return nil
	}
	t.mu.Lock()
	defer t.mu.Unlock()
	maps.DeleteFunc(t.active, func(_ failureKey, f Failure) bool { return f.isExpired() })
	return slices.SortedFunc(maps.Values(t.active), func(a, b Failure) int {
		return cmp.Or(cmp.Compare(a.Kind, b.Kind), cmp.Compare(a.Subject, b.Subject))
	})
}

// SetListener calls listener for each active failure, and later for each failure that becomes active. listener must
// not block or call the Tracker.
func (t *Tracker) SetListener(listener func(Failure)) {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.listener = listener
	for _, f := range t.active {
		listener(f)
	}
}
