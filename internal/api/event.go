package api

import (
	"time"

	"offing/registry"
	"offing/registry/policy"
)

// EventKind classifies an audit event.
type EventKind string

// Kinds of event that the mirror records.
const (
	EventDownload EventKind = "download"
	EventRefusal  EventKind = "refusal"
	EventHidden   EventKind = "hidden"
	EventRule     EventKind = "rule"
	EventRequest  EventKind = "request"
	EventToken    EventKind = "token"
	EventAlert    EventKind = "alert"
	// EventPolicy records a start or a reload, with the hash of the policy in ID and its changes in Reason.
	EventPolicy EventKind = "policy"
	// EventGap marks an interval from which events may have been lost.
	EventGap EventKind = "gap"
)

// Kinds of event that the hook, the watchdog, the sandbox and doctor report. A client may send only these.
const (
	EventCall    EventKind = "call"
	EventReview  EventKind = "review"
	EventRestore EventKind = "restore"
	EventEgress  EventKind = "egress"
	EventRun     EventKind = "run"
	// EventDoctor has a machine's name in Subject. The events of one report share their ID.
	EventDoctor EventKind = "doctor"
)

// The values of Action in an EventDoctor, and of Verdict in its summary.
const (
	DoctorSummary    = "summary"
	DoctorCached     = "cached"
	DoctorConfigured = "configured"
	DoctorBypassed   = "bypassed"
)

// EventKinds lists every EventKind.
var EventKinds = []EventKind{
	EventDownload, EventRefusal, EventHidden, EventRule, EventRequest, EventToken, EventAlert, EventPolicy, EventGap,
	EventCall, EventReview, EventRestore, EventEgress, EventRun, EventDoctor,
}

// IsClientReported reports whether a client may send events of kind k.
func (k EventKind) IsClientReported() bool {
	return k == EventCall || k == EventReview || k == EventRestore || k == EventEgress || k == EventRun || k == EventDoctor
}

// Event is one entry of the audit log. The log stores it in this encoding too. No field may contain a secret.
type Event struct {
	Time     time.Time `json:"time"`
	Kind     EventKind `json:"kind"`
	Identity string    `json:"identity,omitempty"`
	Ring     string    `json:"ring,omitempty"`
	// Source is the caller's IP address, and Client is its User-Agent.
	Source  string `json:"source,omitempty"`
	Client  string `json:"client,omitempty"`
	Session string `json:"session,omitempty"`
	// Inferred is true if the query derived Session from the caller's preceding tool call. It is never stored.
	Inferred bool `json:"session_inferred,omitzero"`

	// Package has the form "npm:axios".
	Package string `json:"package,omitempty"`
	Version string `json:"version,omitempty"`
	File    string `json:"file,omitempty"`
	Digest  string `json:"digest,omitempty"`
	// Verdict is a policy.Kind or, in a client-reported event, "pass", "ask" or "deny".
	Verdict string `json:"verdict,omitempty"`
	Reason  string `json:"reason,omitempty"`

	// Action is the operation, such as "allow" or "revoke". For a tool call it is the tool's name.
	Action string `json:"action,omitempty"`
	// ID identifies the rule, request, token or hook rule that the event concerns.
	ID string `json:"id,omitempty"`
	// Subject is the target of Action: a token name, a rule's targets, a command, a path or a host.
	Subject string `json:"subject,omitempty"`

	// Waived lists the causes that would have denied a download, each with what waived it.
	Waived []Waiver `json:"waived,omitempty"`
	// Hidden lists the newest versions that were omitted from an index, and More counts the remaining ones.
	Hidden []registry.VersionVerdict `json:"hidden,omitempty"`
	More   int                       `json:"more,omitzero"`
	// NewestAllowed is the version that a denial suggested as an alternative.
	NewestAllowed string `json:"newest_allowed,omitempty"`
}

// Waiver is a cause of denial that did not prevent a download.
type Waiver struct {
	policy.Cause
	// By is the ID of an exception, or one of the Waiver constants of package policy.
	By string `json:"by"`
}

// NewCallerEvent returns an event of the given kind with the fields that identify caller.
func NewCallerEvent(caller *registry.Caller, kind EventKind) Event {
	return Event{Kind: kind, Identity: caller.Name, Ring: caller.Ring.Name, Source: caller.RemoteAddress, Client: caller.UserAgent, Session: caller.Session}
}

// FormatSpec returns the event's package and version in command-line syntax, such as "npm:axios@1.14.1".
func (e *Event) FormatSpec() string {
	if e.Version == "" {
		return e.Package
	}
	return e.Package + "@" + e.Version
}
