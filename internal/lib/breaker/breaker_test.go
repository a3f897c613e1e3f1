package breaker

import (
	"errors"
	"testing"
	"testing/synctest"
	"time"
)

var errFirst, errSecond = errors.New("first failure"), errors.New("second failure")

func isClosed(channel <-chan struct{}) bool {
	select {
	case <-channel:
		return true
	default:
		return false
	}
}

func TestBreaker_ReportsTransitionsOnce(t *testing.T) {
	var b Breaker
	for range 2 {
		failed := b.GetFailureChannel()
		if b.RecordSuccess() || b.Err() != nil || isClosed(failed) {
			t.Fatal("expected a healthy breaker")
		}
		if !b.RecordError(errFirst) || b.RecordError(errSecond) {
			t.Error("expected only the first failure to be a transition")
		}
		if !errors.Is(b.Err(), errSecond) || !isClosed(failed) || !isClosed(b.GetFailureChannel()) {
			t.Errorf("Err returned %v, expected the latest failure and closed channels", b.Err())
		}
		if !b.RecordSuccess() {
			t.Error("the recovery was not reported")
		}
	}
}

func TestAllowAttempt_BacksOffWhileFailing(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var b Breaker
		b.RecordError(errFirst)
		for range 30 {
			if b.AllowAttempt() {
				t.Fatal("an attempt was allowed within the backoff interval")
			}
			time.Sleep(2 * maxRetryInterval)
			if !b.AllowAttempt() {
				t.Fatal("no attempt was allowed after the maximum interval")
			}
		}
		if b.RecordSuccess(); !b.AllowAttempt() {
			t.Error("a healthy breaker denied an attempt")
		}
	})
}

func TestRunProbe_KeepsConcurrentFailure(t *testing.T) {
	var b Breaker
	b.RunProbe(func() error { t.Error("a healthy breaker ran the probe"); return nil })
	b.RecordError(errFirst)
	if b.RunProbe(func() error { return errFirst }) || b.RunProbe(func() error { b.RecordError(errSecond); return nil }) {
		t.Error("the breaker recovered despite a failure")
	}
	if !b.RunProbe(func() error { return nil }) || b.Err() != nil {
		t.Errorf("Err returned %v after a successful probe", b.Err())
	}
}

func TestStartTimeout_CountsFromFirstCall(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var b Breaker
		b.StartTimeout(time.Second)
		b.RecordSuccess()
		if time.Sleep(time.Minute); b.Err() != nil {
			t.Fatalf("Err returned %v after a success", b.Err())
		}
		startedAt := time.Now()
		b.StartTimeout(time.Second)
		time.Sleep(time.Second / 2)
		b.StartTimeout(time.Second)
		if <-b.GetFailureChannel(); time.Since(startedAt) != time.Second || !errors.Is(b.Err(), ErrTimeout) {
			t.Errorf("failed with %v after %s, expected ErrTimeout after 1s", b.Err(), time.Since(startedAt))
		}
	})
}
