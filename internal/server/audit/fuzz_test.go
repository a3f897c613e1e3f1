package audit

import (
	"bytes"
	"encoding/binary"
	"errors"
	"testing"

	"offing/internal/testutil/alloctest"
	"offing/storage"
)

const sampleLines = `{"time":"2026-01-01T00:00:00Z","kind":"download","identity":"a","package":"npm:x","version":"1.0.0","waived":[{"by":"r"}]}` + "\n" +
	`{"time":"2026-01-02T00:00:00Z","kind":"refusal","package":"pypi:y","verdict":"held"}` + "\n"

func newDataReader(data []byte) segmentReader {
	return newSegmentReader(bytes.NewReader(data), int64(len(data)))
}

// encodeLines returns the segment of lines, or nil if one of them is not an event.
func encodeLines(lines []byte) []byte {
	b := newSegmentBuilder()
	for line := range bytes.Lines(lines) {
		if b.addLine(line) != nil {
			return nil
		}
	}
	return b.finishSegment("", 0).data
}

// FuzzSegmentRoundTrip builds a segment from JSON lines and reads it, then reads it again with one byte modified.
func FuzzSegmentRoundTrip(f *testing.F) {
	f.Add([]byte(sampleLines), uint(20), byte(1))
	f.Fuzz(func(t *testing.T, lines []byte, at uint, xorMask byte) {
		parseSegment(storage.Object{Key: string(lines)})
		parseGapKey(string(lines))
		data := encodeLines(lines)
		if data == nil {
			return
		}
		if err := newSegmentBuilder().addSegment(newDataReader(data)); err != nil {
			t.Fatalf("cannot read an unmodified segment: %v", err)
		}
		data[at%uint(len(data))] ^= xorMask
		if _, err := dropLeadingEvents(newDataReader(data), 1); err != nil && !errors.Is(err, errCorrupt) {
			t.Errorf("error = %v, expected errCorrupt", err)
		}
	})
}

// FuzzSegment checks that no size field causes an allocation beyond what decompressData permits.
func FuzzSegment(f *testing.F) {
	f.Add(encodeLines([]byte(sampleLines)))
	f.Add(binary.LittleEndian.AppendUint32(binary.LittleEndian.AppendUint32(nil, skippableMagic), maxPartBytes))
	f.Add(appendPart(appendPart(nil, []byte(`{"frames":[{"size":200000000}]}`)), nil))
	f.Add(appendPart(nil, make([]byte, 32<<20)))
	f.Fuzz(func(t *testing.T, data []byte) {
		var err error
		alloctest.AssertProportional(t, maxFrameBytes+maxCompressionRatio*len(data), 2, func() { err = newDataReader(data).verifyContent(2) })
		if err != nil && !errors.Is(err, errCorrupt) {
			t.Errorf("error = %v, expected errCorrupt", err)
		}
	})
}

// FuzzSummary reads a segment whose header, directory and block have arbitrary content and valid checksums.
func FuzzSummary(f *testing.F) {
	f.Add([]byte(`{"tallies":[null]}`), []byte("npm:x\n"), []byte(`[null]`))
	f.Add([]byte(alloctest.RepeatElement(`{"tallies":[`, `{"hour":#},`, `{}]}`)), []byte("\n"), []byte(`[]`))
	f.Add([]byte(alloctest.RepeatElement(`{"frames":[`, `{},`, `{}]}`)), []byte("\n"), []byte(`[]`))
	f.Add([]byte(`{}`), []byte(alloctest.RepeatElement("", "#\t", "\n")), []byte(`[]`))
	f.Add([]byte(`{}`), []byte("\n"), []byte(alloctest.RepeatElement(`[`, `{"version":"#"},`, `{}]`)))
	f.Add([]byte(`{}`), []byte("\n"), []byte(alloctest.RepeatElement(`[{"by":[`, `{},`, `{}]}]`)))
	f.Fuzz(func(t *testing.T, header, directory, block []byte) {
		data := appendPart(appendPart(appendPart(nil, header), directory), block)
		var err error
		// The factor is that of an empty JSON object, which decodes to a row of up to 120 bytes in a growing slice.
		alloctest.AssertProportional(t, len(header)+len(directory)+len(block), 250, func() { err = newSegmentBuilder().addSegment(newDataReader(data)) })
		if err != nil && !errors.Is(err, errCorrupt) {
			t.Errorf("error = %v, expected errCorrupt", err)
		}
	})
}
