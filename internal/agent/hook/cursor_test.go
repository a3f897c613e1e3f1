package hook_test

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"offing/internal/agent/integration"
	"offing/internal/api"
	"offing/internal/testutil/mirrortest"
)

func buildCursorShellCall(command string) string {
	return fmt.Sprintf(`{"conversation_id":"c1","hook_event_name":"preToolUse","tool_name":"Shell","tool_input":{"command":%q}}`, command)
}

func TestHandleCall_CursorDefersOnlyToValidFollowUpHandler(t *testing.T) {
	m, home, program := startMirror(t), t.TempDir(), mirrortest.GetBinary(t)
	run := func(input string, args ...string) string {
		command := exec.Command(program, append([]string{"hook"}, args...)...)
		command.Env, command.Stdin = []string{"HOME=" + home, "OFFING_TOKEN=" + mirrortest.AdminToken}, strings.NewReader(input)
		output, _ := command.CombinedOutput()
		return string(output)
	}
	assertPermission := func(input, permission string, flags ...string) {
		t.Helper()
		if actual := run(input, append([]string{"--agent", "cursor", "--server", m.URL}, flags...)...); !strings.HasPrefix(actual, `{"permission":"`+permission) {
			t.Fatalf("%s: actual %s, expected %s", input, actual, permission)
		}
	}
	run("", "install", "--only", "cursor", "--server", m.URL)
	assertPermission(buildCursorShellCall(commandNeedingApproval), "allow")
	assertPermission(fmt.Sprintf(`{"conversation_id":"c1","hook_event_name":"beforeShellExecution","command":%q}`, commandNeedingApproval), "deny")
	assertPermission(buildCursorShellCall("offing thaw"), "deny")
	if events := waitForEvents(t, m, api.EventFilter{Session: "c1", Kinds: []api.EventKind{api.EventCall}}, 2); !strings.Contains(events[0].Reason, "as request") || events[1].Verdict != "deny" {
		t.Errorf("expected a pending call and a deny event, actual %+v", events)
	}

	assertPermission(buildCursorShellCall(commandNeedingApproval), "deny", "--ring", "default") // The follow-up event is registered with different flags.
	file := filepath.Join(home, ".cursor", "hooks.json")
	installed, err := os.ReadFile(file)
	if err != nil {
		t.Fatal(err)
	}
	for old, broken := range map[string]string{"beforeShellExecution": "afterShellExecution", "true": "false", "{": "["} {
		if err := os.WriteFile(file, []byte(strings.ReplaceAll(string(installed), old, broken)), 0o600); err != nil {
			t.Fatal(err)
		}
		assertPermission(buildCursorShellCall(commandNeedingApproval), "deny")
	}
	waitForEvents(t, m, api.EventFilter{Session: "c1", Kinds: []api.EventKind{api.EventCall}}, 6)
}

func TestHandleCall_ClaudeHandlerDeniesAskInCursor(t *testing.T) {
	if actual := runHook(t, newHook(t, integration.Claude, "", newFailingClient(t)), strings.NewReader(buildCursorShellCall(commandNeedingApproval))); actual.status != 2 {
		t.Errorf("actual %+v", actual)
	}
}

func TestHandleCall_MCPRulesApplyInCursor(t *testing.T) {
	for pattern, input := range map[string]string{
		"mcp__*":          `{"hook_event_name":"preToolUse","tool_name":"MCP:send","tool_input":{}}`,
		"mcp__mail__send": `{"hook_event_name":"beforeMCPExecution","tool_name":"send","mcp_server_name":"mail","tool_input":"{}"}`,
	} {
		h := newHook(t, integration.Cursor, fmt.Sprintf("[hook.rules.no-mcp]\ntool = %q", pattern), newFailingClient(t))
		if actual := runHook(t, h, strings.NewReader(input)); actual.status != 2 || !strings.Contains(actual.stderr, "rule no-mcp") {
			t.Errorf("%s: actual %+v", input, actual)
		}
	}
}
