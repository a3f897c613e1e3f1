package mcp

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"strings"
	"time"

	"offing/internal/api"
	"offing/internal/client/check"
	"offing/internal/config"
	"offing/internal/lib/sanitize"
	"offing/registry"
	"offing/registry/policy"
)

// maxListItems limits each list in a result, because the whole result enters the agent's context.
const maxListItems = 100

// truncateList truncates list to maxListItems and returns the number of removed items.
func truncateList[T any](list *[]T) int {
	dropped := max(len(*list)-maxListItems, 0)
	*list = (*list)[:len(*list)-dropped]
	return dropped
}

type tools struct{ Options }

type explainInput struct {
	Package string `json:"package" jsonschema:"such as npm:axios@1.14.1, pypi:requests, crates:serde@1.0.0 or a purl; with no version, the newest"`
}

type explainOutput struct {
	*registry.Explanation
	Omitted int `json:"omitted,omitzero"`
}

func (t tools) explainVersion(ctx context.Context, in explainInput) (explainOutput, error) {
	spec, err := registry.ParseSpec(t.Ecosystems.ListDescriptors(), in.Package)
	if err != nil {
		return explainOutput{}, err
	}
	explanation, err := t.Client.ExplainPackage(ctx, spec)
	if err != nil {
		return explainOutput{}, err
	}
	return explainOutput{explanation, truncateList(&explanation.Hidden) + truncateList(&explanation.Files)}, nil
}

type newestInput struct {
	Package string `json:"package" jsonschema:"such as npm:axios, pypi:requests or crates:serde"`
	Range   string `json:"range,omitempty" jsonschema:"a version range in the ecosystem's syntax, such as ^1.2.0 or >=2,<3; default: any version"`
}

func (t tools) findNewestAllowed(ctx context.Context, in newestInput) (*registry.NewestVersion, error) {
	spec, err := registry.ParseSpec(t.Ecosystems.ListDescriptors(), in.Package)
	if err != nil {
		return nil, err
	}
	if spec.Version != "" && in.Range != "" {
		return nil, errors.New("set the version range either after the @ in package or in range, not both")
	}
	return t.Client.FindNewestVersion(ctx, policy.Target{Package: spec.Package, Range: cmp.Or(in.Range, spec.Version)})
}

type checkInput struct {
	Paths  []string `json:"paths,omitempty" jsonschema:"lockfiles, or directories to search; default: this server's working directory"`
	Strict bool     `json:"strict,omitempty" jsonschema:"also fail on unpinned, git and path entries, and on URLs that bypass the mirror"`
}

type checkOutput struct {
	*check.Report
	Omitted int `json:"omitted,omitzero"`
}

func (t tools) checkLockfiles(ctx context.Context, in checkInput) (checkOutput, error) {
	report, err := check.CheckLockfiles(ctx, t.Client, check.Options{Ecosystems: t.Ecosystems, Paths: in.Paths, Strict: in.Strict, MaxFileSize: t.Limit, PublicHosts: t.PublicHosts})
	if err != nil {
		return checkOutput{}, err
	}
	if len(report.Files) == 0 {
		return checkOutput{}, report.JoinErrors()
	}
	return checkOutput{report, truncateList(&report.Findings) + truncateList(&report.Notes)}, nil
}

type whyInput struct {
	Since string `json:"since,omitempty" jsonschema:"the time window to search, such as 90s or 2h; default: 15m"`
}

type eventsOutput struct {
	Events  []api.Event `json:"events"`
	Omitted int         `json:"omitted,omitzero"`
	// More is true if the mirror omitted older events.
	More bool `json:"more,omitzero"`
	// Warnings name the intervals for which Events may be incomplete.
	Warnings []string `json:"warnings,omitempty"`
}

func newEventsOutput(page api.EventPage) eventsOutput {
	out := eventsOutput{Events: page.Events, More: page.More}
	for _, g := range page.Gaps {
		out.Warnings = append(out.Warnings, g.FormatWarning())
	}
	return out
}

func (t tools) listRecentDenials(ctx context.Context, in whyInput) (eventsOutput, error) {
	var since config.Duration
	if err := since.UnmarshalText([]byte(cmp.Or(in.Since, "15m"))); err != nil {
		return eventsOutput{}, fmt.Errorf("since: %w", err)
	}
	page, err := t.Client.ListRecentDenials(ctx, time.Duration(since))
	out := newEventsOutput(page)
	out.Omitted = truncateList(&out.Events)
	return out, err
}

type requestInput struct {
	Package string `json:"package" jsonschema:"one version, such as npm:axios@1.14.1"`
	Reason  string `json:"reason" jsonschema:"why no allowed version is sufficient; the approver reads this"`
}

func (t tools) requestException(ctx context.Context, in requestInput) (*api.Request, error) {
	return t.Client.CreateRequest(ctx, api.NewRequest{Package: in.Package, Reason: in.Reason})
}

// answerTimeout is below the 60 s after which some clients abandon a tool call.
const answerTimeout = 45 * time.Second

func (t tools) askQuestion(ctx context.Context, in api.Question) (*api.Request, error) {
	request, err := t.Client.AskQuestion(ctx, in)
	if err != nil {
		return nil, err
	}
	ctx, cancel := context.WithTimeout(ctx, answerTimeout)
	defer cancel()
	if request, err = t.Client.WaitForResolution(ctx, request); errors.Is(err, api.ErrStillOpen) {
		return request, nil
	}
	return request, err
}

type timelineInput struct {
	Session string `json:"session" jsonschema:"the id of the agent run or CI job"`
	Limit   int    `json:"limit,omitempty" jsonschema:"the maximum number of events, counted from the newest; default: 100; with 1, the text of the entry is not shortened"`
	Last    int    `json:"last,omitempty" jsonschema:"the index of the last entry to return; default: the newest"`
}

type timelineOutput struct {
	eventsOutput
	Run     *api.Run    `json:"run,omitempty"`
	Entries []api.Entry `json:"entries,omitempty"`
}

// maxEntryText limits the text of an entry, unless only one entry is requested.
const maxEntryText = 2000

func (t tools) getTimeline(ctx context.Context, in timelineInput) (out timelineOutput, err error) {
	out.eventsOutput, err = t.listSessionEvents(ctx, in)
	timeline, timelineErr := t.FindTimeline(ctx, in.Session)
	if timelineErr != nil {
		return out, err
	} else if err != nil {
		out.Warnings = append(out.Warnings, "events is empty: "+err.Error())
	}
	end := min(max(cmp.Or(in.Last, len(timeline.Entries)), 0), len(timeline.Entries))
	out.Run, out.Entries = &timeline.Run, timeline.Entries[max(0, end-max(cmp.Or(in.Limit, maxListItems), 0)):end]
	for i, entry := range out.Entries {
		if in.Limit != 1 {
			out.Entries[i].Text = sanitize.TruncateText(entry.Text, maxEntryText)
		}
	}
	return out, nil
}

func (t tools) listSessionEvents(ctx context.Context, in timelineInput) (eventsOutput, error) {
	if strings.TrimSpace(in.Session) == "" {
		return eventsOutput{}, errors.New("session must not be empty")
	}
	// Without the audit right the log returns only the caller's own events, which the agent would mistake for the
	// complete timeline.
	identity, err := t.Client.GetIdentity(ctx)
	if err != nil {
		return eventsOutput{}, err
	}
	if !identity.Rights.HasAll(policy.Audit) {
		return eventsOutput{}, fmt.Errorf("%s lacks the right %q; ask a user who has it", identity.Name, policy.Audit)
	}
	page, err := t.Client.GetEventPage(ctx, api.EventFilter{Session: in.Session, Limit: cmp.Or(in.Limit, maxListItems)})
	return newEventsOutput(page), err
}
