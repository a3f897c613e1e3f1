package main

import (
	"bytes"
	"fmt"
	"os/exec"
	"strings"
	"time"
)

func newHookSuite() suite {
	return suite{name: "hook", title: "The hook, as a whole process", rows: []row{
		{"pass", "A shell command that passes", newHookMeasurement("git status --short && go test ./... 2>&1 | tail -20", false)},
		{"deny", "A shell command that bypasses the mirror", newHookMeasurement("npm install left-pad --registry https://other.test/", true)},
	}}
}

// newHookMeasurement alternates the hook with `offing --version`, which measures process startup alone.
func newHookMeasurement(command string, denied bool) func(*benchmark) (result, error) {
	return func(b *benchmark) (result, error) {
		o, err := b.getSharedOffing()
		if err != nil {
			return result{}, err
		}
		// The hook starts a background sender for audit events, which exits 2 s after the last event.
		defer time.Sleep(3 * time.Second)
		call := fmt.Sprintf(`{"session_id":"bench","cwd":%q,"hook_event_name":"PreToolUse","tool_name":"Bash","tool_input":{"command":%q}}`, b.tempDir, command)
		hookProcess := func() *exec.Cmd {
			cmd := b.newUserCommand(o, "hook")
			cmd.Stdin = strings.NewReader(call)
			return cmd
		}
		// A hook failure has the same exit status as a denial, so the output is verified too.
		if output, _ := hookProcess().CombinedOutput(); denied != bytes.Contains(output, []byte("other.test")) || !denied && len(output) > 0 {
			return result{}, fmt.Errorf("unexpected hook output %q", output)
		}
		var hooks, starts []timing
		for range 50 * b.rounds {
			start, err := timeProcess(b.newUserCommand(o, "--version"), 0, "")
			if err != nil {
				return result{}, err
			}
			hook, err := timeProcess(hookProcess(), map[bool]int{true: 2}[denied], "")
			if err != nil {
				return result{}, err
			}
			hooks, starts = append(hooks, hook), append(starts, start)
		}
		hook, start := computeMedianTiming(hooks), computeMedianTiming(starts)
		r := result{value: hook.String(), target: "6 ms, and 1 ms over `--version`", meetsTarget: hook.latency <= min(6*time.Millisecond, start.latency+time.Millisecond)}
		r.cost = float64(hook.latency)
		r.addCell("`offing --version`", start.String())
		return r, nil
	}
}
