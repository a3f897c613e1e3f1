// Package watchdog restores the hook's registration, and the settings that `offing setup` wrote, when they are removed
// or modified.
//
// It polls the files. Unlike file system notifications, polling works the same on every operating system, and for files
// that are replaced, are symlinks or do not exist yet.
package watchdog

import (
	"context"
	"errors"
	"os"
	"time"

	"offing/internal/agent/integration"
	"offing/internal/api"
)

const (
	checkInterval = 200 * time.Millisecond
	// requiredConsecutiveChecks is the number of consecutive checks that must report a finding before the watchdog
	// acts. The delay lets an editor finish saving, or an uninstallation complete.
	requiredConsecutiveChecks = 3
)

// The values of Action in the audit events of a watchdog.
const (
	// Restored means that the watchdog reverted a change.
	Restored = "restored"
	// Unrestored means that it found a problem that it cannot repair.
	Unrestored = "unrestored"
	// Noticed means that it accepted a change, because the user may have made it.
	Noticed = "noticed"
)

// Watchdog monitors the configuration of one scope. It is not safe for concurrent use.
type Watchdog struct {
	machine  integration.Machine
	scope    integration.Scope
	projects *integration.ProjectSet
	report   func(api.Event)

	// record is the last valid install record, and setupFiles lists the files that setup managed at the last check.
	record     *integration.InstallRecord
	setupFiles []string
	pending    map[string]*findingState
}

// findingState tracks a finding that every check has reported since it first appeared.
type findingState struct {
	consecutiveChecks int
	reported          bool
}

// NewWatchdog returns a Watchdog that passes each audit event to report. It monitors the directories in projects, the
// home directory, and every project that it discovers in an agent's records.
func NewWatchdog(machine integration.Machine, scope integration.Scope, projects []string, report func(api.Event)) *Watchdog {
	return &Watchdog{machine: machine, scope: scope, report: report, projects: integration.NewProjectSet(append(projects, machine.Home)...)}
}

// RunUntilCanceled calls CheckOnce periodically until ctx is done. It returns an error only if it cannot write the
// first heartbeat.
func (w *Watchdog) RunUntilCanceled(ctx context.Context) error {
	path := getHeartbeatPath(w.machine, w.scope)
	w.CheckOnce()
	if err := writeHeartbeat(path); err != nil {
		return err
	}
	defer os.Remove(path)
	ticks, heartbeats := time.Tick(checkInterval), time.Tick(heartbeatInterval)
	for {
		select {
		case <-ctx.Done():
			return nil
		case <-ticks:
			w.CheckOnce()
		case <-heartbeats:
			_ = writeHeartbeat(path) // After a failure monitoring continues, but doctor reports the watchdog as stopped.
		}
	}
}

// CheckOnce performs one check, and acts on the findings that have persisted for requiredConsecutiveChecks. A failed
// repair is retried at every check, and reported once.
func (w *Watchdog) CheckOnce() {
	pending := map[string]*findingState{}
	for _, f := range w.collectFindings() {
		name := f.getKey()
		if pending[name] != nil {
			continue
		}
		s := w.pending[name]
		if s == nil {
			s = &findingState{}
		}
		pending[name] = s
		if s.consecutiveChecks++; s.consecutiveChecks < requiredConsecutiveChecks {
			continue
		}
		if f.repair != nil {
			err := f.repair()
			if errors.Is(err, integration.ErrConcurrentChange) {
				continue
			}
			if err == nil {
				w.reportFinding(Restored, f)
				delete(pending, name)
				continue
			}
			f.reason += "; restoration failed: " + err.Error()
		}
		if !s.reported {
			s.reported = true
			w.reportFinding(f.action, f)
		}
	}
	w.pending = pending
}

func (w *Watchdog) reportFinding(action string, f finding) {
	w.report(api.Event{Time: time.Now(), Kind: api.EventRestore, Action: action, ID: f.layer, Subject: f.path, Reason: f.reason})
}
