package registry

import (
	"cmp"
	"strings"
)

// CompareDistance orders the versions a and b by their distance from reference. The nearer one shares more leading
// components with it. On a tie, a version that is not below reference is nearer than one that is.
func (d *Descriptor) CompareDistance(reference, a, b string) int {
	if order := cmp.Compare(CountSharedComponents(b, reference), CountSharedComponents(a, reference)); order != 0 {
		return order
	}
	if d.CompareVersions(a, reference) >= 0 && d.CompareVersions(b, reference) >= 0 {
		return d.CompareVersions(a, b)
	}
	return d.CompareVersions(b, a)
}

// CountSharedComponents returns the number of leading dot-separated components that two versions have in common.
func CountSharedComponents(a, b string) (count int) {
	as, bs := strings.Split(a, "."), strings.Split(b, ".")
	for count < min(len(as), len(bs)) && as[count] == bs[count] {
		count++
	}
	return count
}
