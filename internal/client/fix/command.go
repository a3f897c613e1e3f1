package fix

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"os/exec"
	"slices"
	"strings"
	"time"

	"offing/internal/lib/sanitize"
)

const (
	commandTimeout = 10 * time.Minute
	// maxErrorLines limits the output of a failed command that an error quotes.
	maxErrorLines = 20
)

// runCommand runs program in dir with exactly env, and returns its standard output.
func runCommand(ctx context.Context, dir string, env []string, program string, args ...string) ([]byte, error) {
	ctx, cancel := context.WithTimeout(ctx, commandTimeout)
	defer cancel()
	cmd := exec.CommandContext(ctx, program, args...)
	var stderr bytes.Buffer
	cmd.Dir, cmd.Stderr, cmd.WaitDelay = dir, &stderr, time.Second
	cmd.Env = slices.Concat(env, []string{"NO_COLOR=1"})
	isolateProcessGroup(cmd)
	stdout, err := cmd.Output()
	switch {
	case err == nil:
		return stdout, nil
	case errors.Is(err, exec.ErrNotFound):
		return nil, fmt.Errorf("%w; install %s and run this command again", err, program)
	}
	lines := slices.DeleteFunc(strings.Split(string(stdout)+"\n"+stderr.String(), "\n"), func(line string) bool { return strings.TrimSpace(line) == "" })
	output := strings.Join(lines[max(0, len(lines)-maxErrorLines):], "\n  ")
	return stdout, fmt.Errorf("%s failed: %w\n  %s", program, cmp.Or(ctx.Err(), err), sanitize.MaskSecrets(output))
}
