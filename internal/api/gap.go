package api

import (
	"fmt"
	"time"
)

// Gap is a time interval for which the result of an audit log query may be incomplete.
type Gap struct {
	From time.Time `json:"from"`
	// To is zero if the interval has not ended.
	To    time.Time `json:"to,omitzero"`
	Cause GapCause  `json:"cause"`
	// Reason describes Cause in words.
	Reason string `json:"reason"`
}

// GapCause classifies a Gap.
type GapCause string

// The causes of a Gap.
const (
	// GapDamaged means that a segment is corrupt, and GapMissing that one is absent from the store.
	GapDamaged GapCause = "damaged"
	GapMissing GapCause = "missing"
	// GapDropped means that a replica's backlog was full.
	GapDropped GapCause = "dropped"
	// GapCrash means that a replica exited without saving its last events.
	GapCrash GapCause = "crash"
	// GapUnconfirmed means that a replica has stopped confirming that its events are in the store.
	GapUnconfirmed GapCause = "unconfirmed"
	// GapMultiple replaces the oldest gaps of a result that has too many to list.
	GapMultiple GapCause = "multiple"
)

// FormatWarning returns one sentence that describes g.
func (g Gap) FormatWarning() string {
	end := "now"
	if !g.To.IsZero() {
		end = g.To.UTC().Add(time.Second - 1).Format(time.RFC3339) // Round up, so that the text covers the interval.
	}
	return fmt.Sprintf("The audit log may be incomplete from %s to %s: %s.", g.From.UTC().Format(time.RFC3339), end, g.Reason)
}
