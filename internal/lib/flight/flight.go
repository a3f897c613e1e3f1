// Package flight deduplicates concurrent work. A task runs in its own
// goroutine, so it continues when a caller's context is canceled.
package flight

import (
	"context"
	"sync"
	"time"
)

// Task is a function call in progress that any number of goroutines can wait for.
type Task[V any] struct {
	startedAt time.Time
	done      chan struct{}
	value     V
	err       error
}

// Job is a Task that returns only an error.
type Job = Task[struct{}]

// Start runs work in a new goroutine. A panic in work becomes a *PanicError:
// tasks parse upstream documents, and a parser bug must fail the affected
// requests, as it would under net/http, instead of the process.
func Start[V any](work func() (V, error)) *Task[V] {
	t := &Task[V]{startedAt: time.Now(), done: make(chan struct{})}
	go func() {
		defer close(t.done)
		defer RecoverPanic(&t.err)
		t.value, t.err = work()
	}()
	return t
}

// Wait returns the task's result, or ctx.Err() if ctx is canceled first.
func (t *Task[V]) Wait(ctx context.Context) (V, error) {
	select {
	case <-t.done:
		return t.value, t.err
	case <-ctx.Done():
		var zero V
		return zero, ctx.Err()
	}
}

// WaitWithTimeout waits until the task finishes, timeout has elapsed since the
// task started, or abort is closed. It reports whether the task has finished.
// abort may be nil.
func (t *Task[V]) WaitWithTimeout(timeout time.Duration, abort <-chan struct{}) bool {
	timer := time.NewTimer(timeout - time.Since(t.startedAt))
	defer timer.Stop()
	select {
	case <-t.done:
	case <-timer.C:
	case <-abort:
	}
	return t.IsDone()
}

// WaitTimedOut waits like WaitWithTimeout, and reports whether it blocked and
// the task is still running. It returns false immediately if abort is already
// closed or timeout has already elapsed.
func (t *Task[V]) WaitTimedOut(timeout time.Duration, abort <-chan struct{}) bool {
	select {
	case <-abort:
		return false
	default:
		return time.Since(t.startedAt) < timeout && !t.WaitWithTimeout(timeout, abort)
	}
}

// Done returns a channel that is closed when the task finishes.
func (t *Task[V]) Done() <-chan struct{} { return t.done }

// IsDone reports whether the task has finished.
func (t *Task[V]) IsDone() bool {
	select {
	case <-t.done:
		return true
	default:
		return false
	}
}

// GetStartTime returns when the task was created.
func (t *Task[V]) GetStartTime() time.Time { return t.startedAt }

// Group runs at most one Job at a time. The zero value is ready to use, and it
// is safe for concurrent use.
type Group struct {
	mu              sync.Mutex
	running, queued *Job
}

// JoinOrStart returns the running or queued job. If there is none, it starts work.
func (g *Group) JoinOrStart(work func() error) *Job {
	g.mu.Lock()
	defer g.mu.Unlock()
	if current := g.getCurrentLocked(); current != nil {
		return current
	}
	g.running = Start(func() (struct{}, error) { return struct{}{}, work() })
	return g.running
}

// StartAfterCurrent returns a job whose work begins after this call. Callers
// that arrive while a job is running share one queued job, which runs the work
// of the first of them.
func (g *Group) StartAfterCurrent(work func() error) *Job {
	g.mu.Lock()
	defer g.mu.Unlock()
	if g.queued == nil {
		previous := g.running
		g.queued = Start(func() (struct{}, error) {
			if previous != nil {
				<-previous.done
			}
			g.mu.Lock()
			g.running, g.queued = g.queued, nil
			g.mu.Unlock()
			return struct{}{}, work()
		})
	}
	return g.queued
}

// GetRunning returns the running job, else the queued job, else nil.
func (g *Group) GetRunning() *Job {
	g.mu.Lock()
	defer g.mu.Unlock()
	return g.getCurrentLocked()
}

func (g *Group) getCurrentLocked() *Job {
	if g.running != nil && !g.running.IsDone() {
		return g.running
	}
	return g.queued
}

// Map deduplicates tasks by key. It does not cache results. The zero value is
// ready to use, and it is safe for concurrent use.
type Map[K comparable, V any] struct {
	mu    sync.Mutex
	tasks map[K]*Task[V]
}

// JoinOrStart returns the running task for key. If there is none, it starts work.
func (m *Map[K, V]) JoinOrStart(key K, work func() (V, error)) *Task[V] {
	m.mu.Lock()
	defer m.mu.Unlock()
	if running := m.tasks[key]; running != nil {
		return running
	}
	if m.tasks == nil {
		m.tasks = map[K]*Task[V]{}
	}
	var task *Task[V]
	task = Start(func() (V, error) {
		defer func() {
			m.mu.Lock()
			defer m.mu.Unlock()
			if m.tasks[key] == task {
				delete(m.tasks, key)
			}
		}()
		return work()
	})
	m.tasks[key] = task
	return task
}

// ForgetKey makes the next JoinOrStart for key start a new task. A running
// task continues, and its waiters receive its result.
func (m *Map[K, V]) ForgetKey(key K) {
	m.mu.Lock()
	defer m.mu.Unlock()
	delete(m.tasks, key)
}
