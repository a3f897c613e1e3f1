package session

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"os/exec"
	"os/signal"
	"slices"
	"syscall"

	"golang.org/x/term"

	"offing/internal/agent/sandbox"
)

// ExecCommand runs opts.Command without a sandbox, with the public registries redirected to opts.Mirror, and returns
// its exit status. Of opts.Config it uses only Egress.Redirect. ctx applies only until the command starts.
func ExecCommand(ctx context.Context, opts Options) (status int, err error) {
	if os.Getenv("OFFING_RUN") != "" { // The sandbox already redirects.
		wait, err := startProcess(opts.Command, nil)
		if err != nil {
			return 0, err
		}
		return wait()
	}
	proxy, err := StartProxy(ctx, opts, "exec", false)
	if err != nil {
		return 0, err
	}
	defer proxy.Close()
	wait, err := startProcess(opts.Command, proxy.Env)
	if err != nil {
		return 0, err
	}
	ctx = context.WithoutCancel(ctx)
	defer proxy.events.startFlusher(ctx)(opts.Messages)
	return proxy.events.recordCommand(ctx, opts.Command, "in "+proxy.redirects.projectDir+", without a sandbox", wait)
}

// startProcess starts args with env, or with this process's environment if env is nil. The caller must call wait. An
// error is a *sandbox.StartError with the status that a shell would use.
func startProcess(args, env []string) (wait func() (status int, err error), err error) {
	command := exec.Command(args[0], args[1:]...)
	command.Stdin, command.Stdout, command.Stderr, command.Env = os.Stdin, os.Stdout, os.Stderr, env
	if errors.Is(command.Err, exec.ErrDot) { // A shell also accepts a relative directory on PATH.
		command.Err = nil
	}
	// The handlers stay installed until the process exits, so that a late signal cannot interrupt the cleanup.
	signals := make(chan os.Signal, 16)
	signal.Notify(signals, os.Interrupt, syscall.SIGQUIT, syscall.SIGTERM, syscall.SIGHUP)
	switch err := command.Start(); {
	case err == nil:
		return func() (int, error) { return waitForProcess(command, signals) }, nil
	case errors.Is(err, exec.ErrNotFound) || errors.Is(err, fs.ErrNotExist):
		return nil, &sandbox.StartError{Message: args[0] + ": command not found", Status: 127}
	default:
		return nil, &sandbox.StartError{Message: fmt.Sprintf("%s: %v", args[0], cmp.Or(errors.Unwrap(err), err)), Status: 126}
	}
}

// waitForProcess forwards signals to command until it exits. It returns the exit status, or 128 plus the number of the
// signal that terminated the command.
func waitForProcess(command *exec.Cmd, signals <-chan os.Signal) (int, error) {
	hasTerminal := slices.ContainsFunc([]*os.File{os.Stdin, os.Stdout, os.Stderr}, func(f *os.File) bool { return term.IsTerminal(int(f.Fd())) })
	result := make(chan error)
	go func() { result <- command.Wait() }()
	for {
		select {
		case received := <-signals:
			if !hasTerminal || received == syscall.SIGTERM || received == syscall.SIGHUP { // A terminal delivers the others directly.
				_ = command.Process.Signal(received)
			}
		case err := <-result:
			if command.ProcessState == nil {
				return 0, err
			}
			if status := command.ProcessState.Sys().(syscall.WaitStatus); status.Signaled() {
				return 128 + int(status.Signal()), nil
			}
			return command.ProcessState.ExitCode(), nil
		}
	}
}
