package osv

import (
	"bufio"
	"bytes"
	"fmt"
	"hash/maphash"
	"strings"
	"time"

	"offing/internal/lib/textfile"
)

// Limits on a change list. npm's has about 10 MiB.
const (
	maxListSize   = 64 << 20
	maxLineLength = 512
	maxChanges    = 100_000
)

// change is a line of modified_id.csv that is newer than the local copy of its record.
type change struct {
	id       string
	modified int64
	isNew    bool // there is no local copy
}

// diffChangeList returns the lines of list that are newer than entries, and the number of entries that have no line. It
// reads every line, because OSV sets a record's time before it exports the record, so a change can appear after newer
// ones.
func diffChangeList(list []byte, entries []entry) (changes []change, unlistedCount int, err error) {
	// encoding/csv would allocate for each field of an arbitrarily long line.
	lines := bufio.NewScanner(textfile.DetectEncoding(list).NewDecoder().Reader(bytes.NewReader(list)))
	lines.Buffer(nil, maxLineLength)
	isListed, unlistedCount := make([]bool, len(entries)), len(entries)
	findPosition := newEntryFinder(entries)
	for number := 1; lines.Scan(); number++ {
		if len(bytes.TrimSpace(lines.Bytes())) == 0 {
			continue
		}
		timeField, idField, _ := bytes.Cut(lines.Bytes(), []byte(","))
		id, modified := bytes.Trim(idField, "\" \t"), parseTime(string(bytes.Trim(timeField, "\" \t")))
		i, found := findPosition(id)
		if found && !isListed[i] {
			isListed[i] = true
			unlistedCount--
		}
		switch {
		case found && !isNewerThan(modified, entries[i]):
		case modified == 0 || !isFileName(string(id)):
			return nil, 0, fmt.Errorf("%w: line %d is not a timestamp and an advisory ID", errCorrupt, number)
		case len(changes) == maxChanges:
			return nil, 0, fmt.Errorf("%w: more than %d records have changed", errTooLarge, maxChanges)
		default:
			changes = append(changes, change{string(id), modified, !found})
		}
	}
	if err := lines.Err(); err != nil {
		return nil, 0, fmt.Errorf("%w: %w", errCorrupt, err)
	}
	return changes, unlistedCount, nil
}

// newEntryFinder returns a function that finds the position of an ID in entries. It is several times faster than a
// binary search, each step of which reads another allocation.
func newEntryFinder(entries []entry) func(id []byte) (position int, found bool) {
	byID := hashIndex{seed: maphash.MakeSeed()}
	for i, e := range entries {
		byID.addKey(string(e.getID()), i)
	}
	byID.sortRows()
	return func(id []byte) (int, bool) {
		for i := range byID.findCandidates(string(id)) {
			if bytes.Equal(entries[i].getID(), id) {
				return i, true
			}
		}
		return 0, false
	}
}

// isNewerThan compares modified with the time of e in microseconds, which is OSV's precision.
func isNewerThan(modified int64, e entry) bool {
	return modified/int64(time.Microsecond) > e.getModified()/int64(time.Microsecond)
}

// isFileName reports whether id is safe in a path or URL without escaping.
func isFileName(id string) bool {
	return id != "" && len(id) <= maxIDLength && id[0] != '.' && !strings.ContainsFunc(id, func(r rune) bool {
		return (r < 'a' || r > 'z') && (r < 'A' || r > 'Z') && (r < '0' || r > '9') && r != '-' && r != '_' && r != '.'
	})
}
