package httpx

import (
	"context"
	"net"
	"time"
)

// DialFunc has the signature of http.Transport.DialContext.
type DialFunc func(ctx context.Context, network, address string) (net.Conn, error)

// HedgeDial returns a DialFunc that calls dial again after each interval without a result, up to maxAttempts calls in
// total, and returns the first result. A server whose listen queue is full drops connection attempts, and the kernel
// repeats one only after a second.
func HedgeDial(dial DialFunc, interval time.Duration, maxAttempts int) DialFunc {
	return func(ctx context.Context, network, address string) (net.Conn, error) {
		type result struct {
			conn net.Conn
			err  error
		}
		ctx, cancel := context.WithCancel(ctx)
		defer cancel()
		results, done := make(chan result), make(chan struct{})
		defer close(done)
		for attempt := 1; ; attempt++ {
			go func() {
				conn, err := dial(ctx, network, address)
				select {
				case results <- result{conn, err}:
				case <-done:
					if err == nil {
						_ = conn.Close() // Another attempt has won.
					}
				}
			}()
			var nextAttempt <-chan time.Time
			if attempt < maxAttempts {
				nextAttempt = time.After(interval)
			}
			select {
			case r := <-results:
				return r.conn, r.err
			case <-nextAttempt:
			}
		}
	}
}
