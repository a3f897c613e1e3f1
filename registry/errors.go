package registry

import (
	"errors"
	"fmt"
	"net/http"
	"slices"
	"time"
)

// The kinds of Error. Test for one with errors.Is. The server maps each to an HTTP status.
var (
	ErrInvalidInput    = errors.New("invalid input")
	ErrNotFound        = errors.New("not found")
	ErrForbidden       = errors.New("forbidden")
	ErrConflict        = errors.New("conflict with the current state")
	ErrTooLarge        = errors.New("result too large")
	ErrQuotaExceeded   = errors.New("quota exceeded")
	ErrUnavailable     = errors.New("temporarily unavailable")
	ErrUpstream        = errors.New("upstream failure")
	ErrUpstreamTimeout = errors.New("upstream timeout")
)

// Error is a domain error with a message for the client.
type Error struct {
	// Kind is one of this package's sentinel errors.
	Kind error
	// Message states the cause and the next step.
	Message string
	// RetryAfter is the suggested delay before a retry, or zero.
	RetryAfter time.Duration
	// Cause is the underlying error, or nil.
	Cause error
}

func (e *Error) Error() string { return e.Message }

// Is reports whether target is e.Kind.
func (e *Error) Is(target error) bool { return target == e.Kind }

// Unwrap returns e.Cause.
func (e *Error) Unwrap() error { return e.Cause }

// NewError returns an Error of the given kind with a formatted message.
func NewError(kind error, format string, args ...any) *Error {
	return &Error{Kind: kind, Message: fmt.Sprintf(format, args...)}
}

// NewInvalidInputError returns an Error of kind ErrInvalidInput.
func NewInvalidInputError(format string, args ...any) *Error {
	return NewError(ErrInvalidInput, format, args...)
}

// NewNotFoundError returns an Error of kind ErrNotFound. Use it only when the resource is known not to exist: clients
// do not retry, and some fall back to another registry.
func NewNotFoundError(format string, args ...any) *Error {
	return NewError(ErrNotFound, format, args...)
}

// NewUnavailableError returns an Error of kind ErrUnavailable that suggests a retry after retryAfter.
func NewUnavailableError(retryAfter time.Duration, format string, args ...any) *Error {
	err := NewError(ErrUnavailable, format, args...)
	err.RetryAfter = retryAfter
	return err
}

// IsTransient reports whether err is a failure of the mirror or of a dependency, so that a retry can succeed. It
// returns false for nil, for a policy denial and for an error that the request itself caused.
func IsTransient(err error) bool {
	if e, ok := errors.AsType[*Error](err); ok {
		return slices.Contains([]error{ErrUnavailable, ErrUpstream, ErrUpstreamTimeout}, e.Kind)
	}
	if e, ok := errors.AsType[*HTTPError](err); ok {
		return e.Status >= http.StatusInternalServerError
	}
	_, isDenied := errors.AsType[*DeniedError](err)
	return err != nil && !isDenied
}
