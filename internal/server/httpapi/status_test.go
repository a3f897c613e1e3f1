package httpapi

import (
	"errors"
	"fmt"
	"io"
	"testing"

	"offing/internal/lib/httpx"
	"offing/registry"
	"offing/registry/upstream"
	"offing/storage"
)

func TestMapError_Statuses(t *testing.T) {
	for err, expected := range map[error]int{
		registry.NewNotFoundError("no such package"):             404,
		&registry.DeniedError{}:                                  403,
		errors.New("internal error: index out of range"):         500,
		upstream.WrapError(io.ErrUnexpectedEOF):                  502,
		upstream.WrapError(&upstream.StatusError{Status: 404}):   502,
		upstream.WrapError(&upstream.StatusError{Status: 429}):   503,
		storage.ErrUnavailable:                                   503,
		upstream.WrapError(httpx.ErrIdleTimeout):                 504,
		registry.NewError(registry.ErrQuotaExceeded, "too many"): 429,
	} {
		if actual := MapError(fmt.Errorf("context: %w", err)).Status; actual != expected {
			t.Errorf("%v: status %d, expected %d", err, actual, expected)
		}
	}
}
