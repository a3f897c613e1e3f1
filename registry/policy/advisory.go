package policy

import (
	"fmt"
	"slices"
	"time"
)

// Severity ranks an advisory. The zero value is an advisory with no score.
type Severity uint8

// The severities, in ascending order.
const (
	Unscored Severity = iota
	Low
	Moderate
	High
	Critical
)

var severityNames = []string{"unscored", "low", "moderate", "high", "critical"}

func (s Severity) String() string { return severityNames[s] }

// MarshalText implements encoding.TextMarshaler.
func (s Severity) MarshalText() ([]byte, error) { return []byte(s.String()), nil }

// UnmarshalText implements encoding.TextUnmarshaler.
func (s *Severity) UnmarshalText(text []byte) error {
	i := slices.Index(severityNames, string(text))
	if i < 0 {
		return fmt.Errorf("unknown severity %q", text)
	}
	*s = Severity(i)
	return nil
}

// Advisory is an active OSV record as it applies to one version.
type Advisory struct {
	ID string `json:"id"`
	// Aliases are the other IDs of the same vulnerability, including transitive aliases.
	Aliases []string `json:"aliases,omitempty"`
	Summary string   `json:"summary,omitempty"`
	// Severity and Malware are the highest values that any alias reports.
	Severity Severity `json:"severity"`
	Malware  bool     `json:"malware,omitempty"`
	// Notice is the kind of an informational record, such as "unmaintained". A notice is reported and never denies a
	// version.
	Notice string `json:"notice,omitempty"`
	// Fixed is the lowest fix that the record names above this version, if any.
	Fixed string `json:"fixed,omitempty"`
	// Since is when the mirror first loaded the record. For the records of the initial load, it is their publication
	// time.
	Since time.Time `json:"since,omitzero"`
}

// HasID reports whether id names this advisory or one of its aliases.
func (a Advisory) HasID(id string) bool { return a.ID == id || slices.Contains(a.Aliases, id) }
