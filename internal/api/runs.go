package api

import (
	"context"
	"fmt"
	"net/url"
	"path"
	"strings"
	"time"

	"offing/internal/lib/ascii"
)

// RunState is the state of a Run.
type RunState string

// The values of RunState.
const (
	RunRunning RunState = "running"
	RunExited  RunState = "exited"
	// RunTerminated means that Offing ended the run, or did not start its command.
	RunTerminated RunState = "terminated"
	// RunLost means that the offing process ended without recording a result.
	RunLost RunState = "lost"
)

// RunDenialsAction is the Action of the EventRun that reports repeated denials. The mirror raises an alert for it.
const RunDenialsAction = "denials"

// Run summarises one invocation of `offing run`.
type Run struct {
	ID      string `json:"id"`
	Machine string `json:"machine"`
	Project string `json:"project"`
	Command string `json:"command"`
	Sender  string `json:"sender,omitempty"`
	Ring    string `json:"ring"`

	State   RunState  `json:"state"`
	Started time.Time `json:"started"`
	// Updated is the time at which the summary was written, which for a finished run is its end.
	Updated time.Time `json:"updated"`
	// ExitStatus is set in the state RunExited, and Reason in the state RunTerminated.
	ExitStatus *int   `json:"exit_status,omitempty"`
	Reason     string `json:"reason,omitempty"`

	Tokens  TokenUsage `json:"tokens"`
	Denials int        `json:"denials"`
}

// FormatOutcome returns the state, or the exit status if there is one.
func (r *Run) FormatOutcome() string {
	if r.ExitStatus != nil {
		return fmt.Sprint("exit ", *r.ExitStatus)
	}
	return string(r.State)
}

// GetDuration returns the time from the start to the last update, in whole seconds.
func (r *Run) GetDuration() time.Duration { return r.Updated.Sub(r.Started).Round(time.Second) }

// TokenUsage counts a model's tokens.
type TokenUsage struct {
	// Input includes CachedInput, the tokens that were read from the provider's prompt cache.
	Input       int64 `json:"input"`
	CachedInput int64 `json:"cached_input,omitzero"`
	Output      int64 `json:"output"`
	// IsEstimated is true if some response reported no usage, so that its tokens were estimated from its size.
	IsEstimated bool `json:"estimated,omitzero"`
}

// GetTotal returns the sum of the input and the output tokens.
func (u TokenUsage) GetTotal() int64 { return u.Input + u.Output }

// IsRunID reports whether text has the syntax of a run's ID. Such text is safe as a file name.
func IsRunID(text string) bool {
	suffix, ok := strings.CutPrefix(text, "run-")
	return ok && suffix != "" && len(suffix) <= 32 && ascii.IsToken(suffix, "") && suffix == strings.ToLower(suffix)
}

// FormatRunLabel returns the label of a run's child token. sender may be empty.
func FormatRunLabel(id, sender string) string {
	if sender == "" {
		return id
	}
	return id + "+" + sender
}

// ParseRunLabel returns the arguments of FormatRunLabel, given the full name of the child token.
func ParseRunLabel(tokenName string) (id, sender string) {
	id, sender, _ = strings.Cut(path.Base(tokenName), "+")
	return id, sender
}

// TranscriptPart is a run's current summary with consecutive entries of its transcript.
type TranscriptPart struct {
	Run Run `json:"run"`
	// Offset is the number of entries that precede Entries.
	Offset  int     `json:"offset"`
	Entries []Entry `json:"entries"`
}

// UploadTranscript stores part in the mirror. Repeating a call is harmless.
func (c *Client) UploadTranscript(ctx context.Context, part TranscriptPart) error {
	_, err := postJSON[struct{}](ctx, c, TranscriptsPath, part)
	return err
}

// GetRunTimeline returns the timeline of a run that has uploaded its transcript.
func (c *Client) GetRunTimeline(ctx context.Context, id string) (*Timeline, error) {
	timeline, err := getJSON[Timeline](ctx, c, TranscriptsPath+"/"+url.PathEscape(id))
	return &timeline, err
}

// StopRun revokes the child token of the run id, which makes its offing process terminate it. It returns false if no
// such token is valid and visible to the caller.
func (c *Client) StopRun(ctx context.Context, id string) (isFound bool, err error) {
	tokens, err := c.ListTokens(ctx)
	for _, token := range tokens {
		if runID, _ := ParseRunLabel(token.Name); runID == id && token.Parent != "" {
			if _, err := c.RevokeToken(ctx, Revocation{ID: token.ID, Reason: "offing runs stop"}); err != nil {
				return false, err
			}
			isFound = true
		}
	}
	return isFound, err
}
