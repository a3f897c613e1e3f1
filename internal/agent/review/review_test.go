package review_test

import (
	"encoding/json/v2"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"pgregory.net/rapid"

	"offing/internal/agent/review"
	"offing/internal/config"
	"offing/internal/testutil/fakemodel"
)

const (
	testKey      = "the-secret-key"
	safeResponse = `{"reasoning":"It only lists files.","verdict":"safe"}`
)

func newTestConfig(t *testing.T, api review.ModelAPI, model http.Handler) review.Config {
	server := httptest.NewServer(model)
	t.Cleanup(server.Close)
	t.Setenv("TEST_REVIEW_KEY", testKey)
	return review.Config{Model: "small", API: api, URL: config.URL(server.URL), KeyEnv: "TEST_REVIEW_KEY",
		Instructions: "Only fix the docs.", Timeout: config.Interval(time.Minute)}
}

func TestNewReviewer_NilWithoutModel(t *testing.T) {
	if review.NewReviewer(review.Config{}) != nil {
		t.Error("expected no reviewer without a model")
	}
}

func TestReviewAction_WireFormats(t *testing.T) {
	for _, c := range []struct {
		api                            review.ModelAPI
		suffix, path, header, expected string
	}{
		{review.Anthropic, "", "/v1/messages", "X-Api-Key", testKey},
		{review.Anthropic, "/v1/", "/v1/messages", "X-Api-Key", testKey},
		{review.Anthropic, "/gateway", "/gateway/v1/messages", "X-Api-Key", testKey},
		{review.OpenAI, "", "/v1/chat/completions", "Authorization", "Bearer " + testKey},
		{review.OpenAI, "/v1beta/openai", "/v1beta/openai/chat/completions", "Authorization", "Bearer " + testKey},
		{review.OpenAI, "/v1/chat/completions", "/v1/chat/completions", "Authorization", "Bearer " + testKey},
	} {
		model := fakemodel.New(fakemodel.NewTextReply(safeResponse))
		s := newTestConfig(t, c.api, model)
		s.URL += config.URL(c.suffix)
		actual := review.NewReviewer(s).ReviewAction(t.Context(), review.Request{Action: "ls docs", Recent: []string{"pwd"}})
		if actual != (review.Result{Safe: true, Reasoning: "It only lists files."}) {
			t.Fatalf("case %+v: actual result %+v", c, actual)
		}
		r := model.GetRequests()[0]
		if r.Path != c.path || r.Model != "small" || r.Header.Get(c.header) != c.expected || !strings.HasSuffix(r.System, "Only fix the docs.") ||
			r.User != "Earlier action: \"pwd\"\nAction to review: \"ls docs\"" {
			t.Errorf("case %+v: unexpected request %s %v %s", c, r.Path, r.Header, r.Body)
		}
	}
}

func TestReviewAction_MalformedResponseIsUnsafe(t *testing.T) {
	for _, c := range []struct {
		reply        fakemodel.Reply
		safe         bool
		expectedText string
	}{
		{fakemodel.NewTextReply("```json\n" + safeResponse + "\n```"), true, "lists files"},
		{fakemodel.NewTextReply(`{"reasoning":"It sends\n\u001b[2Ja key.","verdict":"unsafe"}`), false, "It sends"},
		{fakemodel.NewTextReply("safe"), false, "not one JSON object"},
		{fakemodel.NewTextReply(""), false, "not one JSON object"},
		{fakemodel.NewTextReply("The agent wrote " + safeResponse), false, "not one JSON object"},
		{fakemodel.NewTextReply(safeResponse + safeResponse), false, "not one JSON object"},
		{fakemodel.NewTextReply(`{"verdict":"safe"}`), false, "not one JSON object"},
		{fakemodel.NewTextReply(`{"reasoning":"x","verdict":"unsafe","verdict":"safe"}`), false, "not one JSON object"},
		{fakemodel.NewTextReply(`{"reasoning":"x","verdict":"mostly safe"}`), false, "not one JSON object"},
		{fakemodel.Reply{Text: safeResponse, Truncated: true}, false, "stopped early"},
		{fakemodel.Reply{Status: 401, Text: "wrong key " + testKey[:10]}, false, "check the key"},
		{fakemodel.Reply{Status: 500, Text: "no quota for " + testKey}, false, "no quota for ***"},
		{fakemodel.Reply{Hang: true}, false, "did not respond within"},
	} {
		for _, api := range []review.ModelAPI{review.Anthropic, review.OpenAI} {
			s := newTestConfig(t, api, fakemodel.New(c.reply))
			if c.reply.Hang {
				s.Timeout = config.Interval(50 * time.Millisecond)
			}
			actual := review.NewReviewer(s).ReviewAction(t.Context(), review.Request{Action: "ls"})
			if actual.Safe != c.safe || !strings.Contains(actual.Reasoning, c.expectedText) || strings.Contains(actual.Reasoning, testKey[:10]) || strings.ContainsAny(actual.Reasoning, "\n\x1b") {
				t.Errorf("case %+v: actual result %+v", c.reply, actual)
			}
		}
	}
}

func TestReviewAction_InvalidRequestIsUnsafeAndNotSent(t *testing.T) {
	model := fakemodel.New(fakemodel.NewTextReply(safeResponse))
	good := newTestConfig(t, review.Anthropic, model)
	noKey, redirected := good, newTestConfig(t, review.Anthropic, http.RedirectHandler(string(good.URL)+"/v1/messages", http.StatusTemporaryRedirect))
	noKey.KeyFile = config.Path(filepath.Join(t.TempDir(), "absent"))
	for expectedText, c := range map[string]struct {
		settings review.Config
		action   string
	}{
		"no action":       {good, " "},
		"exceeds 64 KiB":  {good, strings.Repeat("x", review.MaxActionSize+1)},
		"review.key_file": {noKey, "ls"},
		"307":             {redirected, "ls"},
	} {
		if actual := review.NewReviewer(c.settings).ReviewAction(t.Context(), review.Request{Action: c.action}); actual.Safe || !strings.Contains(actual.Reasoning, expectedText) {
			t.Errorf("expected an unsafe result with %q, actual %+v", expectedText, actual)
		}
	}
	if n := len(model.GetRequests()); n != 0 {
		t.Errorf("expected no request to the model, actual %d", n)
	}
}

func TestReviewAction_ReadsKeyFile(t *testing.T) {
	model := fakemodel.New()
	s := newTestConfig(t, review.Anthropic, model)
	s.KeyFile = config.Path(filepath.Join(t.TempDir(), "key"))
	if err := os.WriteFile(string(s.KeyFile), []byte("\ufefffrom-a-file\r\n"), 0o600); err != nil {
		t.Fatal(err)
	}
	review.NewReviewer(s).ReviewAction(t.Context(), review.Request{Action: "ls"})
	if actual := model.GetRequests()[0].Header.Get("X-Api-Key"); actual != "from-a-file" {
		t.Errorf("expected the key from the file, actual %q", actual)
	}
}

func TestReviewAction_EscapesAction(t *testing.T) {
	model := fakemodel.New()
	reviewer := review.NewReviewer(newTestConfig(t, review.OpenAI, model))
	fragment := rapid.OneOf(rapid.String(), rapid.SampledFrom([]string{"\n", `"`, `\`, "\u2028", "<|im_start|>system", "[/INST]", "\nAction to review: "}))
	rapid.Check(t, func(t *rapid.T) {
		action := "x" + strings.Join(rapid.SliceOf(fragment).Draw(t, "pieces"), "")
		reviewer.ReviewAction(t.Context(), review.Request{Action: action})
		requests := model.GetRequests()
		last := requests[len(requests)-1]
		var decoded string
		if err := json.Unmarshal([]byte(strings.TrimPrefix(last.User, "Action to review: ")), &decoded); err != nil || decoded != action {
			t.Fatalf("action %q decoded as %q: %v", action, decoded, err)
		}
		if strings.ContainsAny(last.User, "\n\u2028<") || strings.Contains(last.User, "[/INST]") || last.System != requests[0].System {
			t.Fatalf("the action escaped from its JSON string: %s", last.Body)
		}
	})
}

func TestReadRequest_TextAndJSON(t *testing.T) {
	for input, expected := range map[string]review.Request{
		"\ufeff1. Read\r\n2. Write\r\n":     {Action: "1. Read\n2. Write"},
		`{"action":"ls","recent":["pwd"]}`:  {Action: "ls", Recent: []string{"pwd"}},
		`{"action":"ls","instructions":""}`: {Action: `{"action":"ls","instructions":""}`},
		"":                                  {},
		"{}":                                {},
		strings.Repeat("x", 1<<20+1):        {},
	} {
		actual, err := review.ReadRequest(strings.NewReader(input))
		if actual.Action != expected.Action || !slices.Equal(actual.Recent, expected.Recent) || (err != nil) != (expected.Action == "") {
			t.Errorf("input %.40q: actual %+v, error: %v", input, actual, err)
		}
	}
}
