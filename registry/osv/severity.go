package osv

import (
	"bytes"
	"slices"
	"strings"

	cvss20 "github.com/pandatix/go-cvss/20"
	cvss30 "github.com/pandatix/go-cvss/30"
	cvss31 "github.com/pandatix/go-cvss/31"
	cvss40 "github.com/pandatix/go-cvss/40"

	"offing/registry/policy"
)

// unlabeledMalwareIDs lists the records that report a hijacked or malicious release only in their text, with no
// machine-readable label.
var unlabeledMalwareIDs = []string{
	"PYSEC-2022-199", // ctx
	"PYSEC-2022-250", // exotel
	"PYSEC-2022-251", // spam
	"PYSEC-2022-252", // deep-translator
	"PYSEC-2024-154", // ultralytics
	"PYSEC-2025-72",  // num2words
	"PYSEC-2026-1",   // dydx-v4-client
	"PYSEC-2026-2",   // litellm
	"PYSEC-2026-3",   // telnyx
	"PYSEC-2026-206", // guardrails-ai
	"PYSEC-2026-207", // durabletask
}

func isMalwareID(id string) bool {
	return strings.HasPrefix(id, "MAL-") || slices.Contains(unlabeledMalwareIDs, id)
}

// marksMalware reports whether s has GitHub's label (CWE-506, embedded malicious code) or RustSec's "malicious"
// category.
func (s wireSpecific) marksMalware() bool {
	return bytes.Contains(s.CWEs, []byte(`"CWE-506"`)) || bytes.Contains(s.Categories, []byte(`"malicious"`))
}

// inheritSeverity gives an unscored record of Go's database, which scores none, the highest severity of its aliases,
// whichever packages they name. The exception is a record that covers every version, as unreviewed records do: if an
// alias names the same package, its range is more precise, and MatchVersion applies its severity only within that range.
func (x *Index) inheritSeverity(pa *packageAdvisory, name string) {
	if pa.advisory.Severity != policy.Unscored || !strings.HasPrefix(pa.advisory.ID, "GO-") {
		return
	}
	isUnbounded, severity := slices.ContainsFunc(pa.spans, versionSpan.coversEveryVersion), policy.Unscored
	for _, id := range append(slices.Clip(pa.advisory.Aliases), pa.advisory.ID) {
		for _, e := range x.findByIDOrAlias(id) {
			alias := e.decodeRecord(x.ecosystem.Name)
			namesPackage := slices.ContainsFunc(alias.affected, func(a affected) bool { return x.ecosystem.normalizeName(a.name) == name })
			if isUnbounded && namesPackage && alias.severity != policy.Unscored {
				return
			}
			severity = max(severity, alias.severity)
		}
	}
	pa.advisory.Severity = severity
}

// computeSeverity returns rating if it is a known severity, and otherwise the severity of the highest CVSS vector in
// scores.
func computeSeverity(rating string, scores []wireScore) policy.Severity {
	s := policy.Unscored
	if rating != "" && s.UnmarshalText([]byte(strings.ToLower(rating))) == nil {
		return s
	}
	for _, score := range scores {
		s = max(s, rateVector(score.Score))
	}
	return s
}

func rateVector(vector string) policy.Severity {
	var score float64
	if v, err := cvss31.ParseVector(vector); err == nil {
		score = v.BaseScore()
	} else if v, err := cvss40.ParseVector(vector); err == nil {
		score = v.Score()
	} else if v, err := cvss30.ParseVector(vector); err == nil {
		score = v.BaseScore()
	} else if v, err := cvss20.ParseVector(vector); err == nil {
		score = v.BaseScore()
	} else {
		return policy.Unscored
	}
	switch {
	case score >= 9:
		return policy.Critical
	case score >= 7:
		return policy.High
	case score >= 4:
		return policy.Moderate
	}
	return policy.Low
}
