package gomod

// A module's author chooses its commit time, so a version is dated by its record number in the checksum database, which
// is an append-only log. The index feed lists versions with the time at which the proxy first cached them. Looking up a
// few of those gives an anchor: a record number that existed at a known time. A version with a lower number is at least
// that old.

import (
	"bytes"
	"cmp"
	"compress/gzip"
	"context"
	"crypto/sha256"
	"encoding/json/jsontext"
	"encoding/json/v2"
	"errors"
	"fmt"
	"io"
	"math"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/mod/module"
	"golang.org/x/sync/errgroup"

	"offing/internal/ecosystem"
	"offing/internal/lib/clock"
	"offing/internal/lib/flight"
	"offing/registry"
	"offing/registry/upstream"
	"offing/storage"
)

const (
	feedPath = "index"
	// An anchor samples sampleCount different modules among feedPageSize entries. A lookup creates a record if none
	// exists, so one sample could have a number that is much newer than its entry.
	sampleCount  = 8
	feedPageSize = 64
	// The search for an anchor bisects hourCount hours from firstHour, which is 2019-01-01 in hours since the Unix epoch.
	// Every search visits the same hours, so that they share their anchors.
	firstHour, hourCount = 429_528, 1 << 19
	// Beyond the longest minimum age, a publish time may be late by 1/precisionDivisor of the excess.
	precisionDivisor = 8
	// feedTimeout limits the creation of one anchor. After a failure, the feed is not contacted for feedRetryInterval.
	feedTimeout       = 30 * time.Second
	feedRetryInterval = 2 * time.Second

	feedFailure  = "module_feed_failed"
	anchorPrefix = "go/anchors/"
)

var anchorFormat = storage.ObjectFormat{
	Kind: "anchor", Pattern: anchorPrefix + "*/*", Verify: storage.VerifyGzip, IsRebuildable: true,
	RecoveryHint: "it is derived again from the module index feed",
}

// anchor states that the log had the record with the number Record at Time. It is part of the stored format.
type anchor struct {
	Time time.Time `json:"time"`
	// Record is -1 if the database had not logged the sampled entries.
	Record int64 `json:"record"`
	// retryAt is set, instead of the other fields, if the feed has no entry yet.
	retryAt time.Time
}

// timeline dates the records of a checksum database. It does no work until a version needs a date. It is safe for
// concurrent use.
type timeline struct {
	deps      ecosystem.BackendDeps
	feed      *upstream.Server
	checksums *checksumDB
	keyPrefix string

	// anchors maps an hour to the anchor from the first entries since that hour.
	anchors     sync.Map
	loads       flight.Map[int64, anchor]
	lastFailure atomic.Pointer[feedError]
	// baseline is the log's size before the lookups of this timeline. It is nil until the first anchor is fetched.
	baseline atomic.Pointer[logSize]
}

type logSize struct {
	recordCount int64
	at          time.Time
}

type feedError struct {
	cause error
	at    time.Time
}

func newTimeline(deps ecosystem.BackendDeps, feed *upstream.Server, checksums *checksumDB) *timeline {
	identity := sha256.Sum256(fmt.Append(nil, checksums.verifier.Name(), checksums.verifier.KeyHash(), feed.BuildURL("")))
	return &timeline{deps: deps, feed: feed, checksums: checksums, keyPrefix: fmt.Sprintf("%s%.8x/", anchorPrefix, identity)}
}

// findPublishTime returns a time at which record existed: that of the earliest anchor that covers it, or record.seenAt.
// If the feed fails, so does findPublishTime, unless the known anchors show that the version is past every minimum age.
func (t *timeline) findPublishTime(ctx context.Context, record *checksumRecord) (time.Time, error) {
	published, hasAnchor := record.seenAt, false
	// The result is stored, so a local clock that is ahead must not make a recent version look old enough for a coarse search.
	oldestHeld := record.earliestSeenAt
	for _, ring := range t.deps.ListRings() {
		oldestHeld = clock.GetEarliest(oldestHeld, record.earliestSeenAt.Add(-ring.MinAge))
	}
	var feedErr error
	for low, high := int64(firstHour), int64(firstHour+hourCount); high-low > max(1, (getHour(oldestHeld)-getHour(published))/precisionDivisor); {
		middle := (low + high) / 2
		if middle > getHour(record.seenAt) {
			high = middle
			continue
		}
		switch a, err := t.getAnchor(ctx, middle); {
		case err != nil:
			low, feedErr = middle, err
		case !a.retryAt.IsZero():
			high = middle
		case record.number > a.Record:
			low, hasAnchor = middle, true
		default:
			if high, hasAnchor = middle, true; a.Time.Before(published) {
				published = a.Time
			}
		}
	}
	if !hasAnchor {
		feedErr = cmp.Or(feedErr, errors.New("it has no entries"))
	}
	if feedErr == nil {
		return published, nil
	}
	text := fmt.Sprintf(`The module index feed failed, so the age of new Go versions is unknown: %v. Check go.index, or set it to "off" to count age from the first request.`, feedErr)
	if t.deps.Failures.Report(feedFailure, Protocol.ID, text); published.After(oldestHeld) {
		return time.Time{}, registry.NewUnavailableError(feedRetryInterval, "%s", text)
	}
	return published, nil
}

func getHour(t time.Time) int64 { return t.Unix() / int64(time.Hour/time.Second) }

// getAnchor returns the anchor of hour from memory, the store or the feed.
func (t *timeline) getAnchor(ctx context.Context, hour int64) (anchor, error) {
	if value, ok := t.anchors.Load(hour); ok {
		if a := value.(anchor); a.retryAt.IsZero() || t.isAwaitingRetry(a) {
			return a, nil
		}
	}
	return t.loads.JoinOrStart(hour, func() (anchor, error) {
		ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), feedTimeout)
		defer cancel()
		key := fmt.Sprint(t.keyPrefix, hour)
		a, err := t.readAnchor(ctx, key)
		if err != nil {
			if last := t.lastFailure.Load(); last != nil && time.Since(last.at) < feedRetryInterval {
				return a, last.cause
			}
			if a, err = t.fetchAnchor(ctx, time.Unix(0, 0).Add(time.Duration(hour)*time.Hour).UTC()); err != nil {
				t.lastFailure.Store(&feedError{err, time.Now()})
				return a, err
			}
			t.writeAnchor(ctx, key, a)
		}
		t.anchors.Store(hour, a)
		return a, nil
	}).Wait(ctx)
}

// isAwaitingRetry reports whether a.retryAt is still to come. It is not if the clock has since stepped back.
func (t *timeline) isAwaitingRetry(a anchor) bool {
	delay := a.retryAt.Sub(t.deps.Now())
	return 0 < delay && delay <= t.deps.Refresh
}

func (t *timeline) readAnchor(ctx context.Context, key string) (a anchor, err error) {
	ctx, cancel := context.WithTimeout(ctx, registry.RefreshTimeout)
	defer cancel()
	data, err := storage.ReadAll(ctx, t.deps.Store.Objects, key)
	if err != nil {
		return a, err
	}
	reader, err := gzip.NewReader(bytes.NewReader(data))
	if err != nil {
		return a, err
	}
	return a, json.UnmarshalRead(io.LimitReader(reader, maxInfoSize), &a)
}

// writeAnchor stores a, unless the feed had no entry. A failure only means that the next process asks the feed again.
func (t *timeline) writeAnchor(ctx context.Context, key string, a anchor) {
	if !a.retryAt.IsZero() {
		return
	}
	ctx, cancel := context.WithTimeout(ctx, registry.RefreshTimeout)
	defer cancel()
	var data bytes.Buffer
	writer, _ := gzip.NewWriterLevel(&data, gzip.NoCompression) // The format is used for its checksum. The level is valid.
	if err := errors.Join(json.MarshalWrite(writer, a), writer.Close(), storage.WriteAll(ctx, t.deps.Store.Objects, key, data.Bytes())); err != nil {
		t.deps.Log.Warn("cannot store an anchor of the module index feed", "key", key, "error", err)
	}
}

// feedEntry is one line of the feed.
type feedEntry struct {
	Path, Version string
	Timestamp     time.Time
}

// fetchAnchor derives an anchor from the first entries since the given time: the lowest of their record numbers existed
// at the latest of their times.
func (t *timeline) fetchAnchor(ctx context.Context, since time.Time) (anchor, error) {
	samples, err := t.fetchSamples(ctx, since)
	if err != nil || len(samples) == 0 {
		return anchor{retryAt: t.deps.Now().Add(t.deps.Refresh)}, err
	}
	a := anchor{Time: slices.MaxFunc(samples, func(a, b feedEntry) int { return a.Timestamp.Compare(b.Timestamp) }).Timestamp.UTC()}
	recordCount, err := t.getRecordCount(ctx, a.Time)
	if err != nil {
		return anchor{}, err
	}
	numbers := slices.Repeat([]int64{math.MaxInt64}, len(samples))
	var group errgroup.Group
	for i, sample := range samples {
		group.Go(func() error {
			record, err := t.checksums.lookUpRecord(ctx, sample.Path, sample.Version)
			if err == nil {
				numbers[i] = record.number
			} else if !upstream.IsNotFound(err) {
				return err
			}
			return nil
		})
	}
	err = group.Wait()
	if a.Record = slices.Min(numbers); a.Record >= recordCount {
		a.Record = -1 // The mirror's own lookups may have created the records.
	}
	return a, err
}

// getRecordCount returns an upper bound on the size of the log at the given time. It prefers the earliest one, which
// excludes the records that earlier lookups have created.
func (t *timeline) getRecordCount(ctx context.Context, at time.Time) (int64, error) {
	if baseline := t.baseline.Load(); baseline != nil && baseline.at.Sub(at) > time.Hour {
		return baseline.recordCount, nil
	}
	recordCount, err := t.checksums.fetchTreeSize(ctx)
	if err == nil {
		t.baseline.CompareAndSwap(nil, &logSize{recordCount, t.deps.Now()})
	}
	return recordCount, err
}

// fetchSamples returns up to sampleCount entries of different modules, within an hour of the first entry since the given time.
func (t *timeline) fetchSamples(ctx context.Context, since time.Time) (samples []feedEntry, err error) {
	path := fmt.Sprintf("%s?since=%s&limit=%d", feedPath, since.Format(time.RFC3339), feedPageSize)
	response, err := fetchDocument(ctx, t.feed, path, maxResponseSize, time.Time{})
	if err != nil {
		return nil, err
	}
	for decoder := jsontext.NewDecoder(bytes.NewReader(response.body)); len(samples) < sampleCount; {
		var entry feedEntry
		switch err := json.UnmarshalDecode(decoder, &entry); {
		case errors.Is(err, io.EOF):
			return samples, nil
		case err != nil:
			return nil, fmt.Errorf("invalid entry: %w", err)
		case entry.Timestamp.Before(since):
			return nil, fmt.Errorf("an entry's timestamp is missing, or is before the requested %s", since.Format(time.RFC3339))
		case len(samples) > 0 && entry.Timestamp.Sub(samples[0].Timestamp) > time.Hour:
			return samples, nil
		case module.Check(entry.Path, entry.Version) == nil && !slices.ContainsFunc(samples, func(s feedEntry) bool { return s.Path == entry.Path }):
			samples = append(samples, entry)
		}
	}
	return samples, nil
}
