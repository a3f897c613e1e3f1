package api

import (
	"cmp"
	"slices"
	"strings"
	"time"
)

// EntryKind classifies an Entry.
type EntryKind string

// Kinds of entry that come from the requests to a model and from its responses.
const (
	EntrySystem     EntryKind = "system"
	EntryPrompt     EntryKind = "prompt"
	EntryToolResult EntryKind = "result"
	EntryThinking   EntryKind = "thinking"
	EntryText       EntryKind = "text"
	EntryToolCall   EntryKind = "tool"
	EntryUsage      EntryKind = "usage"
	EntryError      EntryKind = "error"
)

// Kinds of entry that come from the run's other activity. Any further kind is the name of an EventKind.
const (
	EntryHook       EntryKind = "hook"
	EntryInstall    EntryKind = "install"
	EntryRefusal    EntryKind = "refusal"
	EntryHidden     EntryKind = "hidden"
	EntryConnection EntryKind = "connection"
	EntryRun        EntryKind = "run"
)

// Entry is one item of a transcript. Every string in it is untrusted.
type Entry struct {
	// Index is the position in a Timeline, counted from 1. Like Cause and Context, it is not stored.
	Index int       `json:"index,omitzero"`
	Time  time.Time `json:"time"`
	Kind  EntryKind `json:"kind"`
	// Turn numbers the requests to a model, and Thread the conversations, of which each subagent has its own. Both
	// start at 1, and are zero in an entry of other activity.
	Turn   int `json:"turn,omitzero"`
	Thread int `json:"thread,omitzero"`
	// CallID is shared by a tool call and its result.
	CallID string `json:"call_id,omitempty"`
	// Subject is the name of a tool, a model, a package or a host, or a command.
	Subject string `json:"subject,omitempty"`
	Text    string `json:"text,omitempty"`
	// Verdict is "pass", "ask" or "deny".
	Verdict string `json:"verdict,omitempty"`
	// IsFailure is true for a tool result that the agent reported as an error.
	IsFailure bool       `json:"failed,omitzero"`
	Usage     TokenUsage `json:"usage,omitzero"`

	// Cause is the Index of the tool call that was in progress. Context is the Index of the first content that the model
	// received in the turn of that call.
	Cause   int `json:"cause,omitzero"`
	Context int `json:"context,omitzero"`
}

// IsDenial reports whether e records that something was refused.
func (e *Entry) IsDenial() bool { return e.Verdict == "deny" }

// Timeline is a run with its entries in chronological order.
type Timeline struct {
	Run     Run     `json:"run"`
	Entries []Entry `json:"entries"`
	// IsIncomplete is true if some stored entries are missing, unreadable, or above a size limit.
	IsIncomplete bool `json:"incomplete,omitzero"`
}

// maxPendingCalls limits the tool calls without a result that are considered as the cause of an entry.
const maxPendingCalls = 32

// BuildTimeline sorts entries in place, merges consecutive installs, and links other activity to its tool call. Of the
// hidden versions it keeps those of the packages that the tool call names.
func BuildTimeline(run Run, entries []Entry) *Timeline {
	slices.SortStableFunc(entries, func(a, b Entry) int { return a.Time.Compare(b.Time) })
	result := entries[:0]
	var pendingCalls []Entry
	var lastCall Entry
	firstInputs, toolNames := map[int]Entry{}, map[string]string{}
	var installs []string
	for i, e := range entries {
		e.Index, e.Cause, e.Context = len(result)+1, 0, 0
		switch e.Kind {
		case EntryPrompt, EntryToolResult:
			if firstInputs[e.Thread].Turn != e.Turn {
				firstInputs[e.Thread] = e
			}
			e.Subject = toolNames[e.CallID]
			pendingCalls = slices.DeleteFunc(pendingCalls, func(call Entry) bool { return call.CallID == e.CallID })
		case EntryToolCall:
			if e.Context = firstInputs[e.Thread].Index; e.CallID != "" {
				toolNames[e.CallID] = e.Subject
			}
			lastCall, pendingCalls = e, append(pendingCalls[max(0, len(pendingCalls)-maxPendingCalls+1):], e)
		case EntryInstall:
			if installs = append(installs, e.Subject); i+1 < len(entries) && entries[i+1].Kind == EntryInstall {
				continue
			}
			e.Subject, installs = strings.Join(installs, ", "), nil
		}
		if e.Turn == 0 && e.Kind != EntryRun {
			cause := findCause(&e, pendingCalls, lastCall)
			e.Cause, e.Context = cause.Index, cause.Context
			if name, version := e.splitSubject(); e.Kind == EntryHidden && cause.Index != 0 {
				if !strings.Contains(cause.Text, name) {
					continue
				} else if strings.Contains(cause.Text, version) {
					e.Verdict = "deny"
				}
			}
		}
		result = append(result, e)
	}
	return &Timeline{Run: run, Entries: result}
}

// splitSubject returns the name and the version if e concerns a package, and otherwise its Subject.
func (e *Entry) splitSubject() (name, version string) {
	if e.Kind != EntryRefusal && e.Kind != EntryHidden {
		return e.Subject, ""
	}
	_, name, _ = strings.Cut(e.Subject, ":")
	if at := strings.LastIndexByte(name, '@'); at > 0 {
		return name[:at], name[at+1:]
	}
	return name, ""
}

// findCause returns the newest pending call that mentions the subject of e, or else the newest pending call, or else
// lastCall, which may have started a background process.
func findCause(e *Entry, pendingCalls []Entry, lastCall Entry) (cause Entry) {
	subject, _ := e.splitSubject()
	for _, call := range slices.Backward(pendingCalls) {
		if subject != "" && strings.Contains(call.Text, subject) {
			return call
		}
		cause = cmp.Or(cause, call)
	}
	return cmp.Or(cause, lastCall)
}
