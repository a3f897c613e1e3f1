// Package api defines the wire types of the JSON API under /api/v1/, and a client for it. The handlers are in
// package httpapi.
package api

import (
	"encoding/json/jsontext"
	"encoding/json/v2"
	"net/http"
	"time"

	"offing/registry"
)

// Root is the path prefix of every API route.
const Root = "/api/v1/"

// Route paths, relative to Root.
const (
	ExplainPath = "explain"
	DiffPath    = "diff"
	CheckPath   = "check"
	LocatePath  = "locate"
	NewestPath  = "newest"
	WarmPath    = "cache/warm"

	VersionsPath     = "versions"
	DependenciesPath = "dependencies"

	TranscriptsPath = "transcripts"

	WhoamiPath      = "whoami"
	LoginPath       = "login"
	TokensPath      = "tokens"
	RotateTokenPath = "tokens/rotate"
	ChildTokenPath  = "tokens/child"
	RevokeTokenPath = "tokens/revoke"
	HookConfigPath  = "hook"

	RulesPath      = "rules"
	PreviewPath    = "offer"
	AllowPath      = "rules/allow"
	AdoptPath      = "rules/adopt"
	BlockPath      = "rules/block"
	FreezePath     = "rules/freeze"
	ThawPath       = "rules/thaw"
	RenewPath      = "rules/renew"
	RevokeRulePath = "rules/revoke"

	RequestsPath   = "requests"
	SubmitCallPath = "requests/call"
	ApprovePath    = "requests/approve"
	DenyPath       = "requests/deny"

	EventsPath   = "events"
	LogPath      = "log"
	FollowPath   = "log/follow"
	WhyPath      = "why"
	ExposurePath = "exposure"
)

// SessionHeader is the request header that names the caller's agent run or CI job. Every route accepts it.
const SessionHeader = "Offing-Session"

// Error is the body of every error response.
type Error struct {
	Status  int    `json:"status"`
	Summary string `json:"error"`
	Detail  string `json:"detail,omitempty"`
	// NeedsSignIn is true if the call succeeds with the ID token of a fresh sign-in.
	NeedsSignIn bool `json:"needs_sign_in,omitzero"`
}

func (e *Error) Error() string {
	return (&registry.HTTPError{Summary: e.Summary, Detail: e.Detail}).FormatText()
}

// FormatError returns the response body for httpErr, and sets its content type in header.
func FormatError(httpErr *registry.HTTPError, _ *registry.Request, header http.Header) []byte {
	header.Set("Content-Type", "application/json")
	body, _ := MarshalIndented(Error{Status: httpErr.Status, Summary: httpErr.Summary, Detail: httpErr.Detail, NeedsSignIn: httpErr.NeedsSignIn}) // An Error always encodes.
	return body
}

// DurationOptions encode a time.Duration as a string in Go syntax, such as "720h0m0s".
var DurationOptions = json.JoinOptions(
	json.WithMarshalers(json.MarshalToFunc(func(e *jsontext.Encoder, d time.Duration) error {
		return e.WriteToken(jsontext.String(d.String()))
	})),
	json.WithUnmarshalers(json.UnmarshalFromFunc(func(dec *jsontext.Decoder, d *time.Duration) (err error) {
		var text string
		if err = json.UnmarshalDecode(dec, &text); err == nil {
			*d, err = time.ParseDuration(text)
		}
		return err
	})),
)

// MarshalIndented encodes value in the format of API responses and --json output: indented, with sorted map keys and
// a trailing newline.
func MarshalIndented(value any) ([]byte, error) {
	body, err := json.Marshal(value, jsontext.WithIndent("  "), jsontext.AllowInvalidUTF8(true), json.Deterministic(true), DurationOptions)
	return append(body, '\n'), err
}
