package outbox

import (
	"context"
	"crypto/sha1"
	"crypto/sha256"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"
)

// errRemoteUnavailable wraps a failure that is unrelated to the bundle and may be transient.
var errRemoteUnavailable = errors.New("the remote is unavailable")

// remote is the configured push target and its local state in dir.
type remote struct {
	git *gitRunner
	// address is empty if no remote is configured.
	address, dir string
	// snapshots caches the fetch results by object format until clearSnapshots is called.
	snapshots map[string]*remoteSnapshot
}

// remoteSnapshot is the result of one fetch: the commit ID of each branch, or an error.
type remoteSnapshot struct {
	objectsDir string
	branches   map[string]string
	err        error
}

func (r *remote) clearSnapshots() { r.snapshots = map[string]*remoteSnapshot{} }

// getSnapshot fetches the remote's branches, unless they are cached. They supply the prerequisites of bundles.
func (r *remote) getSnapshot(ctx context.Context, format string) *remoteSnapshot {
	if r.snapshots[format] == nil {
		s := &remoteSnapshot{branches: map[string]string{}}
		if r.address != "" {
			if err := r.fetchBranches(ctx, format, s); err != nil {
				s.err = fmt.Errorf("%w: %w", errRemoteUnavailable, err)
			}
		}
		r.snapshots[format] = s
	}
	return r.snapshots[format]
}

// fetchObjectFormat returns the remote's hash algorithm, or "" if it is unavailable or has no branch. It requires an
// earlier fetch, which creates the copy that git runs in.
func (r *remote) fetchObjectFormat(ctx context.Context) string {
	refs, _ := r.git.runWithCredentials(ctx, filepath.Join(r.dir, "sha1.git"), "ls-remote", "--heads", "--", r.address)
	id, _, _ := strings.Cut(refs, "\t")
	return map[int]string{2 * sha1.Size: "sha1", 2 * sha256.Size: "sha256"}[len(id)]
}

func (r *remote) fetchBranches(ctx context.Context, format string, s *remoteSnapshot) error {
	repo := filepath.Join(r.dir, format+".git")
	if _, err := os.Stat(filepath.Join(repo, "objects")); err != nil { // git init creates this directory last.
		if err := r.git.initRepository(ctx, repo, format); err != nil {
			return err
		}
	}
	if _, err := r.git.runWithCredentials(ctx, repo, "fetch", "--quiet", "--prune", "--no-tags", "--no-recurse-submodules", "--no-write-fetch-head",
		"--", r.address, "+refs/heads/*:refs/heads/*"); err != nil {
		return err
	}
	refs, err := r.git.runIsolated(ctx, repo, nil, "for-each-ref", "--format=%(objectname) %(refname)", "refs/heads")
	for line := range strings.Lines(refs) {
		id, branch, _ := strings.Cut(strings.TrimSuffix(line, "\n"), " refs/heads/")
		s.branches[branch] = id
	}
	s.objectsDir = filepath.Join(repo, "objects")
	return err
}

// pushBranch fast-forwards h.branch to h.head from repo. moved is false if the branch was already at that commit.
func (r *remote) pushBranch(ctx context.Context, repo string, h bundleHeader) (moved bool, err error) {
	r.clearSnapshots()
	refspec := h.head + ":refs/heads/" + h.branch
	report, err := r.git.runWithCredentials(ctx, repo, "push", "--porcelain", "--no-verify", "--no-follow-tags", "--recurse-submodules=no", "--", r.address, refspec)
	if err == nil {
		return !strings.Contains(report, "=\t"+refspec), nil
	}
	// A plain "[rejected]" means that the branch moved after verification. It is treated as transient, and the next
	// verification decides.
	if _, details, rejected := strings.Cut(report, "!\t"+refspec+"\t[remote rejected] "); rejected {
		reason, _, _ := strings.Cut(details, "\n")
		return false, fmt.Errorf("the remote rejected the push %s: %w", reason, err)
	}
	return false, fmt.Errorf("%w: %w", errRemoteUnavailable, err)
}

func (r *remote) getMarkerPath(h bundleHeader) string {
	return filepath.Join(r.dir, "pushed", hashStrings(h.branch, h.head))
}

func (r *remote) wasPushed(h bundleHeader) bool {
	_, err := os.Stat(r.getMarkerPath(h))
	return err == nil
}

func (r *remote) recordPush(h bundleHeader) error {
	if err := os.MkdirAll(filepath.Dir(r.getMarkerPath(h)), 0o700); err != nil {
		return err
	}
	return os.WriteFile(r.getMarkerPath(h), nil, 0o600)
}
