package crates

import (
	"errors"
	"path/filepath"
	"strings"

	"offing/internal/ecosystem/lockfile"
)

func newLockfileFormats() []*lockfile.Format {
	return []*lockfile.Format{{Descriptor: Protocol, FileNames: []string{"Cargo.lock"}, ParseFile: parseCargoLock}}
}

func parseCargoLock(r *lockfile.Reader) error {
	var lock struct {
		Packages []struct {
			Name         string   `toml:"name"`
			Version      string   `toml:"version"`
			Source       string   `toml:"source"`
			Dependencies []string `toml:"dependencies"`
		} `toml:"package"`
	}
	getTableLine, err := r.DecodeTOML(&lock, "package")
	if err != nil {
		return err
	}
	hasEntry, isDependency := map[string]bool{}, map[string]bool{}
	for _, p := range lock.Packages {
		hasEntry[p.Name] = true
	}
	if len(hasEntry) == 0 {
		return errors.New("the file has no [[package]] table")
	}
	for _, p := range lock.Packages {
		for _, dependency := range p.Dependencies {
			name, _, _ := strings.Cut(dependency, " ")
			if isDependency[name] = true; !hasEntry[name] {
				r.DeferError(lockfile.NewMissingEntryError(name))
			}
		}
	}

	isMember := listWorkspaceMembers(r)
	for i, p := range lock.Packages {
		var e lockfile.Entry
		switch kind, index, _ := strings.Cut(p.Source, "+"); {
		case kind == "" && (isMember[p.Name] || !isDependency[p.Name]):
			e.SkipReason = lockfile.SkipWorkspaceMember
		case kind == "":
			e.SkipReason = lockfile.SkipLocalPath
		case kind != "registry" && kind != "sparse":
			e.SkipReason = lockfile.ClassifySource(p.Source)
		// Under source replacement, Cargo.lock still records the public registry's git or sparse URL.
		case !strings.HasSuffix(index, "/rust-lang/"+Protocol.OSVEcosystem+"-index") && index != Protocol.GetDefaultUpstream():
			e.Indexes = []string{index}
		}
		r.AddEntry(getTableLine(i), p.Name, p.Version, e)
	}
	return nil
}

// listWorkspaceMembers returns the names of the workspace's crates, which Cargo.lock does not
// distinguish from other path dependencies. It omits a crate whose manifest is unreadable.
func listWorkspaceMembers(r *lockfile.Reader) map[string]bool {
	names := map[string]bool{}
	addMember := func(dir string) (patterns []string) {
		var manifest struct {
			Package   struct{ Name string }
			Workspace struct{ Members []string }
		}
		file, _ := r.OpenRelatedFile(filepath.Join(dir, "Cargo.toml")) // An unreadable manifest has no text.
		if _, err := file.DecodeTOML(&manifest, ""); err == nil {
			names[manifest.Package.Name] = true
		}
		return manifest.Workspace.Members
	}
	root := filepath.Dir(r.Path)
	for _, pattern := range addMember(root) {
		dirs, _ := filepath.Glob(filepath.Join(root, pattern)) // An invalid pattern matches nothing.
		for _, dir := range dirs {
			addMember(dir)
		}
	}
	return names
}
