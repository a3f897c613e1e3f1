package gomod

import (
	"cmp"
	"fmt"
	goversion "go/version"
	"path/filepath"
	"slices"
	"strings"

	"golang.org/x/mod/modfile"
	"golang.org/x/mod/module"

	"offing/internal/ecosystem"
	"offing/internal/ecosystem/lockfile"
)

// completeListVersion is the first Go version whose go.mod files require every module that is built.
const completeListVersion = "go1.17"

func newLockfileFormats() (formats []*lockfile.Format) {
	for _, format := range []struct {
		name      string
		parseFile func(*lockfile.Reader) error
	}{{"go.mod", parseModuleFile}, {"go.work", parseWorkspaceFile}} {
		formats = append(formats, &lockfile.Format{
			Descriptor: Protocol, FileNames: []string{format.name}, ParseFile: format.parseFile, IsHandwritten: true,
			// The go command ignores test data, and a directory with a version in its name belongs to a module cache.
			MatchPath: func(path string) bool {
				isIgnored := func(segment string) bool { return segment == "testdata" || strings.Contains(segment, "@v") }
				return filepath.Base(path) == format.name && !slices.ContainsFunc(strings.Split(filepath.ToSlash(path), "/"), isIgnored)
			},
		})
	}
	return formats
}

// mainModule is a go.mod file of a workspace.
type mainModule struct {
	*modfile.File
	reader *lockfile.Reader
}

// workspace is a set of modules that are built together. A module outside any go.work file is a workspace of its own.
type workspace struct {
	modules []mainModule
	// replacements are those of go.work, which take precedence over those of the modules.
	replacements []*modfile.Replace
}

func readMainModule(r *lockfile.Reader) (mainModule, error) {
	file, err := modfile.Parse(filepath.Base(r.Path), r.Text, nil)
	if err == nil && file.Module == nil {
		err = fmt.Errorf("%w: it has no module directive", lockfile.ErrTruncated)
	}
	return mainModule{file, r}, err
}

func readWorkspace(r *lockfile.Reader) (*workspace, error) {
	file, err := modfile.ParseWork(filepath.Base(r.Path), r.Text, nil)
	if err != nil {
		return nil, err
	}
	w := &workspace{replacements: file.Replace}
	for _, use := range file.Use {
		path := filepath.Join(use.Path, "go.mod")
		if !filepath.IsAbs(path) {
			path = filepath.Join(filepath.Dir(r.Path), path)
		}
		var member mainModule
		reader, err := r.OpenRelatedFile(path)
		if err == nil {
			member, err = readMainModule(reader)
		}
		if err != nil {
			return nil, fmt.Errorf("line %d uses %s: %w", use.Syntax.Start.Line, path, err)
		}
		w.modules = append(w.modules, member)
	}
	return w, nil
}

// findWorkspace returns the workspace of the nearest go.work file if it uses the module m, and otherwise one of m alone.
func findWorkspace(m mainModule, user ecosystem.User) *workspace {
	dir, _ := filepath.Abs(filepath.Dir(m.reader.Path))
	for moduleDir := dir; user.Getenv("GOWORK") != "off"; dir = filepath.Dir(dir) {
		if reader, err := m.reader.OpenRelatedFile(filepath.Join(dir, "go.work")); err == nil {
			// An invalid go.work file is reported when that file is checked.
			if w, err := readWorkspace(reader); err == nil && slices.ContainsFunc(w.modules, func(member mainModule) bool { return filepath.Dir(member.reader.Path) == moduleDir }) {
				return w
			}
			break
		}
		if dir == filepath.Dir(dir) {
			break
		}
	}
	return &workspace{modules: []mainModule{m}}
}

func parseModuleFile(r *lockfile.Reader) error {
	m, err := readMainModule(r)
	if err == nil {
		user, _ := ecosystem.GetCurrentUser() // The variables apply even without a home directory.
		findWorkspace(m, user).addEntries(m, user)
	}
	return err
}

func parseWorkspaceFile(r *lockfile.Reader) error {
	w, err := readWorkspace(r)
	if err != nil {
		return err
	}
	user, _ := ecosystem.GetCurrentUser()
	for _, m := range w.modules {
		w.addEntries(m, user)
		r.Entries = append(r.Entries, m.reader.Entries...)
	}
	return nil
}

// addEntries adds each requirement of m to its reader, at the version that w selects and after replacement.
func (w *workspace) addEntries(m mainModule, user ecosystem.User) {
	selected, isMember := map[string]string{}, map[string]bool{}
	for _, member := range w.modules {
		isMember[member.Module.Mod.Path] = true
		for _, require := range member.Require {
			if required := require.Mod; compareVersions(required.Version, selected[required.Path]) > 0 {
				selected[required.Path] = required.Version
			}
		}
	}
	privatePatterns := strings.Join([]string{readSetting(user, "GOPRIVATE"), readSetting(user, "GONOPROXY"), readSetting(user, "GONOSUMDB")}, ",")
	for _, require := range m.Require {
		var entry lockfile.Entry
		target := w.applyReplacements(module.Version{Path: require.Mod.Path, Version: selected[require.Mod.Path]})
		switch {
		case isMember[require.Mod.Path]:
			target, entry.SkipReason = require.Mod, lockfile.SkipWorkspaceMember
		case target.Version == "":
			target, entry.SkipReason = require.Mod, lockfile.SkipLocalPath
		case module.MatchPrefixPatterns(privatePatterns, target.Path):
			entry.Sources = []string{"GOPRIVATE"}
		}
		m.reader.AddEntry(require.Syntax.Start.Line, target.Path, target.Version, entry)
	}
	if len(m.Require) > 0 && (m.Go == nil || goversion.Compare("go"+m.Go.Version, completeListVersion) < 0) {
		const reason = `before go 1.17, go.mod omits indirect requirements; run "go mod tidy -go=1.17"`
		m.reader.AddEntry(m.Module.Syntax.Start.Line, m.Module.Mod.Path, "", lockfile.Entry{SkipReason: reason})
	}
	// go.sum also names the versions whose go.mod files are read only to build the module graph.
	for line := range strings.Lines(string(m.reader.OpenSiblingFile("go.sum").Text)) {
		name, remainder, _ := strings.Cut(line, " ")
		if version, _, ok := strings.Cut(remainder, "/go.mod "); ok && !module.MatchPrefixPatterns(privatePatterns, name) {
			m.reader.AddEntry(m.Module.Syntax.Start.Line, name, version, lockfile.Entry{IsGraphOnly: true})
		}
	}
}

// applyReplacements returns the replacement of required, or required itself. A local directory has no version.
func (w *workspace) applyReplacements(required module.Version) module.Version {
	lists := [][]*modfile.Replace{w.replacements}
	for _, member := range w.modules {
		lists = append(lists, member.Replace)
	}
	for _, replacements := range lists {
		var exact, wildcard module.Version
		for _, replacement := range replacements {
			switch replacement.Old {
			case required:
				exact = replacement.New
			case module.Version{Path: required.Path}:
				wildcard = replacement.New
			}
		}
		if found := cmp.Or(exact, wildcard); found.Path != "" {
			return found
		}
	}
	return required
}
