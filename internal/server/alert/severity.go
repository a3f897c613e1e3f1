package alert

import (
	"strings"

	"offing/internal/api"
	"offing/registry/policy"
)

// Severity ranks alerts. A higher value is more severe.
type Severity int

// The values of Severity.
const (
	// Low is a routine task, such as a request to approve.
	Low Severity = iota
	// High is a vulnerable or suspicious version in use, or a failure of the mirror.
	High
	// Critical is evidence that malicious code may have been installed.
	Critical
)

func (s Severity) String() string { return [...]string{"low", "high", "critical"}[s] }

// GetSeverity returns the severity of the alert that event records.
func GetSeverity(event *api.Event) Severity {
	switch event.Action {
	case "request", "expiring", KindRule:
		return Low
	case "dependency_confusion":
		return Critical
	case "exposure":
		if !strings.HasPrefix(event.Subject, "exposure/"+event.FormatSpec()+"/"+string(policy.Vulnerable)) {
			return Critical
		}
	}
	return High
}
