// Package outbox pushes an agent's commits to a remote for which the agent has no credentials.
//
// PutBundle runs in the sandbox and writes a git bundle. Everything else runs on the host, as
// the user, and reads only the names and contents of those bundles from the workspace:
//
//	<git directory>/offing/outbox/<time>_<branch hash>_<session>.bundle
//	<git directory>/offing/outbox/<branch hash>.status    the host's last result for the branch
//
//	<state directory>/offing/outbox/
//	  <remote hash>/sha1.git   a copy of the remote's branches, on which bundles depend
//	  <remote hash>/pushed/    an empty marker file for each pushed branch and commit
//	  check-*/                 a copy of one bundle, and a temporary repository for its objects
package outbox

import (
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"net/url"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"offing/internal/lib/sanitize"

	"offing/internal/agent/review"
	"offing/internal/agent/sandbox"
)

// ErrNoRemote means that no remote is configured.
var ErrNoRemote = errors.New("no remote is set; pass its URL with --remote, or set outbox.remote")

// Options are the parameters of Open.
type Options struct {
	// Dir is the workspace or one of its subdirectories.
	Dir    string
	Config Config
	// ConfigFile is the file from which Config was loaded, or empty.
	ConfigFile string
	// StateDir is a directory that the agent cannot access.
	StateDir string
	// Env is the user's environment.
	Env []string
	// Only selects bundles by branch name or head commit. If it is empty, all bundles are selected.
	Only []string
	// Patch enables Bundle.Patch.
	Patch bool
	// Reviewer, unless it is nil, reviews each bundle before it is pushed.
	Reviewer *review.Reviewer
}

// Outbox is the host side of one workspace's outbox. It is not safe for concurrent use.
type Outbox struct {
	opts      Options
	workspace string
	git       *gitRunner
	remote    *remote
}

// Open returns the outbox of the workspace that contains opts.Dir. It fails if the configuration file, the state
// directory or a local remote is in the workspace, where the agent could modify it. It creates no files.
func Open(opts Options) (*Outbox, error) {
	workspace, err := findWorkspace(opts.Dir)
	if err != nil {
		return nil, err
	}
	address := string(opts.Config.Remote)
	for _, trusted := range []struct{ description, path string }{
		{"the configuration file", opts.ConfigFile}, {"Offing's state directory", opts.StateDir}, {"the remote", getLocalPath(address)},
	} {
		if trusted.path != "" && resolvesThrough(trusted.path, workspace) {
			return nil, fmt.Errorf("%s, %s, is in the workspace, where the agent can modify it; move it outside %s", trusted.description, trusted.path, workspace)
		}
	}
	g, err := newGitRunner(opts.Env, workspace)
	if err != nil {
		return nil, err
	}
	return &Outbox{opts, workspace, g, &remote{git: g, address: address, dir: filepath.Join(opts.StateDir, hashStrings(address))}}, nil
}

// GetRemote returns the remote's address without its credentials, or "" if none is set.
func (o *Outbox) GetRemote() string { return sanitize.RedactURL(o.remote.address) }

// ListBundles verifies each bundle, oldest first. It modifies neither the workspace nor the remote.
func (o *Outbox) ListBundles(ctx context.Context) ([]*Bundle, error) {
	var bundles []*Bundle
	err := o.visitBundles(ctx, nil, func(v *verification) { bundles = append(bundles, v.bundle) })
	return bundles, err
}

// visitBundles verifies each selected bundle that is not in skip, and calls visit with the result. The temporary
// repository is deleted when visit returns.
func (o *Outbox) visitBundles(ctx context.Context, skip map[fileFingerprint]bool, visit func(*verification)) error {
	outboxDir, err := openDirectory(o.workspace)
	if err != nil || outboxDir == nil {
		return err
	}
	defer outboxDir.close()
	bundles, err := outboxDir.listBundles()
	if err != nil {
		return err
	}
	o.remote.clearSnapshots()
	for _, bundle := range bundles {
		if skip[bundle] {
			continue
		}
		dir, err := o.createTempDir()
		if err != nil {
			return fmt.Errorf("%w; set XDG_STATE_HOME to a writable directory", err)
		}
		v := &verification{Outbox: o, directory: outboxDir, fingerprint: bundle, dir: dir}
		if v.verifyBundle(ctx) && ctx.Err() == nil {
			visit(v)
		}
		if err := errors.Join(os.RemoveAll(dir), ctx.Err()); err != nil {
			return err
		}
	}
	return nil
}

// createTempDir creates the directory for one verification. It also removes old ones that killed processes left behind.
func (o *Outbox) createTempDir() (string, error) {
	const prefix, maxAge = "check-", 7 * 24 * time.Hour
	entries, _ := os.ReadDir(o.opts.StateDir) // The directory may not exist yet.
	for _, entry := range entries {
		if info, err := entry.Info(); err == nil && strings.HasPrefix(entry.Name(), prefix) && time.Since(info.ModTime()) > maxAge {
			_ = os.RemoveAll(filepath.Join(o.opts.StateDir, entry.Name()))
		}
	}
	if err := os.MkdirAll(o.opts.StateDir, 0o700); err != nil {
		return "", err
	}
	return os.MkdirTemp(o.opts.StateDir, prefix)
}

func (o *Outbox) isSelected(h bundleHeader) bool {
	return len(o.opts.Only) == 0 || slices.ContainsFunc(o.opts.Only, func(only string) bool {
		// Match a full commit ID only against the head, because a branch could have that ID as its name.
		if len(only) == len(h.head) && isHex(only) {
			return only == h.head
		}
		return only == h.branch
	})
}

// getLocalPath returns the path of a local remote, or "" if address is not local.
func getLocalPath(address string) string {
	if u, err := url.Parse(address); err == nil && u.Scheme == "file" {
		return filepath.FromSlash(u.Path)
	}
	if filepath.IsAbs(address) {
		return address
	}
	return ""
}

// resolvesThrough reports whether path or one of its ancestors resolves to a location in dir. path need not exist.
func resolvesThrough(path, dir string) bool {
	path, err := filepath.Abs(path)
	if err != nil {
		return true
	}
	for ; path != filepath.Dir(path); path = filepath.Dir(path) {
		if resolved, err := filepath.EvalSymlinks(path); err == nil && sandbox.IsWithin(resolved, dir) {
			return true
		}
	}
	return false
}

func hashStrings(parts ...string) string {
	return fmt.Sprintf("%.12x", sha256.Sum256([]byte(strings.Join(parts, "\x00"))))
}

func isHex(text string) bool { return strings.Trim(text, "0123456789abcdef") == "" }
