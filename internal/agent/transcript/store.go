// Package transcript records the conversations and the activity of each run, outside the sandbox, and reads them back.
package transcript

import (
	"bytes"
	"context"
	"encoding/json/v2"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"github.com/adrg/xdg"
	"github.com/gofrs/flock"

	"offing/internal/api"
)

// The files of a run are named by its ID and these suffixes. The transcript has one api.Entry per line, and is locked
// while the run is live. The summary is an api.Run.
const transcriptSuffix, summarySuffix, temporarySuffix, stopSuffix = ".jsonl", ".json", ".tmp", ".stop"

// ErrNotFound means that a Store has no run with the given ID.
var ErrNotFound = errors.New("there is no such run on this machine")

// Store is a directory of runs that only its owner can read.
type Store struct{ Dir string }

// GetUserStore returns the current user's Store, which every sandbox hides.
func GetUserStore() Store { return Store{filepath.Join(xdg.StateHome, "offing", "transcripts")} }

func (s Store) getPath(id, suffix string) string { return filepath.Join(s.Dir, id+suffix) }

func (s Store) isLive(id string) bool {
	lock := flock.New(s.getPath(id, transcriptSuffix), flock.SetFlag(os.O_RDONLY))
	defer lock.Close()
	isAcquired, err := lock.TryRLock()
	return err == nil && !isAcquired
}

// GetRun returns the summary of the run id. If that is unreadable, as after a power failure, the run is lost.
func (s Store) GetRun(id string) (run api.Run, err error) {
	if !api.IsRunID(id) {
		return run, ErrNotFound
	}
	info, err := os.Stat(s.getPath(id, transcriptSuffix))
	if errors.Is(err, fs.ErrNotExist) {
		return run, ErrNotFound
	} else if err != nil {
		return run, err
	}
	readSummary := func() {
		if data, err := os.ReadFile(s.getPath(id, summarySuffix)); err != nil || json.Unmarshal(data, &run) != nil {
			run = api.Run{ID: id, State: api.RunRunning, Started: info.ModTime().UTC(), Updated: info.ModTime().UTC()}
		}
	}
	if readSummary(); run.State != api.RunRunning {
		return run, nil
	} else if s.isLive(id) {
		run.Updated = time.Now().UTC()
	} else if readSummary(); run.State == api.RunRunning { // The run may have ended after the first read.
		run.State = api.RunLost
	}
	return run, nil
}

// ListRuns returns the live runs, followed by the others, each newest first.
func (s Store) ListRuns() ([]api.Run, error) {
	files, err := os.ReadDir(s.Dir)
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return nil, err
	}
	var live, finished []api.Run
	for _, file := range files {
		id, isTranscript := strings.CutSuffix(file.Name(), transcriptSuffix)
		if !isTranscript {
			continue
		}
		switch run, err := s.GetRun(id); {
		case errors.Is(err, ErrNotFound):
		case err != nil:
			return nil, err
		case run.State == api.RunRunning:
			live = append(live, run)
		default:
			finished = append(finished, run)
		}
	}
	for _, runs := range [][]api.Run{live, finished} {
		slices.SortFunc(runs, func(a, b api.Run) int { return b.Started.Compare(a.Started) })
	}
	return append(live, finished...), nil
}

// GetTimeline returns the timeline of the run id, which may be live.
func (s Store) GetTimeline(id string) (*api.Timeline, error) {
	run, err := s.GetRun(id)
	if err != nil {
		return nil, err
	}
	data, err := os.ReadFile(s.getPath(id, transcriptSuffix))
	if err != nil {
		return nil, err
	}
	entries, isIncomplete := make([]api.Entry, 0, bytes.Count(data, []byte{'\n'})+1), false
	for line := range bytes.Lines(data) {
		if entries = append(entries, api.Entry{}); json.Unmarshal(line, &entries[len(entries)-1]) != nil {
			entries, isIncomplete = entries[:len(entries)-1], true
		}
	}
	timeline := api.BuildTimeline(run, entries)
	timeline.IsIncomplete = isIncomplete
	return timeline, nil
}

// StopRun asks the process of the live run id to terminate it, and waits until that has happened.
func (s Store) StopRun(ctx context.Context, id string) error {
	run, err := s.GetRun(id)
	if err != nil {
		return err
	} else if run.State != api.RunRunning {
		return fmt.Errorf("%s has already ended (%s)", id, run.FormatOutcome())
	}
	if err := os.WriteFile(s.getPath(id, stopSuffix), nil, 0o600); err != nil {
		return err
	}
	for s.isLive(id) {
		select {
		case <-time.After(20 * time.Millisecond):
		case <-ctx.Done():
			return fmt.Errorf("%s has not ended yet; if its offing process is suspended, resume it", id)
		}
	}
	return nil
}

// DeleteExpiredRuns deletes the finished runs that ended before now minus maxAge, and then the oldest ones until all
// transcripts together have at most maxSize bytes. It does nothing if it has completed within the last minute.
func (s Store) DeleteExpiredRuns(maxAge time.Duration, maxSize int64, now time.Time) error {
	markerPath := filepath.Join(s.Dir, "pruned")
	if info, err := os.Stat(markerPath); err == nil && now.Sub(info.ModTime()).Abs() < min(time.Minute, maxAge) {
		return nil
	}
	paths, err := os.ReadDir(s.Dir)
	var files []fs.FileInfo
	for _, path := range paths {
		if info, err := path.Info(); err == nil && strings.HasSuffix(info.Name(), transcriptSuffix) {
			files = append(files, info)
		}
	}
	slices.SortFunc(files, func(a, b fs.FileInfo) int { return b.ModTime().Compare(a.ModTime()) })
	var totalSize int64
	for _, file := range files {
		id := strings.TrimSuffix(file.Name(), transcriptSuffix)
		if totalSize += file.Size(); totalSize <= maxSize && now.Sub(file.ModTime()) <= maxAge || s.isLive(id) {
			continue
		}
		for _, suffix := range []string{summarySuffix, temporarySuffix, stopSuffix, transcriptSuffix} {
			err = errors.Join(err, os.RemoveAll(s.getPath(id, suffix)))
		}
	}
	return errors.Join(err, os.WriteFile(markerPath, []byte{'\n'}, 0o600))
}
