package alloctest

import (
	"strings"
	"testing"
)

// failureRecorder records a failure instead of reporting it.
type failureRecorder struct {
	testing.TB
	hasFailed bool
}

func (r *failureRecorder) Errorf(string, ...any) { r.hasFailed = true }

func TestAssertProportional_FailsOnlyAboveAllocationLimit(t *testing.T) {
	document := RepeatElement("", "a,", "")
	// Split allocates a 16-byte string header for each 2-byte element.
	for factor, expectedFailure := range map[int]bool{4: !isRaceEnabled, 9: false} {
		recorder := &failureRecorder{TB: t}
		AssertProportional(recorder, len(document), factor, func() { _ = strings.Split(document, ",") })
		if recorder.hasFailed != expectedFailure {
			t.Errorf("factor %d: hasFailed = %t, expected %t", factor, recorder.hasFailed, expectedFailure)
		}
	}
}
