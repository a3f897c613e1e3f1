package policy

import (
	"fmt"
	"slices"
	"strings"
	"time"
)

// InspectMode selects what release inspection does with a suspicious version.
type InspectMode uint8

// The values of InspectMode.
const (
	InspectEnforce InspectMode = iota
	InspectReport
	InspectOff
)

// InspectSettings configure release inspection. They are the same in every ring.
type InspectSettings struct {
	Mode InspectMode
	// MaxAge is the age from which a file is neither inspected nor denied for its signals.
	MaxAge time.Duration
}

// The values of Cause.Ref for a Held finding that does not end with the minimum age.
const (
	RefNewPackage = "new-package"
	RefInspection = "inspection"
)

// IsAgeHold reports whether the cause is the minimum age.
func (c Cause) IsAgeHold() bool { return c == Cause{Kind: Held} }

// IsInUse reports whether the mirror has delivered the file's version, after the file was published and without
// waiving its inspection. Signals never deny such a file.
func (f *Facts) IsInUse() bool {
	return !f.Fetched.IsZero() && !f.Fetched.Before(f.GetAgeStart()) && !f.IsInspectionWaived
}

// checkInspection must precede checkAge, so that a hold without an end is the first Held finding.
func (d *decision) checkInspection() {
	if d.rules.RequestNewPackages && d.IsNewPackage {
		d.addFinding(Finding{Cause: Cause{Held, RefNewPackage}, text: "held for approval: this mirror has never delivered the package"})
	}
	if d.InspectionFailure != "" {
		d.addFinding(Finding{Cause: Cause{Held, RefInspection}, text: "held until its inspection succeeds (" + d.InspectionFailure + ")"})
	}
	if !IsSuspicious(d.Signals) || d.rules.Inspect.Mode == InspectOff || d.IsInUse() {
		return
	}
	if until := d.ageStart.Add(d.rules.Inspect.MaxAge); !d.isReachedByFreshData(until) {
		text := fmt.Sprintf("suspicious until %s (%s)", FormatTime(until), FormatSignals(d.Signals))
		d.addFinding(Finding{Cause: Cause{Suspicious, joinSignalIDs(d.Signals)}, text: text})
	}
}

// IsFromInspection reports whether the cause is a result or a failure of release inspection.
func (c Cause) IsFromInspection() bool {
	return c.Kind == Suspicious || c == Cause{Held, RefInspection}
}

// FormatSignals returns the first few of signals on one line.
func FormatSignals(signals []Signal) string {
	const maxSignals = 2
	var clauses []string
	for _, signal := range signals[:min(len(signals), maxSignals)] {
		clauses = append(clauses, signal.String())
	}
	if len(signals) > maxSignals {
		clauses = append(clauses, fmt.Sprintf("and %d more", len(signals)-maxSignals))
	}
	return strings.Join(clauses, "; ")
}

// includesSignalIDs reports whether waivedRef has every ID in ref. Both are results of joinSignalIDs.
func includesSignalIDs(waivedRef, ref string) bool {
	waived := strings.Split(waivedRef, ",")
	return !slices.ContainsFunc(strings.Split(ref, ","), func(id string) bool { return !slices.Contains(waived, id) })
}

// IsInspectionEnforced reports whether a result or a failure of release inspection can deny a file.
func (s *Settings) IsInspectionEnforced() bool { return s.Inspect.Mode == InspectEnforce && !s.Report }
