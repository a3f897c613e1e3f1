package hook_test

import (
	"os"
	"strings"
	"testing"

	"offing/internal/agent/integration"
)

// FuzzEvaluateCall evaluates its input as hook JSON if it parses, and otherwise as a shell command. No command is run.
func FuzzEvaluateCall(f *testing.F) {
	data, err := os.ReadFile("testdata/commands.txt")
	if err != nil {
		f.Fatal(err)
	}
	for i, line := range strings.Split(string(data), "\n") {
		if i%4 == 0 {
			f.Add(strings.ReplaceAll(line, "⏎", "\n"))
		}
	}
	f.Add(`{"hook_event_name":"PreToolUse","tool_name":"Write","cwd":"/home/dev/app","tool_input":{"file_path":".npmrc","content":"registry=x"}}`)
	evaluator := newEvaluator(f, "", "")
	f.Fuzz(func(t *testing.T, text string) {
		call, err := integration.ParseCall([]byte(text))
		if err != nil {
			call = newShellCall(text)
		}
		if v := evaluator.EvaluateCall(call); v.Level != integration.Pass && (v.Reason == "" || v.Hint == "") {
			t.Errorf("the verdict has no reason or no hint: %+v", v)
		}
	})
}
