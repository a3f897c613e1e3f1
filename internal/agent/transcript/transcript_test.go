package transcript_test

import (
	"bytes"
	"compress/gzip"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"testing/iotest"
	"time"

	"offing/internal/agent/transcript"
	"offing/internal/api"
)

const runID = "run-test"

type fixture struct {
	*transcript.Writer
	t     *testing.T
	store transcript.Store
	cause error
}

func assertNoError(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func newFixture(t *testing.T, maxTokens int64) *fixture {
	f := &fixture{t: t, store: transcript.Store{Dir: filepath.Join(t.TempDir(), "runs")}}
	var err error
	f.Writer, err = f.store.CreateRun(api.Run{ID: runID}, transcript.Options{MaxSize: 8 << 20, MaxTokens: maxTokens, Terminate: func(cause error) { f.cause = cause }})
	assertNoError(t, err)
	return f
}

// sendRequest passes one exchange through the recorder, and checks that both bodies arrive unchanged.
func (f *fixture) sendRequest(path, request, response string, header ...string) {
	f.t.Helper()
	r := httptest.NewRequest(http.MethodPost, path, strings.NewReader(request))
	if len(header) > 0 {
		r.Header.Set(header[0], header[1])
	}
	resp, err := f.RecordExchange(r, func(r *http.Request) (*http.Response, error) {
		if body, _ := io.ReadAll(r.Body); string(body) != request {
			f.t.Errorf("the model received %q", body)
		}
		resp := &http.Response{StatusCode: http.StatusOK, Header: http.Header{}, Body: io.NopCloser(iotest.OneByteReader(strings.NewReader(response)))}
		if strings.HasPrefix(response, "data:") {
			resp.Header.Set("Content-Type", "text/event-stream; charset=utf-8")
		}
		return resp, nil
	})
	assertNoError(f.t, err)
	if body, _ := io.ReadAll(resp.Body); string(body) != response {
		f.t.Errorf("the agent received %q", body)
	}
	assertNoError(f.t, resp.Body.Close())
}

// listEntries formats each entry except the usage as "thread kind subject: text".
func (f *fixture) listEntries() (lines []string) {
	timeline, err := f.store.GetTimeline(runID)
	assertNoError(f.t, err)
	for _, e := range timeline.Entries {
		if e.Kind != api.EntryUsage {
			lines = append(lines, fmt.Sprintf("%d %s %s: %s", e.Thread, e.Kind, e.Subject, e.Text))
		}
	}
	return lines
}

func (f *fixture) assertEntries(expected ...string) {
	f.t.Helper()
	if actual := f.listEntries(); !slices.Equal(actual, expected) {
		f.t.Errorf("entries = %q\nexpected  %q", actual, expected)
	}
}

func formatStream(events ...string) string {
	return "data: " + strings.Join(events, "\r\n\r\ndata: ") + "\r\n\r\n"
}

func TestRecordExchange_EveryAPIYieldsTheSameEntries(t *testing.T) {
	const (
		anthropicTurn = `[{"type":"thinking","thinking":"plan"},{"type":"text","text":"hello"},{"type":"tool_use","id":"c1","name":"sh","input":{"command":"ls \"a\""}}]`
		arguments     = `"{\"command\":\"ls \\\"a\\\"\"}"`
		chatTurn      = `{"role":"assistant","reasoning_content":"plan","content":"hello","tool_calls":[{"id":"c1","type":"function","function":{"name":"sh","arguments":` + arguments + `}}]}`
		chatUsage     = `"usage":{"prompt_tokens":15,"completion_tokens":7,"prompt_tokens_details":{"cached_tokens":4}}`
		reasoningItem = `{"type":"reasoning","summary":[{"type":"summary_text","text":"plan"}],"encrypted_content":"x"}`
		messageItem   = `{"type":"message","role":"assistant","content":[{"type":"output_text","text":"hello"}]}`
		callItem      = `{"type":"function_call","id":"item1","call_id":"c1","name":"sh","arguments":` + arguments + `}`
		items         = reasoningItem + "," + messageItem + "," + callItem
		response      = `{"output":[` + items + `],"error":null,"usage":{"input_tokens":15,"output_tokens":7,"input_tokens_details":{"cached_tokens":4}}}`
	)
	for _, c := range []struct {
		path, opening, continuation string
		responses                   []string
	}{
		{"/v1/messages", `{"system":[{"type":"text","text":"rules"}],"messages":[{"role":"user","content":"task"}`,
			`,{"role":"assistant","content":` + anthropicTurn + `},{"role":"user","content":[{"type":"tool_result","tool_use_id":"c1","content":[{"type":"text","text":"output"}]}]}`,
			[]string{`{"content":` + anthropicTurn + `,"usage":{"input_tokens":10,"cache_creation_input_tokens":1,"cache_read_input_tokens":4,"output_tokens":7}}`, formatStream(
				`{"type":"message_start","message":{"usage":{"input_tokens":11,"cache_read_input_tokens":4,"output_tokens":1}}}`,
				`{"type":"content_block_start","index":0,"content_block":{"type":"thinking","thinking":""}}`,
				`{"type":"content_block_delta","index":0,"delta":{"type":"thinking_delta","thinking":"plan"}}`, `{"type":"ping"}`,
				`{"type":"content_block_start","index":1,"content_block":{"type":"text","text":"hel"}}`,
				`{"type":"content_block_delta","index":1,"delta":{"type":"text_delta","text":"lo"}}`,
				`{"type":"content_block_start","index":2,"content_block":{"type":"tool_use","id":"c1","name":"sh","input":{}}}`,
				`{"type":"content_block_delta","index":2,"delta":{"type":"input_json_delta","partial_json":`+arguments+`}}`,
				`{"type":"message_delta","delta":{"stop_reason":"tool_use"},"usage":{"output_tokens":7}}`)}},
		{"/chat/completions", `{"messages":[{"role":"system","content":"rules"},{"role":"user","content":"task"}`,
			"," + chatTurn + `,{"role":"tool","tool_call_id":"c1","content":"output"}`,
			[]string{`{"choices":[{"message":` + chatTurn + `}],` + chatUsage + `}`, formatStream(
				`{"choices":[{"delta":{"role":"assistant","reasoning_content":"plan"}}],"usage":null}`, `{"choices":[{"delta":{"content":"hel"}}]}`,
				`{"choices":[{"delta":{"content":"lo","tool_calls":[{"index":0,"id":"c1","function":{"name":"sh","arguments":""}}]}}]}`,
				`{"choices":[{"delta":{"tool_calls":[{"index":0,"function":{"arguments":`+arguments+`}}]}}]}`, `{"choices":[],`+chatUsage+`}`, "[DONE]")}},
		{"/responses", `{"instructions":"rules","input":[{"role":"user","content":[{"type":"input_text","text":"task"}]}`,
			"," + items + `,{"type":"function_call_output","call_id":"c1","output":"output"}`,
			[]string{response, formatStream(`{"type":"response.output_item.done","item":`+reasoningItem+`}`, `{"type":"response.output_text.delta","delta":"hello"}`,
				`{"type":"response.output_item.done","item":`+messageItem+`}`, `{"type":"response.output_item.done","item":`+callItem+`}`,
				`{"type":"response.completed","response":`+response+`}`)}},
	} {
		for i, response := range c.responses {
			t.Run(fmt.Sprint(c.path, i), func(t *testing.T) {
				f := newFixture(t, 0)
				f.sendRequest(c.path, c.opening+"]}", response)
				if actual := f.GetRun().Tokens; actual != (api.TokenUsage{Input: 15, CachedInput: 4, Output: 7}) {
					t.Errorf("tokens = %+v", actual)
				}
				f.sendRequest(c.path, c.opening+c.continuation+"]}", "{}")
				f.assertEntries("1 system : rules", "1 prompt : task", "1 thinking : plan", "1 text : hello", `1 tool sh: command: ls "a"`, "1 result sh: output")
			})
		}
	}
}

// Three conversations are interleaved, repeat short messages, and retry some requests.
func TestRecordExchange_StoresEachMessageOnce(t *testing.T) {
	for seed := range uint64(20) {
		f, random := newFixture(t, 0), rand.New(rand.NewPCG(seed, 0))
		var conversations [3][]string
		var expected []string
		for turn := range 30 {
			index, prompt, reply := random.IntN(3), []string{"yes", "no"}[random.IntN(2)], []string{"yes", "done"}[random.IntN(2)]
			if turn < 3 {
				index, prompt = turn, fmt.Sprint("task ", turn)
			}
			conversations[index] = append(conversations[index], fmt.Sprintf(`{"role":"user","content":%q}`, prompt))
			request := `{"messages":[` + strings.Join(conversations[index], ",") + "]}"
			if random.IntN(4) == 0 {
				f.sendRequest("/v1/messages", request, "{}")
			}
			message := fmt.Sprintf(`{"role":"assistant","content":[{"type":"text","text":%q}]}`, reply)
			f.sendRequest("/v1/messages", request, message)
			conversations[index] = append(conversations[index], message)
			expected = append(expected, fmt.Sprintf("%d prompt : %s", index+1, prompt), fmt.Sprintf("%d text : %s", index+1, reply))
		}
		f.assertEntries(expected...)
	}
}

func TestRecordExchange_UnusualRequestsAreRecorded(t *testing.T) {
	f := newFixture(t, 0)
	var compressed bytes.Buffer
	writer := gzip.NewWriter(&compressed)
	_, _ = io.WriteString(writer, `{"input":"compressed API_TOKEN=abc123"}`)
	assertNoError(t, writer.Close())
	f.sendRequest("/responses", compressed.String(), "{}", "Content-Encoding", "gzip")
	f.sendRequest("/responses", `{"input":"shown","input":"hidden"}`, "{}")
	f.sendRequest("/embeddings", `{"input":"not a conversation"}`, "{}")
	f.sendRequest("/responses", `{"input":"`+strings.Repeat("€", 1<<19)+`"}`, "{}")
	entries := f.listEntries()
	if len(entries) != 4 || entries[0] != "1 prompt : compressed API_TOKEN=[masked]" || !strings.Contains(entries[1], "hidden") || strings.Count(entries[2]+entries[3], "€") != 1<<19 {
		t.Errorf("entries = %.200q", entries)
	}
}

func TestRecordExchange_InterruptedStreamCountsTowardsLimit(t *testing.T) {
	f := newFixture(t, 1000)
	for i, expected := range []error{nil, transcript.ErrTokenLimit} {
		f.sendRequest("/responses", `{"input":"task"}`, formatStream(`{"type":"response.output_text.delta","delta":"`+strings.Repeat("word", 600)+`"}`)+`data: {"ty`)
		if !errors.Is(f.cause, expected) || !f.GetRun().Tokens.IsEstimated {
			t.Errorf("response %d: cause = %v, tokens = %+v", i, f.cause, f.GetRun().Tokens)
		}
	}
}

func TestStore_ListSearchAndRetention(t *testing.T) {
	f := newFixture(t, 0)
	f.AddEntries(api.Entry{Kind: api.EntryPrompt, Text: "Größe \"Quoted\" <a>\nnext"})
	finished, err := f.store.CreateRun(api.Run{ID: "run-finished", Command: "make test"}, transcript.Options{})
	assertNoError(t, errors.Join(err, finished.Close(3, nil), os.WriteFile(filepath.Join(f.store.Dir, "run-lost.jsonl"), []byte(`{"kind":"pro`), 0o600)))
	searchRuns := func(text string) (outcomes []string) {
		runs, err := f.store.ListRuns()
		assertNoError(t, err)
		matches, err := f.store.SearchRuns(t.Context(), runs, text)
		assertNoError(t, err)
		for _, match := range matches {
			outcomes = append(outcomes, match.FormatOutcome())
		}
		slices.Sort(outcomes)
		return outcomes
	}
	for text, expected := range map[string][]string{"": {"exit 3", "lost", "running"}, `größe "quoted" <A>`: {"running"}, "MAKE": {"exit 3"}, "kind": nil, "nnext": nil} {
		if actual := searchRuns(text); !slices.Equal(actual, expected) {
			t.Errorf("search for %q = %q, expected %q", text, actual, expected)
		}
	}
	if _, err := f.store.GetTimeline("../runs/" + runID); !errors.Is(err, transcript.ErrNotFound) {
		t.Errorf("a path as the ID returned %v", err)
	}
	assertNoError(t, f.store.DeleteExpiredRuns(time.Hour, 1<<20, time.Now().Add(2*time.Hour)))
	if actual := searchRuns(""); !slices.Equal(actual, []string{"running"}) {
		t.Errorf("after the retention period, the runs are %q", actual)
	}
}
