// Package setup edits the configuration files of package managers so that they
// use a mirror. It keeps a journal with which the edits are monitored and reverted.
package setup

import (
	"crypto/sha256"
	"errors"
	"fmt"
	"maps"
	"os/exec"
	"path/filepath"
	"runtime"
	"slices"
	"strings"

	"offing/internal/ecosystem"

	"offing/internal/lib/configfile"
)

// Plan is the set of edits of one run, computed before any file is written.
type Plan struct {
	// Edits has one element for each file that changes.
	Edits []Edit
	// Notes list the steps that remain for the user.
	Notes []string
	// ProjectManagers are the names of the package managers that the project uses. It is nil in the user scope.
	ProjectManagers []string

	home, scope            string
	oldJournal, newJournal *journal
}

// Edit is the change to one file.
type Edit struct {
	Path string

	before, after      configfile.FileState
	createdDirectories []string // removed after the edit if they are empty
}

// GetAction returns "create", "change" or "remove".
func (e Edit) GetAction() string {
	switch {
	case !e.before.Exists:
		return "create"
	case !e.after.Exists:
		return "remove"
	}
	return "change"
}

// PlanSetup plans the edits that make package managers use endpoint. It covers
// the project in projectDir or, if that is empty, every package manager that user has installed.
func PlanSetup(ecosystems *ecosystem.Set, user ecosystem.User, projectDir string, endpoint ecosystem.Endpoint) (*Plan, error) {
	return planSetup(ecosystems, user, projectDir, endpoint, nil)
}

// PlanProjectRepair is PlanSetup for only the package managers called managers. It keeps setup's other settings in the project.
func PlanProjectRepair(ecosystems *ecosystem.Set, user ecosystem.User, projectDir string, endpoint ecosystem.Endpoint, managers []string) (*Plan, error) {
	return planSetup(ecosystems, user, projectDir, endpoint, managers)
}

func planSetup(ecosystems *ecosystem.Set, user ecosystem.User, projectDir string, endpoint ecosystem.Endpoint, managers []string) (*Plan, error) {
	if err := endpoint.Validate(); err != nil {
		return nil, err
	}
	p, err := newPlan(user, projectDir)
	if err != nil {
		return nil, err
	}
	builder := editBuilder{ecosystems: ecosystems, user: user, endpoint: endpoint}
	if projectDir == "" {
		err = builder.addUserEdits()
	} else {
		builder.project.Dir = p.scope
		for _, r := range p.oldJournal.Files {
			if settings := r.Settings[p.scope]; managers != nil && len(settings) > 0 {
				builder.edits = append(builder.edits, ecosystem.NewConfigEdits(r.Path, r.Format, settings...)...)
			}
		}
		err = builder.addProjectEdits(managers)
	}
	if err != nil {
		return nil, err
	}
	p.Notes, p.newJournal.Endpoints[p.scope] = builder.notes, endpoint
	p.ProjectManagers = builder.managers
	return p, p.planFiles(ecosystem.MergeConfigEdits(builder.edits))
}

// PlanUndo plans the edits that revert PlanSetup for the same projectDir. A file that is unchanged
// since setup is restored byte for byte. In any other file, only the keys that still have setup's
// values are reverted.
func PlanUndo(user ecosystem.User, projectDir string) (*Plan, error) {
	p, err := newPlan(user, projectDir)
	if err != nil {
		return nil, err
	}
	delete(p.newJournal.Endpoints, p.scope)
	return p, p.planFiles(nil)
}

func newPlan(user ecosystem.User, projectDir string) (*Plan, error) {
	old, err := readJournal(user.Home)
	if err != nil {
		return nil, err
	}
	p := &Plan{home: user.Home, scope: userScope, oldJournal: old, newJournal: &journal{Endpoints: maps.Clone(old.Endpoints)}}
	if projectDir != "" {
		if projectDir, err = filepath.Abs(projectDir); err == nil {
			p.scope, err = configfile.ResolveSymlinks(projectDir)
		}
	}
	return p, err
}

// planFiles replaces the settings of the plan's scope by those in files.
func (p *Plan) planFiles(files []ecosystem.ConfigEdit) error {
	records := slices.Clone(p.oldJournal.Files)
	settings := map[string][]configfile.Setting{}
	for _, config := range files {
		path, err := filepath.Abs(config.Path)
		if err != nil {
			return err
		}
		settings[path] = config.Settings
		if !slices.ContainsFunc(records, func(r *fileRecord) bool { return r.Path == path }) {
			records = append(records, &fileRecord{Path: path, Format: config.Format, CreatedDirectories: listMissingDirectories(path)})
		}
	}
	var errs []error
	for _, r := range records {
		if len(settings[r.Path]) == 0 && len(r.Settings[p.scope]) == 0 {
			p.newJournal.Files = append(p.newJournal.Files, r)
		} else if err := p.planFileEdit(r, settings[r.Path]); err != nil {
			errs = append(errs, err)
		}
	}
	if len(errs) > 0 {
		return fmt.Errorf("%w\nno file was changed; correct the error and run this command again", errors.Join(errs...))
	}
	return nil
}

func listMissingDirectories(path string) (directories []string) {
	for dir := filepath.Dir(path); !ecosystem.PathExists(dir) && dir != filepath.Dir(dir); dir = filepath.Dir(dir) {
		directories = append(directories, dir)
	}
	return directories
}

// planFileEdit adds the Edit and the new journal record for the file of old, given the scope's new settings.
func (p *Plan) planFileEdit(old *fileRecord, settings []configfile.Setting) error {
	document, current, err := configfile.LoadDocument(old.Path, old.Format)
	if err != nil {
		return err
	}
	r := &fileRecord{Path: old.Path, Format: old.Format, CreatedDirectories: old.CreatedDirectories, Original: current, Settings: map[string][]configfile.Setting{}}
	if len(old.Settings) > 0 {
		if r.Original, err = old.computeOriginal(current); err != nil {
			return fmt.Errorf("%s: %w", r.Path, err)
		}
	}
	for scope, scopeSettings := range old.Settings {
		if scope == p.scope {
			continue
		}
		for _, s := range scopeSettings { // Scopes share the user-level token keys, and the latest value applies.
			if i := slices.IndexFunc(settings, s.HasSameKey); i >= 0 {
				s = settings[i]
			}
			r.Settings[scope] = append(r.Settings[scope], s)
		}
	}
	if len(settings) > 0 {
		r.Settings[p.scope] = settings
	}

	edit := Edit{Path: r.Path, before: current, after: r.Original, createdDirectories: r.CreatedDirectories}
	if len(r.Settings) > 0 {
		obsolete := slices.DeleteFunc(old.listSettings(), func(s configfile.Setting) bool { return slices.ContainsFunc(r.listSettings(), s.HasSameKey) })
		if err := old.revertSettings(document, obsolete); err != nil {
			return fmt.Errorf("%s: %w", r.Path, err)
		}
		if edit.after, err = applySettings(r.Path, document, current, settings, p.newJournal.Endpoints[p.scope].Token); err != nil {
			return err
		}
		r.WrittenDigest = sha256.Sum256(edit.after.Data)
		p.newJournal.Files = append(p.newJournal.Files, r)
	}
	if !edit.after.IsEqual(current) {
		p.Edits = append(p.Edits, edit)
	}
	return nil
}

// applySettings applies settings to document, which was parsed from current, the
// state of the file at path, and returns the file's new state. If settings contain
// token, it restricts the mode to the owner and fails if git tracks the file.
func applySettings(path string, document *configfile.Document, current configfile.FileState, settings []configfile.Setting, token string) (configfile.FileState, error) {
	hasToken := false
	for _, setting := range settings {
		if err := document.ApplySetting(setting); err != nil {
			return current, fmt.Errorf("%s: %w", path, err)
		}
		hasToken = hasToken || token != "" && strings.Contains(setting.Value.Text, token)
	}
	next := configfile.FileState{Exists: true, Data: document.Bytes(), Mode: current.Mode}
	if !hasToken {
		return next, nil
	}
	if runtime.GOOS != "windows" { // Windows has no such mode, and protects the profile directory with an ACL.
		next.Mode &= 0o700
	}
	return next, checkUntracked(path)
}

// checkUntracked fails if git tracks path. A symbolic link or an environment variable can put a
// user-level file in a repository.
func checkUntracked(path string) error {
	target, err := configfile.ResolveSymlinks(path)
	if err != nil {
		return err
	}
	git := exec.Command("git", "-c", "core.fsmonitor=false", "ls-files", "--error-unmatch", "--", filepath.Base(target))
	if git.Dir = filepath.Dir(target); git.Run() == nil {
		return fmt.Errorf("%s would contain the token, and git tracks it; untrack it with \"git rm --cached\"", target)
	}
	return nil
}

// ApplyEdits writes the files. The journal has their original content from before the first write
// until after the last, so a failed run can be repeated or undone.
func (p *Plan) ApplyEdits() error {
	pendingJournal := &journal{Endpoints: p.oldJournal.Endpoints, Files: p.oldJournal.Files, IsUndoing: true}
	if _, isSetup := p.newJournal.Endpoints[p.scope]; isSetup {
		pendingJournal = &journal{Endpoints: p.newJournal.Endpoints, Files: slices.Clone(p.newJournal.Files)}
		for _, old := range p.oldJournal.Files {
			if !slices.ContainsFunc(pendingJournal.Files, func(r *fileRecord) bool { return r.Path == old.Path }) {
				pendingJournal.Files, pendingJournal.IsUndoing = append(pendingJournal.Files, old), true
			}
		}
	}
	if err := pendingJournal.saveToFile(p.home); err != nil {
		return err
	}
	for _, e := range p.Edits {
		if err := e.after.WriteToPath(e.Path); err != nil {
			return fmt.Errorf("%w\ncorrect the error and run this command again", err)
		}
	}
	var directories []string
	for _, e := range p.Edits {
		directories = append(directories, e.createdDirectories...)
	}
	slices.Sort(directories)
	for _, dir := range slices.Backward(directories) { // Subdirectories come before their parents.
		removeEmptyDirectory(dir)
	}
	return p.newJournal.saveToFile(p.home)
}
