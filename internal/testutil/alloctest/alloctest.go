// Package alloctest checks that a parser allocates memory in proportion to its input.
package alloctest

import (
	"runtime"
	"strconv"
	"strings"
	"testing"
)

const (
	// fixedOverhead is the number of bytes that a parser may allocate for any input, for buffers and error messages.
	fixedOverhead = 256 << 10
	// documentSize is large enough that fixedOverhead cannot hide the cost of each element.
	documentSize = 256 << 10
	maxAttempts  = 3
)

// AssertProportional fails the test if parse allocates more than factor bytes for each of inputSize bytes, plus
// 256 KiB. It counts every allocation in the process, including garbage, so the test must not be parallel. To exclude
// lazy initialization and other goroutines, it calls parse again after an excess; parse must therefore be repeatable.
//
// The race detector makes sync.Pool discard items, which multiplies the allocations of regexp and encoding/json. With it,
// parse is only called. .ci/run therefore repeats the fuzz seeds and the tests named *Allocation* without it.
func AssertProportional(t testing.TB, inputSize, factor int, parse func()) {
	t.Helper()
	limit := uint64(inputSize)*uint64(factor) + fixedOverhead
	var before, after runtime.MemStats
	for range maxAttempts {
		runtime.ReadMemStats(&before)
		parse()
		runtime.ReadMemStats(&after)
		if isRaceEnabled || after.TotalAlloc-before.TotalAlloc <= limit {
			return
		}
	}
	t.Errorf("allocated %d bytes for an input of %d bytes, expected at most %d (factor %d)", after.TotalAlloc-before.TotalAlloc, inputSize, limit, factor)
}

// RepeatElement returns a document of about 256 KiB: prefix, copies of element, and suffix. Each "#" in element is
// replaced by the index of the copy. Use it for fuzz seeds, because a fuzzer rarely generates long repetitions.
func RepeatElement(prefix, element, suffix string) string {
	var document strings.Builder
	document.WriteString(prefix)
	for i := 0; document.Len() < documentSize; i++ {
		document.WriteString(strings.ReplaceAll(element, "#", strconv.Itoa(i)))
	}
	return document.String() + suffix
}
