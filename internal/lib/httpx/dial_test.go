package httpx

import (
	"context"
	"errors"
	"net"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"
)

func TestHedgeDial_RepeatsDroppedAttempts(t *testing.T) {
	for droppedCount, expectedErr := range map[int32]error{0: nil, 2: nil, 3: context.DeadlineExceeded} {
		synctest.Test(t, func(t *testing.T) {
			var attemptCount atomic.Int32
			dial := HedgeDial(func(ctx context.Context, _, _ string) (net.Conn, error) {
				if attemptCount.Add(1) <= droppedCount {
					<-ctx.Done()
					return nil, ctx.Err()
				}
				conn, _ := net.Pipe()
				return conn, nil
			}, time.Second, 3)
			ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
			defer cancel()
			_, err := dial(ctx, "tcp", "mirror.test:80")
			if expectedCount := min(droppedCount+1, 3); !errors.Is(err, expectedErr) || attemptCount.Load() != expectedCount {
				t.Errorf("error = %v after %d attempts, expected %v after %d", err, attemptCount.Load(), expectedErr, expectedCount)
			}
		})
	}
}
