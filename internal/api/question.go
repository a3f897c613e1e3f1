package api

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"net/http"
	"strings"
	"time"
)

// QuestionTool is the ToolCall.Tool of a request that is a free-form question. The question is the call's Summary, and
// the answer is the Resolution of its approval.
const QuestionTool = "question"

// IsQuestion reports whether r is a free-form question.
func (r *Request) IsQuestion() bool { return r.Call != nil && r.Call.Tool == QuestionTool }

// FormatApproveCommand returns the command with which an approver approves or answers r.
func (r *Request) FormatApproveCommand() string {
	if r.IsQuestion() {
		return "offing answer " + r.ID + " TEXT"
	}
	return "offing approve " + r.ID
}

// Question is the input of AskQuestion. Exactly one of its fields is set.
type Question struct {
	Text string `json:"question,omitempty" jsonschema:"the question, with the context that a person needs to answer it"`
	ID   string `json:"id,omitempty" jsonschema:"in place of question: the id of an open question, to continue waiting"`
}

// AskQuestion opens a request for an answer to in.Text, or returns the earlier request in.ID.
func (c *Client) AskQuestion(ctx context.Context, in Question) (*Request, error) {
	if hasText := strings.TrimSpace(in.Text) != ""; hasText == (in.ID != "") {
		return nil, errors.New("give either a question or the ID of an earlier one")
	} else if !hasText {
		return c.GetRequest(ctx, in.ID)
	}
	pending, err := c.SubmitCall(ctx, NewCall{Tool: QuestionTool, Summary: in.Text, Digest: rand.Text()})
	if err != nil {
		return nil, err
	}
	return c.GetRequest(ctx, pending.ID)
}

// ErrStillOpen is returned by WaitForResolution when its context ends.
var ErrStillOpen = errors.New("stopped waiting")

// WaitForResolution polls request until it is no longer open. It keeps polling while the mirror is unavailable.
func (c *Client) WaitForResolution(ctx context.Context, request *Request) (*Request, error) {
	for request.State == RequestOpen {
		select {
		case <-time.After(time.Second):
		case <-ctx.Done():
			return request, fmt.Errorf("%w; request %s stays open", ErrStillOpen, request.ID)
		}
		latest, err := c.GetRequest(ctx, request.ID)
		apiErr, isAPIError := errors.AsType[*Error](err)
		switch {
		case err == nil:
			request = latest
		case errors.Is(err, ErrNoToken) || isAPIError && apiErr.Status < http.StatusInternalServerError:
			return nil, err
		}
	}
	return request, nil
}
