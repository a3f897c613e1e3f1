//go:build linux

package fault

import (
	"bytes"
	"context"
	"fmt"
	"regexp"
	"slices"
	"strconv"
	"sync"
	"sync/atomic"
	"time"

	"offing/internal/api"
	"offing/internal/lib/clock"
	"offing/internal/testutil/mirrortest"
	"offing/storage"
)

// downloadHistory has every download that a client completed. It is safe for concurrent use.
type downloadHistory struct {
	lastID atomic.Int64

	mu        sync.Mutex
	completed []download
	// destroyed has the user agents in the audit segments that the test has deleted or damaged.
	destroyed map[string]bool
}

// download is one completed download.
type download struct {
	// userAgent is unique, and identifies the download's audit event.
	userAgent string
	replica   int
	// spec has the form "npm:lib@1.0.0".
	spec string
	// earliest and latest bound the time of the download by its replica's clock.
	earliest, latest time.Time
}

func (h *downloadHistory) newUserAgent() string {
	return "fault/" + strconv.FormatInt(h.lastID.Add(1), 10)
}

func (h *downloadHistory) addDownload(userAgent, spec string, replica int, sentAt, receivedAt time.Time) {
	h.mu.Lock()
	defer h.mu.Unlock()
	h.completed = append(h.completed, download{userAgent, replica, spec, clock.GetEarliest(sentAt, receivedAt), clock.GetLatest(sentAt, receivedAt)})
}

var userAgentPattern = regexp.MustCompile(`fault/\d+`)

// markDestroyed records that the events in the audit segment with the given content no longer exist.
func (h *downloadHistory) markDestroyed(segment []byte) {
	var text bytes.Buffer
	_ = storage.DecompressZstd(&text, segment) // It fails only for a segment that the test has already damaged.
	if h.destroyed == nil {
		h.destroyed = map[string]bool{}
	}
	for _, userAgent := range userAgentPattern.FindAllString(text.String(), -1) {
		h.destroyed[userAgent] = true
	}
}

// auditComparison counts the completed downloads by what the audit log says about them.
type auditComparison struct {
	// A lost download has no event. It is marked if it lies in an interval that the log reports as possibly incomplete.
	recordedCount, markedLostCount int
	unmarkedLost                   []download
	// A crash during a clock step marks years, which would excuse any later loss. So avoidableLost has the marked losses
	// that no fault explains: those of the first replica, which is never killed, outside the destroyed segments.
	avoidableLost []download
	// unmarkedExposureCount is the number of downloads that `offing exposure` neither counts nor covers with a gap.
	unmarkedExposureCount int
	// outsideGapCount is the number of downloads, recorded or not, that lie in no such interval.
	outsideGapCount int
}

func (c auditComparison) countUnmarked() int { return len(c.unmarkedLost) + c.unmarkedExposureCount }

func (d download) String() string {
	return fmt.Sprintf("%s of %s from replica %d at %s", d.userAgent, d.spec, d.replica, d.earliest.Format(time.RFC3339Nano))
}

func (d download) isInGap(gaps []api.Gap) bool {
	return slices.ContainsFunc(gaps, func(gap api.Gap) bool {
		return !d.latest.Before(gap.From) && (gap.To.IsZero() || !d.earliest.After(gap.To))
	})
}

// compareWithAuditLog reads the whole audit log and the exposure of every package through client. They come from
// different parts of a segment, so each is checked against its own gaps. No download may be in progress.
func (h *downloadHistory) compareWithAuditLog(ctx context.Context, client *mirrortest.Client) (auditComparison, error) {
	admin, isRecorded := newAdminClient(client), map[string]bool{}
	var gaps []api.Gap
	for page := (api.EventPage{More: true}); page.More; {
		var err error
		if page, err = admin.FollowEvents(ctx, api.EventFilter{Kinds: []api.EventKind{api.EventDownload}, Limit: 20_000}, page.Next); err != nil {
			return auditComparison{}, err
		}
		for _, event := range page.Events {
			isRecorded[event.Client] = true
		}
		for _, gap := range page.Gaps {
			if !slices.Contains(gaps, gap) {
				gaps = append(gaps, gap)
			}
		}
	}
	comparison := h.compareWithEvents(isRecorded, gaps)

	var query api.ExposureQuery
	for _, p := range append(newProtocols(), newGoProtocol(time.Now)) {
		query.Packages = append(query.Packages, p.id+":*")
	}
	exposure, err := admin.FindExposure(ctx, query)
	unmatchedCounts := map[string]int64{}
	for _, row := range exposure.Fetches {
		unmatchedCounts[row.GetSpec().String()] += row.Downloads
	}
	for _, d := range h.completed {
		if d.isInGap(exposure.Gaps) {
			continue
		}
		if unmatchedCounts[d.spec]--; unmatchedCounts[d.spec] < 0 {
			comparison.unmarkedExposureCount++
		}
	}
	return comparison, err
}

func (h *downloadHistory) compareWithEvents(isRecorded map[string]bool, gaps []api.Gap) (c auditComparison) {
	for _, d := range h.completed {
		isMarked := d.isInGap(gaps)
		if !isMarked {
			c.outsideGapCount++
		}
		switch {
		case isRecorded[d.userAgent]:
			c.recordedCount++
		case isMarked:
			if c.markedLostCount++; d.replica == 0 && !h.destroyed[d.userAgent] {
				c.avoidableLost = append(c.avoidableLost, d)
			}
		default:
			c.unmarkedLost = append(c.unmarkedLost, d)
		}
	}
	return c
}
