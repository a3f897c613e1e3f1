package upstream

import (
	"crypto/x509"
	"errors"
	"fmt"
	"net/http"
	"time"
)

// StatusError is an unexpected HTTP status from an upstream.
type StatusError struct {
	Host   string
	Status int
	// RetryAfter is the remaining delay that the server requested, or zero.
	RetryAfter time.Duration
}

func newStatusError(resp *http.Response) *StatusError {
	return &StatusError{Host: resp.Request.URL.Host, Status: resp.StatusCode, RetryAfter: parseRetryAfter(resp)}
}

// IsRateLimit reports whether the status is 429, or 503 with a Retry-After header.
func (e *StatusError) IsRateLimit() bool {
	return e.Status == http.StatusTooManyRequests || e.RetryAfter > 0
}

func (e *StatusError) Error() string {
	text := fmt.Sprintf("%s answered %d %s", e.Host, e.Status, http.StatusText(e.Status))
	switch e.Status {
	case http.StatusUnauthorized, http.StatusForbidden:
		return text + "; check the upstream's credentials"
	case http.StatusLoopDetected:
		return text + "; the upstream leads back to this mirror, so name another"
	default:
		return text
	}
}

// IsNotFound reports whether err is a 404, 410 or 451 response from an upstream.
func IsNotFound(err error) bool {
	e, ok := errors.AsType[*StatusError](err)
	return ok && (e.Status == http.StatusNotFound || e.Status == http.StatusGone || e.Status == http.StatusUnavailableForLegalReasons)
}

// wrapWithIssuer adds the certificate's issuer to an unknown-authority error.
func wrapWithIssuer(err error) error {
	if unknown, ok := errors.AsType[x509.UnknownAuthorityError](err); ok && unknown.Cert != nil {
		return fmt.Errorf("%w: it was issued by %q; if you trust that issuer, add its PEM file to ca_files", err, unknown.Cert.Issuer)
	}
	return err
}
