package npm

import (
	"encoding/json/jsontext"
	"encoding/json/v2"
	"fmt"
	"maps"
	"net/http"
	"path"
	"slices"
	"strings"

	"offing/registry"
	"offing/registry/upstream"
)

// treeAuditPath, with or without "/quick", takes a dependency tree. pnpm up to version 10 and Yarn 1 use it, and the
// public registry has retired it, so the handler translates it to auditPath.
const treeAuditPath = "-/npm/v1/security/audits"

const (
	// maxFindingPaths limits the dependency paths of one vulnerable version, and maxPathLength the size of each.
	maxFindingPaths, maxPathLength = 10, 1000
	// maxReportedPaths limits the dependency paths of a whole report.
	maxReportedPaths = 10_000
)

// auditNode is one package of a dependency tree.
type auditNode struct {
	Version      string                `json:"version"`
	Integrity    *string               `json:"integrity"`
	Dependencies map[string]*auditNode `json:"dependencies"`
}

// auditTree is the body of a request to treeAuditPath.
type auditTree struct {
	Name string `json:"name"`
	auditNode
}

// visitPackages calls visit for each registry package of t, with the names that lead to it from the root. pnpm's root
// has no name, and its children are the workspace's projects.
func (t *auditTree) visitPackages(visit func(name, version string, ancestry []string)) {
	var visitChildren func(node *auditNode, ancestry []string)
	visitChildren = func(node *auditNode, ancestry []string) {
		for _, name := range slices.Sorted(maps.Keys(node.Dependencies)) {
			if child := node.Dependencies[name]; child != nil {
				childAncestry := append(ancestry, name)
				if isProject := len(ancestry) == 0 && t.Name == "" && child.Integrity == nil; !isProject && parseVersion(child.Version) != nil {
					visit(name, child.Version, childAncestry)
				}
				visitChildren(child, childAncestry)
			}
		}
	}
	visitChildren(&t.auditNode, nil)
}

// listPaths maps the names in report and their versions to dependency paths, such as "app>lib>dep".
func (t *auditTree) listPaths(report auditReport) map[string]map[string][]string {
	paths, pathCount := map[string]map[string][]string{}, 0
	for name := range report {
		paths[name] = map[string][]string{}
	}
	t.visitPackages(func(name, version string, ancestry []string) {
		if byVersion := paths[name]; byVersion != nil && len(byVersion[version]) < maxFindingPaths && pathCount < maxReportedPaths {
			start, length := len(ancestry)-1, len(name)
			for ; start > 0 && length+len(ancestry[start-1]) < maxPathLength; start-- {
				length += len(ancestry[start-1]) + 1
			}
			byVersion[version], pathCount = append(byVersion[version], strings.Join(ancestry[start:], ">")), pathCount+1
		}
	})
	return paths
}

// treeAdvisory is an advisory of an auditReport, with the members that a response from treeAuditPath adds.
type treeAdvisory struct {
	ID                 jsontext.Value `json:"id"`
	URL                string         `json:"url"`
	Title              string         `json:"title"`
	Severity           string         `json:"severity"`
	VulnerableVersions string         `json:"vulnerable_versions"`
	CWE                jsontext.Value `json:"cwe,omitzero"`

	Package         string         `json:"module_name"`
	GitHubID        string         `json:"github_advisory_id"`
	CVEs            []string       `json:"cves"`
	PatchedVersions string         `json:"patched_versions"`
	Findings        []auditFinding `json:"findings"`
}

type auditFinding struct {
	Version string   `json:"version"`
	Paths   []string `json:"paths"`
}

type treeReport struct {
	Actions    []struct{}              `json:"actions"`
	Muted      []struct{}              `json:"muted"`
	Advisories map[string]treeAdvisory `json:"advisories"`
	Metadata   struct {
		SeverityCounts  map[string]int `json:"vulnerabilities"`
		DependencyCount int            `json:"dependencies"`
		TotalCount      int            `json:"totalDependencies"`
	} `json:"metadata"`

	pathCount int
}

// serveTreeAudit answers a request to treeAuditPath.
func (h handler) serveTreeAudit(w http.ResponseWriter, r *registry.Request) error {
	var tree auditTree
	if err := readAuditRequest(r.Request, &tree, `a tree of "dependencies"`); err != nil {
		return err
	}
	query := auditQuery{}
	tree.visitPackages(func(name, version string, _ []string) { query[name] = append(query[name], version) })
	report := treeReport{Advisories: map[string]treeAdvisory{}}
	report.Metadata.SeverityCounts = map[string]int{"info": 0, "low": 0, "moderate": 0, "high": 0, "critical": 0}
	for name, versions := range query {
		slices.Sort(versions)
		query[name] = slices.Compact(versions)
		report.Metadata.DependencyCount += len(query[name])
	}
	report.Metadata.TotalCount = report.Metadata.DependencyCount
	bulkReport, err := h.queryUpstreams(r, query)
	if err != nil {
		return err
	}
	paths := tree.listPaths(bulkReport)
	for name, list := range bulkReport {
		var advisories []treeAdvisory
		if err := json.Unmarshal(list.Value, &advisories, jsontext.AllowInvalidUTF8(true)); err != nil {
			return upstream.WrapError(fmt.Errorf("audit: read the advisories of %s: %w", name, err))
		}
		for _, advisory := range advisories {
			if report.addAdvisory(advisory, name, query[name], paths[name]); report.pathCount > maxReportedPaths {
				return registry.NewError(registry.ErrTooLarge, "the audit report has more than %d dependency paths: run `offing check`", maxReportedPaths)
			}
		}
	}
	return writeJSON(w, report)
}

// addAdvisory adds advisory if it affects one of versions. A range that does not parse affects all of them.
func (t *treeReport) addAdvisory(advisory treeAdvisory, name string, versions []string, pathsByVersion map[string][]string) {
	isAffected, err := parseRange(advisory.VulnerableVersions)
	advisory.Package, advisory.GitHubID, advisory.Findings = name, path.Base(advisory.URL), nil
	advisory.PatchedVersions = inferPatchedVersions(advisory.VulnerableVersions)
	for _, version := range versions {
		if err != nil || isAffected(version) {
			advisory.Findings = append(advisory.Findings, auditFinding{version, pathsByVersion[version]})
			t.pathCount += max(1, len(pathsByVersion[version]))
		}
	}
	if advisory.Findings != nil {
		t.Advisories[strings.Trim(string(advisory.ID), `"`)] = advisory
		t.Metadata.SeverityCounts[advisory.Severity] += len(advisory.Findings)
	}
}

// inferPatchedVersions returns the range above the upper bound of vulnerableVersions. If that bound is not exclusive,
// no fix is known, and it returns the range by which the protocol expresses that.
func inferPatchedVersions(vulnerableVersions string) string {
	if _, bound, ok := strings.CutLast(vulnerableVersions, "<"); ok && parseVersion(strings.TrimSpace(bound)) != nil && !strings.HasPrefix(bound, "=") {
		return ">=" + strings.TrimSpace(bound)
	}
	return "<0.0.0"
}
