package upstream

import (
	"context"
	"errors"
	"io/fs"
	"time"

	"offing/internal/lib/flight"
	"offing/internal/lib/httpx"
	"offing/registry"
)

// WrapError converts the failure of an upstream request to a registry.Error that wraps it. It returns nil for nil, and
// a registry.Error, a panic or a local file error unchanged. The kind is never registry.ErrNotFound, because a client must not take an upstream
// failure for the absence of a package.
func WrapError(err error) error {
	_, isPanic := errors.AsType[*flight.PanicError](err)
	_, isFileError := errors.AsType[*fs.PathError](err)
	if _, isWrapped := errors.AsType[*registry.Error](err); isWrapped || isPanic || isFileError || err == nil {
		return err
	}
	var wrapped *registry.Error
	switch status, ok := errors.AsType[*StatusError](err); {
	case ok && status.IsRateLimit():
		wrapped = registry.NewUnavailableError(max(status.RetryAfter, time.Second), "upstream is rate limiting the mirror: %v", err)
	case errors.Is(err, httpx.ErrIdleTimeout) || errors.Is(err, context.DeadlineExceeded):
		wrapped = registry.NewError(registry.ErrUpstreamTimeout, "upstream timed out: %v; try again", err)
	default:
		wrapped = registry.NewError(registry.ErrUpstream, "upstream failed: %v", err)
	}
	wrapped.Cause = err
	return wrapped
}
