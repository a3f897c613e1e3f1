package integration

import (
	"bytes"
	"cmp"
	"encoding/json/jsontext"
	"encoding/json/v2"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"

	"offing/internal/lib/configfile"
)

const recordFileName = "hook-install.json"

// InstallRecord is the state that the last install or uninstall command requested. The watchdog enforces it.
type InstallRecord struct {
	Hooks []Registration `json:"hooks"`
	// UndoRecords holds, for each agent, what uninstallation must revert.
	UndoRecords map[Agent]undoRecord `json:"traces"`
}

type undoRecord struct {
	OverwrittenValues []overwrittenValue `json:"flips"`
	CreatedFiles      []string           `json:"created"`
}

// GetRecordPath returns the path of the install record of scope.
func (m Machine) GetRecordPath(scope Scope) string {
	return filepath.Join(m.GetStateDir(scope), recordFileName)
}

// ReadRecord returns the install record of scope, or nil if the hook was never installed in that scope.
func (m Machine) ReadRecord(scope Scope) (*InstallRecord, error) {
	data, err := readFile(m.GetRecordPath(scope))
	if data == nil && err == nil {
		return nil, nil
	}
	record := &InstallRecord{}
	if err == nil {
		err = json.Unmarshal(data, record)
	}
	for _, hook := range record.Hooks {
		if err == nil && hook.Agent.GetDescriptor() == nil {
			err = fmt.Errorf("unknown agent %q", hook.Agent)
		}
	}
	if err != nil {
		return nil, fmt.Errorf("%s: %w; delete it and run `offing hook install`", m.GetRecordPath(scope), err)
	}
	return record, nil
}

// SaveRecord writes the install record of scope, unless the file already has that content.
func (m Machine) SaveRecord(scope Scope, record *InstallRecord) error {
	data, err := json.Marshal(record, json.Deterministic(true), jsontext.Multiline(true))
	if old, _ := readFile(m.GetRecordPath(scope)); err != nil || bytes.Equal(old, data) {
		return err
	}
	if err := makeDir(m.GetStateDir(scope), scope.getFileMode()); err != nil {
		return err
	}
	if err := configfile.WriteFile(m.GetRecordPath(scope), data, scope.getFileMode()); err != nil {
		return err
	}
	return os.Chmod(m.GetRecordPath(scope), scope.getFileMode())
}

func (m Machine) readOrCreateRecord(scope Scope) (*InstallRecord, error) {
	record, err := m.ReadRecord(scope)
	record = cmp.Or(record, &InstallRecord{})
	if record.UndoRecords == nil {
		record.UndoRecords = map[Agent]undoRecord{}
	}
	return record, err
}

// removeRegistrations removes and returns the registrations of agent whose directory satisfies match.
func (r *InstallRecord) removeRegistrations(agent Agent, match func(dir string) bool) (removed []Registration) {
	r.Hooks = slices.DeleteFunc(r.Hooks, func(hook Registration) bool {
		if hook.Agent != agent || !match(hook.Dir) {
			return false
		}
		removed = append(removed, hook)
		return true
	})
	return removed
}

// InstallHook registers command with agents, and returns the changes that it applied. command is the absolute path of
// the executable, "hook", and any flags except --agent. If any file is invalid, it writes no file and returns
// ErrInvalidConfig.
func (m Machine) InstallHook(scope Scope, agents []*CodingAgent, command []string) ([]Change, error) {
	record, err := m.readOrCreateRecord(scope)
	if err != nil {
		return nil, err
	}
	p := &editPlan{scope: scope}
	for _, agent := range agents {
		line, err := buildCommandLine(agent.Name, command)
		if err != nil {
			return nil, err
		}
		dir, previousLine := m.getConfigDir(scope, agent), ""
		for _, hook := range record.removeRegistrations(agent.Name, func(other string) bool { return other == dir }) {
			previousLine = hook.CommandLine
		}
		p.enforceHook(agent, dir, line, previousLine)
		record.Hooks = append(record.Hooks, Registration{agent.Name, dir, line})
	}
	slices.SortFunc(record.Hooks, func(a, b Registration) int {
		return cmp.Or(cmp.Compare(a.Agent, b.Agent), cmp.Compare(a.Dir, b.Dir))
	})
	changes := p.buildChanges()
	if err := joinChangeErrors(changes); err != nil {
		return nil, err
	}
	for _, f := range p.files {
		record.UndoRecords[f.agent.Name] = record.UndoRecords[f.agent.Name].mergeEdits(f)
	}
	// Save the record first, so that every change on disk can be undone.
	if err := m.SaveRecord(scope, record); err != nil {
		return nil, err
	}
	return applyChanges(changes)
}

// mergeEdits adds the pending edits of f. For a key that was overwritten before, it keeps the first entry, which has
// the user's own value.
func (r undoRecord) mergeEdits(f *configDocument) undoRecord {
	if f.before == nil && f.edited && !slices.Contains(r.CreatedFiles, f.Path) {
		r.CreatedFiles = append(r.CreatedFiles, f.Path)
	}
	for _, next := range f.overwrittenValues {
		if !slices.ContainsFunc(r.OverwrittenValues, func(old overwrittenValue) bool { return old.Path == next.Path && slices.Equal(old.Key, next.Key) }) {
			r.OverwrittenValues = append(r.OverwrittenValues, next)
		}
	}
	return r
}

// UninstallHook removes the hook from agents, restores the values that InstallHook overwrote, and returns the changes
// that it applied.
func (m Machine) UninstallHook(scope Scope, agents []*CodingAgent) ([]Change, error) {
	record, err := m.readOrCreateRecord(scope)
	if err != nil {
		return nil, err
	}
	p, recorded := &editPlan{scope: scope}, len(record.Hooks)+len(record.UndoRecords) > 0
	for _, agent := range agents {
		hooks := record.removeRegistrations(agent.Name, func(string) bool { return true })
		for _, hook := range append(hooks, Registration{Dir: m.getConfigDir(scope, agent)}) {
			p.unregisterHook(agent, hook.Dir, hook.CommandLine)
		}
		for _, overwritten := range slices.Backward(record.UndoRecords[agent.Name].OverwrittenValues) {
			p.openDocument(agent, overwritten.Path).restoreValue(overwritten)
		}
	}
	changes := p.buildChanges()
	if err := joinChangeErrors(changes); err != nil {
		return nil, err
	}
	for i, c := range changes {
		if slices.Contains(record.UndoRecords[c.agent.Name].CreatedFiles, c.Path) && p.openDocument(c.agent, c.Path).isEmpty() {
			changes[i].after = nil
		}
	}
	if !recorded {
		return applyChanges(changes)
	}
	// Save the record first, or the watchdog would restore the hook. The undo records stay until they have been
	// applied.
	if err := m.SaveRecord(scope, record); err != nil {
		return nil, err
	}
	if changes, err = applyChanges(changes); err != nil {
		return changes, err
	}
	for _, agent := range agents {
		delete(record.UndoRecords, agent.Name)
	}
	return changes, m.SaveRecord(scope, record)
}

func (p *editPlan) unregisterHook(agent *CodingAgent, dir, line string) {
	f := p.openDocument(agent, agent.getHookFilePath(p.scope, dir))
	for _, event := range agent.events {
		list := getEventKey(event)
		offingHandlers := f.listOffingHandlers(list, line)
		if len(offingHandlers) == 0 {
			continue
		}
		if p.scope == UserScope && agent.untrustHandler != nil {
			for _, handler := range offingHandlers {
				agent.untrustHandler(p, f, handler)
			}
		}
		f.unregisterHandlers(list, line)
		f.pruneEmptyContainers(list)
	}
}

// restoreValue reverts overwritten, unless the value has been modified since installation.
func (f *configDocument) restoreValue(overwritten overwrittenValue) {
	switch {
	case f.getJSON(overwritten.Key) != overwritten.Current:
	case overwritten.Previous != "":
		f.setValue(overwritten.Key, overwritten.Previous)
	case f.agent.requiresVersion && len(f.listChildKeys(nil)) > 1: // The remaining hooks need the version key.
	default:
		f.removeKey(overwritten.Key)
		f.pruneEmptyContainers(overwritten.Key.getParent())
	}
}

func (f *configDocument) isEmpty() bool {
	text := string(bytes.TrimSpace(f.text))
	return text == "" || text == "{}"
}

// ErrInvalidConfig means that a configuration file must be corrected manually before it can be edited.
var ErrInvalidConfig = errors.New("no file was changed; correct the error and try again, or select the other agents with --only")

func joinChangeErrors(changes []Change) error {
	var errs []error
	for _, change := range changes {
		if change.Err != nil {
			errs = append(errs, fmt.Errorf("%s: %w", change.Path, change.Err))
		}
	}
	if len(errs) == 0 {
		return nil
	}
	return errors.Join(append(errs, ErrInvalidConfig)...)
}

// applyChanges writes changes in order until one fails, and returns those that succeeded.
func applyChanges(changes []Change) ([]Change, error) {
	for i, change := range changes {
		if err := change.ApplyToDisk(); err != nil {
			return changes[:i], err
		}
	}
	return changes, nil
}

// FindExecutablePath returns the path with which agents should run this executable. It prefers the path on PATH,
// because a package manager's symlink stays valid after an upgrade.
func FindExecutablePath() (string, error) {
	self, err := os.Executable()
	if err != nil {
		return "", err
	}
	onPath, _ := exec.LookPath(filepath.Base(os.Args[0])) // After an error onPath is empty, and Stat fails below.
	selfInfo, selfErr := os.Stat(self)
	if other, err := os.Stat(onPath); err == nil && selfErr == nil && filepath.IsAbs(onPath) && os.SameFile(selfInfo, other) {
		return onPath, nil
	}
	return self, nil
}
