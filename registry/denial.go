package registry

import (
	"fmt"
	"strings"

	"offing/internal/lib/sanitize"
	"offing/registry/policy"
)

// DeniedError reports a file or package that the policy does not allow.
type DeniedError struct {
	Package policy.Package
	// File and Version are empty if the whole package is denied.
	File, Version string
	Digest        string
	Verdict       policy.Verdict
	NewestAllowed string
	Remediation   Remediation
	// Rights are those of the caller, and select the next step.
	Rights  policy.Rights
	Contact string
}

// GetSpec returns the denied package and version.
func (e *DeniedError) GetSpec() Spec { return Spec{e.Package, e.Version} }

func (e *DeniedError) Error() string { return "Offing refused " + e.FormatSummary() }

// FormatSummary returns one line with the version, the verdict, the newest allowed version and the next step.
func (e *DeniedError) FormatSummary() string {
	return fmt.Sprintf("%s: it is %s. %s", e.GetSpec(), e.Verdict.FormatReason(), FormatHint(e.NewestAllowed, e.Remediation.FormatStep(e.Rights), e.Contact))
}

// FormatDetail returns further lines for clients that print the response body.
func (e *DeniedError) FormatDetail() string {
	const maxFindings = 10
	var text strings.Builder
	if e.File != e.Version {
		fmt.Fprintf(&text, "File: %s\n", e.File)
	}
	for _, finding := range e.Verdict.Findings[:min(len(e.Verdict.Findings), maxFindings)] {
		if finding.Advisory != nil && finding.Advisory.Summary != "" {
			fmt.Fprintf(&text, "%s: %s\n", finding.Ref, sanitize.ReplaceUnprintable(finding.Advisory.Summary))
		}
	}
	fmt.Fprintf(&text, "More: offing explain %s", quoteWord(e.GetSpec().String()))
	return text.String()
}
