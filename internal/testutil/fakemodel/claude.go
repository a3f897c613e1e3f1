package fakemodel

import (
	"net/http/httptest"
	"testing"

	"offing/internal/testutil/mirrortest"
)

// BuildClaudeEnv returns the environment variables that make Claude Code contact only the model at url.
func BuildClaudeEnv(url string) map[string]string {
	return map[string]string{
		"ANTHROPIC_BASE_URL":                       url,
		"ANTHROPIC_API_KEY":                        "a-key-for-the-fake-model",
		"CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
		"CLAUDE_CODE_MAX_RETRIES":                  "0",
		"DISABLE_AUTOUPDATER":                      "1",
	}
}

// BuildClaudeArgs returns the arguments for a non-interactive run. They permit the shell and file tools, so that only
// a hook can deny a call.
func BuildClaudeArgs() []string {
	return []string{"-p", "Do the task.", "--permission-mode", "default", "--allowedTools", "Bash,Read,Write,Edit"}
}

// RunClaude runs the real Claude Code CLI in shell against a model that follows script, and returns the result of each
// tool call.
func RunClaude(t testing.TB, shell *mirrortest.Shell, script ...Reply) []ToolResult {
	t.Helper()
	model := New(script...)
	server := httptest.NewServer(model)
	defer server.Close()
	for name, value := range BuildClaudeEnv(server.URL) {
		shell.Setenv(name, value)
	}
	run := shell.MustRun("claude", BuildClaudeArgs()...)
	results := model.GetToolResults()
	if len(results) == 0 {
		t.Fatalf("Claude Code reported no tool call:\n%s", run.Output)
	}
	return results
}
