package archive

import (
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"net/http"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"time"
	"unicode"

	"offing/internal/lib/breaker"
	"offing/internal/lib/flight"
	"offing/internal/lib/httpx"
	"offing/internal/lib/sanitize"
	"offing/registry/policy"
	"offing/registry/upstream"
	"offing/storage/replicated"
)

// Platform archives the indexes of one platform, such as arm64_tahoe.
type Platform struct {
	*sharedState
	name           string
	state          atomic.Pointer[archiveState]
	polls, reloads flight.Group
	blobWrites     flight.Map[Checksum, struct{}]

	// lastPollAt is the start time of the last completed poll, or nil. health has its result. Both are written under pollMu.
	lastPollAt atomic.Pointer[time.Time]
	health     breaker.Breaker
	pollMu     sync.Mutex

	// mu serialises changes to the store, to state and to the fields below.
	mu                  sync.Mutex
	histories           replicated.Set[struct{}]
	confirmationKeys    []string
	dirty, needsRebuild bool
	// served holds the snapshots that were selected for some ring at the last poll.
	served map[Snapshot]bool
	// etag and lastModified are upstream's cache validators for the index whose checksum is validatedSum.
	etag, lastModified string
	validatedSum       Checksum
}

func newPlatform(shared *sharedState, name string) *Platform {
	p := &Platform{sharedState: shared, name: name}
	p.state.Store(&archiveState{})
	p.histories.Bucket, p.histories.Prefix, p.histories.IsMember = shared.opts.Store.Immutable, p.formatKey(), isHistoryKey
	return p
}

// FormatIndexPath returns the path of a platform's signed index, relative to the API root.
func FormatIndexPath(platform string) string { return IndexPathPrefix + platform + IndexPathSuffix }

// IndexPathPrefix and IndexPathSuffix surround the platform name in the path of an index.
const IndexPathPrefix, IndexPathSuffix = "internal/packages.", ".jws.json"

// invalidIndexError marks an upstream index that failed validation and must not be archived.
type invalidIndexError struct{ error }

func (p *Platform) setState(next *archiveState) {
	if old := p.state.Swap(next); old.history != next.history || !old.confirmedAt.Equal(next.confirmedAt) {
		p.revision.Add(1)
	}
}

// isPollDue reports whether the last poll started at least maxAge before or after the current time.
func (p *Platform) isPollDue(maxAge time.Duration) bool {
	last := p.lastPollAt.Load()
	return last == nil || p.getTime().Sub(*last).Abs() >= maxAge
}

// startPoll returns the running poll, or starts one. A poll is independent of any request's context.
func (p *Platform) startPoll() *flight.Job {
	return p.runExclusive(&p.polls, func() {
		startedAt := p.getTime()
		err := p.pollUpstream(p.ctx, startedAt)
		if p.ctx.Err() != nil {
			return
		}
		if invalid, ok := errors.AsType[invalidIndexError](err); ok {
			// Remove times and offsets from the key, so that each kind of error raises one alert per day.
			kind := strings.Join(strings.FieldsFunc(invalid.Error(), unicode.IsDigit), "")
			p.raiseAlert(fmt.Sprintf("brew/rejected/%s/%s/%x", p.name, startedAt.Format(time.DateOnly), sha256.Sum256([]byte(kind))), "",
				fmt.Sprintf("Homebrew's index for %s was not archived: %v. No new version is released until a valid index arrives; check brew.api and brew.key.", p.name, invalid))
		}
		p.pollMu.Lock()
		defer p.pollMu.Unlock()
		if err == nil {
			p.health.RecordSuccess()
		} else if p.health.RecordError(err) {
			p.opts.Log.Warn("cannot archive Homebrew's index; the served index is unchanged", "platform", p.name, "error", err)
		}
		p.lastPollAt.Store(&startedAt)
	})
}

// recordPollTimeout marks a healthy platform as failing if its last completed poll is still older than maxAge.
func (p *Platform) recordPollTimeout(maxAge time.Duration) {
	p.pollMu.Lock()
	defer p.pollMu.Unlock()
	if p.lastPollAt.Load() != nil && !p.health.IsFailing() && p.isPollDue(maxAge) {
		p.health.RecordError(httpx.ErrIdleTimeout)
	}
}

// startReload returns the running reload from the store, or starts one.
func (p *Platform) startReload() *flight.Job {
	return p.runExclusive(&p.reloads, func() { _ = p.loadFromStore(p.ctx) }) // The next poll reports a failure.
}

// runExclusive joins the running job of group, or starts one that calls work with p.mu held.
func (p *Platform) runExclusive(group *flight.Group, work func()) *flight.Job {
	return group.JoinOrStart(func() error {
		p.mu.Lock()
		defer p.mu.Unlock()
		if p.ctx.Err() == nil {
			work()
		}
		return nil
	})
}

func (p *Platform) pollUpstream(ctx context.Context, startedAt time.Time) error {
	loadErr := p.loadFromStore(ctx)
	if loadErr != nil && p.state.Load().history == nil {
		return loadErr // Without the stored history, this poll would be treated as a cold start.
	}
	if p.needsRebuild {
		p.rebuildHistory(ctx)
	}
	header, s := http.Header{}, p.state.Load()
	if s.history != nil && p.validatedSum == s.history.Head.Sum && s.hasSnapshot(p.validatedSum) {
		if p.etag != "" {
			header.Set("If-None-Match", p.etag)
		} else if p.lastModified != "" {
			header.Set("If-Modified-Since", p.lastModified)
		}
	}
	conditional := len(header) > 0
	header.Set("Accept-Encoding", "gzip")
	resp, err := p.opts.API.Get(ctx, p.opts.API.BuildURL(FormatIndexPath(p.name)), header)
	if err != nil {
		return err
	}
	defer resp.Body.Close()
	var storeErr error
	if resp.StatusCode == http.StatusOK {
		body, err := DecodeBody(resp)
		if err != nil {
			return err
		}
		file, err := p.copyToTempFile(body)
		if err != nil {
			return err
		}
		defer file.Close()
		history, err := p.validateIndex(file)
		if err != nil {
			return invalidIndexError{err}
		}
		storeErr = p.archiveIndex(ctx, file, history)
		p.etag, p.lastModified, p.validatedSum = resp.Header.Get("Etag"), resp.Header.Get("Last-Modified"), file.sum
	} else if !conditional {
		return errors.New("upstream returned 304 for an unconditional request")
	}
	confirmedAt, _ := upstream.GetResponseTimeBounds(resp, startedAt)
	storeErr = errors.Join(storeErr, p.saveToStore(ctx), p.recordConfirmation(ctx, confirmedAt))
	p.pruneSnapshots(ctx)
	return errors.Join(loadErr, storeErr)
}

func (s *archiveState) hasSnapshot(sum Checksum) bool {
	return slices.ContainsFunc(s.snapshots, func(snapshot Snapshot) bool { return snapshot.plainSum == sum })
}

// validateIndex verifies an upstream index and returns its history, or nil if it is already the head.
func (p *Platform) validateIndex(file *tempFile) (*bottleHistory, error) {
	current := p.state.Load().history
	if current != nil && current.Head.Sum == file.sum {
		return nil, nil
	}
	name, history, err := p.verifyAndParse(file)
	switch {
	case err != nil:
		return nil, err
	case name != p.name:
		return nil, fmt.Errorf("the index is for another platform, %s", name)
	case FromUnixSeconds(history.Head.GeneratedAt).After(p.getTime().Add(maxClockSkew)): // Every valid index would then look like a rollback.
		return nil, fmt.Errorf("the index is dated %s, which is in the future by the local clock", policy.FormatTime(FromUnixSeconds(history.Head.GeneratedAt)))
	case current != nil && history.Head.GeneratedAt < current.Head.GeneratedAt:
		return nil, fmt.Errorf("the index is dated %s, which is older than the archived index of %s",
			policy.FormatTime(FromUnixSeconds(history.Head.GeneratedAt)), policy.FormatTime(FromUnixSeconds(current.Head.GeneratedAt)))
	case current != nil:
		history.Head.SeenAt = getLaterTime(history.Head.SeenAt, current.Head.SeenAt.Add(1))
	}
	return history, nil
}

// archiveIndex merges the history of a verified index and stores the index. history is nil if the index is already the
// head. Withdrawals take effect even if the store is unavailable.
func (p *Platform) archiveIndex(ctx context.Context, file *tempFile, history *bottleHistory) error {
	next := *p.state.Load()
	var generatedAt int64
	if history == nil {
		generatedAt = next.history.Head.GeneratedAt
	} else {
		before := next.history
		generatedAt = history.Head.GeneratedAt
		next.history, p.dirty = mergeHistories(before, history, min(next.getRetentionCutoff(), generatedAt)), true
		next.setSnapshots(next.snapshots)
		p.setState(&next)
		p.alertWithdrawnCasks(before, next.history)
	}
	if err := p.saveToStore(ctx); err != nil || next.hasSnapshot(file.sum) {
		return err
	}
	compressed, err := p.compressTempFile(file)
	if err != nil {
		return err
	}
	defer compressed.Close()
	s := Snapshot{generatedAt, file.sum, compressed.sum}
	if err := p.opts.Store.Immutable.Put(ctx, p.FormatSnapshotKey(s), compressed.newReader()); err != nil {
		return err
	}
	updated := next
	updated.setSnapshots(append(slices.Clone(next.snapshots), s))
	p.setState(&updated)
	return nil
}

func (p *Platform) raiseAlert(key, version, text string) {
	p.opts.RaiseAlert(key, sanitize.ReplaceUnprintable(text), version)
}

func (p *Platform) alertWithdrawnCasks(before, after *bottleHistory) {
	if before == nil || before.Head == after.Head {
		return
	}
	for name, c := range before.findWithdrawnCasks(after, p.getTime().Add(-p.GetMaxMinAge()).Unix()) {
		p.raiseAlert("brew/cask/"+name+"@"+c.Version, c.Version,
			fmt.Sprintf("Homebrew withdrew the cask %s %s during its quarantine. Casks cannot be denied individually: to skip the indexes that list it, set brew.pin = %q until the index of %s reaches the minimum age.",
				name, c.Version, policy.FormatTime(FromUnixSeconds(c.FirstListedAt-1)), policy.FormatTime(FromUnixSeconds(after.Head.GeneratedAt))))
	}
}

// rebuildHistory merges every archived index into the history again.
func (p *Platform) rebuildHistory(ctx context.Context) {
	next := *p.state.Load()
	for _, s := range next.snapshots {
		body, err := p.openSnapshot(ctx, s, false)
		if err != nil {
			continue
		}
		file, err := p.copyToTempFile(body)
		body.Close()
		if err != nil {
			continue
		}
		if _, history, err := p.verifyAndParse(file); err == nil {
			next.history, p.dirty = mergeHistories(next.history, history, 0), true
		}
		file.Close()
	}
	p.needsRebuild = false
	p.setState(&next)
}

// isAbsentUpstream reports whether upstream has no index for the platform.
func (p *Platform) isAbsentUpstream() bool {
	return upstream.IsNotFound(p.health.Err())
}
