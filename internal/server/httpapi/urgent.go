package httpapi

import (
	"context"
	"strings"
	"sync/atomic"
	"time"

	"offing/internal/api"
)

// maxPause limits the time that a request waits for an urgent request.
const maxPause = 500 * time.Millisecond

// isUrgentRoute reports whether path is one of the API routes that stop an incident.
func isUrgentRoute(path string) bool {
	route, isAPIRoute := strings.CutPrefix(path, api.Root[1:])
	return isAPIRoute && (route == api.BlockPath || route == api.FreezePath || route == api.RevokeTokenPath)
}

// pauseGate delays new requests while an urgent request is in progress. Go's scheduler has no priorities, so otherwise
// that request would queue behind every runnable goroutine after each of its system calls.
type pauseGate struct {
	// pause is done when the latest urgent request finishes or maxPause elapses. It is nil if there is none.
	pause atomic.Pointer[context.Context]
}

// beginPause makes waitForPause block until endPause is called or maxPause elapses.
func (g *pauseGate) beginPause() (endPause func()) {
	pause, cancel := context.WithTimeout(context.Background(), maxPause)
	g.pause.Store(&pause)
	return func() {
		g.pause.CompareAndSwap(&pause, nil)
		cancel()
	}
}

func (g *pauseGate) waitForPause() {
	if pause := g.pause.Load(); pause != nil {
		<-(*pause).Done()
	}
}
