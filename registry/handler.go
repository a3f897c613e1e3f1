package registry

import (
	"context"
	"fmt"
	"net/http"
	"strings"
	"time"
	"unicode"

	"offing/internal/lib/sanitize"
	"offing/registry/policy"
	"offing/storage/digest"
)

// Handler serves one ecosystem's routes. It parses requests and passes them to a Repository; it contains no policy.
type Handler interface {
	// ServeRequest writes a response, or returns an error without having written anything.
	ServeRequest(w http.ResponseWriter, r *Request) error
	// FormatError sets header and returns the body from which this ecosystem's clients best display err.
	FormatError(err *HTTPError, r *Request, header http.Header) []byte
}

// Repository is the mirror's request pipeline for one ecosystem. Every method that takes a Request applies the policy
// of the caller's ring. name need not be canonical, and file is a File.Name with or without its sidecar suffix.
type Repository interface {
	// ServeIndex writes the package's filtered index in format.
	ServeIndex(w http.ResponseWriter, r *Request, name string, format IndexFormat) error
	// RenderIndex returns the uncompressed body that ServeIndex would write. The caller must not modify it.
	RenderIndex(r *Request, name string, format IndexFormat) ([]byte, error)
	// ServeFile authorizes a download and serves the file from memory, the store or upstream.
	ServeFile(w http.ResponseWriter, r *Request, name, file string) error
	// GetFileChecksum returns the digest, with algorithm, of the content that ServeFile would serve, or the same error.
	GetFileChecksum(r *Request, name, file, algorithm string) (digest.Digest, error)
	// AuthorizeDownload returns the error that ServeFile would return for a denied file, and serves nothing.
	AuthorizeDownload(r *Request, name, file string) error
	// ListAdvisories returns the advisories that affect version, including those that do not deny it.
	ListAdvisories(r *Request, name, version string) ([]policy.Advisory, error)
	// AuthorizePackage returns an error if name is invalid, or if the limits of the caller's ring exclude it.
	AuthorizePackage(r *Request, name string) error
	// RecordUnknownFileDenial writes an audit event for a file that the handler denied because no index lists it.
	RecordUnknownFileDenial(r *Request, name string, fileDigest digest.Digest)
	// NewAgeChecker returns a function that evaluates a whole index, which cannot be filtered, by its publish time. It
	// applies the minimum age and the freezes of ring. confirmedAt is when upstream last confirmed the index.
	NewAgeChecker(ring *policy.Ring, confirmedAt time.Time) (func(published time.Time) policy.Verdict, error)
	// WithUpstreamTimeout returns a context for an optional upstream request. It expires after RefreshTimeout, or
	// immediately if the public upstream is known to be failing.
	WithUpstreamTimeout(ctx context.Context) (context.Context, context.CancelFunc)
}

// Request is an HTTP request after routing and authentication.
type Request struct {
	*http.Request
	// Path is the decoded path below the mount, without a leading slash. It contains no "." or ".." segment, backslash
	// or control character.
	Path string
	// BaseURL is the public URL of the mount. It ends in a slash.
	BaseURL string
	// MirrorBaseURL is empty unless the request was redirected from a public registry. BaseURL is then a URL on that
	// registry, and MirrorBaseURL is the URL of the mount.
	MirrorBaseURL string
	Caller        *Caller
	// ViaGateway is true if the request has a BaseURLHeader or a PublicURLHeader.
	ViaGateway bool
}

// AcceptsGzip reports whether the response may use the gzip content encoding.
func (r *Request) AcceptsGzip() bool {
	for _, value := range r.Header["Accept-Encoding"] {
		for coding := range strings.SplitSeq(value, ",") {
			name, weight, hasWeight := strings.Cut(coding, ";")
			if strings.EqualFold(strings.TrimSpace(name), "gzip") {
				return !hasWeight || strings.Trim(weight, " qQ=.0") != ""
			}
		}
	}
	return false
}

// HTTPError is an error response. Only HTTP handlers create one; other code returns an Error or a DeniedError.
type HTTPError struct {
	Status int
	// Summary states the cause and the next step.
	Summary string
	// Detail has further lines for clients that print the body. It may be empty.
	Detail     string
	RetryAfter time.Duration
	// NeedsSignIn is true if the cause is ErrSignInRequired.
	NeedsSignIn bool
}

// NewHTTPError returns an HTTPError with a formatted summary.
func NewHTTPError(status int, format string, args ...any) *HTTPError {
	return &HTTPError{Status: status, Summary: fmt.Sprintf(format, args...)}
}

func (e *HTTPError) Error() string { return e.Summary }

// FormatLine returns the summary as one bounded line of printable ASCII, for a header or a reason phrase.
func (e *HTTPError) FormatLine() string {
	const maxLength = 900
	line := strings.Map(func(r rune) rune {
		switch {
		case r > unicode.MaxASCII:
			return '?'
		case unicode.IsControl(r):
			return ' '
		}
		return r
	}, e.Summary)
	return line[:min(len(line), maxLength)]
}

// FormatText returns the summary and the detail without terminal control characters.
func (e *HTTPError) FormatText() string {
	lines := []string{sanitize.ReplaceUnprintable(e.Summary)}
	for line := range strings.Lines(e.Detail) {
		lines = append(lines, sanitize.ReplaceUnprintable(strings.TrimSuffix(line, "\n")))
	}
	return strings.Join(lines, "\n")
}
