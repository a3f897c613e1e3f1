package policy

import (
	"cmp"
	"fmt"
	"slices"
	"strings"
	"time"
)

// Kind is a reason to deny a file, or Allowed.
type Kind string

// The kinds.
const (
	Blocked    Kind = "blocked"
	Malware    Kind = "malware"
	Removed    Kind = "removed"
	Vulnerable Kind = "vulnerable"
	Suspicious Kind = "suspicious"
	Frozen     Kind = "frozen"
	Held       Kind = "held"
	Allowed    Kind = "allowed"
)

// Kinds lists every kind, strongest first.
var Kinds = []Kind{Blocked, Malware, Removed, Vulnerable, Suspicious, Frozen, Held, Allowed}

// Compare orders kinds, strongest first.
func (k Kind) Compare(other Kind) int { return slices.Index(Kinds, k) - slices.Index(Kinds, other) }

// Cause identifies a finding. Ref is the ID of its advisory or rule, the IDs of its signals, or one of the Ref constants.
type Cause struct {
	Kind Kind   `json:"kind"`
	Ref  string `json:"ref,omitempty"`
}

// Finding is one reason to deny a file.
type Finding struct {
	Cause
	// Time is when a hold ends, or when a removal was seen.
	Time     time.Time
	Advisory *Advisory
	// Waiver is the ID of the rule that waived the finding, or one of the Waiver constants.
	Waiver string

	text string // Empty for an advisory: a file can have hundreds, so String formats them on demand.
}

// String returns a clause that follows "the version is".
func (f Finding) String() string {
	switch a := f.Advisory; {
	case a == nil:
		return f.text
	case a.Malware:
		return "flagged as malware (" + a.ID + ")"
	case a.Fixed == "":
		return fmt.Sprintf("vulnerable (%s, %s, no fix)", a.ID, a.Severity)
	default:
		return fmt.Sprintf("vulnerable (%s, %s, fixed in %s)", a.ID, a.Severity, a.Fixed)
	}
}

// IsWaivedByMode reports whether report mode or a grace period waives f.
func (f Finding) IsWaivedByMode() bool { return f.Waiver == WaiverReport || f.Waiver == WaiverGrace }

// The values of Finding.Waiver for a waiver that comes from Settings.
const (
	WaiverReport    = "report mode"
	WaiverGrace     = "grace period"
	WaiverFastTrack = "fast track"
)

// Verdict is the result of Decide for one file.
type Verdict struct {
	// Kind is the strongest of Findings, or Allowed.
	Kind Kind
	// Findings deny the file, and Waived would have denied it. Both are sorted strongest first.
	Findings, Waived []Finding
	// PinnedOnly marks an allowed file that lockfiles may fetch, but that dependency resolution should not select.
	PinnedOnly bool
	// IsAdopted marks an allowed file with a vulnerability that only an adoption waives.
	IsAdopted bool
	// EligibleAt is when the file reaches, or reached, the minimum age.
	EligibleAt time.Time
	// Validity is the range of clocks for which the same facts and rules give this verdict.
	Validity ClockRange
}

// GetHeldUntil returns when the file leaves quarantine. It returns the zero time unless Kind is Held and time alone ends the hold.
func (v *Verdict) GetHeldUntil() time.Time {
	if v.Kind != Held {
		return time.Time{}
	}
	return v.Findings[0].Time
}

// FormatReason returns the verdict as a clause that follows "the version is".
func (v *Verdict) FormatReason() string {
	const maxClauses = 3
	findings, clauses := v.Findings, []string(nil)
	if v.Kind == Allowed {
		findings = v.Waived
	}
	for _, finding := range findings[:min(len(findings), maxClauses)] {
		switch {
		case finding.Waiver == WaiverGrace:
			clauses = append(clauses, fmt.Sprintf("%s, and served only to lockfiles by grace period", finding))
		case v.Kind == Allowed:
			clauses = append(clauses, fmt.Sprintf("allowed by %s, though %s", finding.Waiver, finding))
		default:
			clauses = append(clauses, finding.String())
		}
	}
	if len(findings) > maxClauses {
		clauses = append(clauses, fmt.Sprintf("and %d more", len(findings)-maxClauses))
	}
	return cmp.Or(strings.Join(clauses, "; "), string(Allowed))
}

// Clock holds the times of a decision.
type Clock struct {
	// Now is the wall clock time, which expires rules and grace periods.
	Now time.Time
	// FreshUntil is the latest time for which the index and the advisories count as current. It is never after Now. Age
	// is measured at this time, so no file leaves quarantine during an outage.
	FreshUntil time.Time
	// ExportExpiredAt is when the OSV export passed osv.max_age, or zero if it has not. FreshUntil is never after it. It
	// changes only the text of a finding, so a ClockRange ignores it.
	ExportExpiredAt time.Time
}

// ClockRange is the set of clocks that give the same result in every time comparison of a decision. The zero value
// contains every clock.
type ClockRange struct{ now, freshUntil interval }

// Contains reports whether c is in the range.
func (r *ClockRange) Contains(c Clock) bool {
	return r.now.containsTime(c.Now) && r.freshUntil.containsTime(c.FreshUntil)
}

// IntersectWith reduces r to the clocks that are also in other.
func (r *ClockRange) IntersectWith(other ClockRange) {
	r.now.intersectWith(other.now)
	r.freshUntil.intersectWith(other.freshUntil)
}

// interval is [from, to). A zero bound is unbounded.
type interval struct{ from, to time.Time }

func (i *interval) containsTime(t time.Time) bool {
	return !t.Before(i.from) && (i.to.IsZero() || t.Before(i.to))
}

func (i *interval) intersectWith(other interval) {
	if other.from.After(i.from) {
		i.from = other.from
	}
	if !other.to.IsZero() && (i.to.IsZero() || other.to.Before(i.to)) {
		i.to = other.to
	}
}

// checkReached reports whether t is at or after threshold, and reduces i to the times that give the same result.
func (i *interval) checkReached(t, threshold time.Time) bool {
	if t.Before(threshold) {
		i.intersectWith(interval{to: threshold})
		return false
	}
	i.intersectWith(interval{from: threshold})
	return true
}

// FormatTime formats t for messages: RFC 3339 in UTC, rounded up to the second.
func FormatTime(t time.Time) string { return CeilSecond(t).Format(time.RFC3339) }

// CeilSecond rounds t up to a whole second, in UTC, so that a release time is never shown early.
func CeilSecond(t time.Time) time.Time { return t.Add(time.Second - 1).Truncate(time.Second).UTC() }

// FormatDuration formats d as the configuration does, in the largest unit that divides it evenly.
func FormatDuration(d time.Duration) string {
	for _, unit := range []struct {
		size time.Duration
		name string
	}{{24 * time.Hour, "d"}, {time.Hour, "h"}, {time.Minute, "m"}, {time.Second, "s"}} {
		if d >= unit.size && d%unit.size == 0 {
			return fmt.Sprintf("%d%s", d/unit.size, unit.name)
		}
	}
	return d.String()
}
