package osv

import (
	"math/rand/v2"
	"slices"
	"testing"
)

func TestSortRows_EqualsComparisonSort(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 1))
	for _, rowCount := range []int{0, 1, 7, 8, 9, 100, 10_000} {
		var rows []uint64
		for range rowCount {
			// A large shift produces duplicates and one full bucket.
			rows = append(rows, random.Uint64()>>(60*random.IntN(2)))
		}
		h := hashIndex{unsortedRows: slices.Collect(slices.Chunk(rows, 64))}
		expected := slices.Compact(slices.Sorted(slices.Values(rows)))
		if h.sortRows(); !slices.Equal(h.rows, expected) {
			t.Errorf("%d rows are not sorted and distinct", rowCount)
		}
	}
}
