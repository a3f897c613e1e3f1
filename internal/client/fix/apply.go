package fix

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"

	"offing/internal/client/check"
	"offing/internal/ecosystem"
	"offing/internal/ecosystem/lockfile"
	"offing/registry"
	"offing/registry/policy"
)

// attempt has the inputs that the attempts to update one lockfile share.
type attempt struct {
	*fixer
	before  *lockfileState
	plan    *plan
	updater *ecosystem.Updater
	// others are the files that must not change.
	others backup
	// mirrorRoots are the root URLs of the mirror, and upstreamRoot is that of its upstream.
	mirrorRoots  []string
	upstreamRoot string
}

// applyPlan runs the package manager with each set of pins until the result is valid. It restores the manifests in any
// case, and the lockfile on failure. It returns the error of the last attempt, which only the mirror's policy restricts.
func (f *fixer) applyPlan(ctx context.Context, before *lockfileState, p *plan, updater *ecosystem.Updater, requirements []ecosystem.Requirement) (after *lockfileState, err error) {
	lockfiles, others := backup{}, backup{}
	for _, e := range before.Entries {
		err = cmp.Or(err, lockfiles.addFile(e.Path))
	}
	err = cmp.Or(err, lockfiles.addFile(before.Path))
	// npm also rewrites a yarn.lock that is beside its own lockfile.
	otherPaths := slices.DeleteFunc(slices.Clone(f.lockfilePaths), func(path string) bool { return filepath.Dir(path) != filepath.Dir(before.Path) })
	for _, requirement := range requirements {
		otherPaths = append(otherPaths, requirement.Path)
	}
	for _, path := range otherPaths {
		if _, isUpdated := lockfiles[path]; !isUpdated && path != "" {
			err = cmp.Or(err, others.addFile(path))
		}
	}
	locations, locateErr := f.client.LocateVersions(ctx, nil)
	if err = cmp.Or(err, locateErr); err == nil && f.env == nil {
		f.env, f.stopRedirection, err = f.StartRedirection(ctx, f.transport)
	}
	if err != nil {
		return nil, err
	}
	a := &attempt{f, before, p, updater, others, []string{locations.Mirror, f.client.Server + "/"}, locations.Upstreams[before.Format.Descriptor.ID]}
	for _, pins := range p.listPinSets() {
		after, err = a.updateLockfile(ctx, pins)
		restoreErr := others.restoreFiles()
		if err != nil {
			restoreErr = errors.Join(restoreErr, lockfiles.restoreFiles())
		}
		if restoreErr != nil || err == nil || ctx.Err() != nil {
			return after, cmp.Or(restoreErr, err)
		}
	}
	return nil, err
}

// findRoot returns the first of roots below which file has a URL, or "".
func findRoot(file *lockfile.File, roots ...string) string {
	for _, root := range roots {
		isBelowRoot := func(rawURL string) bool { return rawURL != "" && root != "" && lockfile.HasURLPrefix(rawURL, root) }
		if slices.ContainsFunc(file.Entries, func(e lockfile.Entry) bool { return isBelowRoot(e.URL) || slices.ContainsFunc(e.Indexes, isBelowRoot) }) {
			return root
		}
	}
	return ""
}

// updateLockfile runs the package manager once, and returns the new state of the lockfile if that is valid.
func (a *attempt) updateLockfile(ctx context.Context, pins map[string][]string) (*lockfileState, error) {
	descriptor, current := a.before.Format.Descriptor, a.before
	// The proxy does not answer for an upstream other than the public registry. The lockfile has the mirror's URLs in
	// place of that upstream's while the package manager runs.
	var finalTarget check.URLTarget
	if a.upstreamRoot != descriptor.GetDefaultUpstream() && findRoot(current.File, a.upstreamRoot) != "" && findRoot(current.File, a.mirrorRoots...) == "" {
		var err error
		if current, err = a.checkLockfile(ctx, current.Path, check.MirrorTarget); err != nil {
			return nil, err
		}
		finalTarget = check.PublicTarget
	}
	tempDir, err := os.MkdirTemp("", "offing-fix-")
	if err != nil {
		return nil, err
	}
	defer os.RemoveAll(tempDir)
	user, _ := ecosystem.GetCurrentUser() // Without these directories, discovery uses its other sources.
	dir, _ := os.Getwd()
	hosts := a.Check.Ecosystems.NewHostResolver(user, dir)
	update := &ecosystem.Update{
		File: current.File, Moves: a.plan.moves, Retained: a.plan.retained, RegistryURL: descriptor.GetDefaultUpstream(), TempDir: tempDir,
		RestoreManifests: a.others.restoreFiles,
		ListAllowedFiles: a.listAllowedFiles,
		IsPublicHost:     func(host string) bool { return hosts.FindEcosystem(host) != nil },
		RunCommand: func(ctx context.Context, env []string, program string, args ...string) ([]byte, error) {
			return runCommand(ctx, filepath.Dir(current.Path), slices.Concat(a.env, env), program, args...)
		},
	}
	if root := findRoot(current.File, a.mirrorRoots...); root != "" {
		update.RegistryURL = root + descriptor.ID + "/" + descriptor.IndexPath
	}
	a.transport.filter.Store(newIndexFilter(current.File, pins, a.updater))
	if err := a.updater.UpdateLockfile(ctx, update); err != nil {
		return nil, err
	}
	after, err := a.checkLockfile(ctx, current.Path, finalTarget)
	if err != nil {
		return nil, err
	}
	return after, a.verifyResult(after)
}

func (a *attempt) verifyResult(after *lockfileState) error {
	if findRoot(after.File, a.mirrorRoots...) != "" && findRoot(a.before.File, a.mirrorRoots...) == "" {
		return fmt.Errorf("%s wrote the mirror's address to it; run %[1]s yourself if that is intended", a.updater.Name)
	}
	for i := range after.Entries {
		e := &after.Entries[i]
		if after.isRefused(e.Spec) && (!a.before.isRefused(e.Spec) || isMovable(e) && !slices.Contains(a.plan.retained, e.Spec)) {
			return fmt.Errorf("%s selected %s, which is %s; look for an override, a patch or another registry in the project's configuration",
				a.updater.Name, e.Spec, after.refused[e.Spec].Verdict)
		}
	}
	return nil
}

func (f *fixer) listAllowedFiles(ctx context.Context, spec registry.Spec) ([]registry.FileVerdict, error) {
	explanation, err := f.client.ExplainPackage(ctx, spec)
	if err != nil {
		return nil, err
	}
	return slices.DeleteFunc(explanation.Files, func(file registry.FileVerdict) bool { return file.Verdict != policy.Allowed }), nil
}
