package check

import (
	"net/url"
	"path/filepath"
	"slices"
	"strings"

	"offing/registry/policy"
)

// SARIF is a report in the Static Analysis Results Interchange Format, version 2.1.0.
type SARIF struct {
	Schema  string     `json:"$schema"`
	Version string     `json:"version"`
	Runs    []sarifRun `json:"runs"`
}

type sarifRun struct {
	Tool struct {
		Driver struct {
			Name    string      `json:"name"`
			Version string      `json:"version"`
			Rules   []sarifRule `json:"rules"`
		} `json:"driver"`
	} `json:"tool"`
	Invocations [1]struct {
		Successful    bool          `json:"executionSuccessful"`
		Notifications []sarifResult `json:"toolExecutionNotifications,omitempty"`
	} `json:"invocations"`
	Results []sarifResult `json:"results"`
}

type sarifText struct {
	Text string `json:"text"`
}

type sarifRule struct {
	ID          string    `json:"id"`
	Description sarifText `json:"shortDescription"`
}

type sarifResult struct {
	Rule      string          `json:"ruleId,omitempty"`
	Level     string          `json:"level"`
	Message   sarifText       `json:"message"`
	Locations []sarifLocation `json:"locations,omitempty"`
}

type sarifLocation struct {
	Physical struct {
		Artifact struct {
			URI string `json:"uri"`
		} `json:"artifactLocation"`
		Region struct {
			Line int `json:"startLine"`
		} `json:"region"`
	} `json:"physicalLocation"`
}

func describeVerdict(verdict policy.Kind) string {
	return map[policy.Kind]string{
		policy.Blocked:    "An operator blocked the version",
		policy.Malware:    "OSV flags the version as malware",
		policy.Removed:    "Upstream removed the version",
		policy.Vulnerable: "An advisory covers the version",
		policy.Suspicious: "Release inspection found signals of a hijacked or malicious release",
		policy.Frozen:     "The version was published after a freeze",
		policy.Held:       "The version is below the minimum age",
		policy.Allowed:    "The version is allowed, but has an advisory or needs an exception",
		Absent:            "Upstream does not list the version",
		Skipped:           "The entry is not a pinned version from the mirror's registries",
		Bypass:            "The lockfile's URLs bypass the mirror",
		Failed:            "The mirror could not evaluate the version",
	}[verdict]
}

// BuildSARIF converts the report, with Findings at level "error" and Notes at level "note". version is the version of Offing.
func (r *Report) BuildSARIF(version string) SARIF {
	var run sarifRun
	driver := &run.Tool.Driver
	driver.Name, driver.Version = "offing", version
	for i, finding := range slices.Concat(r.Findings, r.Notes) {
		rule := sarifRule{strings.ReplaceAll(string(finding.Verdict), " ", "-"), sarifText{describeVerdict(finding.Verdict)}}
		if !slices.Contains(driver.Rules, rule) {
			driver.Rules = append(driver.Rules, rule)
		}
		text := strings.TrimPrefix(finding.FormatSubject()+": "+finding.Reason, ": ") + "."
		if finding.NearestAllowed != "" {
			text += " Nearest allowed version: " + finding.NearestAllowed + "."
		}
		var location sarifLocation
		location.Physical.Artifact.URI, location.Physical.Region.Line = formatFileURI(finding.File), finding.Line
		result := sarifResult{rule.ID, "error", escapeSARIFText(text), []sarifLocation{location}}
		if i >= len(r.Findings) {
			result.Level = "note"
		}
		run.Results = append(run.Results, result)
	}
	run.Invocations[0].Successful = len(r.Errors) == 0
	for _, text := range r.Errors {
		run.Invocations[0].Notifications = append(run.Invocations[0].Notifications, sarifResult{Level: "error", Message: escapeSARIFText(text)})
	}
	return SARIF{"https://json.schemastore.org/sarif-2.1.0.json", "2.1.0", []sarifRun{run}}
}

// escapeSARIFText escapes the characters that a SARIF viewer interprets as a link or a placeholder.
func escapeSARIFText(text string) sarifText {
	return sarifText{strings.NewReplacer("[", `\[`, "]", `\]`, "{", "{{", "}", "}}").Replace(text)}
}

func formatFileURI(path string) string {
	u := url.URL{Path: filepath.ToSlash(path)}
	if filepath.IsAbs(path) {
		u.Scheme, u.Path = "file", "/"+strings.TrimPrefix(u.Path, "/")
	}
	return u.String()
}
