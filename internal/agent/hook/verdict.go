package hook

import (
	"fmt"

	"offing/internal/agent/integration"
	"offing/internal/lib/shell"
)

// Verdict is the result of evaluating one call. Rule is empty if no rule matched.
type Verdict struct {
	Level  integration.Level `json:"verdict"`
	Rule   string            `json:"rule,omitempty"`
	Reason string            `json:"reason,omitempty"`
	// Hint tells the agent what to do instead.
	Hint string `json:"next,omitempty"`
	// Review is the name of an operator rule that requires a model review of the call.
	Review string `json:"review,omitempty"`
}

// rule is a built-in or operator rule. id appears in responses and in the audit log.
type rule struct {
	id    string
	level integration.Level
	hint  string
}

const (
	hintUseMirror = `Install by name through the mirror. If it denies a version, run "offing why", then "offing request PKG@VERSION --reason ...".`
	hintAskUser   = "Tell the user what you need, and why."
)

var (
	ruleDownloadedCode  = rule{"downloaded-code", integration.Deny, "Install the tool as a package through the mirror, or ask the user to read the code and run it."}
	ruleInlineCode      = rule{"inline-code", integration.Deny, "Run the program, or curl, as a separate shell command, so that the hook can evaluate it."}
	ruleOtherRegistry   = rule{"other-registry", integration.Deny, hintUseMirror}
	ruleDirectDownload  = rule{"direct-download", integration.Deny, hintUseMirror}
	ruleURLInstall      = rule{"url-install", integration.Ask, "Prefer a released version, installed by name through the mirror."}
	rulePackageSettings = rule{"package-settings", integration.Ask, hintAskUser}
	ruleSecretUpload    = rule{"secret-upload", integration.Ask, hintAskUser}
	ruleHookSettings    = rule{"hook-settings", integration.Ask, hintAskUser}
	ruleStopOffing      = rule{"stop-offing", integration.Deny, hintAskUser}
	ruleGrant           = rule{"grant", integration.Deny, `Only an approver may do this. Request it with "offing request PKG@VERSION --reason ...".`}
	ruleReadToken       = rule{"read-token", integration.Deny, "Offing's commands load their token automatically. " + hintAskUser}
	ruleUnparsed        = rule{"unparsed", integration.Deny, "Correct the command, or split it into simpler ones."}
	ruleOtherShell      = rule{"other-shell", integration.Ask, "Use the Bash tool, whose commands the hook can evaluate."}
	ruleTooLong         = rule{"too-long", integration.Deny, "Write long text with a file tool, or ask the operator to raise hook.max_command."}
	ruleReview          = rule{"review", integration.Deny, hintAskUser}
	ruleFailure         = rule{"failure", integration.Deny, `Try again. If the failure persists, ask the user to run "offing doctor".`}
)

var (
	// networkRules prevent nothing in a sandbox that can reach no host other than the mirror and its credential routes.
	networkRules = []rule{ruleOtherRegistry, ruleDirectDownload, ruleURLInstall, rulePackageSettings, ruleSecretUpload}
	// adjustableRules are the built-in rules whose verdict [hook.verdicts] may change. The others protect Offing itself.
	adjustableRules = append([]rule{ruleDownloadedCode, ruleInlineCode, ruleOtherShell}, networkRules...)
)

// maxReasonLength is the limit, in runes, of a reason, which may quote the command.
const maxReasonLength = 600

func (r rule) buildVerdict(format string, args ...any) Verdict {
	reason := shell.FormatText(fmt.Sprintf(format, args...))
	if runes := []rune(reason); len(runes) > maxReasonLength {
		reason = string(runes[:maxReasonLength]) + "…"
	}
	return Verdict{Level: r.level, Rule: r.id, Reason: reason, Hint: r.hint}
}
