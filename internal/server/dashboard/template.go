package dashboard

import (
	"fmt"
	"html/template"
	"strings"
	"time"

	"github.com/dustin/go-humanize"
	"github.com/dustin/go-humanize/english"
	"mvdan.cc/sh/v3/syntax"

	"offing/internal/lib/sanitize"
	"offing/registry"
	"offing/registry/policy"
)

// getTemplateFuncs returns the functions that templates may call. None returns template.HTML, so all results are
// escaped.
func getTemplateFuncs() template.FuncMap {
	return template.FuncMap{
		"sanitize":       sanitize.ReplaceUnprintable,
		"sanitizeLines":  sanitizeLines,
		"quoteArgument":  quoteShellArgument,
		"formatDuration": policy.FormatDuration,
		"formatTime":     policy.FormatTime,
		"formatMinute":   func(t time.Time) string { return t.UTC().Format("2006-01-02 15:04") },
		"formatSecond":   func(t time.Time) string { return t.UTC().Format("Jan 2 15:04:05") },
		"formatInt64":    humanize.Comma,
		"formatInt":      func(n int) string { return humanize.Comma(int64(n)) },
		"formatPlural": func(n int, noun string) string {
			return humanize.Comma(int64(n)) + " " + english.PluralWord(n, noun, "")
		},
		"join":          strings.Join,
		"getStyleClass": getStyleClass,
		"parsePackage":  parsePackage,
		"newSpec": func(pkg policy.Package, version string) registry.Spec {
			return registry.Spec{Package: pkg, Version: version}
		},
		"splitPatch": splitPatch,
	}
}

// quoteShellArgument quotes text as one argument of a shell command that the viewer may copy.
func quoteShellArgument(text string) (string, error) {
	return syntax.Quote(sanitize.ReplaceUnprintable(text), syntax.LangBash)
}

// getStyleClass returns the CSS class for a verdict, an action or a state.
func getStyleClass(value any) string {
	switch fmt.Sprint(value) {
	case "allowed", "allow", "approved", "spent", "configured":
		return "success"
	case "held", "ask", "open", "expiring", "waived":
		return "pending"
	case "frozen", "freeze":
		return "frozen"
	case "vulnerable", "removed", "suspicious", "high", "bypassed":
		return "warning"
	case "malware", "blocked", "block", "deny", "denied", "critical":
		return "error"
	}
	return "neutral"
}

// formatCountdown formats remaining in the same way as formatCountdown in live.js.
func formatCountdown(remaining time.Duration) string {
	if remaining <= 0 {
		return "due"
	}
	clock := time.Time{}.Add(remaining % day).Format(time.TimeOnly)
	if remaining < day {
		return clock
	}
	return fmt.Sprintf("%dd %s", remaining/day, clock)
}
