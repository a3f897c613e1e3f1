package audit

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"slices"
	"strconv"
	"strings"
	"time"

	"offing/storage"
)

// A segment's key is audit/WRITER-FIRST-END-FROM-TO.jsonl.zst. It holds the writer's events with sequence numbers in
// [FIRST, END), whose times are in [FROM, TO]. A listing therefore shows which segments overlap, and a reader takes
// each event from only one of them, so any replica may merge segments at any time.
const (
	keyPrefix = "audit/"
	keySuffix = ".jsonl.zst"

	// Segments of up to maxCachedSegmentBytes are cached, because they are numerous and hold the newest events.
	maxCachedSegmentBytes = 16 << 10
	segmentCacheEntries   = 512
)

type segment struct {
	writer     string
	first, end int64
	span       timeRange
	size       int64
	modified   time.Time
	// data is the content of a segment in the backlog, and nil for a stored one.
	data []byte
	// skip is the number of leading events that the previous segment also contains.
	skip int64
}

func (s *segment) getKey() string {
	return fmt.Sprintf("%s%s-%012d-%012d-%d-%d%s", keyPrefix, s.writer, s.first, s.end, max(s.span.From, 0), max(s.span.To, 0), keySuffix)
}

func (s *segment) countEvents() int64 { return s.end - s.first }

func parseSegment(o storage.Object) (segment, bool) {
	fields := strings.Split(strings.TrimSuffix(strings.TrimPrefix(o.Key, keyPrefix), keySuffix), "-")
	if len(fields) != 5 {
		return segment{}, false
	}
	s := segment{writer: fields[0], size: o.Size, modified: o.Modified}
	for i, number := range []*int64{&s.first, &s.end, &s.span.From, &s.span.To} {
		*number, _ = strconv.ParseInt(fields[i+1], 10, 64) // An invalid number fails the key comparison below.
	}
	return s, s.getKey() == o.Key && s.first < s.end && !toEncodableTime(time.UnixMicro(max(s.span.From, s.span.To))).IsZero()
}

func (l *Log) listSegments(ctx context.Context) ([]segment, error) {
	objects, err := l.opts.Store.List(ctx, keyPrefix)
	if err != nil {
		return nil, fmt.Errorf("list the audit log: %w", err)
	}
	var segments []segment
	for _, o := range objects {
		if s, ok := parseSegment(o); ok {
			segments = append(segments, s)
		}
	}
	return segments, nil
}

// selectCoveringSegments splits segments into active, which covers every event once and is sorted by writer and
// sequence number, and merged, each of which is contained in an active segment.
func selectCoveringSegments(segments []segment) (active, merged []segment) {
	slices.SortStableFunc(segments, func(a, b segment) int {
		return cmp.Or(cmp.Compare(a.writer, b.writer), cmp.Compare(a.first, b.first), cmp.Compare(b.end, a.end))
	})
	for _, s := range segments {
		if n := len(active); n > 0 && active[n-1].writer == s.writer {
			if s.end <= active[n-1].end {
				merged = append(merged, s)
				continue
			}
			s.skip = max(active[n-1].end-s.first, 0)
		}
		active = append(active, s)
	}
	return active, merged
}

// readSegment calls read with the content of s, without its first s.skip events. If the error matches errCorrupt, it
// has recorded s as damaged.
func (l *Log) readSegment(ctx context.Context, s *segment, read func(segmentReader) error) error {
	body, err := l.openSegment(ctx, s)
	if err == nil {
		defer body.Close()
		r := newSegmentReader(body, s.size)
		if s.skip > 0 {
			var remainder []byte
			remainder, err = dropLeadingEvents(r, s.skip)
			r = newSegmentReader(bytes.NewReader(remainder), int64(len(remainder)))
		}
		if err == nil {
			err = read(r)
		}
	}
	if errors.Is(err, errCorrupt) {
		l.recordCondition(s, err)
	}
	return err
}

func (l *Log) openSegment(ctx context.Context, s *segment) (io.ReadCloser, error) {
	data, key := s.data, s.getKey()
	if data == nil && s.size > maxCachedSegmentBytes {
		return l.opts.Store.Get(ctx, key)
	}
	if data == nil {
		var cached bool
		if data, cached = l.segmentCache.Get(key); !cached || int64(len(data)) != s.size {
			var err error
			if data, err = storage.ReadAll(ctx, l.opts.Store, key); err != nil {
				return nil, err
			}
			l.segmentCache.Add(key, data)
		}
	}
	return io.NopCloser(bytes.NewReader(data)), nil
}

// ObjectFormats describes the audit segments for `offing cache verify`.
var ObjectFormats = []storage.ObjectFormat{{
	Kind: "audit", Pattern: keyPrefix + "*.zst", Verify: storage.VerifyZstd,
	RecoveryHint: "restore it from a backup, or delete it to continue without its events",
}}

func isStoreUnavailable(err error) bool { return errors.Is(err, storage.ErrUnavailable) }
