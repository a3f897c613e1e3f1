// Package auditqueue stores the audit events of client commands on disk until the mirror has accepted them.
//
// Each pair of mirror URL and token has its own directory, so that an event is only sent under the identity that
// produced it:
//
//	$XDG_STATE_HOME/offing/spool/<key>/
//	  events.jsonl   new events, appended under add.lock
//	  sending.jsonl  the previous events.jsonl, owned by the holder of ship.lock
//	  courier.lock   held while a background sender runs
package auditqueue

import (
	"bytes"
	"context"
	"crypto/sha256"
	"encoding/hex"
	"encoding/json/jsontext"
	"encoding/json/v2"
	"errors"
	"fmt"
	"io/fs"
	"net/http"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/adrg/xdg"
	"github.com/google/renameio/v2/maybe"

	"offing/internal/api"
	"offing/internal/lib/sanitize"
)

const (
	eventsFile  = "events.jsonl"
	sendingFile = "sending.jsonl"
	addLock     = "add.lock"
	flushLock   = "ship.lock"
	senderLock  = "courier.lock"

	// defaultMaxFileSize limits each of the two event files. A full queue keeps its oldest events, so that a flood of
	// calls cannot evict earlier ones.
	defaultMaxFileSize = 32 << 20
	maxBufferedEvents  = 1000
	maxTextLength      = 4 << 10
	batchSize          = 100
	// addLockTimeout limits the wait for addLock, which other processes hold for microseconds.
	addLockTimeout = time.Second
)

// Queue holds the unsent events for one mirror and token. It is safe for concurrent use by goroutines and by processes.
type Queue struct {
	client      *api.Client
	dir         string
	maxFileSize int64

	mu sync.Mutex
	// buffered holds the events that could not be written to disk.
	buffered []api.Event
}

// NewQueue returns the current user's queue for the server and token of client. It does no I/O.
func NewQueue(client *api.Client) *Queue {
	return NewQueueAt(filepath.Join(xdg.StateHome, "offing", "spool"), client)
}

// NewQueueAt is NewQueue with root as the parent of all queue directories.
func NewQueueAt(root string, client *api.Client) *Queue {
	key := sha256.Sum256([]byte(strings.TrimRight(client.Server, "/") + "\n" + client.Token))
	return &Queue{client: client, dir: filepath.Join(root, hex.EncodeToString(key[:8])), maxFileSize: defaultMaxFileSize}
}

func (q *Queue) getPath(name string) string { return filepath.Join(q.dir, name) }

// AddEvent sanitises event, fills in a missing Time and Session, and appends it to the queue. If the disk is unwritable
// or the queue is full, it keeps the event in memory until this Queue's next flush.
func (q *Queue) AddEvent(event api.Event) {
	if event.Time.IsZero() {
		event.Time = time.Now().UTC()
	}
	if event.Session == "" {
		event.Session = q.client.Session
	}
	event.Subject, event.Reason = q.SanitizeText(event.Subject), q.SanitizeText(event.Reason)
	if q.appendToFile(event) != nil {
		q.bufferEvents(event)
	}
}

// SanitizeText masks secrets and the client's token in text, and truncates it to about maxTextLength bytes.
func (q *Queue) SanitizeText(text string) string {
	// Mask a longer prefix than the one that is kept, so that a secret which spans the truncation point is recognised.
	truncated := len(text) > 4*maxTextLength
	text = text[:min(len(text), 4*maxTextLength)]
	if q.client.Token != "" {
		text = strings.ReplaceAll(text, q.client.Token, sanitize.Masked)
	}
	if text = sanitize.MaskSecrets(text); truncated || len(text) > maxTextLength {
		text = text[:min(len(text), maxTextLength)] + "…"
	}
	return strings.ToValidUTF8(text, "\uFFFD")
}

func (q *Queue) bufferEvents(events ...api.Event) {
	q.mu.Lock()
	defer q.mu.Unlock()
	q.buffered = append(q.buffered, events[:min(len(events), maxBufferedEvents-len(q.buffered))]...)
}

// encodeEvents puts a newline before each event, so that a partial write cannot corrupt the next event.
func encodeEvents(events ...api.Event) (lines []byte, err error) {
	for _, event := range events {
		line, err := json.Marshal(event, jsontext.AllowInvalidUTF8(true))
		if err != nil {
			return nil, err
		}
		lines = append(append(lines, '\n'), line...)
	}
	return lines, nil
}

func (q *Queue) appendToFile(event api.Event) error {
	line, err := encodeEvents(event)
	if err != nil {
		return err
	}
	if err := os.MkdirAll(q.dir, 0o700); err != nil {
		return err
	}
	lock, err := q.acquireLock(context.Background(), addLock, addLockTimeout)
	if err != nil {
		return err
	}
	defer lock.Close()
	file, err := os.OpenFile(q.getPath(eventsFile), os.O_WRONLY|os.O_APPEND|os.O_CREATE, 0o600)
	if err != nil {
		return err
	}
	defer file.Close()
	if info, err := file.Stat(); err != nil || info.Size()+int64(len(line)) > q.maxFileSize {
		return errors.Join(err, errors.New("the audit queue is full"))
	}
	_, err = file.Write(line)
	return err
}

// FlushEvents sends the events that were added before the call, oldest first, and keeps those that the mirror did not
// accept. An event is sent twice only if the response is lost, or the process exits before it has updated the file.
func (q *Queue) FlushEvents(ctx context.Context) error {
	err := errors.Join(q.flushFiles(ctx), q.flushBuffer(ctx))
	if err != nil {
		return fmt.Errorf("send events to the audit log: %w", err)
	}
	return nil
}

func (q *Queue) flushBuffer(ctx context.Context) error {
	q.mu.Lock()
	buffered := q.buffered
	q.buffered = nil
	q.mu.Unlock()
	unsent, err := q.sendEvents(ctx, buffered)
	q.bufferEvents(unsent...)
	return err
}

// hasPendingFiles reports whether any events are on disk.
func (q *Queue) hasPendingFiles() bool {
	return slices.ContainsFunc([]string{eventsFile, sendingFile}, func(name string) bool {
		_, err := os.Stat(q.getPath(name))
		return err == nil
	})
}

func (q *Queue) flushFiles(ctx context.Context) error {
	if !q.hasPendingFiles() {
		return nil
	}
	lock, err := q.acquireLock(ctx, flushLock, time.Minute)
	if err != nil {
		return err
	}
	defer lock.Close()
	if err := q.sendFile(ctx); err != nil {
		return err
	}
	appendLock, err := q.acquireLock(ctx, addLock, addLockTimeout)
	if err != nil {
		return err
	}
	err = os.Rename(q.getPath(eventsFile), q.getPath(sendingFile))
	appendLock.Close()
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	return q.sendFile(ctx)
}

func (q *Queue) sendFile(ctx context.Context) error {
	name := q.getPath(sendingFile)
	data, err := os.ReadFile(name)
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	} else if err != nil {
		return err
	}
	// Decode one batch at a time, so that an attempt is cheap while the mirror is unavailable.
	for remainder := data; len(remainder) > 0; {
		start := len(data) - len(remainder)
		var batch []api.Event
		for len(remainder) > 0 && len(batch) < batchSize {
			var line []byte
			var event api.Event
			if line, remainder, _ = bytes.Cut(remainder, []byte("\n")); json.Unmarshal(line, &event) == nil {
				batch = append(batch, event)
			}
		}
		unsent, err := q.sendEvents(ctx, batch)
		if err == nil {
			continue
		}
		if start == 0 && len(unsent) == len(batch) {
			return err
		}
		lines, _ := encodeEvents(unsent...) // Events that were just decoded can be encoded.
		return errors.Join(err, maybe.WriteFile(name, slices.Concat(lines, []byte("\n"), remainder), 0o600))
	}
	return os.Remove(name)
}

// sendEvents sends events in batches, and returns those that remain unsent. It drops an event that the mirror rejects
// as malformed or too large, which would otherwise block the queue forever.
func (q *Queue) sendEvents(ctx context.Context, events []api.Event) ([]api.Event, error) {
	for size := batchSize; len(events) > 0; {
		n := min(size, len(events))
		err := q.client.RecordEvents(ctx, events[:n])
		apiErr, _ := errors.AsType[*api.Error](err)
		malformed := apiErr != nil && (apiErr.Status == http.StatusBadRequest || apiErr.Status == http.StatusRequestEntityTooLarge)
		switch {
		case malformed && n > 1:
			size = 1
		case malformed || err == nil:
			events = events[n:]
		default:
			return events, err
		}
	}
	return nil, nil
}
