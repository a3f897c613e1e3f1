package osv

import (
	"bytes"
	"fmt"
	"iter"
	"maps"
	"slices"
	"time"
)

const (
	// An export may delete at most maxDeletions records in each deletionWindow without an operator's acceptance.
	maxDeletions   = 25
	deletionWindow = 24 * time.Hour
)

// getDeletionLimit returns how many of recordCount records may be deleted in one deletionWindow: about a tenth, but
// never the only record.
func getDeletionLimit(recordCount int) int { return min((recordCount+8)/10, maxDeletions) }

// Deletions maps the ID of each record that was deleted in the last deletionWindow to the time of its deletion. It is
// immutable.
type Deletions map[string]time.Time

// addIDs returns the deletions that are within deletionWindow of now, and ids.
func (d Deletions) addIDs(ids []string, now time.Time) Deletions {
	result := Deletions{}
	maps.Copy(result, d)
	maps.DeleteFunc(result, func(_ string, deletedAt time.Time) bool { return now.Sub(deletedAt).Abs() >= deletionWindow })
	for _, id := range ids {
		result[id] = now
	}
	return result
}

// ShrunkError reports an export that lacks more known records than may be deleted, or that is older than an earlier
// one. Its new records are applied, and the known records stay in effect.
type ShrunkError struct {
	MissingCount int  `json:"missing"`
	KnownCount   int  `json:"known"`
	IsOlder      bool `json:"older,omitzero"`
}

func (e *ShrunkError) Error() string {
	text := fmt.Sprintf("lacks %d of the %d known advisories", e.MissingCount, e.KnownCount)
	if e.IsOlder {
		return "the export is older than an earlier one, and " + text
	}
	return "the export " + text
}

// FailureShrunk is the failure kind of a ShrunkError.
const FailureShrunk = "advisories_shrunk"

// FormatFailure returns the text of the alert for the ecosystem with the given ID.
func (e *ShrunkError) FormatFailure(ecosystemID string) string {
	return fmt.Sprintf("The %s advisories are not current: %v. The known advisories stay in effect. "+
		"Restore the export, or if it is correct: offing advisories accept %[1]s --reason WHY", ecosystemID, e)
}

// CoversError reports whether an operator who accepted e, which may be nil, has also accepted current. It has not if the
// export has since lost more records than may be deleted.
func (e *ShrunkError) CoversError(current *ShrunkError) bool {
	return e != nil && current.MissingCount <= e.MissingCount+getDeletionLimit(e.KnownCount)
}

// pairEntries yields each of known with the entry of update that has the same ID, or nil. Both are sorted by ID.
func pairEntries(known, update []entry) iter.Seq2[entry, entry] {
	return func(yield func(entry, entry) bool) {
		for _, e := range known {
			for len(update) > 0 && bytes.Compare(update[0].getID(), e.getID()) < 0 {
				update = update[1:]
			}
			var match entry
			if len(update) > 0 && bytes.Equal(update[0].getID(), e.getID()) {
				match = update[0]
			}
			if !yield(e, match) {
				return
			}
		}
	}
}

// findNewest returns the latest modification time of entries, and the latest one that is not in the future at now.
// A record with a future time must not make an export count as current.
func findNewest(entries []entry, now time.Time) (newest, newestPast int64) {
	maxTime := now.Add(maxClockSkew).UnixNano()
	for _, e := range entries {
		modified := e.getModified()
		if newest = max(newest, modified); modified <= maxTime {
			newestPast = max(newestPast, modified)
		}
	}
	return newest, newestPast
}

// comparison is the result of compareEntries.
type comparison struct {
	ShrunkError
	// deletedIDs are the missing records that are not newer than the update. A newer one may not be exported yet.
	deletedIDs []string
}

// compareEntries finds the live records of known that update lacks. It sets IsOlder if update lacks the current copy of
// a live record that is newer than all of update's.
func compareEntries(known, update []entry, now time.Time) (c comparison) {
	newest, _ := findNewest(update, now)
	maxTime := now.Add(maxClockSkew).UnixNano()
	for e, match := range pairEntries(known, update) {
		if !e.isLive() {
			continue
		}
		c.KnownCount++
		isNewer := e.getModified() > newest && e.getModified() <= maxTime
		c.IsOlder = c.IsOlder || isNewer
		if match == nil {
			if c.MissingCount++; !isNewer {
				c.deletedIDs = append(c.deletedIDs, string(e.getID()))
			}
		}
	}
	return c
}

// checkShrinkage returns an error unless the update's deletions are within the limit, given the earlier ones.
func (c comparison) checkShrinkage(earlier Deletions, now time.Time) *ShrunkError {
	if c.IsOlder || len(c.deletedIDs) > 0 && len(c.deletedIDs)+len(earlier.addIDs(nil, now)) > getDeletionLimit(c.KnownCount) {
		return &c.ShrunkError
	}
	return nil
}

// retainEntries returns update with the entries of known that are newer than update's copy, and with the live entries
// that update lacks, unless they are in deletions.
func retainEntries(known, update []entry, deletions Deletions) []entry {
	var retained []entry
	for e, match := range pairEntries(known, update) {
		_, isDeleted := deletions[string(e.getID())]
		if match == nil && e.isLive() && !isDeleted || match != nil && e.getModified() > match.getModified() {
			retained = append(retained, e)
		}
	}
	return mergeEntries(retained, update)
}

// RetainRecords returns x with the records of known that are newer than its own, and with those that it lacks unless they
// are in deletions. It returns x itself if nothing of known is retained.
func (x *Index) RetainRecords(known *Index, deletions Deletions) (*Index, error) {
	if known == nil || x.isEqual(known) {
		return x, nil
	}
	update := x.listEntries()
	merged := retainEntries(known.listEntries(), update, deletions)
	if slices.EqualFunc(merged, update, func(a, b entry) bool { return bytes.Equal(a, b) }) {
		return x, nil
	}
	return openIndex(x.ecosystem, encodeIndex(x.ecosystem.Name, merged, entry.getSince))
}

// Update is the result of Index.ApplyUpdate.
type Update struct {
	Index     *Index
	Deletions Deletions
	// DeletedIDs are the records that this update deleted.
	DeletedIDs []string
	// Shrunk is nil unless the update was rejected. Index then has its records and all known ones.
	Shrunk *ShrunkError
}

// ApplyUpdate replaces x, which may be nil, with a new copy of a feed that OSV does not export, under the rules of a
// Feed. deletions is the result of the previous call.
func (x *Index) ApplyUpdate(update *Index, deletions Deletions, now time.Time) (result Update, err error) {
	c := compareEntries(x.listEntries(), update.listEntries(), now)
	if result.Shrunk = c.checkShrinkage(deletions, now); result.Shrunk == nil {
		result.DeletedIDs = c.deletedIDs
	}
	result.Deletions = deletions.addIDs(result.DeletedIDs, now)
	result.Index, err = update.RetainRecords(x, Deletions{}.addIDs(result.DeletedIDs, now))
	return result, err
}

// mergeEntries merges two slices that are sorted by ID. Of two copies of a record it takes the more recently modified,
// and on a tie the one from b.
func mergeEntries(a, b []entry) []entry {
	if len(a) == 0 {
		return b
	}
	merged := make([]entry, 0, len(a)+len(b))
	for len(a) > 0 && len(b) > 0 {
		switch order := bytes.Compare(a[0].getID(), b[0].getID()); {
		case order < 0:
			merged, a = append(merged, a[0]), a[1:]
		case order > 0:
			merged, b = append(merged, b[0]), b[1:]
		case a[0].getModified() > b[0].getModified():
			b = b[1:]
		default:
			a = a[1:]
		}
	}
	return append(append(merged, a...), b...)
}
