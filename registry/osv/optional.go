package osv

import (
	"context"
	"sync"
	"sync/atomic"
	"time"
)

const (
	// A request waits at most firstLoadTimeout for the first sync of an optional ecosystem, or firstUpdateTimeout if the
	// store has supplied earlier advisories.
	firstLoadTimeout   = time.Minute
	firstUpdateTimeout = 3 * time.Second
)

// activation starts the syncs of one ecosystem.
type activation struct {
	once sync.Once
	// started is closed when the ecosystem becomes active.
	started chan struct{}
	// isSettled is true once requests no longer wait for the first sync.
	isSettled atomic.Bool
}

func (a *activation) startSyncs() { a.once.Do(func() { close(a.started) }) }

func (a *activation) isActive() bool {
	select {
	case <-a.started:
		return true
	default:
		return false
	}
}

// IsActive reports whether the ecosystem with the given OSV name is synced. An optional ecosystem is not, until
// ActivateEcosystem is called or the store has its advisories.
func (f *Feed) IsActive(ecosystem string) bool {
	s := f.findSyncer(ecosystem)
	return s != nil && s.isActive()
}

// ActivateEcosystem starts syncing the ecosystem with the given OSV name, and waits for the first sync of Run. GetIndex
// has the result. After that sync, ActivateEcosystem does not lock or allocate.
func (f *Feed) ActivateEcosystem(ctx context.Context, ecosystem string) {
	s := f.findSyncer(ecosystem)
	if s == nil || s.isSettled.Load() {
		return
	}
	s.startSyncs()
	timeout := firstLoadTimeout
	if s.current.Load().notLoaded == nil {
		timeout = firstUpdateTimeout
	}
	select {
	case <-ctx.Done():
		return
	case <-s.firstSync.done:
	case <-time.After(timeout):
	}
	s.isSettled.Store(true)
}
