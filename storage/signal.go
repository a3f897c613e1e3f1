package storage

import (
	"context"
	"crypto/rand"
	"errors"
	"io"
	"io/fs"
	"strings"
	"sync"
	"time"
)

// signalPrefix contains one object for each Signal, whose content is random.
const signalPrefix = "signals/"

// A poll that takes longer than disruptionThreshold counts as an outage in Activity.
const disruptionThreshold = 2 * time.Second

// Signal tells replicas that an object below a prefix has been written, so that they can poll with a GET, which S3
// bills at under a tenth of a LIST. A nil Signal, which a directory store has, always reports a change.
type Signal struct {
	store       *Store
	prefix, key string
}

// NewSignal returns the Signal of prefix, which ends in a slash.
func (s *Store) NewSignal(prefix string) *Signal {
	if s.Immutable == s.Objects {
		return nil
	}
	return &Signal{s, prefix, signalPrefix + strings.ReplaceAll(strings.TrimSuffix(prefix, "/"), "/", "-")}
}

// Notify makes the next poll of every Poller load.
func (s *Signal) Notify(ctx context.Context) error {
	if s == nil {
		return nil
	}
	return WriteAll(ctx, s.store.Objects, s.key, []byte(rand.Text()))
}

// WrapBucket returns b, except that a Put below the signal's prefix succeeds only after Notify has.
func (s *Signal) WrapBucket(b Bucket) Bucket {
	if s == nil {
		return b
	}
	return signalingBucket{b, s}
}

type signalingBucket struct {
	Bucket
	signal *Signal
}

func (b signalingBucket) Put(ctx context.Context, key string, body io.ReadSeeker) error {
	if err := b.Bucket.Put(ctx, key, body); err != nil || !strings.HasPrefix(key, b.signal.prefix) {
		return err
	}
	return b.signal.Notify(ctx)
}

// Poller runs a load only if a Signal has changed. It is safe for concurrent use.
type Poller struct {
	Signal *Signal
	// MaxInterval is the longest time without a load. It covers the writes that were not followed by a signal: those of a
	// process that crashed, of an older release, or of an operator.
	MaxInterval time.Duration

	mu sync.Mutex
	// seen is the signal's content before the last successful load, which started at loadedAt.
	seen     string
	loadedAt time.Time
}

// LoadIfChanged calls load, unless a successful call has started since the signal's last change.
func (p *Poller) LoadIfChanged(ctx context.Context, load func(context.Context) error) error {
	if p.Signal == nil {
		return load(ctx)
	}
	startedAt := time.Now()
	content, err := ReadAll(ctx, p.Signal.store.Objects, p.Signal.key)
	isRead := err == nil || errors.Is(err, fs.ErrNotExist)
	p.mu.Lock()
	isChanged, isDue := !isRead || string(content) != p.seen, startedAt.Sub(p.loadedAt) >= p.MaxInterval
	p.mu.Unlock()
	p.Signal.store.activity.recordPoll(isChanged, !isRead && ctx.Err() == nil || time.Since(startedAt) > disruptionThreshold)
	if !isChanged && !isDue {
		return nil
	}
	if err = load(ctx); err != nil || !isRead {
		startedAt = time.Time{}
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	p.seen, p.loadedAt = string(content), startedAt
	return err
}

// Activity has the monotonic times at which a Poller last found a change, and last found the store unresponsive.
type Activity struct{ ChangedAt, DisruptedAt time.Time }

type activityTracker struct {
	mu sync.Mutex
	Activity
}

func (t *activityTracker) recordPoll(isChanged, isDisrupted bool) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if isChanged || isDisrupted {
		t.ChangedAt = time.Now()
	}
	if isDisrupted {
		t.DisruptedAt = t.ChangedAt
	}
}

// GetActivity returns what the store's pollers have observed. A directory always counts as just changed, because its
// operations are free.
func (s *Store) GetActivity() Activity {
	if s.Immutable == s.Objects {
		return Activity{ChangedAt: time.Now()}
	}
	s.activity.mu.Lock()
	defer s.activity.mu.Unlock()
	return s.activity.Activity
}
