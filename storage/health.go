package storage

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"log/slog"
	"slices"
	"time"

	"offing/internal/lib/breaker"
)

const probeInterval = 500 * time.Millisecond

// The steps at which a probe can fail.
var (
	errCannotWrite  = errors.New("cannot write")
	errCannotRead   = errors.New("cannot read")
	errCannotList   = errors.New("cannot list")
	errCannotDelete = errors.New("cannot delete")
)

// Health records the latest failure of a backend until a probe succeeds. The zero value is healthy.
type Health struct{ breaker breaker.Breaker }

// RecordFailure wraps cause with ErrUnavailable, records the result and returns it.
func (h *Health) RecordFailure(cause error) error {
	err := WrapUnavailable(cause)
	h.breaker.RecordError(err)
	return err
}

// runProbes probes b whenever a failure is recorded, until ctx is canceled. It logs each outage once.
func (h *Health) runProbes(ctx context.Context, b Bucket, log *slog.Logger) {
	isLogged := false
	runPeriodically(ctx, probeInterval, func() {
		if err := h.breaker.Err(); err != nil && !isLogged {
			log.Warn("storage is failing", "error", err)
			isLogged = true
		}
		if h.breaker.RunProbe(func() error { return probeBucket(ctx, b) }) {
			log.Info("storage is working again")
			isLogged = false
		}
	})
}

// probeBucket writes, reads, lists and deletes a test object. The error names the operation that failed.
func probeBucket(ctx context.Context, b Bucket) (err error) {
	name := rand.Text()
	key := probePrefix + name
	if err := WriteAll(ctx, b, key, []byte(name)); err != nil {
		return newProbeError(errCannotWrite, err)
	}
	defer func() {
		if deleteErr := b.Delete(ctx, key); deleteErr != nil && err == nil {
			err = newProbeError(errCannotDelete, deleteErr)
		}
	}()
	data, err := ReadAll(ctx, b, key)
	if err == nil && string(data) != name {
		err = errors.New("the content read differs from the content written")
	}
	if err != nil {
		return newProbeError(errCannotRead, err)
	}
	objects, err := b.List(ctx, probePrefix)
	if err == nil && !slices.ContainsFunc(objects, func(o Object) bool { return o.Key == key }) {
		err = errors.New("an object that was just written is not listed")
	}
	if err != nil {
		return newProbeError(errCannotList, err)
	}
	return nil
}

func newProbeError(step, err error) error {
	if !errors.Is(err, ErrUnavailable) {
		err = WrapUnavailable(err)
	}
	return fmt.Errorf("%w: %w", step, err)
}

// runPeriodically calls do once per interval until ctx is canceled.
func runPeriodically(ctx context.Context, interval time.Duration, do func()) {
	ticker := time.NewTicker(interval)
	defer ticker.Stop()
	for {
		select {
		case <-ctx.Done():
			return
		case <-ticker.C:
			do()
		}
	}
}
