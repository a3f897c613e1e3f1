// Package hook evaluates a coding agent's tool calls. It applies the built-in rules and the operator's rules, responds
// with pass, ask or deny, and records the verdict in the audit log.
//
// The package names no agent and no ecosystem: integration.CodingAgents supplies the agents' protocols and files, and
// ecosystem.HookFacts the package managers' commands and variables.
package hook

import (
	"cmp"
	"context"
	"fmt"
	"io"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"offing/internal/agent/integration"
	"offing/internal/agent/review"
	"offing/internal/api"
	"offing/internal/client/auditqueue"
	"offing/internal/config"
	"offing/internal/ecosystem"
	"offing/internal/lib/sanitize"
)

const (
	// maxInputSize limits the JSON of a call, which includes the full content of any file that the tool writes.
	maxInputSize  = 64 << 20
	submitTimeout = 5 * time.Second
)

// Hook handles one tool call of an agent.
type Hook struct {
	Agent      *integration.CodingAgent
	Ecosystems *ecosystem.Set
	Ring       string
	Paths      ProtectedPaths
	// If the configuration could not be loaded, Config is nil, ConfigErr is set, and every call is denied.
	Config    *Config
	ConfigErr error
	// Client connects to the mirror. Client.Session, if set, takes precedence over the agent's session ID.
	Client *api.Client
	Getenv func(string) string
	// IsRegistered reports whether the agent also runs this hook at event; see Call.GetFollowUpEvent. Nil means never.
	IsRegistered func(event string) bool
	// NewSenderCommand returns the background command that sends the audit queue to the mirror.
	NewSenderCommand func() (*exec.Cmd, error)
}

// HandleCall reads a call from stdin, writes the response, queues an audit event, and returns the exit status. Any
// failure during evaluation, including a panic or a timeout, denies the call.
func (h *Hook) HandleCall(ctx context.Context, stdin io.Reader, stdout, stderr io.Writer) int {
	client := *h.Client
	queue := auditqueue.NewQueueAt(filepath.Join(h.Paths.StateDir, "spool"), &client)
	cfg := cmp.Or(h.Config, &Config{Hook: EvaluationConfig{Timeout: config.Interval(time.Second)}})

	call, err := runWithTimeout(ctx, time.Duration(cfg.Hook.Timeout), func(context.Context) (integration.Call, error) {
		limit := max(maxInputSize, 8*int64(cfg.Hook.MaxCommand))
		data, err := io.ReadAll(io.LimitReader(stdin, limit+1))
		if err != nil || int64(len(data)) > limit {
			return integration.Call{}, cmp.Or(err, fmt.Errorf("the input exceeds %d bytes", limit))
		}
		return integration.ParseCall(data)
	})
	client.Session = cmp.Or(client.Session, call.Session)
	var verdict Verdict
	if err = cmp.Or(h.ConfigErr, err); err == nil {
		verdict, err = h.evaluateCall(ctx, call)
	}
	// An approval passes a call once, so every verdict except Deny is deferred to the follow-up event.
	if next := call.GetFollowUpEvent(); err == nil && verdict.Level != integration.Deny && next != "" && h.IsRegistered != nil && h.IsRegistered(next) {
		return h.writeResponse(Verdict{}, stdout, stderr)
	}
	if err == nil {
		verdict, err = h.resolveVerdict(ctx, &call, verdict, &client, queue)
	}
	if err != nil {
		verdict = ruleFailure.buildVerdict("the call could not be evaluated: %v", err)
	}
	verdict.Reason = queue.SanitizeText(verdict.Reason)

	queue.AddEvent(api.Event{Kind: api.EventCall, Action: call.Tool, Subject: call.GetSummary(),
		Verdict: verdict.Level.String(), ID: verdict.Rule, Reason: verdict.Reason})
	status := h.writeResponse(verdict, stdout, stderr)
	if err := queue.StartSender(h.NewSenderCommand); err != nil {
		fmt.Fprintln(stderr, "offing: this call may be late or missing in the audit log:", sanitize.ReplaceUnprintable(err.Error()))
	}
	return status
}

// writeResponse writes v in the agent's format and returns the exit status.
func (h *Hook) writeResponse(v Verdict, stdout, stderr io.Writer) int {
	message := fmt.Sprintf("Offing (rule %s): %s.", v.Rule, strings.TrimRight(v.Reason, "."))
	return h.Agent.WriteResponse(v.Level, sanitize.ReplaceUnprintable(message), sanitize.ReplaceUnprintable(v.Hint), stdout, stderr)
}

// runWithTimeout runs step in a goroutine. It returns an error if step panics or does not return within limit.
func runWithTimeout[T any](ctx context.Context, limit time.Duration, step func(context.Context) (T, error)) (zero T, _ error) {
	ctx, cancel := context.WithTimeout(ctx, limit)
	defer cancel()
	type result struct {
		value T
		err   error
	}
	done := make(chan result, 1)
	go func() {
		var r result
		defer func() {
			if cause := recover(); cause != nil {
				r.err = fmt.Errorf("internal error: %v", cause)
			}
			done <- r
		}()
		r.value, r.err = step(ctx)
	}()
	select {
	case r := <-done:
		return r.value, r.err
	case <-ctx.Done():
		return zero, fmt.Errorf("timed out after %s: %w", limit, ctx.Err())
	}
}

func (h *Hook) evaluateCall(ctx context.Context, call integration.Call) (Verdict, error) {
	return runWithTimeout(ctx, time.Duration(h.Config.Hook.Timeout), func(context.Context) (Verdict, error) {
		evaluator, err := NewEvaluator(h.Config, h.Ecosystems, h.Ring, h.Client.Server, h.Paths)
		if err != nil {
			return Verdict{}, err
		}
		return evaluator.EvaluateCall(call), nil
	})
}

// resolveVerdict applies the model review to verdict. If the result is Ask and the agent cannot prompt the user, it
// submits the call to the mirror for approval.
func (h *Hook) resolveVerdict(ctx context.Context, call *integration.Call, verdict Verdict, client *api.Client, queue *auditqueue.Queue) (Verdict, error) {
	verdict, err := h.reviewCall(ctx, call, verdict, client.Session, queue)
	if err != nil {
		return verdict, err
	}
	if verdict.Level == integration.Ask && (bool(h.Config.Hook.Unattended) || !h.Agent.CanAsk(call, h.Getenv)) {
		verdict = submitForApproval(ctx, call, verdict, client, queue)
	}
	return verdict, nil
}

// reviewCall sends call to the reviewer if an operator rule requires it. A review can only make verdict stricter.
func (h *Hook) reviewCall(ctx context.Context, call *integration.Call, verdict Verdict, session string, queue *auditqueue.Queue) (Verdict, error) {
	rules, _ := listRingRules(h.Config, h.Ring)
	if !slices.ContainsFunc(rules, func(r namedRule) bool { return r.Verdict == ActionReview }) {
		return verdict, nil
	}
	reviewer := review.NewReviewer(h.Config.Review)
	if reviewer == nil {
		return verdict.WithoutReviewer(), nil
	}
	line := fmt.Sprintf("[%s] %s: %s", verdict.Level, call.Tool, queue.SanitizeText(call.GetSummary()))
	recent := recordRecentAction(filepath.Join(h.Paths.StateDir, "sessions"), session, sanitize.ReplaceUnprintable(line))
	if verdict.Review == "" || verdict.Level == integration.Deny {
		return verdict, nil
	}
	reviewResult, err := runWithTimeout(ctx, time.Duration(h.Config.Review.Timeout)+time.Second, func(ctx context.Context) (review.Result, error) {
		return reviewer.ReviewAction(ctx, review.Request{Action: call.Tool + ": " + sanitize.MaskSecrets(call.GetCanonicalInput()), Recent: recent}), nil
	})
	queue.AddEvent(api.Event{Kind: api.EventReview, Action: call.Tool, Subject: call.GetSummary(), Verdict: reviewResult.GetVerdict(), ID: verdict.Review, Reason: reviewResult.Reasoning})
	if !reviewResult.Safe {
		verdict = ruleReview.buildVerdict("the model review that rule %s requires found this call unsafe: %s", verdict.Review, reviewResult.Reasoning)
	}
	return verdict, err
}

// WithoutReviewer returns the effective verdict when no review model is configured: a call that needs a review needs
// the user's approval instead.
func (v Verdict) WithoutReviewer() Verdict {
	if v.Review == "" || v.Level > integration.Pass {
		return v
	}
	return rule{v.Review, integration.Ask, hintAskUser}.buildVerdict("the operator marks this call as sensitive, and no review model is configured")
}

// showsAllSteps reports whether an approver would see every step of command in summary, after the mirror has masked it
// again.
func showsAllSteps(summary, command string) bool {
	masked := sanitize.MaskSecrets(summary)
	return !strings.HasSuffix(summary, "…") && !slices.ContainsFunc([]string{"$(", "`", "<(", ";", "|", "&&", "\n"}, func(operator string) bool {
		return strings.Count(masked, operator) < strings.Count(command, operator)
	})
}

// submitForApproval converts an Ask verdict into an approval request on the mirror. It returns Pass if this exact call
// has been approved, and Deny otherwise.
func submitForApproval(ctx context.Context, call *integration.Call, v Verdict, client *api.Client, queue *auditqueue.Queue) Verdict {
	// The approver must see the content that a file tool would write, not only the path.
	request := api.NewCall{Tool: call.Tool, Summary: queue.SanitizeText(call.GetCanonicalInput()), Digest: call.ComputeDigest(), Reason: queue.SanitizeText(v.Reason)}
	v.Level = integration.Deny
	if call.Tool == integration.ShellTool && !showsAllSteps(request.Summary, call.Command) {
		v.Hint = "This call needs approval, and a request could not show all of it. Run the step that needs approval as a separate, short command."
		return v
	}
	pending, err := runWithTimeout(ctx, submitTimeout, func(ctx context.Context) (api.PendingCall, error) { return client.SubmitCall(ctx, request) })
	switch {
	case err != nil:
		v.Hint = fmt.Sprintf("This call needs approval, and the request for it could not be made: %v. %s", err, v.Hint)
	case pending.Pass:
		v.Level, v.Reason, v.Hint = integration.Pass, "approved in request "+pending.ID, ""
	case pending.Denied:
		v.Reason += "; an approver denied request " + pending.ID
		v.Hint = "Do not try this call again. " + v.Hint
	default:
		v.Reason += "; parked as request " + pending.ID
		v.Hint = fmt.Sprintf(`Once an approver has run "offing approve %s", this exact call passes once. %s`, pending.ID, v.Hint)
	}
	return v
}
