package policy

import (
	"slices"
	"strings"
	"testing"
	"time"

	"pgregory.net/rapid"
)

const day = 24 * time.Hour

var (
	now              = time.Date(2027, 1, 4, 12, 0, 0, 0, time.UTC)
	lib              = Package{"npm", "lib"}
	malwareAdvisory  = Advisory{ID: "MAL-1", Aliases: []string{"GHSA-worm"}, Malware: true}
	moderateAdvisory = Advisory{ID: "GHSA-1", Severity: Moderate, Fixed: "2.0.0", Since: getPastTime(day)}
	unscored         = Advisory{ID: "PYSEC-1"}
)

func getPastTime(d time.Duration) time.Time { return now.Add(-d) }

func newException(lifts ...Cause) Rule {
	grant := Grant{Package: lib, Version: "1.0.0", Files: map[string]string{"1.0.0": "sha256:aa"}, WaivedCauses: lifts}
	return Rule{ID: "x1", Action: Allow, Created: getPastTime(time.Hour), Expires: now.Add(day), Grants: []Grant{grant}}
}

var (
	block  = Rule{ID: "b1", Action: Block, Author: "sec", Reason: "worm", Targets: []Target{{Package: lib}}}
	freeze = Rule{ID: "f1", Action: Freeze, Author: "sec", At: getPastTime(60 * day)}
)

func TestDecide(t *testing.T) {
	makeRecent := func(f *Facts) { f.Published = getPastTime(day) }
	for _, c := range []struct {
		name     string
		change   func(*Facts, *Rules, *Clock)
		expected Kind
		reason   string
	}{
		{"old and clean", func(*Facts, *Rules, *Clock) {}, Allowed, "allowed"},
		{"exactly the minimum age", func(f *Facts, _ *Rules, _ *Clock) { f.Published = getPastTime(7 * day) }, Allowed, "allowed"},
		{"below the minimum age", func(f *Facts, _ *Rules, _ *Clock) { makeRecent(f) }, Held, "held until 2027-01-10T12:00:00Z (minimum age 7d; published 2027-01-03T12:00:00Z)"},
		{"no publish time", func(f *Facts, _ *Rules, _ *Clock) { f.Published = time.Time{} }, Held, "age unknown"},
		{"empty facts", func(f *Facts, _ *Rules, _ *Clock) { *f = Facts{} }, Held, "age unknown"},
		{"digest changed", func(f *Facts, _ *Rules, _ *Clock) { f.Replaced = getPastTime(day) }, Held, "changed its contents"},
		{"stale data", func(_ *Facts, _ *Rules, c *Clock) { c.FreshUntil = getPastTime(25 * day) }, Held, "confirmed again"},
		{"blocking file", func(f *Facts, _ *Rules, _ *Clock) {
			f.BlockingFile = BlockingFile{"npm:kid@1.0.0", getPastTime(6 * day)}
		}, Held, "waits for npm:kid@1.0.0"},
		{"removed", func(f *Facts, _ *Rules, _ *Clock) { f.Removed = getPastTime(day) }, Removed, "removed upstream"},
		{"yanked during quarantine", func(f *Facts, _ *Rules, _ *Clock) { f.Yanked = getPastTime(29 * day) }, Removed, "during its hold"},
		{"ordinary yank", func(f *Facts, _ *Rules, _ *Clock) { f.Yanked = getPastTime(day) }, Allowed, "allowed"},
		{"malware is the strongest finding", func(f *Facts, _ *Rules, _ *Clock) {
			makeRecent(f)
			f.Advisories = []Advisory{moderateAdvisory, malwareAdvisory}
		}, Malware, "flagged as malware (MAL-1); vulnerable (GHSA-1, moderate, fixed in 2.0.0); held"},
		{"below the threshold", func(f *Facts, r *Rules, _ *Clock) { f.Advisories, r.Block = []Advisory{moderateAdvisory}, BlockHigh }, Allowed, "allowed"},
		{"at the threshold", func(f *Facts, r *Rules, _ *Clock) {
			f.Advisories, r.Block = []Advisory{moderateAdvisory}, BlockModerate
		}, Vulnerable, "GHSA-1"},
		{"unscored counts as high", func(f *Facts, r *Rules, _ *Clock) { f.Advisories, r.Block = []Advisory{unscored}, BlockHigh }, Vulnerable, "no fix"},
		{"unscored is not critical", func(f *Facts, r *Rules, _ *Clock) { f.Advisories, r.Block = []Advisory{unscored}, BlockCritical }, Allowed, "allowed"},
		{"unfixed allowed", func(f *Facts, r *Rules, _ *Clock) { f.Advisories, r.AllowUnfixed = []Advisory{unscored}, true }, Allowed, "allowed"},
		{"a notice", func(f *Facts, _ *Rules, _ *Clock) { f.Advisories = []Advisory{{ID: "R", Notice: "unmaintained"}} }, Allowed, "allowed"},
		{"no setting allows malware", func(f *Facts, r *Rules, _ *Clock) {
			f.Advisories, f.Fetched, f.Fixes = []Advisory{malwareAdvisory}, getPastTime(9*day), []string{"GHSA-1"}
			r.Settings = Settings{Report: true, Block: BlockMalware, AllowUnfixed: true, Grace: 99 * day, FastTrack: 1}
		}, Malware, "MAL-1"},
		{"report mode", func(f *Facts, r *Rules, _ *Clock) { makeRecent(f); r.Report = true }, Allowed, "by report mode, though held"},
		{"fast track", func(f *Facts, r *Rules, _ *Clock) {
			makeRecent(f)
			f.Fixes, r.FastTrack = []string{"GHSA-1"}, time.Hour
		}, Allowed, "by fast track"},
		{"fast track is for fixes", func(f *Facts, r *Rules, _ *Clock) { makeRecent(f); r.FastTrack = time.Hour }, Held, "held"},
		{"grace", func(f *Facts, r *Rules, _ *Clock) {
			f.Advisories, f.Fetched, r.Grace = []Advisory{moderateAdvisory}, getPastTime(2*day), 2*day
		}, Allowed, "by grace period"},
		{"grace requires an earlier download", func(f *Facts, r *Rules, _ *Clock) { f.Advisories, r.Grace = []Advisory{moderateAdvisory}, 2*day }, Vulnerable, "GHSA-1"},
		{"grace expired", func(f *Facts, r *Rules, _ *Clock) {
			f.Advisories, f.Fetched, r.Grace = []Advisory{moderateAdvisory}, getPastTime(2*day), day
		}, Vulnerable, "GHSA-1"},
		{"frozen", func(_ *Facts, r *Rules, _ *Clock) { r.Applicable = []Rule{freeze} }, Frozen, "by sec (rule f1)"},
		{"exception", func(f *Facts, r *Rules, _ *Clock) {
			makeRecent(f)
			r.Applicable = []Rule{newException(Cause{Kind: Held})}
		}, Allowed, "by x1"},
		{"exception expired", func(f *Facts, r *Rules, c *Clock) {
			makeRecent(f)
			r.Applicable, c.Now = []Rule{newException(Cause{Kind: Held})}, now.Add(day)
		}, Held, "held"},
		{"exception for another digest", func(f *Facts, r *Rules, _ *Clock) {
			makeRecent(f)
			f.Digest, r.Applicable = "sha256:bb", []Rule{newException(Cause{Kind: Held})}
		}, Held, "held"},
		{"exception, then a freeze", func(f *Facts, r *Rules, _ *Clock) {
			makeRecent(f)
			r.Applicable = []Rule{newException(Cause{Kind: Held}), freeze}
		}, Frozen, "f1"},
		{"exception, then a removal", func(f *Facts, r *Rules, _ *Clock) {
			f.Removed, r.Applicable = now, []Rule{newException(Cause{Kind: Removed})}
		}, Removed, "removed"},
		{"exception names an alias", func(f *Facts, r *Rules, _ *Clock) {
			f.Advisories, r.Applicable = []Advisory{malwareAdvisory}, []Rule{newException(Cause{Malware, "GHSA-worm"})}
		}, Allowed, "by x1"},
		{"vulnerability reclassified as malware", func(f *Facts, r *Rules, _ *Clock) {
			f.Advisories, r.Applicable = []Advisory{malwareAdvisory}, []Rule{newException(Cause{Vulnerable, "MAL-1"})}
		}, Malware, "MAL-1"},
		{"no exception waives a block", func(_ *Facts, r *Rules, _ *Clock) { r.Applicable = []Rule{block, newException(Cause{Blocked, "b1"})} }, Blocked, "blocked by sec (rule b1: worm)"},
	} {
		t.Run(c.name, func(t *testing.T) {
			facts := Facts{File: "1.0.0", Version: "1.0.0", Digest: "sha256:aa", Published: getPastTime(30 * day), FirstSeen: getPastTime(day)}
			rules, clock := Rules{MinAge: 7 * day}, Clock{Now: now, FreshUntil: now}
			c.change(&facts, &rules, &clock)
			if actual := Decide(&facts, &rules, clock); actual.Kind != c.expected || !strings.Contains(actual.FormatReason(), c.reason) {
				t.Errorf("verdict is %s (%s), expected %s (%s)", actual.Kind, actual.FormatReason(), c.expected, c.reason)
			}
		})
	}
}

// Caches rely on a verdict being constant for every clock in Verdict.Validity.
func TestDecide_ConstantWithinValidity(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		days := func(label string) time.Duration { return time.Duration(rapid.IntRange(0, 12).Draw(t, label)) * day }
		clock := func(label string) Clock {
			at := now.Add(days(label) - 6*day)
			return Clock{Now: at, FreshUntil: at.Add(-days(label+" lag") / 4)}
		}
		facts := Facts{File: "1.0.0", Digest: "sha256:aa", Published: getPastTime(days("published")), Fetched: getPastTime(days("fetched")), BlockingFile: BlockingFile{AgeStart: getPastTime(days("companion"))}}
		if rapid.Bool().Draw(t, "flawed") {
			facts.Advisories, facts.Fixes = []Advisory{moderateAdvisory}, []string{"GHSA-0"}
		}
		rules := Rules{MinAge: days("age"), FastTrack: days("fast"), Grace: days("grace")}
		if rapid.Bool().Draw(t, "excepted") {
			rules.Applicable = []Rule{newException(Cause{Kind: Held})}
		}
		first, second := clock("first"), clock("second")
		a, b := Decide(&facts, &rules, first), Decide(&facts, &rules, second)
		if !a.Validity.Contains(first) {
			t.Fatal("Validity excludes the clock of the decision")
		}
		if a.Validity.Contains(second) && (a.FormatReason() != b.FormatReason() || a.PinnedOnly != b.PinnedOnly) {
			t.Fatalf("%q became %q", a.FormatReason(), b.FormatReason())
		}
	})
}

func TestSelectRules_RingInheritance(t *testing.T) {
	inRing := func(rule Rule, id, ring string) *Rule {
		rule.ID, rule.Ring = id, ring
		return &rule
	}
	ruleSet := &RuleSet{Rules: []*Rule{
		inRing(block, "block all", ""), inRing(block, "block parent", DefaultRing), inRing(block, "block sibling", "ci"),
		inRing(newException(), "allow all", ""), inRing(newException(), "allow parent", DefaultRing), inRing(newException(), "allow own", "agents"),
	}}
	var actual []string
	for _, rule := range ruleSet.SelectRules(&Ring{Name: "agents", Ancestors: []string{DefaultRing}}, lib, func(p Package) bool { return p == lib }).Applicable {
		actual = append(actual, rule.ID)
	}
	if expected := []string{"block all", "block parent", "allow all", "allow own"}; !slices.Equal(actual, expected) {
		t.Errorf("selected %q, expected %q", actual, expected)
	}
}

func TestMatchGlob(t *testing.T) {
	for _, c := range []struct {
		pattern, name string
		expected      bool
	}{
		{"lib", "lib", true}, {"lib", "libs", false}, {"@acme/*", "@acme/ui", true}, {"@acme/*", "@acme2/ui", false},
		{"*", "@a/b", true}, {"a*a", "a", false}, {"*-x-*", "a-x-b", true}, {"a*b*c", "acb", false}, {"a**", "a", true},
	} {
		if actual := MatchGlob(c.pattern, c.name); actual != c.expected {
			t.Errorf("MatchGlob(%q, %q) = %v, expected the opposite", c.pattern, c.name, actual)
		}
	}
}
