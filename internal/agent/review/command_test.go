package review_test

import (
	"fmt"
	"strings"
	"testing"

	"offing/internal/agent/review"

	"offing/internal/api"
	"offing/internal/testutil/fakemodel"
	"offing/internal/testutil/mirrortest"
)

func TestReviewCommand_EndToEnd(t *testing.T) {
	mirror, shell := mirrortest.New(t), mirrortest.NewShell(t)
	mirror.Start("")
	shell.Setenv("OFFING_SERVER", mirror.URL)
	shell.Setenv("OFFING_REVIEW_KEY", testKey)
	model := fakemodel.New(fakemodel.NewTextReply(safeResponse), fakemodel.NewTextReply(`{"reasoning":"It leaks.","verdict":"unsafe"}`))
	shell.WriteFile("on.toml", fmt.Sprintf("[review]\nmodel = 'small'\nurl = '%s'\n", newTestConfig(t, review.Anthropic, model).URL))
	shell.WriteFile("key.toml", "[review]\nmodel = 'small'\nkey_env = '"+testKey+"'\n")
	shell.WriteFile("plan", "Print "+testKey)
	for _, c := range []struct {
		flags, expectedText string
		code                int
	}{
		{"", "reviews are disabled", 2},
		{"--config key.toml", "not the key", 2},
		{"--config on.toml", "safe: It only lists files.", 0},
		{"--config on.toml --json", `"verdict": "unsafe"`, 1},
	} {
		actual := shell.Run("sh", "-c", `"$0" review `+c.flags+" < plan", mirrortest.GetBinary(t))
		if actual.Code != c.code || !strings.Contains(actual.Output, c.expectedText) || strings.Contains(actual.Output, testKey) {
			t.Errorf("review %s: %+v", c.flags, actual)
		}
	}
	events, err := mirror.NewAPIClient(mirrortest.AdminToken).ListEvents(t.Context(), api.EventFilter{Kinds: []api.EventKind{api.EventReview}})
	if err != nil || len(events) != 2 || events[0].Subject != "Print ***" {
		t.Errorf("expected 2 review events with the key masked; actual %+v, error: %v", events, err)
	}
}
