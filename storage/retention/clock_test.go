package retention

import (
	"context"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"offing/internal/lib/failure"
	"offing/storage"
)

const twoYears = 730 * day

func openBucket(t *testing.T) storage.Bucket {
	t.Helper()
	store, err := storage.Open(t.Context(), storage.Options{Location: t.TempDir()})
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _ = store.Close(context.Background()) })
	return store.Objects
}

func openClock(t *testing.T, bucket storage.Bucket, getWall func() time.Time) *Clock {
	t.Helper()
	c, err := OpenClock(t.Context(), bucket, getWall)
	if err != nil {
		t.Fatal(err)
	}
	return c
}

func TestClock_IgnoresShortStep(t *testing.T) {
	for _, step := range []time.Duration{twoYears, -twoYears} {
		bucket := openBucket(t)
		synctest.Test(t, func(t *testing.T) {
			var offset atomic.Int64
			var failures failure.Tracker
			c := openClock(t, bucket, func() time.Time { return time.Now().Add(time.Duration(offset.Load())) })
			go c.Run(t.Context(), &failures)
			offset.Store(int64(step))
			time.Sleep(12 * time.Second)
			if earliest, latest := time.Until(c.GetEarliestNow()), time.Until(c.GetLatestNow()); earliest > 3*time.Minute || latest < -3*time.Minute || len(failures.ListActive()) != 1 {
				t.Errorf("during a step of %v: offsets %v and %v, failures %v", step, earliest, latest, failures.ListActive())
			}
			offset.Store(0)
			time.Sleep(time.Minute)
			if now := time.Now(); !c.GetEarliestNow().Equal(now) || !c.GetLatestNow().Equal(now) || len(failures.ListActive()) != 0 {
				t.Errorf("after a step of %v: time %v, failures %v", step, c.GetEarliestNow(), failures.ListActive())
			}
		})
	}
}

func TestOpenClock_AcceptsOnlyShortDowntime(t *testing.T) {
	// The second object is all that a store from before the retention clock has.
	for _, key := range []string{Key, fallbackPrefix + "segment"} {
		bucket, storedAt := openBucket(t), time.Now()
		if err := storage.WriteAll(t.Context(), bucket, key, []byte(formatTime(storedAt))); err != nil {
			t.Fatal(err)
		}
		for downtime, expected := range map[time.Duration]time.Duration{3 * day: 3 * day, twoYears: 0} {
			c := openClock(t, bucket, func() time.Time { return storedAt.Add(downtime) })
			if actual := c.GetEarliestNow().Sub(storedAt); (actual - expected).Abs() > time.Hour {
				t.Errorf("%s after %v: the clock advanced by %v, expected %v", key, downtime, actual, expected)
			}
		}
	}
}
