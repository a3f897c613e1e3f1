package outbox

import (
	"bufio"
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"time"
)

// PutOptions are the parameters of PutBundle.
type PutOptions struct {
	// Dir is a directory in the repository.
	Dir string
	// Branch is the branch to bundle. If it is empty, the current branch is used.
	Branch  string
	Session string
	// Full also includes the commits that are reachable from remote-tracking branches.
	Full bool
	Env  []string
}

// PutResult describes the bundle that PutBundle wrote.
type PutResult struct {
	File   string `json:"file"`
	Size   int64  `json:"size"`
	Branch string `json:"branch"`
	Head   string `json:"head"`
}

// PutBundle writes a bundle of a branch to the outbox and removes that branch's earlier bundles. It runs git with the
// repository's own configuration, so it must be called only on the agent's side.
func PutBundle(ctx context.Context, opts PutOptions) (*PutResult, error) {
	git := func(args ...string) (string, error) { return runAgentGit(ctx, opts.Dir, opts.Env, args...) }
	gitDir, err := git("rev-parse", "--absolute-git-dir")
	if err != nil {
		return nil, fmt.Errorf("find the repository: %w", err)
	}
	if opts.Branch == "" || opts.Branch == "HEAD" {
		if opts.Branch, err = git("symbolic-ref", "--quiet", "HEAD"); err != nil {
			return nil, errors.New("no branch is checked out; pass a branch name, or create a branch with `git switch -c agent/NAME`")
		}
	}
	branch := strings.TrimPrefix(opts.Branch, "refs/heads/")
	if err := validateBranchName(branch); err != nil {
		return nil, err
	}
	revisionRange := []string{"refs/heads/" + branch}
	if _, err := git("show-ref", "--verify", "--quiet", revisionRange[0]); err != nil {
		return nil, fmt.Errorf("branch %s does not exist or has no commits; commit first, or check the name", branch)
	}
	if !opts.Full {
		// If origin exists, exclude only its commits: those that only another remote has, such as a fork's upstream,
		// must be in the bundle.
		excluded := "--remotes"
		if origin, _ := git("for-each-ref", "--count=1", "refs/remotes/origin"); origin != "" {
			excluded += "=origin"
		}
		revisionRange = append(revisionRange, "--not", excluded)
	}
	if first, err := git(append(append([]string{"rev-list", "--max-count=1"}, revisionRange...), "--")...); err == nil && first == "" {
		return nil, fmt.Errorf("%s has no new commits; commit first, or use --full if the remote-tracking branches are out of date", branch)
	}

	dir := filepath.Join(gitDir, directoryName)
	if err := os.MkdirAll(dir, 0o755); err != nil {
		return nil, err
	}
	existing, err := os.ReadDir(dir)
	if err != nil {
		return nil, err
	}
	// Write to a temporary name, because a watcher may read the bundle as soon as it has its final name.
	file := filepath.Join(dir, formatBundleName(time.Now(), branch, opts.Session))
	tempFile := file + ".part"
	defer os.Remove(tempFile)
	if _, err := git(append(append([]string{"bundle", "create", "--quiet", tempFile}, revisionRange...), "--")...); err != nil {
		return nil, fmt.Errorf("create the bundle: %w", err)
	}
	h, size, err := inspectBundleFile(tempFile)
	if err == nil {
		err = os.Rename(tempFile, file)
	}
	if err != nil {
		return nil, err
	}
	for _, entry := range existing {
		if name := entry.Name(); strings.Contains(name, formatBranchInfix(branch)) && strings.HasSuffix(name, bundleExtension) && name != filepath.Base(file) {
			_ = os.Remove(filepath.Join(dir, name)) // A watcher may have removed it already.
		}
	}
	return &PutResult{File: file, Size: size, Branch: h.branch, Head: h.head}, nil
}

// runAgentGit runs git in dir with the repository's own configuration, and returns its output without the last line break.
func runAgentGit(ctx context.Context, dir string, env []string, args ...string) (string, error) {
	program, err := exec.LookPath("git")
	if err != nil {
		return "", errNoGit
	}
	cmd := exec.CommandContext(ctx, program, append([]string{"--no-replace-objects"}, args...)...)
	cmd.Dir, cmd.Env = dir, env
	output, err := runCommand(cmd, nil)
	return strings.TrimSuffix(output, "\n"), err
}

func inspectBundleFile(bundle string) (h bundleHeader, size int64, err error) {
	file, err := os.Open(bundle)
	if err != nil {
		return h, 0, err
	}
	defer file.Close()
	info, err := file.Stat()
	if err != nil {
		return h, 0, err
	}
	h, err = readHeader(bufio.NewReader(file))
	return h, info.Size(), err
}
