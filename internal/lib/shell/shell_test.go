package shell_test

import (
	"errors"
	"slices"
	"strings"
	"testing"

	"offing/internal/lib/shell"
)

// The hook's testdata/commands.txt covers the individual programs. These tests pin the package's own contract.

func traceCommand(command string) (*shell.Effects, error) {
	return shell.TraceCommand(command, shell.TraceOptions{Dir: "/work", IsPackageManager: func(name string) bool { return name == "toy" }})
}

func TestTraceCommand_ListsNestedCommands(t *testing.T) {
	for command, expected := range map[string]string{
		`p=toy; sudo "/bin/$p" add {a,b}`:           "toy add a b",
		`echo 'toy add a' | sh`:                     "toy add a",
		`docker run image toy add a`:                "toy add a",
		`docker run -e A=1 toy sh -c 'other add a'`: "other add a",
	} {
		effects, err := traceCommand(command)
		if err != nil || !slices.ContainsFunc(effects.Commands, func(c *shell.Command) bool { return c.String() == expected }) {
			t.Errorf("%s: expected the command %q; actual %v, error: %v", command, expected, effects.Commands, err)
		}
	}
}

func TestTraceCommand_TracksDownloadThroughFiles(t *testing.T) {
	effects, err := traceCommand("curl -o a files.test/a && cp a b && bash b")
	if err != nil || !slices.Equal(effects.UntrustedRunners, []string{"bash"}) {
		t.Errorf("expected bash to run downloaded code; actual %q, error: %v", effects.UntrustedRunners, err)
	}
}

func TestTraceCommand_NestingLimit(t *testing.T) {
	if _, err := traceCommand(strings.Repeat("sudo ", 100) + "ls"); !errors.Is(err, shell.ErrTooComplex) {
		t.Errorf("expected ErrTooComplex, actual %v", err)
	}
}
