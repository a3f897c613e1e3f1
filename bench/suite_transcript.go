package main

import (
	"cmp"
	"fmt"
	"io"
	"math/rand/v2"
	"net/http"
	"net/http/httptest"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"time"

	"offing/internal/agent/transcript"
	"offing/internal/api"
)

func newTranscriptSuite() suite {
	return suite{name: "transcript", title: "Transcripts", rows: []row{
		{"show", "`offing runs show` of 2,000 turns", func(b *benchmark) (result, error) {
			return measureRunsCommand(b, 1, 2000, 200*time.Millisecond, "turn 2000", "show", "run-0")
		}},
		{"search", "`offing runs --search` over 1,000 runs of 50 turns", func(b *benchmark) (result, error) {
			return measureRunsCommand(b, 1000, 50, time.Second, "run-999", "--search", "needle-999")
		}},
		{"first-byte", "Time that recording adds to the first byte of a response to a 500 KB request", measureRecordingDelay},
	}}
}

func generateWords(random *rand.Rand, size int) string {
	var text strings.Builder
	for text.Len() < size {
		text.WriteString(strconv.FormatUint(random.Uint64N(1<<30), 36) + []string{" ", " ", " ", "(\"", "\");\n", " "}[random.IntN(6)])
	}
	return text.String()
}

// writeTranscript creates a finished run whose turns each have 2.5 KB of text.
func writeTranscript(store transcript.Store, number, turnCount int) error {
	var failure error
	writer, err := store.CreateRun(api.Run{ID: fmt.Sprint("run-", number)}, transcript.Options{MaxSize: 1 << 30, Terminate: func(cause error) { failure = cause }})
	if err != nil {
		return err
	}
	random := rand.New(rand.NewPCG(uint64(number), 0))
	for turn := 1; turn <= turnCount; turn++ {
		entries := []api.Entry{
			{Kind: api.EntryToolResult, CallID: strconv.Itoa(turn - 1), Text: generateWords(random, 2000)}, {Kind: api.EntryThinking, Text: generateWords(random, 400)},
			{Kind: api.EntryToolCall, CallID: strconv.Itoa(turn), Subject: "Bash", Text: generateWords(random, 100)}, {Kind: api.EntryUsage},
		}
		for i := range entries {
			entries[i].Time, entries[i].Turn, entries[i].Thread = time.Now(), turn, 1
		}
		writer.AddEntries(append(entries, api.Entry{Time: time.Now(), Kind: api.EntryHook, Verdict: "pass", Subject: "make"})...)
	}
	writer.AddEntries(api.Entry{Time: time.Now(), Kind: api.EntryText, Text: fmt.Sprint("needle-", number)})
	return cmp.Or(writer.Close(0, nil), failure)
}

func measureRunsCommand(b *benchmark, runCount, turnCount int, limit time.Duration, expected string, args ...string) (result, error) {
	o, dir, err := b.createWorkspace()
	for number := 0; number < runCount && err == nil; number++ {
		err = writeTranscript(transcript.Store{Dir: filepath.Join(dir, "offing", "transcripts")}, number, turnCount)
	}
	if err != nil {
		return result{}, err
	}
	return measureCommand(o, 3*b.rounds, limit, func() (timing, error) {
		cmd := b.newUserCommand(o, append([]string{"runs"}, args...)...)
		cmd.Env = append(cmd.Env, "XDG_STATE_HOME="+dir)
		return timeProcess(cmd, 0, expected)
	})
}

// measureRecordingDelay compares, in one sandbox, a route's recorded path with one that it only forwards.
func measureRecordingDelay(b *benchmark) (result, error) {
	o, dir, err := b.createWorkspace()
	if err != nil {
		return result{}, err
	}
	model := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		_, _ = io.Copy(io.Discard, r.Body)
		w.Write([]byte(`{"content":[{"type":"text","text":"Done."}]}`))
	}))
	defer model.Close()
	message := fmt.Sprintf(`{"role":"user","content":%q}`, generateWords(rand.New(rand.NewPCG(1, 0)), 2500))
	if err := writeFile(filepath.Join(dir, "request"), []byte(`{"messages":[`+strings.Repeat(message+",", 199)+message+"]}")); err != nil {
		return result{}, err
	}
	cmd := b.newSandboxCommand(o, dir, "--route", "anthropic="+model.URL, "--", "sh", "-ec", fmt.Sprintf(`for i in $(seq %d); do for path in messages messages/count_tokens; do
		curl -sfo /dev/null -w '%%{time_starttransfer} ' -H Expect: --data-binary @request $ANTHROPIC_BASE_URL/v1/$path; done; done`, 20*b.rounds))
	cmd.Env = append(cmd.Env, "ANTHROPIC_API_KEY=key-of-the-benchmark")
	output, err := cmd.Output()
	var delays []time.Duration
	for pair := range slices.Chunk(strings.Fields(string(output)), 2) {
		recorded, recordedErr := time.ParseDuration(pair[0] + "s")
		forwarded, forwardedErr := time.ParseDuration(pair[len(pair)-1] + "s")
		delays, err = append(delays, recorded-forwarded), cmp.Or(err, recordedErr, forwardedErr)
	}
	if err != nil || len(delays) == 0 {
		return result{}, fmt.Errorf("time the requests: %w", err)
	}
	slices.Sort(delays)
	return newDurationResult(delays[len(delays)/2], 2*time.Millisecond), nil
}
