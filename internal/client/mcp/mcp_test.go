package mcp_test

import (
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	sdk "github.com/modelcontextprotocol/go-sdk/mcp"

	"offing/internal/api"
	"offing/internal/testutil/fakenpm"
	"offing/internal/testutil/mirrortest"
	"offing/internal/testutil/wait"
)

type testClient struct {
	*sdk.ClientSession
	t *testing.T
}

// connectClient starts `offing mcp` as a subprocess, as an agent's host does.
func connectClient(t *testing.T, dir string, env ...string) testClient {
	command := exec.Command(mirrortest.GetBinary(t), "mcp")
	command.Dir, command.Env = dir, append(env, "HOME="+dir)
	session, err := sdk.NewClient(&sdk.Implementation{Name: "test"}, nil).Connect(t.Context(), &sdk.CommandTransport{Command: command}, nil)
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() {
		if err := session.Close(); err != nil {
			t.Errorf("close the MCP session: %v", err)
		}
	})
	return testClient{session, t}
}

type args = map[string]any

// assertToolResult calls tool and asserts that its result contains every item of texts. If the first item is "error",
// the call must fail; otherwise it must succeed.
func (client testClient) assertToolResult(tool string, arguments args, texts ...string) {
	client.t.Helper()
	result, err := client.CallTool(client.t.Context(), &sdk.CallToolParams{Name: tool, Arguments: arguments})
	if err != nil {
		client.t.Fatal(err)
	}
	actual := result.Content[0].(*sdk.TextContent).Text
	if result.IsError != (texts[0] == "error") || result.IsError == (result.StructuredContent != nil) {
		client.t.Errorf("%s %v: IsError = %t: %s", tool, arguments, result.IsError, actual)
	}
	for _, text := range texts {
		if text != "error" && !strings.Contains(actual, text) {
			client.t.Errorf("%s %v: result does not contain %s: %s", tool, arguments, text, actual)
		}
	}
}

func TestServer_Tools(t *testing.T) {
	m, upstream, dir := mirrortest.New(t), fakenpm.New(), t.TempDir()
	m.AddUpstream("npm", upstream, "/")
	for version, age := range map[string]int{"1.0.0": 900, "1.1.0": 800, "1.2.0": 1, "2.0.0": 700} {
		upstream.PublishReleases(fakenpm.Release{Name: "demo", Version: version, Published: m.Clock.Now().Add(time.Duration(-age) * time.Hour)})
	}
	m.Start("[rings.agents]\ncan = ['install', 'request']")
	token := m.CreateToken("bot", "agents")
	client := connectClient(t, dir, "OFFING_SERVER="+m.URL, "OFFING_TOKEN="+token, "OFFING_SESSION=run-1")

	client.assertToolResult("explain", args{"package": "npm:demo@1.2.0"}, `"verdict":"held"`, `"until":"`, `"newest_allowed":"2.0.0"`)
	client.assertToolResult("explain", args{"package": "demo"}, "error", "npm:NAME")
	client.assertToolResult("explain", args{}, "error", "package")
	client.assertToolResult("newest_allowed", args{"package": "npm:demo", "range": "^1.0.0"}, `"newest_allowed":"1.1.0"`, `"version":"1.2.0"`)
	client.assertToolResult("newest_allowed", args{"package": "npm:demo@>=3"}, `"newest_allowed":""`)
	client.assertToolResult("newest_allowed", args{"package": "npm:demo", "range": "what"}, "error", "what")

	client.assertToolResult("check", args{}, "error", "no lockfile")
	if err := os.WriteFile(filepath.Join(dir, "yarn.lock"), []byte("demo@^1:\n  version \"1.2.0\"\n"), 0o644); err != nil {
		t.Fatal(err)
	}
	client.assertToolResult("check", args{}, `"ok":false`, `"verdict":"held"`, `"nearest_allowed":"1.1.0"`)
	client.assertToolResult("check", args{"adopt": true}, "error", "adopt")

	const tarball = "/npm/demo/-/demo-1.2.0.tgz"
	m.Get("/npm/demo", "Authorization", "Bearer "+token, api.SessionHeader, "run-1")
	client.assertToolResult("why", args{}, `"kind":"hidden"`, "1.2.0")
	m.Get(tarball, "Authorization", "Bearer "+token, api.SessionHeader, "run-1")
	client.assertToolResult("why", args{"since": "1h"}, `"kind":"refusal"`)
	client.assertToolResult("request", args{"package": "npm:demo@1.2.0", "reason": "it has the fix"}, `"id":"`, `"author":"bot"`)
	client.assertToolResult("timeline", args{"session": "run-1"}, "error", "audit")

	admin := connectClient(t, dir, "OFFING_SERVER="+m.URL, "OFFING_TOKEN="+mirrortest.AdminToken)
	admin.assertToolResult("timeline", args{"session": "run-1"}, `"kind":"refusal"`, `"kind":"request"`)
	admin.assertToolResult("timeline", args{"session": "run-2"}, `"events":[]`)
	if err := os.WriteFile(filepath.Join(m.Storage, "audit-state", "gap-0-4000000000000000-crash"), nil, 0o600); err != nil {
		t.Fatal(err)
	}
	admin.assertToolResult("timeline", args{"session": "run-2"}, `"warnings":["The audit log may be incomplete`)
	client.assertToolResult("why", args{}, `"warnings":["The audit log may be incomplete`)

	// No tool grants an exception, even with an admin token.
	var names []string
	for tool, err := range admin.Tools(t.Context(), nil) {
		if err != nil {
			t.Fatal(err)
		}
		names = append(names, tool.Name)
	}
	if !slices.Equal(names, []string{"ask", "check", "explain", "newest_allowed", "request", "timeline", "why"}) {
		t.Errorf("unexpected tool names %q", names)
	}
	admin.assertToolResult("request", args{"package": "npm:demo@1.2.0", "reason": "as an admin"}, `"id":"`)
	admin.assertToolResult("explain", args{"package": "npm:demo@1.2.0"}, `"verdict":"held"`)

	connectClient(t, dir, "OFFING_SERVER="+m.URL).assertToolResult("explain", args{"package": "npm:demo"}, "error", "OFFING_TOKEN")
}

func TestServer_QuestionAndTranscript(t *testing.T) {
	m := mirrortest.New(t)
	m.Start("")
	token, shell := m.CreateToken("bot", "default"), mirrortest.NewShell(t)
	shell.Setenv("OFFING_SERVER", m.URL)
	shell.Setenv("OFFING_TOKEN", mirrortest.AdminToken)
	client := connectClient(t, t.TempDir(), "OFFING_SERVER="+m.URL, "OFFING_TOKEN="+token)
	client.assertToolResult("ask", args{}, "error", "either a question")
	var asking sync.WaitGroup
	asking.Go(func() {
		client.assertToolResult("ask", args{"question": "Which region?"}, `"state":"approved"`, `"answer":"Use eu-1."`)
	})
	var open []*api.Request
	wait.UntilTrue(t, "the question is open", func() bool {
		open, _ = m.NewAPIClient(mirrortest.AdminToken).ListRequests(t.Context(), false)
		return len(open) == 1
	})
	if actual := shell.Run(mirrortest.GetBinary(t), "answer", open[0].ID, " "); !strings.Contains(actual.Output, "needs an answer") {
		t.Errorf("an empty answer returned %+v", actual)
	}
	shell.MustRun(mirrortest.GetBinary(t), "answer", open[0].ID, "Use eu-1.")
	asking.Wait()
	client.assertToolResult("ask", args{"id": open[0].ID}, `"answer":"Use eu-1."`)

	part := api.TranscriptPart{Run: api.Run{ID: "run-1"}, Entries: []api.Entry{{Kind: api.EntryThinking, Turn: 1, Text: "first"}, {Kind: api.EntryText, Turn: 1, Text: "second"}}}
	if err := m.NewAPIClient(token).UploadTranscript(t.Context(), part); err != nil {
		t.Fatal(err)
	}
	client.assertToolResult("timeline", args{"session": "run-1", "last": 1, "limit": 1}, `"text":"first"}]`)
	connectClient(t, t.TempDir(), "OFFING_SERVER="+m.URL, "OFFING_TOKEN="+m.CreateToken("other", "default")).assertToolResult("timeline", args{"session": "run-1"}, "error", "audit")
}
