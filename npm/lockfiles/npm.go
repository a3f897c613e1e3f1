package lockfiles

import (
	"cmp"
	"encoding/json/jsontext"
	"encoding/json/v2"
	"errors"
	"path"
	"slices"
	"strings"

	"offing/internal/ecosystem/lockfile"

	"offing/registry"
)

type npmPackage struct {
	Name      string `json:"name"`
	Version   string `json:"version"`
	Resolved  any    `json:"resolved"` // npm 6 writes false for some packages.
	Integrity string `json:"integrity"`
	Link      bool   `json:"link"`
	InBundle  bool   `json:"inBundle"`
	// Workspaces is a list of patterns, or an object with such a list in "packages".
	Workspaces jsontext.Value `json:"workspaces"`
}

func (p *npmPackage) getResolvedURL() string {
	rawURL, _ := p.Resolved.(string)
	return rawURL
}

// npmNode is a package in the tree of lockfile version 1.
type npmNode struct {
	npmPackage
	Bundled      bool                                    `json:"bundled"`
	Dependencies map[string]lockfile.WithOffset[npmNode] `json:"dependencies"`
}

func parsePackageLock(r *lockfile.Reader) error {
	var lock struct {
		Version  int                                        `json:"lockfileVersion"`
		Packages map[string]lockfile.WithOffset[npmPackage] `json:"packages"`
	}
	if err := r.DecodeJSON(r.Text, &lock); err != nil {
		return err
	}
	if lock.Packages == nil {
		var root npmNode
		if err := r.DecodeJSON(r.Text, &root); err != nil {
			return err
		}
		if root.Dependencies == nil && lock.Version != 1 {
			return errors.New(`the file has neither "packages" nor "dependencies"`)
		}
		addDependencyTree(r, root.Dependencies)
		return nil
	}

	var workspaces struct {
		Patterns []string `json:"packages"`
	}
	if field := lock.Packages[""].Value.Workspaces; json.Unmarshal(field, &workspaces.Patterns) != nil {
		_ = json.Unmarshal(field, &workspaces) // Without patterns, every link counts as a local path.
	}
	isWorkspaceMember := newWorkspaceMatcher(workspaces.Patterns)
	for directory, entry := range lock.Packages {
		const modules = "node_modules/"
		index := strings.LastIndex("/"+directory, "/"+modules)
		if index < 0 {
			continue // This is the project, or the target of a link that has its own entry.
		}
		p, e := entry.Value, lockfile.Entry{IsBundled: entry.Value.InBundle && entry.Value.getResolvedURL() == ""}
		if p.Link {
			e.SkipReason = lockfile.SkipLocalPath
			if isWorkspaceMember(p.getResolvedURL()) {
				e.SkipReason = lockfile.SkipWorkspaceMember
			}
		}
		addPackage(r, r.GetLineNumber(entry.Offset), cmp.Or(p.Name, directory[index+len(modules):]), p.Version, p.getResolvedURL(), p.Integrity, e)
	}
	if lock.Version == 2 {
		return addLegacyOnlyEntries(r)
	}
	return nil
}

// addLegacyOnlyEntries adds the versions that appear only in the "dependencies" tree of lockfile
// version 2, from which npm 6 installs.
func addLegacyOnlyEntries(r *lockfile.Reader) error {
	var root npmNode
	if err := r.DecodeJSON(r.Text, &root); err != nil {
		return err
	}
	packageEntries, isListed := r.Entries, map[registry.Spec]bool{}
	for _, e := range packageEntries {
		isListed[cmp.Or(e.InferredVersion, e.Spec)] = true
	}
	r.Entries = nil
	addDependencyTree(r, root.Dependencies)
	r.Entries = append(packageEntries, slices.DeleteFunc(r.Entries, func(e lockfile.Entry) bool {
		return isListed[cmp.Or(e.InferredVersion, e.Spec)] || e.SkipReason != "" && e.InferredVersion.Version == ""
	})...)
	return nil
}

// newWorkspaceMatcher returns a predicate for the directories that patterns select. To bound its time, it ignores all
// but the first maxGlobCount patterns that have a wildcard.
func newWorkspaceMatcher(patterns []string) func(directory string) bool {
	const maxGlobCount = 100
	var globs []string
	isListed := map[string]bool{}
	for _, pattern := range patterns {
		if pattern = path.Clean(pattern); strings.ContainsAny(pattern, "*?[") && len(globs) < maxGlobCount {
			globs = append(globs, pattern)
		}
		isListed[pattern] = true
	}
	return func(directory string) bool {
		return isListed[directory] || slices.ContainsFunc(globs, func(glob string) bool { return matchWorkspacePattern(glob, directory) })
	}
}

func matchWorkspacePattern(pattern, directory string) bool {
	if parent, _, isRecursive := strings.Cut(pattern, "**"); isRecursive {
		return strings.HasPrefix(directory, parent) && !strings.HasPrefix(directory, "../")
	}
	matches, _ := path.Match(pattern, directory) // An invalid pattern matches nothing.
	return matches
}

func addDependencyTree(r *lockfile.Reader, nodes map[string]lockfile.WithOffset[npmNode]) {
	for name, node := range nodes {
		p := node.Value.npmPackage
		if alias, ok := strings.CutPrefix(p.Version, "npm:"); ok {
			name, p.Version = splitNameAndVersion(alias)
		}
		addPackage(r, r.GetLineNumber(node.Offset), name, p.Version, p.getResolvedURL(), p.Integrity, lockfile.Entry{IsBundled: node.Value.Bundled && p.getResolvedURL() == ""})
		addDependencyTree(r, node.Value.Dependencies)
	}
}
