package session

import (
	"cmp"
	"errors"
	"fmt"
	"runtime"
	"time"

	"github.com/dustin/go-humanize"

	"offing/internal/agent/sandbox"
	"offing/internal/agent/transcript"
	"offing/internal/config"
)

// LimitConfig has the keys of the [run] section that bound a run. A zero value selects the default.
type LimitConfig struct {
	Timeout      config.Duration `toml:"timeout"`
	Memory       config.Size     `toml:"memory"`
	MaxTokens    config.Count    `toml:"max_tokens"`
	MaxProcesses config.Count    `toml:"max_processes"`
	MaxTempSize  config.Size     `toml:"max_temp_size"`
}

// The exit statuses of a terminated run are those of timeout(1), and of a process that SIGKILL or SIGTERM has ended.
const timeoutStatus, limitStatus, stoppedStatus = 124, 137, 143

// TerminationError means that Offing ended a run before its command exited.
type TerminationError struct {
	Reason string
	// Status is the exit status for offing.
	Status int
}

func (e *TerminationError) Error() string { return "the run was terminated, because " + e.Reason }

// getSandboxLimits returns the limits that the sandbox enforces. It fails if the system lacks a requested feature.
func (c *RunConfig) getSandboxLimits() (sandbox.Limits, error) {
	requested := sandbox.Limits{Memory: int64(c.Memory), TemporarySize: int64(c.MaxTempSize), Processes: int64(c.MaxProcesses)}
	if !sandbox.HasNamespaces && (requested != sandbox.Limits{} || len(c.Publish) > 0) {
		return requested, fmt.Errorf("--memory, --max-processes, --max-temp-size and --publish are not supported on %s; omit them, or use Linux", runtime.GOOS)
	}
	defaults := sandbox.GetDefaultLimits()
	return sandbox.Limits{
		Memory: cmp.Or(requested.Memory, defaults.Memory), TemporarySize: cmp.Or(requested.TemporarySize, defaults.TemporarySize),
		Processes: cmp.Or(requested.Processes, defaults.Processes),
	}, nil
}

var (
	errTimeout = errors.New("the timeout has passed")
	errStopped = &TerminationError{"`offing runs stop` ended it", stoppedStatus}
)

// describeTermination converts the error of a limit to a *TerminationError that names it. It returns other errors as
// they are.
func (c *LimitConfig) describeTermination(err error, limits sandbox.Limits) error {
	newError := func(status int, limit, flag, key string) error {
		return &TerminationError{fmt.Sprintf("it reached its %s; to raise that, set --%s or run.%s", limit, flag, key), status}
	}
	switch {
	case errors.Is(err, errTimeout):
		return newError(timeoutStatus, "timeout of "+time.Duration(c.Timeout).String(), "timeout", "timeout")
	case errors.Is(err, transcript.ErrTokenLimit):
		return newError(limitStatus, "limit of "+humanize.Comma(int64(c.MaxTokens))+" tokens", "max-tokens", "max_tokens")
	case errors.Is(err, sandbox.ErrMemoryLimit):
		return newError(limitStatus, "memory limit of "+humanize.IBytes(uint64(limits.Memory)), "memory", "memory")
	case errors.Is(err, sandbox.ErrTemporarySizeLimit):
		return newError(limitStatus, "limit of "+humanize.IBytes(uint64(limits.TemporarySize))+" of temporary files", "max-temp-size", "max_temp_size")
	case errors.Is(err, sandbox.ErrProcessLimit):
		return newError(limitStatus, "limit of "+humanize.Comma(limits.Processes)+" processes and threads", "max-processes", "max_processes")
	}
	return err
}
