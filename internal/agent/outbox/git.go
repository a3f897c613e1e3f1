package outbox

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"offing/internal/lib/sanitize"
)

const (
	maxStdoutSize = 64 << 20
	maxStderrSize = 16 << 10
)

var (
	errNoGit          = errors.New("git was not found on PATH; install it")
	errOutputTooLarge = errors.New("git's output exceeds 64 MiB; push fewer commits at a time")
)

// gitRunner runs git in the outbox's private repositories, with an environment that does not refer to the workspace.
type gitRunner struct {
	program string
	env     []string
}

// newGitRunner removes from env the variables that select a repository, and removes the workspace's directories from PATH: an
// active virtual environment in the workspace could supply git, ssh or a credential helper.
func newGitRunner(env []string, workspace string) (*gitRunner, error) {
	repositoryVariables := strings.Fields(`GIT_DIR GIT_WORK_TREE GIT_COMMON_DIR GIT_INDEX_FILE GIT_OBJECT_DIRECTORY GIT_CONFIG GIT_PREFIX
		GIT_ALTERNATE_OBJECT_DIRECTORIES GIT_GRAFT_FILE GIT_SHALLOW_FILE GIT_REPLACE_REF_BASE GIT_NAMESPACE GIT_QUARANTINE_PATH GIT_ATTR_SOURCE PWD OLDPWD`)
	g := &gitRunner{}
	var path []string
	for _, variable := range env {
		name, value, _ := strings.Cut(variable, "=")
		if strings.EqualFold(name, "PATH") {
			path = slices.DeleteFunc(filepath.SplitList(value), func(dir string) bool { return !filepath.IsAbs(dir) || resolvesThrough(dir, workspace) })
		} else if !slices.Contains(repositoryVariables, name) {
			g.env = append(g.env, variable)
		}
	}
	g.env = append(g.env, "PATH="+strings.Join(path, string(filepath.ListSeparator)), "GIT_NO_REPLACE_OBJECTS=1")
	for _, dir := range path {
		if program, err := exec.LookPath(filepath.Join(dir, "git")); err == nil && !resolvesThrough(program, workspace) {
			g.program = program
			return g, nil
		}
	}
	return nil, errNoGit
}

// disablePrompts makes git fail instead of prompting for a credential.
func (g *gitRunner) disablePrompts() {
	g.env = append(g.env, "GIT_TERMINAL_PROMPT=0", "GCM_INTERACTIVE=never")
}

// runIsolated runs git without system or user configuration, which could disable a check or run a program on the
// agent's files. GIT_ALLOC_LIMIT rejects a pack that inflates to a very large object.
func (g *gitRunner) runIsolated(ctx context.Context, repo string, stdin io.Reader, args ...string) (string, error) {
	return runCommand(g.newIsolatedCommand(ctx, repo, stdin, args...), limitMemory)
}

// streamIsolated is like runIsolated, but passes standard output to read instead of buffering it.
func (g *gitRunner) streamIsolated(ctx context.Context, repo string, stdin io.Reader, read func(io.Reader) error, args ...string) error {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	cmd := g.newIsolatedCommand(ctx, repo, stdin, args...)
	cmd.WaitDelay = 2 * time.Second
	stdout, err := cmd.StdoutPipe()
	if err == nil {
		err = cmd.Start()
	}
	if err != nil {
		return err
	}
	limitMemory(cmd.Process.Pid)
	if err = read(stdout); err != nil {
		cancel()
	}
	return cmp.Or(err, cmd.Wait())
}

func (g *gitRunner) newIsolatedCommand(ctx context.Context, repo string, stdin io.Reader, args ...string) *exec.Cmd {
	cmd := g.newCommand(ctx, repo, args)
	cmd.Stdin = stdin
	cmd.Env = append(cmd.Env, "GIT_CONFIG_NOSYSTEM=1", "GIT_CONFIG_GLOBAL="+os.DevNull, "GIT_CONFIG_COUNT=0", "GIT_CONFIG_PARAMETERS=",
		"HOME="+repo, "XDG_CONFIG_HOME="+repo, "GIT_ALLOC_LIMIT=1g")
	return cmd
}

// runWithCredentials runs git with the user's credentials and configuration, but with hooks disabled.
func (g *gitRunner) runWithCredentials(ctx context.Context, repo string, args ...string) (string, error) {
	const timeout = 30 * time.Minute
	ctx, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()
	return runCommand(g.newCommand(ctx, repo, append([]string{"-c", "core.hooksPath=" + os.DevNull, "-c", "core.fsmonitor=false",
		"-c", "gc.autoDetach=false", "-c", "maintenance.autoDetach=false", "-c", "http.lowSpeedLimit=1", "-c", "http.lowSpeedTime=120"}, args...)), nil)
}

func (g *gitRunner) newCommand(ctx context.Context, repo string, args []string) *exec.Cmd {
	cmd := exec.CommandContext(ctx, g.program, append([]string{"--git-dir=" + repo}, args...)...)
	cmd.Dir, cmd.Env = repo, slices.Clip(g.env)
	// On SIGINT git removes its lock files. If it does not exit, it is killed after WaitDelay.
	cmd.Cancel = func() error { return cmd.Process.Signal(os.Interrupt) }
	return cmd
}

// initRepository creates a bare repository with no hooks.
func (g *gitRunner) initRepository(ctx context.Context, repo, format string) error {
	if err := os.MkdirAll(repo, 0o700); err != nil {
		return err
	}
	_, err := g.runIsolated(ctx, repo, nil, "init", "--quiet", "--bare", "--template=", "--object-format="+format)
	return err
}

// runCommand returns the standard output of cmd, even if cmd fails. The error includes standard error with secrets
// masked. started, if not nil, is called once the process has started.
func runCommand(cmd *exec.Cmd, started func(pid int)) (string, error) {
	out, stderr := &boundedBuffer{remaining: maxStdoutSize, failOnOverflow: true}, &boundedBuffer{remaining: maxStderrSize}
	cmd.Stdout, cmd.Stderr, cmd.WaitDelay = out, stderr, 2*time.Second
	if err := cmd.Start(); err != nil {
		return "", err
	}
	if started != nil {
		started(cmd.Process.Pid)
	}
	switch err := cmd.Wait(); {
	case out.remaining < 0:
		return "", errOutputTooLarge
	case err == nil, errors.Is(err, exec.ErrWaitDelay): // An SSH control master can keep the pipes open after git exits.
		return out.text.String(), nil
	default:
		return out.text.String(), fmt.Errorf("%s (%w)", sanitize.MaskSecrets(strings.Join(strings.Fields(stderr.text.String()), " ")), err)
	}
}

// boundedBuffer stores writes until remaining is exhausted, and discards the rest. If failOnOverflow is set, it then
// returns an error, which terminates the writing process.
type boundedBuffer struct {
	text           bytes.Buffer
	remaining      int
	failOnOverflow bool
}

func (b *boundedBuffer) Write(data []byte) (int, error) {
	b.text.Write(data[:min(len(data), max(b.remaining, 0))])
	if b.remaining -= len(data); b.remaining < 0 && b.failOnOverflow {
		return 0, errOutputTooLarge
	}
	return len(data), nil
}

func newLineReader(items ...string) io.Reader {
	return strings.NewReader(strings.Join(items, "\n") + "\n")
}
