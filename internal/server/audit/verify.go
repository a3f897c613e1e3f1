package audit

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"slices"
	"sync"
	"time"

	"offing/internal/api"
)

const (
	// verifyBytesPerRound limits the background reads of one compaction. Each segment counts as at least
	// minVerifyBytes, and the last one may exceed the limit.
	verifyBytesPerRound = 2 << 20
	minVerifyBytes      = 8 << 10
)

// verifier remembers the condition of stored segments, by key.
type verifier struct {
	mu      sync.Mutex
	results map[string]verifyResult
}

// verifyResult applies while the object has the same size and modification time.
type verifyResult struct {
	size      int64
	modified  time.Time
	isDamaged bool
}

// getCondition reports whether s is known to be intact or damaged. Both are false until s has been verified.
func (v *verifier) getCondition(s *segment) (isIntact, isDamaged bool) {
	v.mu.Lock()
	defer v.mu.Unlock()
	result, ok := v.results[s.getKey()]
	ok = ok && result.size == s.size && result.modified.Equal(s.modified)
	return ok && !result.isDamaged, ok && result.isDamaged
}

// recordCondition records that s is damaged, or intact if damage is nil.
func (l *Log) recordCondition(s *segment, damage error) {
	key := s.getKey()
	l.verifier.mu.Lock()
	defer l.verifier.mu.Unlock()
	if damage != nil {
		l.segmentCache.Remove(key)
		l.opts.Failures.Set(failureDamaged, key, fmt.Sprintf("The audit segment %s is %v. Queries and exposure alerts continue without its events. Restore it from a backup, or delete it.", key, damage))
	} else if l.verifier.results[key].isDamaged {
		l.opts.Failures.Clear(failureDamaged, key)
		l.recoveryCount.Add(1)
	}
	l.verifier.results[key] = verifyResult{s.size, s.modified, damage != nil}
}

func newDamageGap(s *segment) api.Gap {
	g := newGap(api.GapDamaged, s.span.From, s.span.To)
	g.Reason = "the segment " + s.getKey() + " is damaged"
	return g
}

// verifySegments reads the most recently modified segments of listed whose condition is unknown, up to
// verifyBytesPerRound. It discards the results of segments that are no longer listed.
func (l *Log) verifySegments(ctx context.Context, listed []segment) error {
	isListed := make(map[string]bool, len(listed))
	for i := range listed {
		isListed[listed[i].getKey()] = true
	}
	l.verifier.mu.Lock()
	for key := range l.verifier.results {
		if !isListed[key] {
			delete(l.verifier.results, key)
			l.opts.Failures.Clear(failureDamaged, key)
		}
	}
	l.verifier.mu.Unlock()

	budget := int64(verifyBytesPerRound)
	for _, s := range slices.SortedFunc(slices.Values(listed), func(a, b segment) int { return cmp.Or(b.modified.Compare(a.modified), cmp.Compare(b.size, a.size)) }) {
		if isIntact, isDamaged := l.verifier.getCondition(&s); isIntact || isDamaged {
			continue
		}
		l.segmentCache.Remove(s.getKey())
		switch err := l.readSegment(ctx, &s, func(r segmentReader) error { return r.verifyContent(s.countEvents()) }); {
		case err == nil:
			l.recordCondition(&s, nil)
		case !errors.Is(err, errCorrupt) && !errors.Is(err, fs.ErrNotExist):
			return err
		}
		if budget -= max(s.size, minVerifyBytes); budget <= 0 {
			break
		}
	}
	return nil
}

// verifyContent checks the checksum of every part and frame, and that the segment has eventCount events.
func (r segmentReader) verifyContent(eventCount int64) error {
	header, err := r.readHeader()
	if err != nil {
		return err
	}
	blocks, err := r.readDirectory(func(string) bool { return false })
	for i := 0; err == nil && i < len(blocks); i++ {
		_, err = r.readPart()
	}
	if err == nil {
		err = r.readFrames(header.Frames)
	}
	var buffer []byte
	for i := 0; err == nil && i < len(header.Frames); i++ {
		buffer, err = decompressData(header.Frames[i].data, buffer[:0])
		eventCount -= header.Frames[i].Lines
	}
	if err == nil && eventCount != 0 {
		return fmt.Errorf("%w: the number of events differs from the key's", errCorrupt)
	}
	return err
}
