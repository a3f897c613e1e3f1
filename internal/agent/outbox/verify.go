package outbox

import (
	"bufio"
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"offing/internal/lib/sanitize"
)

// verifyTimeout limits the time spent on one bundle.
const verifyTimeout = 2 * time.Minute

// verification is the state of verifying one bundle, in a temporary repository that contains no other bundle's objects.
type verification struct {
	*Outbox
	directory   *directory
	fingerprint fileFingerprint
	// dir is the temporary repository. It also contains the copy of the bundle.
	dir string

	header bundleHeader
	bundle *Bundle
	// baseCommits are the remote's commits that are parents of the bundle's commits.
	baseCommits map[string]bool
	// patch has the commit messages and diffs, if Options.Patch or Options.Reviewer is set.
	patch string
}

// verifyBundle sets v.bundle. It returns false if the file no longer exists or Options.Only does not select it.
func (v *verification) verifyBundle(ctx context.Context) bool {
	v.bundle = &Bundle{File: sanitize.ReplaceUnprintable(v.fingerprint.name), Size: v.fingerprint.size, Session: parseSessionID(v.fingerprint.name),
		Remote: v.GetRemote(), State: Ready}
	copied, err := os.Create(filepath.Join(v.dir, "copy"+bundleExtension))
	if err != nil {
		v.bundle.setState(Waiting, err.Error())
		return true
	}
	defer copied.Close()
	limit := int64(v.opts.Config.MaxSize)
	pack := bufio.NewReader(io.NewSectionReader(copied, 0, limit))
	if err = v.directory.copyBundle(copied, v.fingerprint.name, limit); err == nil {
		v.header, err = readHeader(pack)
	}
	if errors.Is(err, fs.ErrNotExist) || !v.isSelected(v.header) {
		return false
	}
	if err == nil {
		v.bundle.Branch, v.bundle.Head = v.header.branch, v.header.head
		err = v.verifyAgainstRemote(ctx, pack)
	}
	v.setError(err)
	return true
}

// setError sets the bundle's state to Waiting or Refused, depending on err. It does nothing if err is nil.
func (v *verification) setError(err error) {
	switch {
	case errors.Is(err, errRemoteUnavailable), errors.Is(err, ErrNoRemote):
		v.bundle.setState(Waiting, err.Error())
	case err != nil:
		v.bundle.setState(Refused, err.Error())
	}
}

func (v *verification) verifyAgainstRemote(ctx context.Context, pack io.Reader) error {
	h, patterns := v.header, v.opts.Config.Branches
	if !slices.ContainsFunc(patterns, func(pattern BranchPattern) bool { return pattern.MatchesBranch(h.branch) }) {
		return fmt.Errorf("only branches that match %q are pushed; move the commits to a matching branch, or change --branch or outbox.branches", patterns)
	}
	if v.remote.address == "" && len(h.prerequisites) > 0 {
		return fmt.Errorf("the bundle depends on the remote's history, but %w", ErrNoRemote)
	}
	snapshot := v.remote.getSnapshot(ctx, h.objectFormat)
	if snapshot.err != nil {
		return snapshot.err
	}
	v.bundle.RemoteHead = snapshot.branches[h.branch]

	ctx, cancel := context.WithTimeout(ctx, verifyTimeout)
	defer cancel()
	err := v.verifyCommits(ctx, pack, snapshot)
	if err != nil && ctx.Err() != nil {
		return fmt.Errorf("verification timed out after %s; push fewer commits at a time", verifyTimeout)
	}
	return err
}

func (v *verification) verifyCommits(ctx context.Context, pack io.Reader, snapshot *remoteSnapshot) error {
	h, bundle := v.header, v.bundle
	// Determine the new commits from the remote's branches. The bundle's prerequisites are untrusted.
	revisionRange := []string{h.head}
	for _, id := range snapshot.branches {
		revisionRange = append(revisionRange, "^"+id)
	}
	if err := v.indexPack(ctx, pack, snapshot.objectsDir, revisionRange); err != nil {
		return err
	}
	isFastForward := true
	if bundle.RemoteHead != "" {
		present, err := v.isDescendant(ctx, bundle.RemoteHead, h.head)
		if err == nil && !present {
			isFastForward, err = v.isDescendant(ctx, h.head, bundle.RemoteHead)
		}
		if err != nil {
			return err
		}
		if present {
			bundle.State = Present
			return nil
		}
	}
	related, err := v.listCommits(ctx, revisionRange)
	if err != nil {
		return fmt.Errorf("cannot list the bundle's changes: %w", err)
	}
	if !isFastForward {
		return fmt.Errorf("the push is not a fast-forward from the remote branch at %.12s; merge that commit, or use a new branch", bundle.RemoteHead)
	}

	secrets, err := v.listSecrets(ctx, revisionRange)
	if err != nil {
		return fmt.Errorf("cannot scan the bundle for secrets: %w", err)
	}
	var holdReasons []string
	if len(secrets) > 0 {
		holdReasons = append(holdReasons, "the bundle's commits contain "+strings.Join(secrets, ", ")+", which a later commit cannot remove from the history")
	}
	if files := bundle.formatFiles(func(c Change) bool { return isAgentConfigFile(c.Path) }); files != "" {
		holdReasons = append(holdReasons, "the bundle changes a coding agent's configuration: "+files)
	}
	if files := bundle.formatCIFiles(); files != "" && !v.opts.Config.AllowCI {
		holdReasons = append(holdReasons, "the bundle changes CI files, which may have access to secrets: "+files)
	}
	if !related && len(snapshot.branches) > 0 {
		holdReasons = append(holdReasons, "the bundle shares no history with the remote, which may belong to another project")
	}
	if v.remote.wasPushed(h) {
		holdReasons = append(holdReasons, "the commit was pushed before and has since been removed from the remote branch")
	}
	if holdReasons != nil {
		bundle.addHoldReason(strings.Join(holdReasons, "; "))
	}
	return nil
}

// indexPack imports pack with fsck checks on every object, and verifies that all objects in revisionRange are present.
func (v *verification) indexPack(ctx context.Context, pack io.Reader, alternateDir string, revisionRange []string) error {
	err := v.git.initRepository(ctx, v.dir, v.header.objectFormat)
	if err == nil {
		err = os.WriteFile(filepath.Join(v.dir, "objects", "info", "alternates"), []byte(filepath.ToSlash(alternateDir)+"\n"), 0o600)
	}
	if err != nil {
		return err
	}
	if prerequisites := v.header.prerequisites; prerequisites != nil {
		if _, err := v.git.runIsolated(ctx, v.dir, newLineReader(prerequisites...), "rev-list", "--no-walk", "--quiet", "--stdin"); err != nil {
			return fmt.Errorf("the bundle depends on commits that the remote does not have; check the remote's address, or use `offing outbox put --full`: %w", err)
		}
	}
	if _, err = v.git.runIsolated(ctx, v.dir, pack, "index-pack", "--stdin", "--fix-thin", "--strict", "--threads=2"); err == nil {
		_, err = v.git.runIsolated(ctx, v.dir, newLineReader(revisionRange...), "rev-list", "--objects", "--quiet", "--stdin")
	}
	if err != nil {
		return fmt.Errorf("the bundle is corrupt, or contains objects that git fsck rejects: %w", err)
	}
	if kind, err := v.git.runIsolated(ctx, v.dir, nil, "cat-file", "-t", v.header.head); err != nil || kind != "commit\n" {
		return errors.New("the bundle's branch does not point to a commit")
	}
	return nil
}

// isDescendant reports whether commit is ancestor or a descendant of ancestor.
func (v *verification) isDescendant(ctx context.Context, commit, ancestor string) (bool, error) {
	_, err := v.git.runIsolated(ctx, v.dir, nil, "merge-base", "--is-ancestor", ancestor, commit)
	if exit, ok := errors.AsType[*exec.ExitError](err); ok && exit.ExitCode() == 1 {
		return false, nil
	}
	return err == nil, err
}
