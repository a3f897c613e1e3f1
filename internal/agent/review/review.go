// Package review asks a language model, in a fresh context, whether an agent's next action is safe.
//
// It fails closed: every error or malformed response yields an unsafe Result that states the cause.
package review

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"time"

	"offing/internal/lib/sanitize"
)

// MaxActionSize is the size limit of Request.Action in bytes. A longer action is unsafe, since truncation could hide
// the harmful part.
const MaxActionSize = 64 << 10

// Request is the input of a review. It must contain only text that the agent wrote, never content that the agent read.
type Request struct {
	// Action is the plan or tool call to review.
	Action string `json:"action"`
	// Recent holds the agent's earlier actions, oldest first.
	Recent []string `json:"recent,omitempty"`
}

// Result is the outcome of a review. Reasoning is one line of printable text.
type Result struct {
	Safe      bool   `json:"safe"`
	Reasoning string `json:"reasoning"`
}

// GetVerdict returns "safe" or "unsafe".
func (o Result) GetVerdict() string {
	if o.Safe {
		return "safe"
	}
	return "unsafe"
}

// Reviewer sends review requests to one model. It is safe for concurrent use.
type Reviewer struct{ cfg Config }

// NewReviewer returns a reviewer, or nil if no model is configured. It does no I/O.
func NewReviewer(cfg Config) *Reviewer {
	if cfg.Model == "" {
		return nil
	}
	return &Reviewer{cfg}
}

// ReviewAction returns the model's result for request, or an unsafe Result after an error or a timeout.
func (r *Reviewer) ReviewAction(ctx context.Context, request Request) Result {
	endpoint, err := r.ResolveEndpoint()
	var result Result
	if err == nil {
		result, err = r.requestReview(ctx, endpoint, request)
	}
	if err != nil {
		result = Result{Reasoning: "the review failed, which counts as unsafe: " + err.Error()}
	}
	// A server may echo a rejected key in its error message.
	result.Reasoning = r.MaskKey(result.Reasoning)
	result.Reasoning = sanitize.ReplaceUnprintable(sanitize.TruncateText(strings.Join(strings.Fields(result.Reasoning), " "), 1000))
	return result
}

// MaskKey returns text with the reviewer's API key masked.
func (r *Reviewer) MaskKey(text string) string {
	if endpoint, _ := r.ResolveEndpoint(); endpoint.Key != "" {
		return strings.ReplaceAll(text, endpoint.Key, "***")
	}
	return text
}

func (r *Reviewer) requestReview(ctx context.Context, endpoint Endpoint, request Request) (Result, error) {
	switch {
	case strings.TrimSpace(request.Action) == "":
		return Result{}, errors.New("there is no action to review")
	case len(request.Action) > MaxActionSize:
		return Result{}, fmt.Errorf("the action exceeds %d KiB; split it into smaller steps", MaxActionSize>>10)
	}
	timeout := time.Duration(r.cfg.Timeout)
	ctx, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()
	text, err := r.queryModel(ctx, endpoint, prompt{system: buildSystemPrompt(r.cfg.Instructions), user: buildUserPrompt(request)})
	if errors.Is(err, context.DeadlineExceeded) {
		return Result{}, fmt.Errorf("the model did not respond within %s (review.timeout)", timeout)
	}
	if err != nil {
		return Result{}, err
	}
	return parseResult(text)
}
