package rules

import (
	"fmt"
	"maps"
	"testing"

	"pgregory.net/rapid"
)

func TestBuildState_IsOrderIndependent(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		var changes []*Change
		expected := map[string]bool{}
		for i := range rapid.IntRange(1, 6).Draw(t, "rules") {
			id, request := fmt.Sprint("rule", i), fmt.Sprint("request", i)
			changes = append(changes, &Change{Approves: request, Rule: &Rule{ID: id, RequestID: request}})
			switch rapid.IntRange(0, 2).Draw(t, "outcome") {
			case 0:
				expected[id] = true
			case 1:
				changes = append(changes, &Change{Cancels: []string{id}})
			case 2:
				changes = append(changes, &Change{Denies: request})
			}
		}
		actual := map[string]bool{}
		for _, rule := range buildState(rapid.Permutation(changes).Draw(t, "order"), nil).Rules {
			actual[rule.ID] = true
		}
		if !maps.Equal(actual, expected) {
			t.Fatalf("active rules: %v, expected %v", actual, expected)
		}
	})
}
