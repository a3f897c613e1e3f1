package flight

import (
	"context"
	"errors"
	"strings"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"
)

func sleepOneSecond() error {
	time.Sleep(time.Second)
	return nil
}

func TestTask_ContinuesAfterCallerCancels(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		task := Start(func() (int, error) { return 7, sleepOneSecond() })
		ctx, cancel := context.WithCancel(t.Context())
		cancel()
		if _, err := task.Wait(ctx); !errors.Is(err, context.Canceled) {
			t.Errorf("Wait with a canceled context returned %v", err)
		}
		if value, err := task.Wait(t.Context()); value != 7 || err != nil {
			t.Errorf("Wait returned %d, %v; expected 7", value, err)
		}
	})
}

func TestTask_PanicBecomesError(t *testing.T) {
	var tasks Map[string, int]
	var stack string
	defer AddPanicHandler(func(err *PanicError) { stack = err.Stack })()
	_, err := tasks.JoinOrStart("key", func() (int, error) { panic("parser bug") }).Wait(t.Context())
	if err == nil || !strings.Contains(err.Error(), "parser bug") || len(tasks.tasks) != 0 {
		t.Errorf("Wait returned %v, and %d tasks remain", err, len(tasks.tasks))
	}
	if !strings.Contains(stack, "TestTask_PanicBecomesError") {
		t.Errorf("the stack %q omits the function that panicked", stack)
	}
}

func TestTask_TimeoutCountsFromStart(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		const timeout = 500 * time.Millisecond
		job := new(Group).JoinOrStart(sleepOneSecond)
		aborted := make(chan struct{})
		close(aborted)
		if job.WaitTimedOut(timeout, aborted) || job.WaitWithTimeout(timeout, aborted) || time.Since(job.GetStartTime()) != 0 {
			t.Error("a closed abort channel did not prevent the wait")
		}
		time.Sleep(timeout / 2)
		if !job.WaitTimedOut(timeout, nil) || time.Since(job.GetStartTime()) != timeout {
			t.Errorf("the wait ended at %s, expected a timeout at %s", time.Since(job.GetStartTime()), timeout)
		}
		if job.WaitTimedOut(timeout, nil) {
			t.Error("an elapsed timeout was reported twice")
		}
		if !job.WaitWithTimeout(time.Hour, nil) || time.Since(job.GetStartTime()) != time.Second {
			t.Errorf("the wait ended at %s, expected completion at 1s", time.Since(job.GetStartTime()))
		}
	})
}

func TestGroup_SharesRunningAndQueuedJobs(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var group Group
		running := group.JoinOrStart(sleepOneSecond)
		queued := group.StartAfterCurrent(sleepOneSecond)
		if queued == running || group.JoinOrStart(sleepOneSecond) != running || group.StartAfterCurrent(sleepOneSecond) != queued {
			t.Error("expected one running job and one queued job")
		}
		if <-queued.Done(); time.Since(running.GetStartTime()) != 2*time.Second || group.GetRunning() != nil {
			t.Errorf("both jobs finished after %s, expected 2s and an idle group", time.Since(running.GetStartTime()))
		}
	})
}

// JoinOrStart must not start a job between the scheduling of a queued job and its start.
func TestGroup_NeverRunsTwoJobs(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var group Group
		var activeCount atomic.Int32
		work := func() error {
			if activeCount.Add(1) > 1 {
				t.Error("two jobs are running")
			}
			defer activeCount.Add(-1)
			return sleepOneSecond()
		}
		for range 100 {
			queued, joined := group.StartAfterCurrent(work), group.JoinOrStart(work)
			<-queued.Done()
			<-joined.Done()
		}
	})
}

func TestMap_DeduplicatesByKey(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var tasks Map[string, int]
		work := func() (int, error) { return 0, sleepOneSecond() }
		first := tasks.JoinOrStart("a", work)
		if tasks.JoinOrStart("a", work) != first || tasks.JoinOrStart("b", work) == first {
			t.Error("expected one task per key")
		}
		time.Sleep(time.Second / 2)
		tasks.ForgetKey("a")
		second := tasks.JoinOrStart("a", work)
		if <-first.Done(); second == first || tasks.JoinOrStart("a", work) != second {
			t.Error("the forgotten task was joined, or it removed its successor")
		}
		<-second.Done()
	})
}
