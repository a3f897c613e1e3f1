// Package fix moves the refused entries of lockfiles to allowed versions.
//
// It first plans the new versions from the mirror's metadata. The project's package manager then resolves those
// entries again, against indexes that list only the planned versions, so the lockfile is always one that it wrote.
package fix

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"
	"slices"

	"offing/internal/api"
	"offing/internal/client/check"
	"offing/internal/ecosystem"
	"offing/internal/ecosystem/lockfile"
	"offing/internal/lib/sanitize"
	"offing/registry"
	"offing/registry/policy"
)

// Options configure FixLockfiles.
type Options struct {
	// Check selects and reads the lockfiles. Its Adopt and RewriteTarget are ignored.
	Check check.Options
	// Transport sends the package managers' requests to the mirror.
	Transport http.RoundTripper
	// StartRedirection starts a proxy that answers requests for the public registries and for the mirror through
	// transport. It returns the complete environment of a command that uses the proxy.
	StartRedirection func(ctx context.Context, transport http.RoundTripper) (env []string, stop func(), err error)
	// Progress receives one line before each run of a package manager.
	Progress io.Writer
}

// Result describes what FixLockfiles changed, and what it left to the user.
type Result struct {
	// RefusedCount counts the entries that were refused at the start, and FixedCount those of them that no longer are.
	RefusedCount int      `json:"refused"`
	FixedCount   int      `json:"fixed"`
	Changes      []Change `json:"changes"`
	Edits        []Edit   `json:"edits"`
	// Errors describe the lockfiles that could not be updated. Those are unchanged.
	Errors []string `json:"-"`
}

type fixer struct {
	Options
	Result
	client    *api.Client
	transport *filteringTransport
	// lockfilePaths are all the lockfiles that the check found.
	lockfilePaths []string
	// env and stopRedirection are nil until the first package manager runs.
	env             []string
	stopRedirection func()
}

// FixLockfiles updates each lockfile in opts.Check.Paths that has a refused entry. It returns an error only if a request to
// the mirror fails before the first update, or if ctx ends. The lockfile in progress is then restored.
func FixLockfiles(ctx context.Context, client *api.Client, opts Options) (*Result, error) {
	opts.Check.Adopt, opts.Check.RewriteTarget, opts.Check.Strict = nil, "", false
	report, err := check.CheckLockfiles(ctx, client, opts.Check)
	if err != nil {
		return nil, err
	}
	f := &fixer{Options: opts, client: client, lockfilePaths: report.Files, transport: &filteringTransport{RoundTripper: opts.Transport}}
	defer func() {
		if f.stopRedirection != nil {
			f.stopRedirection()
		}
	}()
	f.RefusedCount = report.Summary.NotAllowed
	for _, file := range report.Lockfiles {
		if len(newLockfileState(file, report).refused) == 0 {
			continue
		}
		switch err := f.fixLockfile(ctx, file.Path); {
		case err == nil:
		case errors.Is(err, errNotRestored):
			return nil, err
		case ctx.Err() != nil:
			return nil, fmt.Errorf("interrupted; %s was not changed", file.Path)
		default:
			f.Errors = append(f.Errors, fmt.Sprintf("%s was not changed: %v", file.Path, err))
		}
	}
	return &f.Result, nil
}

// lockfileState is a lockfile with the findings on its refused entries.
type lockfileState struct {
	*lockfile.File
	refused map[registry.Spec]check.Finding
}

func newLockfileState(file *lockfile.File, report *check.Report) *lockfileState {
	state := &lockfileState{file, map[registry.Spec]check.Finding{}}
	type position struct {
		path, subject string
		line          int
	}
	findings := map[position]check.Finding{}
	for _, finding := range report.Findings {
		if finding.Verdict == check.Absent || slices.Contains(policy.Kinds, finding.Verdict) {
			findings[position{finding.File, finding.FormatSubject(), finding.Line}] = finding
		}
	}
	for i := range file.Entries {
		e := &file.Entries[i]
		if finding, isRefused := findings[position{e.Path, e.Spec.String(), e.Line}]; isRefused {
			state.refused[e.Spec] = finding
		}
	}
	return state
}

func (s *lockfileState) isRefused(spec registry.Spec) bool {
	_, ok := s.refused[spec]
	return ok
}

// checkLockfile reads and evaluates the lockfile at path, after it has rewritten the URLs to target unless that is empty.
func (f *fixer) checkLockfile(ctx context.Context, path string, target check.URLTarget) (*lockfileState, error) {
	opts := f.Check
	opts.Paths, opts.RewriteTarget = []string{path}, target
	report, err := check.CheckLockfiles(ctx, f.client, opts)
	if err == nil {
		err = report.JoinErrors()
	}
	if err != nil {
		return nil, err
	}
	return newLockfileState(report.Lockfiles[0], report), nil
}

// fixLockfile reads the lockfile again, because an earlier update may have changed a file that it includes.
func (f *fixer) fixLockfile(ctx context.Context, path string) error {
	before, err := f.checkLockfile(ctx, path, "")
	if err != nil {
		return err
	}
	var updater *ecosystem.Updater
	if e := f.Check.Ecosystems.FindEcosystem(before.Format.Descriptor.ID); e.FindUpdater != nil {
		updater = e.FindUpdater(before.File)
	}
	for i := range before.Entries {
		if e := &before.Entries[i]; before.refused[e.Spec].NearestAllowed != "" && !e.IsBundled && (updater == nil || !isMovable(e)) {
			f.addEdits(buildManualEdit(e, before.refused[e.Spec].NearestAllowed))
		}
	}
	if updater == nil {
		return nil
	}
	requirements := updater.ReadRequirements(before.File)
	p, err := f.planLockfile(ctx, before, updater, requirements)
	if err != nil {
		return err
	}
	f.addEdits(listManifestEdits(p, before.Format.Descriptor.ID, path, updater)...)
	if len(p.moves) == 0 {
		return nil
	}
	fmt.Fprintf(f.Progress, "Updating %s with %s...\n", sanitize.ReplaceUnprintable(path), updater.Name)
	after, err := f.applyPlan(ctx, before, p, updater, requirements)
	if err == nil {
		f.addChanges(before, after)
	}
	return err
}

// planLockfile checks the versions that a plan adds, and plans again if one is refused. An index lists a version until
// its archive has been inspected, which the check does.
func (f *fixer) planLockfile(ctx context.Context, before *lockfileState, updater *ecosystem.Updater, requirements []ecosystem.Requirement) (*plan, error) {
	const maxRounds = 5
	for round := 1; ; round++ {
		g := newGraph(ctx, f.client, before.File, updater)
		p, err := g.buildPlan(requirements, before.isRefused)
		if err != nil {
			return nil, err
		}
		var added []registry.Spec
		for name, versions := range p.pins {
			for _, version := range versions {
				if r := (release{name, version}); !g.isLocked(r) {
					added = append(added, g.buildSpec(r))
				}
			}
		}
		results, err := f.client.CheckVersions(ctx, added)
		if err != nil || round == maxRounds || !slices.ContainsFunc(results, func(r registry.CheckResult) bool { return r.Verdict == policy.Suspicious }) {
			return p, err
		}
	}
}

func (r *Result) addEdits(edits ...Edit) {
	for _, edit := range edits {
		if !slices.Contains(r.Edits, edit) {
			r.Edits = append(r.Edits, edit)
		}
	}
}
