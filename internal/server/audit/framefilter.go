package audit

import (
	"bytes"
	"hash/crc32"
	"maps"
	"slices"
)

// frameFilter has a three-byte hash of each package and verdict in a frame, so that a query decompresses only the frames
// that may match. It is nil in a frame that an earlier release wrote or merged.
type frameFilter []byte

// maxFilteredPackages is the number of selected packages in a segment above which a query reads all of its frames.
const maxFilteredPackages = 64

// hashValue hashes the JSON string that starts at text, after its opening quote, up to the next quote.
func hashValue(text []byte) uint32 {
	value, _, _ := bytes.Cut(text, []byte{'"'})
	return crc32.ChecksumIEEE(value) >> 8
}

func appendHash(filter []byte, hash uint32) []byte {
	return append(filter, byte(hash>>16), byte(hash>>8), byte(hash))
}

// newFrameFilter returns the filter of lines. Quotes inside values are escaped, so each marker can only be a member.
func newFrameFilter(lines []byte) frameFilter {
	hashes := map[uint32]bool{}
	for _, marker := range []string{`package":"`, `verdict":"`} {
		for _, remainder, isFound := bytes.Cut(lines, []byte(marker)); isFound; _, remainder, isFound = bytes.Cut(remainder, []byte(marker)) {
			hashes[hashValue(remainder)] = true
		}
	}
	filter := make(frameFilter, 0, 3*len(hashes))
	for _, hash := range slices.Sorted(maps.Keys(hashes)) {
		filter = appendHash(filter, hash)
	}
	return filter
}

// mayContain returns false only if no event of the frame has value as its package or as a verdict.
func (f frameFilter) mayContain(value string) bool {
	return f == nil || bytes.Contains(f, appendHash(nil, hashValue(marshalJSON(value)[1:])))
}
