// Package policy decides whether a file may be served. It does no I/O and reads no clock. Index filtering, downloads
// and every report call Decide.
package policy

import (
	"fmt"
	"slices"
	"strings"
	"time"
)

// Facts describes one file. A zero time means unknown or never.
type Facts struct {
	File, Version, Digest string
	// IsProbed is true if the mirror learns of the version's files one at a time, so that a Grant may not list them all.
	IsProbed  bool
	Published time.Time
	FirstSeen time.Time
	// Replaced is when the mirror saw the file's upstream digest change.
	Replaced time.Time
	// Removed and Yanked are when the mirror first saw that upstream had removed or yanked the file.
	Removed, Yanked time.Time
	// Fetched is when the mirror first delivered the file.
	Fetched    time.Time
	Advisories []Advisory
	// Fixes lists the advisories that are fixed by this version, or by a version that pins it.
	Fixes []string
	// BlockingFile is the newest file that must reach the minimum age before this one is served.
	BlockingFile BlockingFile
	// Signals are the known signals of the version. InspectionFailure is why they are incomplete, or empty.
	Signals           []Signal
	InspectionFailure string
	// IsInspectionWaived is true if the version was delivered only because a waiver covered its inspection.
	IsInspectionWaived bool
	// IsNewPackage is true if the package is public, and the mirror has never delivered it.
	IsNewPackage bool
}

// BlockingFile is another file whose age delays a file's release from quarantine.
type BlockingFile struct {
	Name     string
	AgeStart time.Time
}

// GetAgeStart returns the time from which the file's age counts: Published, or FirstSeen if that is unknown, but no
// earlier than Replaced.
func (f *Facts) GetAgeStart() time.Time {
	ageStart := f.Published
	if ageStart.IsZero() {
		ageStart = f.FirstSeen
	}
	if f.Replaced.After(ageStart) {
		return f.Replaced
	}
	return ageStart
}

// Decide evaluates one file. It collects every finding against the file, applies waivers to each separately, and
// returns a verdict whose Kind is the strongest remaining finding.
func Decide(facts *Facts, rules *Rules, clock Clock) Verdict {
	d := decision{Facts: *facts, rules: rules, clock: clock, ageStart: facts.GetAgeStart()}
	if d.ageStart.IsZero() {
		d.ageStart = clock.Now
	}
	d.checkInspection()
	d.checkAge()
	d.checkRules()
	d.checkRemoval()
	d.checkAdvisories()

	strongest := func(a, b Finding) int { return a.Kind.Compare(b.Kind) }
	slices.SortStableFunc(d.Findings, strongest)
	slices.SortStableFunc(d.Waived, strongest)
	d.Kind = Allowed
	if len(d.Findings) > 0 {
		d.Kind, d.PinnedOnly, d.IsAdopted = d.Findings[0].Kind, false, false
	}
	return d.Verdict
}

type decision struct {
	Facts
	Verdict
	rules    *Rules
	clock    Clock
	ageStart time.Time
}

func (d *decision) checkAge() {
	age := d.rules.GetMinAge(&d.Facts)
	d.EligibleAt = d.ageStart.Add(age)
	if age == 0 {
		return // With no minimum age, even a publish time in the future does not hold a file.
	}
	isBlocked := d.BlockingFile.AgeStart.After(d.ageStart)
	if isBlocked {
		d.EligibleAt = d.BlockingFile.AgeStart.Add(age)
	}
	switch fullAgeAt := d.ageStart.Add(d.rules.MinAge); {
	case !d.isReachedByFreshData(d.EligibleAt) && isBlocked:
		d.addFinding(d.newHeldFinding(d.EligibleAt, d.describeAgeStart()+"; it waits for "+d.BlockingFile.Name))
	case !d.isReachedByFreshData(d.EligibleAt):
		d.addFinding(d.newHeldFinding(d.EligibleAt, d.describeAgeStart()))
	case !d.isReachedByFreshData(fullAgeAt):
		finding := d.newHeldFinding(fullAgeAt, "it is, or is pinned by, the fix for "+strings.Join(d.Fixes, ", "))
		finding.Waiver = WaiverFastTrack
		d.Waived = append(d.Waived, finding)
	}
}

func (d *decision) isReachedByFreshData(threshold time.Time) bool {
	return d.Validity.freshUntil.checkReached(d.clock.FreshUntil, threshold)
}

func (d *decision) isReachedByWallClock(threshold time.Time) bool {
	return d.Validity.now.checkReached(d.clock.Now, threshold)
}

func (d *decision) newHeldFinding(until time.Time, detail string) Finding {
	text := fmt.Sprintf("held until %s (minimum age %s; %s)", FormatTime(until), FormatDuration(d.rules.MinAge), detail)
	if expiredAt := d.clock.ExportExpiredAt; !expiredAt.IsZero() && expiredAt.Before(until) {
		text += ", and until the OSV export is updated: it exceeded osv.max_age at " + FormatTime(expiredAt)
	} else if d.isReachedByWallClock(until) && d.clock.FreshUntil.Before(until) {
		text += ", and until its index and the advisories can be confirmed again"
	}
	return Finding{Kind: Held, Time: until, text: text}
}

func (d *decision) describeAgeStart() string {
	at := d.ageStart.UTC().Format(time.RFC3339)
	switch {
	case d.ageStart.Equal(d.Replaced):
		return "upstream changed its contents at " + at
	case d.Published.IsZero():
		return "age unknown, first seen " + at
	default:
		return "published " + at
	}
}

func (d *decision) checkRules() {
	if d.rules.Excluded {
		d.addFinding(Finding{Kind: Blocked, text: "blocked: this ring is limited to other packages"})
	}
	covers := func(t Target) bool { return t.Range == "" || d.rules.InRange(t.Range, d.Version) }
	for i := range d.rules.Applicable {
		switch rule := &d.rules.Applicable[i]; {
		case rule.Action == Block && slices.ContainsFunc(rule.Targets, covers) && d.isRuleActive(rule):
			d.addFinding(Finding{Cause: Cause{Blocked, rule.ID}, text: "blocked " + formatAttribution(rule)})
		case rule.Action == Freeze && d.ageStart.After(rule.At) && d.isRuleActive(rule):
			text := fmt.Sprintf("frozen: it is newer than the freeze at %s %s", FormatTime(rule.At), formatAttribution(rule))
			d.addFinding(Finding{Cause: Cause{Frozen, rule.ID}, text: text})
		}
	}
}

func (d *decision) isRuleActive(rule *Rule) bool {
	return rule.Expires.IsZero() || !d.isReachedByWallClock(rule.Expires)
}

func formatAttribution(rule *Rule) string {
	if rule.Reason == "" {
		return fmt.Sprintf("by %s (rule %s)", rule.Author, rule.ID)
	}
	return fmt.Sprintf("by %s (rule %s: %s)", rule.Author, rule.ID, rule.Reason)
}

func (d *decision) checkRemoval() {
	switch {
	case !d.Removed.IsZero():
		d.addFinding(Finding{Kind: Removed, Time: d.Removed, text: "removed upstream (seen " + FormatTime(d.Removed) + ")"})
	case !d.Yanked.IsZero() && d.Yanked.Before(d.ageStart.Add(d.rules.MinAge)):
		d.addFinding(Finding{Kind: Removed, Time: d.Yanked, text: "removed: upstream yanked it during its hold (seen " + FormatTime(d.Yanked) + ")"})
	}
}

func (d *decision) checkAdvisories() {
	for i := range d.Advisories {
		switch a := &d.Advisories[i]; {
		case a.Malware:
			d.addFinding(Finding{Cause: Cause{Malware, a.ID}, Advisory: a})
		case a.Notice == "" && d.rules.Block.coversSeverity(a.Severity) && (a.Fixed != "" || !d.rules.AllowUnfixed):
			d.addFinding(Finding{Cause: Cause{Vulnerable, a.ID}, Advisory: a})
		}
	}
}

// addFinding appends finding to Findings, or to Waived if a waiver applies.
func (d *decision) addFinding(finding Finding) {
	waiver, isAdoption := d.findWaiver(&finding)
	if waiver == "" {
		d.Findings = append(d.Findings, finding)
		return
	}
	finding.Waiver = waiver
	d.Waived = append(d.Waived, finding)
	d.PinnedOnly = d.PinnedOnly || waiver == WaiverGrace
	d.IsAdopted = d.IsAdopted || isAdoption && finding.Kind == Vulnerable && !d.rules.Report
}

// findWaiver returns the waiver for finding, or "" if none applies. It prefers another exception to an adoption, and
// an adoption to a setting.
func (d *decision) findWaiver(finding *Finding) (waiver string, isAdoption bool) {
	for i := range d.rules.Applicable {
		rule := &d.rules.Applicable[i]
		for j := range rule.Grants {
			if grant := &rule.Grants[j]; grant.waivesFinding(finding, &d.Facts, rule.Created) && d.isRuleActive(rule) {
				if !grant.IsAdoption {
					return rule.ID, false
				}
				waiver = rule.ID
			}
		}
	}
	switch {
	case waiver != "":
		return waiver, true
	case d.rules.Report && (finding.Kind == Held || finding.Kind == Vulnerable), finding.IsFromInspection() && !d.rules.IsInspectionEnforced():
		return WaiverReport, false
	case finding.Kind == Vulnerable && d.isInGracePeriod(finding.Advisory):
		return WaiverGrace, false
	}
	return "", false
}

func (d *decision) isInGracePeriod(a *Advisory) bool {
	inUse := !d.Fetched.IsZero() && !d.Fetched.After(a.Since)
	return inUse && d.rules.Grace > 0 && !d.isReachedByWallClock(a.Since.Add(d.rules.Grace))
}
