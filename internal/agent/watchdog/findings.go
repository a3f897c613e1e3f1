package watchdog

import (
	"fmt"
	"slices"
	"strings"

	"offing/internal/agent/integration"
	"offing/internal/client/setup"
)

// finding is one difference between the files on disk and the installed configuration.
type finding struct {
	// layer is an agent's name, "hook" or "setup". It becomes the ID of the audit event.
	layer, path, reason string
	// action is reported if repair is nil or fails.
	action string
	repair func() error
}

// getKey identifies a finding across checks. The key of a repairable finding omits the reason, so that a file which
// alternates between two problems is still repaired.
func (f finding) getKey() string {
	if f.repair != nil {
		return f.layer + " " + f.path
	}
	return f.layer + " " + f.path + " " + f.reason
}

func (w *Watchdog) collectFindings() []finding {
	all := w.readRecord()
	if w.record != nil {
		for _, hook := range w.record.Hooks {
			all = append(all, w.collectHookFindings(hook)...)
		}
	}
	if w.scope == integration.UserScope {
		all = append(all, w.collectSetupFindings()...)
	}
	return all
}

// readRecord reloads the install record. Uninstallation rewrites the record and never deletes it, so a missing or
// invalid record is restored from memory.
func (w *Watchdog) readRecord() []finding {
	f := finding{layer: "hook", path: w.machine.GetRecordPath(w.scope), action: Unrestored}
	record, err := w.machine.ReadRecord(w.scope)
	switch {
	case record != nil:
		if w.record != nil {
			w.reportRecordChanges(f, record)
		}
		w.record = record
		return nil
	case w.record != nil:
		f.reason = "the hook's install record was deleted or is invalid"
		f.repair = func() error { return w.machine.SaveRecord(w.scope, w.record) }
	case err != nil:
		f.reason = err.Error()
	default:
		return nil
	}
	return []finding{f}
}

// reportRecordChanges reports each registration that record removes or modifies. The watchdog cannot tell whether the
// user or an agent made the change, so it accepts it and logs it.
func (w *Watchdog) reportRecordChanges(f finding, record *integration.InstallRecord) {
	for _, hook := range w.record.Hooks {
		i := slices.IndexFunc(record.Hooks, func(current integration.Registration) bool {
			return current.Agent == hook.Agent && current.Dir == hook.Dir
		})
		switch {
		case i < 0:
			f.reason = fmt.Sprintf("the hook was uninstalled from %s", hook.Agent.GetDescriptor().Title)
		case record.Hooks[i] != hook:
			f.reason = fmt.Sprintf("the hook of %s is now %s", hook.Agent.GetDescriptor().Title, record.Hooks[i].CommandLine)
		default:
			continue
		}
		w.reportFinding(Noticed, f)
	}
}

func (w *Watchdog) collectHookFindings(hook integration.Registration) (all []finding) {
	var projects []string
	if w.scope == integration.UserScope {
		w.projects.DiscoverProjects(hook)
		projects = w.projects.ListDirs()
	}
	layer := string(hook.Agent)
	for _, change := range integration.DetectDrift(w.scope, hook, projects) {
		f := finding{layer, change.Path, strings.Join(change.Problems, "; "), Unrestored, change.ApplyToDisk}
		if change.Err != nil {
			f.reason, f.repair = fmt.Sprintf("%v; the file was not modified, and the hook may be inactive until it is corrected", change.Err), nil
		}
		all = append(all, f)
	}
	for _, blocker := range w.machine.FindBlockers(w.scope, hook) {
		all = append(all, finding{layer: layer, path: hook.Dir, reason: blocker, action: Unrestored})
	}
	for _, warning := range w.machine.FindProjectHooks(hook, projects) {
		all = append(all, finding{layer: layer, path: hook.Dir, reason: warning, action: Noticed})
	}
	return all
}

func (w *Watchdog) collectSetupFindings() (all []finding) {
	home := w.machine.Home
	files := setup.ListWatchedFiles(home)
	for _, path := range w.setupFiles {
		if !slices.Contains(files, path) {
			w.reportFinding(Noticed, finding{layer: "setup", path: path, reason: "setup was undone, so the file is no longer watched"})
		}
	}
	w.setupFiles = files
	changes, err := setup.DetectDrift(home)
	for _, change := range changes {
		all = append(all, finding{"setup", change.Path, "missing or modified settings: " + strings.Join(change.Keys, ", "), Unrestored, change.RestoreSettings})
	}
	if err != nil {
		all = append(all, finding{layer: "setup", path: home, reason: err.Error(), action: Unrestored})
	}
	return all
}
