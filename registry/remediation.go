package registry

import (
	"strings"
	"time"

	"mvdan.cc/sh/v3/syntax"

	"offing/registry/policy"
)

// RemediationKind selects the action that resolves a denial.
type RemediationKind uint8

// The values of RemediationKind.
const (
	// RemediationReplace is the use of another version, if no exception can or should make this one installable.
	RemediationReplace RemediationKind = iota
	// RemediationException is an exception for the denied version.
	RemediationException
	// RemediationHeldFix is an exception for the held version that fixes the denied version's advisories.
	RemediationHeldFix
	// RemediationWaiver is a waiver of advisories that no version fixes.
	RemediationWaiver
	// RemediationUnblock is the revocation of a block.
	RemediationUnblock
	// RemediationAdmit is a change of the package limits of a ring.
	RemediationAdmit
)

// Remediation is the action that resolves a denial.
type Remediation struct {
	Kind RemediationKind
	// Spec is the version that the action applies to.
	Spec Spec
	// IDs are the advisory IDs for RemediationWaiver, and the rule ID for RemediationUnblock.
	IDs []string
	// HeldUntil is when Spec leaves quarantine, for RemediationHeldFix.
	HeldUntil time.Time
}

// FormatStep returns the next step for a caller with rights. A command that the caller cannot run is attributed to an
// approver.
func (r Remediation) FormatStep(rights policy.Rights) string {
	switch r.Kind {
	case RemediationException:
		return r.formatExceptionStep(rights)
	case RemediationHeldFix:
		return "The fix, " + r.Spec.Version + ", is held until " + policy.FormatTime(r.HeldUntil) + ". " + r.formatExceptionStep(rights)
	case RemediationWaiver:
		command := "offing allow " + quoteWord(r.Spec.Package.String())
		for _, id := range r.IDs {
			command += " --advisory " + quoteWord(id)
		}
		step := formatApproverStep(rights, "waive that for every version", command+" --reason WHY")
		if rights&(policy.Request|policy.Approve) == policy.Request {
			return "There is no fix. " + step + " " + r.formatExceptionStep(rights)
		}
		return "There is no fix. " + step
	case RemediationUnblock:
		return "No exception overrides a block. " + formatApproverStep(rights, "end it", "offing revoke "+r.IDs[0]+" --reason WHY")
	case RemediationAdmit:
		return "An operator can add " + r.Spec.Package.String() + " to the ring's packages in the mirror's configuration."
	default:
		return "Do not use this version. To replace it in a lockfile: offing check --fix."
	}
}

func (r Remediation) formatExceptionStep(rights policy.Rights) string {
	arguments := quoteWord(r.Spec.String()) + " --reason WHY"
	if rights&(policy.Request|policy.Approve) == policy.Request {
		return "To ask for an exception: offing request " + arguments + "."
	}
	return formatApproverStep(rights, "create an exception", "offing allow "+arguments)
}

func formatApproverStep(rights policy.Rights, purpose, command string) string {
	if rights.HasAll(policy.Approve) {
		return "To " + purpose + ": " + command + "."
	}
	return "An approver can " + purpose + ": " + command + "."
}

// FormatHint returns sentences with the newest allowed version, step and the contact. Each parameter may be empty.
func FormatHint(newestAllowed, step, contact string) string {
	text := "No version is allowed."
	if newestAllowed != "" {
		text = "Newest allowed version: " + newestAllowed + "."
	}
	if text = strings.TrimSpace(text + " " + step); contact != "" {
		text += " Contact: " + contact
	}
	return text
}

// quoteWord returns text as one shell word. Valid names and versions can contain characters such as "!" and "(".
func quoteWord(text string) string {
	quoted, err := syntax.Quote(text, syntax.LangBash)
	switch {
	case err != nil:
		return "''"
	case quoted == text && strings.Contains(text, "!"): // Quote ignores history expansion.
		return "'" + text + "'"
	}
	return quoted
}
