package transcript

import (
	"encoding/json/jsontext"
	"encoding/json/v2"
	"errors"
	"fmt"
	"os"
	"strings"
	"sync"
	"time"
	"unicode/utf8"

	"github.com/gofrs/flock"

	"offing/internal/api"
	"offing/internal/lib/sanitize"
)

const (
	// maxTextSize limits the text of one entry. Longer text continues in further entries.
	maxTextSize = 1 << 20
	// maxFieldSize limits the other strings of an entry.
	maxFieldSize = 4096
)

// Options limit one transcript.
type Options struct {
	// MaxSize is the limit on the file's size. MaxTokens is zero for no limit.
	MaxSize, MaxTokens int64
	// Terminate is called when a limit is reached or the file cannot be written.
	Terminate func(cause error)
}

// ErrTokenLimit is passed to Options.Terminate when the run has used Options.MaxTokens.
var ErrTokenLimit = errors.New("the token limit is reached")

// Writer records one run. It is safe for concurrent use.
type Writer struct {
	store Store
	opts  Options
	lock  *flock.Flock

	historyMu sync.Mutex
	history   *history

	mu         sync.Mutex
	file       *os.File
	size       int64
	run        api.Run
	isModified bool
}

// CreateRun creates the files of run, which counts as live until the Writer is closed or this process ends.
func (s Store) CreateRun(run api.Run, opts Options) (*Writer, error) {
	if err := os.MkdirAll(s.Dir, 0o700); err != nil {
		return nil, err
	}
	file, err := os.OpenFile(s.getPath(run.ID, transcriptSuffix), os.O_WRONLY|os.O_CREATE|os.O_EXCL|os.O_APPEND, 0o600)
	if err != nil {
		return nil, err
	}
	run.State, run.Started, run.Command = api.RunRunning, time.Now().UTC(), sanitize.SanitizeText(run.Command, maxFieldSize)
	w := &Writer{store: s, opts: opts, lock: flock.New(file.Name()), history: newHistory(), file: file, run: run, isModified: true}
	if err := errors.Join(w.lock.Lock(), w.SaveSummary()); err != nil {
		return nil, errors.Join(err, w.lock.Close(), file.Close())
	}
	return w, nil
}

// AddEntries masks the secrets in entries and appends them to the transcript.
func (w *Writer) AddEntries(entries ...api.Entry) {
	var lines []byte
	for _, entry := range entries {
		entry.Time = entry.Time.UTC()
		entry.Subject, entry.CallID = sanitize.SanitizeText(entry.Subject, maxFieldSize), sanitize.TruncateText(entry.CallID, maxFieldSize)
		for text, isFirst := strings.ToValidUTF8(sanitize.MaskSecrets(entry.Text), "\uFFFD"), true; isFirst || text != ""; isFirst = false {
			end := min(len(text), maxTextSize)
			for end < len(text) && !utf8.RuneStart(text[end]) {
				end--
			}
			entry.Text, text = text[:end], text[end:]
			line, _ := json.Marshal(&entry, jsontext.AllowInvalidUTF8(true)) // Only a year above 9999 fails.
			lines = append(append(lines, line...), '\n')
		}
	}
	w.mu.Lock()
	defer w.mu.Unlock()
	for _, entry := range entries {
		tokens := &w.run.Tokens
		tokens.Input, tokens.CachedInput, tokens.Output = tokens.Input+entry.Usage.Input, tokens.CachedInput+entry.Usage.CachedInput, tokens.Output+entry.Usage.Output
		tokens.IsEstimated = tokens.IsEstimated || entry.Usage.IsEstimated
		if entry.IsDenial() {
			w.run.Denials++
		}
	}
	w.isModified = true
	if w.size += int64(len(lines)); w.size > w.opts.MaxSize {
		w.opts.Terminate(errors.New("its transcript reached a quarter of run.transcripts.max_size"))
	} else if _, err := w.file.Write(lines); err != nil {
		w.opts.Terminate(fmt.Errorf("its transcript could not be written: %w", err))
	} else if w.opts.MaxTokens > 0 && w.run.Tokens.GetTotal() >= w.opts.MaxTokens {
		w.opts.Terminate(ErrTokenLimit)
	}
}

// GetRun returns the current summary, after any exchange that is being parsed has been added to it.
func (w *Writer) GetRun() api.Run {
	w.historyMu.Lock()
	defer w.historyMu.Unlock()
	w.mu.Lock()
	defer w.mu.Unlock()
	run := w.run
	run.Updated = time.Now().UTC()
	return run
}

// SaveSummary writes the summary that listings show, if it has changed.
func (w *Writer) SaveSummary() error {
	w.mu.Lock()
	defer w.mu.Unlock()
	if !w.isModified {
		return nil
	}
	w.run.Updated, w.isModified = time.Now().UTC(), false
	data, err := json.Marshal(&w.run, jsontext.AllowInvalidUTF8(true))
	if err != nil {
		return err
	}
	// There is no fsync, because it would delay every start.
	temporaryPath := w.store.getPath(w.run.ID, temporarySuffix)
	if err := os.WriteFile(temporaryPath, data, 0o600); err != nil {
		return err
	}
	return os.Rename(temporaryPath, w.store.getPath(w.run.ID, summarySuffix))
}

// IsStopRequested reports whether Store.StopRun has been called for this run.
func (w *Writer) IsStopRequested() bool {
	_, err := os.Stat(w.store.getPath(w.run.ID, stopSuffix))
	return err == nil
}

// Close records the run's exit status, or runErr if that is not nil, and releases its lock.
func (w *Writer) Close(status int, runErr error) error {
	w.mu.Lock()
	if w.isModified = true; runErr != nil {
		w.run.State, w.run.Reason = api.RunTerminated, sanitize.SanitizeText(runErr.Error(), maxFieldSize)
	} else {
		w.run.State, w.run.ExitStatus = api.RunExited, &status
	}
	w.mu.Unlock()
	return errors.Join(w.SaveSummary(), w.file.Close(), w.lock.Close())
}
