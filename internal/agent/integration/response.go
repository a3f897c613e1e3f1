package integration

import (
	"encoding/json/jsontext"
	"encoding/json/v2"
	"fmt"
	"io"
)

// Level is the hook's decision on a call.
type Level uint8

// The levels, from least to most restrictive.
const (
	Pass Level = iota
	Ask
	Deny
)

func (l Level) String() string { return [...]string{"pass", "ask", "deny"}[l] }

// MarshalText implements encoding.TextMarshaler.
func (l Level) MarshalText() ([]byte, error) { return []byte(l.String()), nil }

// exitCodeBlocked makes every supported agent block the call, provided that standard error has a reason.
const exitCodeBlocked = 2

// CanAsk reports whether an Ask response to call would reach the user. If it would not, Codex and Cursor run the
// call, and Claude Code denies it with no way to approve it.
func (a *CodingAgent) CanAsk(call *Call, getenv func(string) string) bool {
	return a.canAsk != nil && a.canAsk(call, getenv)
}

// WriteResponse writes a decision in the agent's format and returns the hook's exit status. message gives the reason,
// and hint tells the agent what to do next. An Ask that cannot be delivered becomes a Deny.
func (a *CodingAgent) WriteResponse(level Level, message, hint string, stdout, stderr io.Writer) int {
	delivered := false
	if a.buildResponse != nil {
		body := a.buildResponse(level, message, hint)
		delivered = body != nil && json.MarshalWrite(stdout, body, jsontext.AllowInvalidUTF8(true)) == nil
	}
	if level == Pass || level == Ask && delivered {
		return 0
	}
	fmt.Fprintf(stderr, "%s\n%s\n", message, hint)
	return exitCodeBlocked
}
