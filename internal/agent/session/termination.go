package session

import (
	"context"
	"errors"
	"net/http"
	"syscall"
	"time"

	"offing/internal/agent/sandbox"
	"offing/internal/api"
)

// The sum of these durations and of the replicas' propagation delay bounds the time from a revocation to the end of
// the session.
const (
	tokenCheckInterval = 2 * time.Second
	tokenCheckTimeout  = 3 * time.Second
	terminationTimeout = 2 * time.Second
)

var errTokenRejected = errors.New("the run was terminated, because its token was revoked or has expired")

// waitForCommand returns the result of commandSandbox.Wait, after it has called stopServers. If ctx is canceled first,
// it calls stopServers at once, terminates the command and returns the cause.
func waitForCommand(ctx context.Context, commandSandbox *sandbox.Sandbox, stopServers func()) (int, error) {
	exited := make(chan struct{})
	cancelTermination := context.AfterFunc(ctx, func() {
		commandSandbox.SendSignal(syscall.SIGTERM)
		go stopServers()
		select {
		case <-time.After(terminationTimeout):
			commandSandbox.SendSignal(syscall.SIGKILL)
		case <-exited:
		}
	})
	status, err := commandSandbox.Wait()
	cancelTermination()
	close(exited)
	stopServers() // The last response may exceed the token limit.
	if ctx.Err() != nil {
		return 0, context.Cause(ctx)
	}
	return status, err
}

// watchToken polls the mirror until ctx is canceled, and calls terminate if it answers 401. Other errors are ignored, so
// that a restart of the mirror does not end every session.
func (c *mirrorConnection) watchToken(ctx context.Context, terminate context.CancelCauseFunc) {
	repeatUntilDone(ctx, tokenCheckInterval, func() {
		ctx, cancel := context.WithTimeout(ctx, tokenCheckTimeout)
		defer cancel()
		_, err := c.client.GetIdentity(ctx)
		if apiErr, ok := errors.AsType[*api.Error](err); ok && apiErr.Status == http.StatusUnauthorized || errors.Is(err, api.ErrNoToken) {
			terminate(errTokenRejected)
		}
	})
}

// repeatUntilDone calls work after each interval until ctx is canceled.
func repeatUntilDone(ctx context.Context, interval time.Duration, work func()) {
	for {
		select {
		case <-ctx.Done():
			return
		case <-time.After(interval):
			work()
		}
	}
}
