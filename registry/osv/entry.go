package osv

import (
	"bytes"
	"cmp"
	"encoding/binary"
	"math"
	"slices"

	"offing/registry/policy"
)

// entry is the binary encoding of a record. Counts and lengths are uvarints.
//
//	modified, since  8 bytes each
//	flags            1 byte, with the severity in the high 4 bits
//	id               string
//	aliases          count, strings
//	package names    count, strings
//	summary          string
//	for each name:
//	  notice         string
//	  versions       count; for each, one number that encodes its suffix length and
//	                 the length of the prefix shared with the previous one, then the suffix
//	  ranges         count; for each, a count of events, each a kind and a string
//
// The fields that the lookup tables need come first, so openIndex skips the others.
type entry []byte

const (
	sinceOffset = 8
	flagsOffset = 16
	idOffset    = 17

	flagMalware = 1
	// flagDefaultSummary replaces the summary of formatDefaultSummary, which 90% of records have.
	flagDefaultSummary = 2
	// flagEveryVersion replaces everything after the summary when all versions are affected.
	flagEveryVersion = 4
	severityShift    = 4

	maxSharedPrefix = 7
)

func formatDefaultSummary(ecosystem, name string) string {
	return "Malicious code in " + name + " (" + ecosystem + ")"
}

func (r record) encodeEntry(ecosystem string) entry {
	flags := byte(r.severity) << severityShift
	if !slices.ContainsFunc(r.affected, func(a affected) bool { return !a.coversAll() }) {
		flags |= flagEveryVersion
	}
	if r.malware {
		flags |= flagMalware
	}
	if len(r.affected) > 0 && r.summary == formatDefaultSummary(ecosystem, r.affected[0].name) {
		flags |= flagDefaultSummary
		r.summary = ""
	}
	b := appendInt64(appendInt64(make([]byte, 0, 256), r.modified), r.since)
	b = appendString(append(b, flags), r.id)
	b = appendCount(b, len(r.aliases))
	for _, alias := range r.aliases {
		b = appendString(b, alias)
	}
	b = appendCount(b, len(r.affected))
	for _, a := range r.affected {
		b = appendString(b, a.name)
	}
	b = appendString(b, r.summary)
	if flags&flagEveryVersion != 0 {
		return bytes.Clone(b)
	}
	for _, a := range r.affected {
		b = appendCount(appendString(b, a.notice), len(a.versions))
		previous := ""
		for _, v := range a.versions {
			shared := 0
			for shared < min(len(v), len(previous), maxSharedPrefix) && v[shared] == previous[shared] {
				shared++
			}
			b = append(appendCount(b, len(v[shared:])*(maxSharedPrefix+1)+shared), v[shared:]...)
			previous = v
		}
		b = appendCount(b, len(a.ranges))
		for _, events := range a.ranges {
			b = appendCount(b, len(events))
			for _, e := range events {
				b = appendString(appendCount(b, int(e.kind)), e.version)
			}
		}
	}
	return bytes.Clone(b)
}

// coversAll reports whether a consists only of a range of every version.
func (a affected) coversAll() bool {
	return a.notice == "" && len(a.versions) == 0 && len(a.ranges) == 1 && slices.Equal(a.ranges[0], newUnboundedRanges()[0])
}

// decodeRecord copies the data that it returns, so that a result does not retain an old index. If the version data is
// corrupt, the record covers every version.
func (e entry) decodeRecord(ecosystem string) record {
	r := record{
		id:       string(e.getID()),
		modified: e.getModified(),
		since:    e.getSince(),
		malware:  e[flagsOffset]&flagMalware != 0,
		severity: min(policy.Severity(e[flagsOffset]>>severityShift), policy.Critical),
	}
	c := e.visitKeys(
		func(alias []byte) { r.aliases = append(r.aliases, string(alias)) },
		func(name []byte) { r.affected = append(r.affected, affected{name: string(name)}) },
	)
	r.summary = string(c.readBytes())
	for i := range r.affected {
		a := &r.affected[i]
		if e[flagsOffset]&flagEveryVersion != 0 {
			a.ranges = newUnboundedRanges()
			continue
		}
		a.notice = string(c.readBytes())
		previous := ""
		for range c.readCount() {
			n := c.readNumber(math.MaxInt32)
			previous = previous[:min(n%(maxSharedPrefix+1), len(previous))] + string(c.readN(n/(maxSharedPrefix+1)))
			a.versions = append(a.versions, previous)
		}
		for range c.readCount() {
			var events []event
			for range c.readCount() {
				events = append(events, event{eventKind(c.readNumber(int(limit))), string(c.readBytes())}) //nolint:gosec // At most limit.
			}
			a.ranges = append(a.ranges, events)
		}
		if c.failed {
			*a = affected{name: a.name, ranges: newUnboundedRanges()}
		}
	}
	if e[flagsOffset]&flagDefaultSummary != 0 && len(r.affected) > 0 {
		r.summary = formatDefaultSummary(ecosystem, r.affected[0].name)
	}
	return r
}

func (e entry) getModified() int64 { return readInt64(e) }
func (e entry) getSince() int64    { return readInt64(e[sinceOffset:]) }

func (e entry) getID() []byte {
	c := entryReader{remaining: e[idOffset:]}
	return c.readBytes()
}

// visitKeys calls alias for each alias and name for each package name. It returns a reader positioned after them.
func (e entry) visitKeys(alias, name func([]byte)) entryReader {
	c := entryReader{remaining: e[idOffset:]}
	c.readBytes()
	for range c.readCount() {
		alias(c.readBytes())
	}
	for range c.readCount() {
		name(c.readBytes())
	}
	return c
}

func ignoreKey([]byte) {}

// isLive reports whether the record affects any package.
func (e entry) isLive() bool {
	live := false
	e.visitKeys(ignoreKey, func([]byte) { live = true })
	return live
}

// deduplicateByID sorts entries by ID and keeps the most recently modified entry of each. On a tie it keeps the
// longest, so a withdrawn copy never replaces a live one.
func deduplicateByID(entries []entry) []entry {
	slices.SortFunc(entries, func(a, b entry) int {
		if order := bytes.Compare(a.getID(), b.getID()); order != 0 {
			return order
		}
		return cmp.Or(cmp.Compare(b.getModified(), a.getModified()), len(b)-len(a), bytes.Compare(a, b))
	})
	return slices.CompactFunc(entries, func(a, b entry) bool { return bytes.Equal(a.getID(), b.getID()) })
}

func appendCount(b []byte, n int) []byte     { return binary.AppendUvarint(b, uint64(n)) } //nolint:gosec // Never negative.
func appendString(b []byte, s string) []byte { return append(appendCount(b, len(s)), s...) }
func appendInt64(b []byte, t int64) []byte   { return binary.LittleEndian.AppendUint64(b, uint64(t)) } //nolint:gosec // readInt64 reverses the conversion.
func readInt64(b []byte) int64               { return int64(binary.LittleEndian.Uint64(b)) }           //nolint:gosec // See appendInt64.

// entryReader decodes the entry format. After a failure it returns only zero values.
type entryReader struct {
	remaining []byte
	failed    bool
}

func (c *entryReader) readNumber(maximum int) int {
	n, size := binary.Uvarint(c.remaining)
	if size <= 0 || n > uint64(maximum) { //nolint:gosec // Never negative.
		c.remaining, c.failed = nil, true
		return 0
	}
	c.remaining = c.remaining[size:]
	return int(n) //nolint:gosec // At most maximum.
}

// readCount reads a length, or a count of items that take at least one byte each.
func (c *entryReader) readCount() int { return c.readNumber(len(c.remaining)) }

func (c *entryReader) readBytes() []byte { return c.readN(c.readCount()) }

func (c *entryReader) readN(n int) []byte {
	if n > len(c.remaining) {
		c.remaining, c.failed = nil, true
		return nil
	}
	b := c.remaining[:n:n]
	c.remaining = c.remaining[n:]
	return b
}
