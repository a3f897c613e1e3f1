package httpapi

import (
	"cmp"
	"context"
	"errors"
	"net/http"
	"time"

	"offing/registry"
	"offing/registry/osv"
	"offing/storage"
)

// unavailableRetryAfter is the suggested delay while the store or the advisories are unavailable.
const unavailableRetryAfter = 5 * time.Second

var statusByKind = map[error]int{
	registry.ErrInvalidInput:    http.StatusBadRequest,
	registry.ErrForbidden:       http.StatusForbidden,
	registry.ErrNotFound:        http.StatusNotFound,
	registry.ErrConflict:        http.StatusConflict,
	registry.ErrTooLarge:        http.StatusUnprocessableEntity,
	registry.ErrQuotaExceeded:   http.StatusTooManyRequests,
	registry.ErrUpstream:        http.StatusBadGateway,
	registry.ErrUnavailable:     http.StatusServiceUnavailable,
	registry.ErrUpstreamTimeout: http.StatusGatewayTimeout,
}

// MapError converts err to the HTTP error that the client receives. An unknown error becomes status 500, never 404.
func MapError(err error) *registry.HTTPError {
	if httpErr, ok := errors.AsType[*registry.HTTPError](err); ok {
		return httpErr
	}
	if domainErr, ok := errors.AsType[*registry.Error](err); ok {
		status := cmp.Or(statusByKind[domainErr.Kind], http.StatusInternalServerError)
		return &registry.HTTPError{Status: status, Summary: domainErr.Message, RetryAfter: domainErr.RetryAfter, NeedsSignIn: errors.Is(err, registry.ErrSignInRequired)}
	}
	if denial, ok := errors.AsType[*registry.DeniedError](err); ok {
		return &registry.HTTPError{Status: http.StatusForbidden, Summary: denial.Error(), Detail: denial.FormatDetail()}
	}
	if limit, ok := errors.AsType[*http.MaxBytesError](err); ok {
		return registry.NewHTTPError(http.StatusRequestEntityTooLarge, "the request body is over the limit of %d bytes (limits.body)", limit.Limit)
	}
	if _, ok := errors.AsType[*osv.NotLoadedError](err); ok || errors.Is(err, storage.ErrUnavailable) {
		return &registry.HTTPError{Status: http.StatusServiceUnavailable, Summary: err.Error(), RetryAfter: unavailableRetryAfter}
	}
	if errors.Is(err, context.DeadlineExceeded) {
		return registry.NewHTTPError(http.StatusGatewayTimeout, "the request timed out: %v; try again", err)
	}
	return registry.NewHTTPError(http.StatusInternalServerError, "the mirror failed: %v", err)
}
