package hook

import (
	"cmp"
	"maps"
	"reflect"
	"slices"
	"strconv"
)

// MergeSection adds other to c, so that a call must satisfy both. The rules of both must already be filtered by ring.
// If two different rules have the same name, that of other gets a numeric suffix.
func (c *EvaluationConfig) MergeSection(other EvaluationConfig) {
	// A limit that c leaves at its default is taken from other.
	defaults := NewConfig(nil).Hook
	if c.MaxCommand == defaults.MaxCommand {
		c.MaxCommand = cmp.Or(other.MaxCommand, c.MaxCommand)
	}
	if c.Timeout == defaults.Timeout {
		c.Timeout = cmp.Or(other.Timeout, c.Timeout)
	}
	c.Unattended = c.Unattended || other.Unattended
	if c.Verdicts == nil {
		c.Verdicts = map[string]BuiltinVerdict{}
	}
	for name, verdict := range other.Verdicts {
		c.Verdicts[name] = max(c.Verdicts[name], verdict)
	}
	if c.Rules == nil {
		c.Rules = map[string]RuleConfig{}
	}
	for _, name := range slices.Sorted(maps.Keys(other.Rules)) {
		rule, uniqueName := other.Rules[name], name
		for suffix := 2; ; suffix++ {
			if existing, exists := c.Rules[uniqueName]; !exists || reflect.DeepEqual(existing, rule) {
				break
			}
			uniqueName = name + "-" + strconv.Itoa(suffix)
		}
		c.Rules[uniqueName] = rule
	}
}
