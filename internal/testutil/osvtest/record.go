// Package osvtest is a fake of OSV's export, for tests and benchmarks.
package osvtest

import (
	"fmt"
	"time"
)

// Record is an advisory in the OSV schema.
type Record struct {
	ID string `json:"id"`
	// Export.AddRecords sets Modified and Published if they are zero.
	Modified  time.Time `json:"modified"`
	Published time.Time `json:"published,omitzero"`
	Withdrawn time.Time `json:"withdrawn,omitzero"`
	Aliases   []string  `json:"aliases,omitempty"`
	Related   []string  `json:"related,omitempty"`
	Summary   string    `json:"summary,omitempty"`
	Details   string    `json:"details,omitempty"`

	Severity         []Score          `json:"severity,omitempty"`
	Affected         []Affected       `json:"affected"`
	DatabaseSpecific DatabaseSpecific `json:"database_specific,omitzero"`
}

// Score is a CVSS vector.
type Score struct {
	Type  string `json:"type"`
	Score string `json:"score"`
}

// Affected lists the versions of one package that a record covers.
type Affected struct {
	Package          Package          `json:"package"`
	Ranges           []Range          `json:"ranges,omitempty"`
	Versions         []string         `json:"versions,omitempty"`
	DatabaseSpecific DatabaseSpecific `json:"database_specific,omitzero"`
}

// Package names a package by OSV's name for its ecosystem.
type Package struct {
	Ecosystem string `json:"ecosystem"`
	Name      string `json:"name"`
}

// Range is a list of events of type SEMVER, ECOSYSTEM or GIT.
type Range struct {
	Type   string  `json:"type"`
	Events []Event `json:"events"`
}

// Event is one bound of a range. Set one field.
type Event struct {
	Introduced   string `json:"introduced,omitempty"`
	Fixed        string `json:"fixed,omitempty"`
	LastAffected string `json:"last_affected,omitempty"`
	Limit        string `json:"limit,omitempty"`
}

// DatabaseSpecific holds the database_specific fields that Offing reads. GitHub sets
// the first two on a record, and RustSec the others on an Affected.
type DatabaseSpecific struct {
	Severity      string   `json:"severity,omitempty"`
	CWEs          []string `json:"cwe_ids,omitempty"`
	Categories    []string `json:"categories,omitempty"`
	Informational string   `json:"informational,omitempty"`
}

// NewMalware returns a record that labels versions as malware, regardless of id. With no versions it covers every
// version.
func NewMalware(id, ecosystem, name string, versions ...string) Record {
	affected := Affected{Package: Package{ecosystem, name}, Versions: versions}
	if len(versions) == 0 {
		affected.Ranges = buildRanges(ecosystem, "0", "")
	}
	return Record{
		ID:               id,
		Summary:          fmt.Sprintf("Malicious code in %s (%s)", name, ecosystem),
		Affected:         []Affected{affected},
		DatabaseSpecific: DatabaseSpecific{CWEs: []string{"CWE-506"}},
	}
}

// NewVulnerability returns a record for the versions from introduced ("0" or ""
// for the first) up to fixed ("" for no fix). Severity is LOW, MODERATE, HIGH
// or CRITICAL in any case, or "" for an unscored record.
func NewVulnerability(id, ecosystem, name, introduced, fixed, severity string) Record {
	return Record{
		ID:               id,
		Summary:          "A flaw in " + name,
		Affected:         []Affected{{Package: Package{ecosystem, name}, Ranges: buildRanges(ecosystem, introduced, fixed)}},
		DatabaseSpecific: DatabaseSpecific{Severity: severity},
	}
}

func buildRanges(ecosystem, introduced, fixed string) []Range {
	if introduced == "" {
		introduced = "0"
	}
	r := Range{Type: "ECOSYSTEM", Events: []Event{{Introduced: introduced}}}
	if ecosystem == "npm" || ecosystem == "crates.io" {
		r.Type = "SEMVER"
	}
	if fixed != "" {
		r.Events = append(r.Events, Event{Fixed: fixed})
	}
	return []Range{r}
}
