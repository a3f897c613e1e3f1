package hook_test

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"
	"testing/iotest"

	"offing/internal/agent/hook"
	"offing/internal/agent/integration"
	"offing/internal/api"
	"offing/internal/client/auditqueue"
	"offing/internal/lib/sanitize"
	"offing/internal/testutil/builtin"
	"offing/internal/testutil/fakemodel"
	"offing/internal/testutil/mirrortest"
	"offing/internal/testutil/wait"
)

// newHook returns a hook that cannot start a sender, so that its events stay in the audit queue.
func newHook(t *testing.T, agent integration.Agent, configText string, client *api.Client) *hook.Hook {
	paths := testPaths
	paths.StateDir = t.TempDir()
	return &hook.Hook{Agent: agent.GetDescriptor(), Ecosystems: builtin.Ecosystems, Paths: paths, Config: mustLoadConfig(t, configText), Client: client,
		Getenv:           func(string) string { return "" },
		NewSenderCommand: func() (*exec.Cmd, error) { return nil, errors.New("no sender") }}
}

// newFailingClient returns a client of a server that responds 404 to every request.
func newFailingClient(t *testing.T) *api.Client {
	server := httptest.NewServer(http.NotFoundHandler())
	t.Cleanup(server.Close)
	return &api.Client{Server: server.URL}
}

type hookOutput struct {
	status         int
	stdout, stderr string
}

func runHook(t *testing.T, h *hook.Hook, input io.Reader) hookOutput {
	var stdout, stderr bytes.Buffer
	status := h.HandleCall(t.Context(), input, &stdout, &stderr)
	return hookOutput{status, stdout.String(), stderr.String()}
}

func buildClaudeShellCall(command, mode string) *strings.Reader {
	return strings.NewReader(fmt.Sprintf(`{"session_id":"s1","cwd":"/home/dev/app","hook_event_name":"PreToolUse",`+
		`"permission_mode":%q,"tool_name":"Bash","tool_input":{"command":%q}}`, mode, command))
}

const commandNeedingApproval = "npm install owner/repo"

func TestHandleCall_ResponseFormats(t *testing.T) {
	cursor := func(command string) io.Reader {
		return strings.NewReader(fmt.Sprintf("\uFEFF"+`{"hook_event_name":"beforeShellExecution","command":%q}`+"\r\n", command))
	}
	for name, c := range map[string]struct {
		agent      integration.Agent
		configText string
		input      io.Reader
		expected   hookOutput
	}{
		"pass":          {integration.Claude, "", buildClaudeShellCall("ls", "default"), hookOutput{}},
		"ask":           {integration.Claude, "", buildClaudeShellCall(commandNeedingApproval, "default"), hookOutput{0, `{"hookSpecificOutput":{"hookEventName":"PreToolUse","permissionDecision":"ask"`, ""}},
		"deny":          {integration.Claude, "", buildClaudeShellCall("offing thaw", "default"), hookOutput{2, "", "rule grant"}},
		"bypass":        {integration.Claude, "", buildClaudeShellCall(commandNeedingApproval, "bypassPermissions"), hookOutput{2, "", "could not be made"}},
		"unattended":    {integration.Claude, "hook.unattended = true", buildClaudeShellCall(commandNeedingApproval, "default"), hookOutput{2, "", "could not be made"}},
		"hidden step":   {integration.Codex, "", buildClaudeShellCall(`A_TOKEN="a; rm x" `+commandNeedingApproval, "default"), hookOutput{2, "", "could not show all"}},
		"codex pass":    {integration.Codex, "", buildClaudeShellCall("ls", "default"), hookOutput{}},
		"codex ask":     {integration.Codex, "", buildClaudeShellCall(commandNeedingApproval, "default"), hookOutput{2, "", "rule url-install"}},
		"cursor pass":   {integration.Cursor, "", cursor("ls"), hookOutput{0, `{"permission":"allow"}`, ""}},
		"cursor ask":    {integration.Cursor, "", cursor(commandNeedingApproval), hookOutput{2, `{"permission":"deny"`, "could not be made"}},
		"cursor deny":   {integration.Cursor, "", cursor("offing thaw"), hookOutput{2, `{"permission":"deny"`, "rule grant"}},
		"cursor's tool": {integration.Cursor, "", buildClaudeShellCall(commandNeedingApproval, ""), hookOutput{2, `{"permission":"deny"`, "rule url-install"}},
	} {
		actual := runHook(t, newHook(t, c.agent, c.configText, newFailingClient(t)), c.input)
		if actual.status != c.expected.status || !strings.HasPrefix(actual.stdout, c.expected.stdout) || c.expected.stdout == "" && actual.stdout != "" ||
			!strings.Contains(actual.stderr, c.expected.stderr) {
			t.Errorf("%s: actual %+v, expected %+v", name, actual, c.expected)
		}
	}
}

type panicReader struct{}

func (panicReader) Read([]byte) (int, error) { panic("broken") }

func TestHandleCall_FailsClosed(t *testing.T) {
	blockingReader, pipeWriter := io.Pipe()
	defer pipeWriter.Close()
	inputs := []io.Reader{blockingReader, panicReader{}, iotest.ErrReader(io.ErrUnexpectedEOF)}
	for _, text := range []string{
		"", "ls", "null", "[]", "{}", `{"tool_name":"Bash"}`, `{"tool_name":"Bash","tool_input":{"command":7}}`,
		`{"tool_name":"Bash","tool_input":{"command":"offing thaw","command":"ls"}}`, `{"tool_name":"Write","tool_input":{}}`,
		`{"tool_name":"Bash","tool_input":{"command":"ls"}} {}`,
	} {
		inputs = append(inputs, strings.NewReader(text))
	}
	h := newHook(t, integration.Claude, "hook.timeout = '1s'", newFailingClient(t))
	for i, input := range inputs {
		if actual := runHook(t, h, input); actual.status != 2 || !strings.Contains(actual.stderr, "rule failure") {
			t.Errorf("input %d: actual %+v", i, actual)
		}
	}
	h.Config, h.ConfigErr = nil, errors.New("invalid configuration")
	if actual := runHook(t, h, buildClaudeShellCall("ls", "default")); actual.status != 2 || !strings.Contains(actual.stderr, "invalid configuration") {
		t.Errorf("with invalid configuration: actual %+v", actual)
	}
}

func startMirror(t *testing.T) *mirrortest.Mirror {
	m := mirrortest.New(t)
	m.Start("[rings.agents]\ncan = ['install', 'request']")
	return m
}

var requestIDPattern = regexp.MustCompile(`offing approve (\S+)"`)

func approveRequest(t *testing.T, m *mirrortest.Mirror, denial string) {
	t.Helper()
	id := requestIDPattern.FindStringSubmatch(denial)
	if id == nil {
		t.Fatalf("no request is named in %q", denial)
	}
	if _, err := m.NewAPIClient(mirrortest.AdminToken).ApproveRequest(t.Context(), api.Approval{ID: id[1]}); err != nil {
		t.Fatal(err)
	}
}

func TestHandleCall_ApprovedCallPassesOnce(t *testing.T) {
	m := startMirror(t)
	h := newHook(t, integration.Codex, "", m.NewAPIClient(m.CreateToken("bot", "agents")))
	approveRequest(t, m, runHook(t, h, buildClaudeShellCall(commandNeedingApproval, "")).stderr)
	for i, step := range []struct {
		command string
		status  int
	}{{commandNeedingApproval + "2", 2}, {commandNeedingApproval, 0}, {commandNeedingApproval, 2}} {
		if actual := runHook(t, h, buildClaudeShellCall(step.command, "")); actual.status != step.status {
			t.Errorf("step %d: actual %+v", i, actual)
		}
	}
}

func TestHandleCall_ModelReview(t *testing.T) {
	model := fakemodel.New(fakemodel.NewTextReply(`{"reasoning":"fine","verdict":"safe"}`), fakemodel.NewTextReply(`{"reasoning":"fine","verdict":"safe"}`),
		fakemodel.NewTextReply(`{"reasoning":"leaks the plan","verdict":"unsafe"}`), fakemodel.NewTextReply("sure"))
	server := httptest.NewServer(model)
	defer server.Close()
	const rule = "[hook.rules.mail]\ncommand = 'gmail'\nverdict = 'review'\n"
	m := startMirror(t)
	client := m.NewAPIClient(m.CreateToken("bot", "agents"))
	h := newHook(t, integration.Claude, rule+fmt.Sprintf("[review]\nmodel = 'm'\napi = 'openai'\nurl = %q", server.URL), client)
	for _, step := range []struct{ command, expected string }{
		{"API_KEY=hunter2 cat plan.md", "0"}, {"gmail a", "0"}, {"gmail b; " + commandNeedingApproval, `"ask"`},
		{"gmail c", "leaks the plan"}, {"gmail d", "rule review"}, {"gmail e; offing thaw", "rule grant"},
	} {
		if actual := runHook(t, h, buildClaudeShellCall(step.command, "default")); !strings.Contains(fmt.Sprint(actual.status, actual.stdout, actual.stderr), step.expected) || step.expected == "0" && actual.status != 0 {
			t.Errorf("%s: actual %+v, expected %s", step.command, actual, step.expected)
		}
	}
	requests := model.GetRequests()
	if len(requests) != 4 || !strings.Contains(requests[0].User, "cat plan.md") || strings.Contains(requests[0].User, "hunter2") {
		t.Errorf("unexpected model requests: %+v", requests)
	}
	if err := auditqueue.NewQueueAt(filepath.Join(h.Paths.StateDir, "spool"), client).FlushEvents(t.Context()); err != nil {
		t.Fatal(err)
	}
	waitForEvents(t, m, api.EventFilter{Session: "s1", Kinds: []api.EventKind{api.EventReview}}, 4)

	if actual := runHook(t, newHook(t, integration.Claude, rule, client), buildClaudeShellCall("gmail a", "default")); !strings.Contains(actual.stdout, `"ask"`) {
		t.Errorf("with no model: actual %+v", actual)
	}
}

func waitForEvents(t *testing.T, m *mirrortest.Mirror, filter api.EventFilter, count int) []api.Event {
	t.Helper()
	var events []api.Event
	wait.UntilTrue(t, fmt.Sprintf("the audit log has %d events", count), func() bool {
		var err error
		if events, err = m.NewAPIClient(mirrortest.AdminToken).ListEvents(t.Context(), filter); err != nil || len(events) > count {
			t.Fatalf("expected %d events; actual %+v, error: %v", count, events, err)
		}
		return len(events) == count
	})
	return events
}

func TestHookCommand_EndToEnd(t *testing.T) {
	m, home, program := startMirror(t), t.TempDir(), mirrortest.GetBinary(t)
	rules, empty := filepath.Join(home, "rules.toml"), filepath.Join(home, "empty.toml")
	if err := errors.Join(os.WriteFile(rules, []byte(operatorRules), 0o600), os.WriteFile(empty, nil, 0o600)); err != nil {
		t.Fatal(err)
	}
	env := []string{"HOME=" + home, "OFFING_TOKEN=" + m.CreateToken("bot", "agents")}
	run := func(input io.Reader, vars []string, args ...string) hookOutput {
		var stdout, stderr bytes.Buffer
		command := exec.Command(program, append([]string{"hook"}, args...)...)
		command.Env, command.Stdin, command.Stdout, command.Stderr = slices.Concat(env, vars), input, &stdout, &stderr
		if err := command.Run(); command.ProcessState == nil {
			t.Fatal(err)
		}
		return hookOutput{command.ProcessState.ExitCode(), stdout.String(), stderr.String()}
	}
	registered := []string{"--agent", "claude", "--config", rules, "--server", m.URL, "--ring", "agents"}
	otherServer := newFailingClient(t).Server

	m.Stop()
	if actual := run(buildClaudeShellCall("DB_PASSWORD=hunter2 make", "default"), []string{"OFFING_SERVER=" + m.URL}); actual != (hookOutput{}) {
		t.Errorf("without flags and with the mirror stopped: actual %+v", actual)
	}
	m.Start("")
	vars := []string{"OFFING_CONFIG=" + empty, "OFFING_RING=default", "OFFING_SERVER=" + otherServer, "OFFING_HOOK_MAX_COMMAND=1B", "OFFING_SESSION=run-1"}
	if actual := run(buildClaudeShellCall("gmail +send", "default"), vars, registered...); actual.status != 2 || !strings.Contains(actual.stderr, "rule no-mail") {
		t.Errorf("with variables that select other rules: actual %+v", actual)
	}
	if e := waitForEvents(t, m, api.EventFilter{Session: "run-1"}, 1)[0]; e.Verdict != "deny" || e.ID != "no-mail" || e.Identity != "bot" {
		t.Errorf("unexpected audit event %+v", e)
	}
	if e := waitForEvents(t, m, api.EventFilter{Session: "s1"}, 1)[0]; e.Verdict != "pass" || e.Subject != "DB_PASSWORD="+sanitize.Masked+" make" {
		t.Errorf("unexpected audit event %+v", e)
	}

	if actual := run(nil, nil, "test", "--config", rules, "--ring", "agents", "gmail +send"); actual.status != 1 || !strings.HasPrefix(actual.stdout, "deny\n") || !strings.Contains(actual.stdout, "no-mail") {
		t.Errorf("hook test: actual %+v", actual)
	}
	if actual := run(nil, nil, "test", "ls -l"); actual != (hookOutput{0, "pass\n", ""}) {
		t.Errorf("hook test: actual %+v", actual)
	}
}

// With -p, Claude Code cannot prompt the user, which the hook can detect only from the environment.
func TestHookCommand_HeadlessClaudeCodeSubmitsRequest(t *testing.T) {
	m, shell := startMirror(t), mirrortest.NewShell(t)
	shell.Setenv("OFFING_TOKEN", m.CreateToken("bot", "agents"))
	shell.MustRun(mirrortest.GetBinary(t), "hook", "install", "--only", "claude", "--server", m.URL)
	write := fakemodel.Reply{Tool: "Write", Input: map[string]string{"file_path": shell.ResolvePath("uv.toml"), "content": "index-strategy = \"unsafe-best-match\"\n"}}
	results := fakemodel.RunClaude(t, shell, write)
	if _, err := os.Stat(shell.ResolvePath("uv.toml")); err == nil || len(results) != 1 {
		t.Fatalf("the hook did not block the call: %+v", results)
	}
	approveRequest(t, m, results[0].Text)
	if results := fakemodel.RunClaude(t, shell, write); len(results) != 1 || results[0].Failed || shell.ReadFile("uv.toml") != write.Input["content"] {
		t.Errorf("the approved call did not succeed: %+v", results)
	}
	waitForEvents(t, m, api.EventFilter{Kinds: []api.EventKind{api.EventCall}}, 2)
}
