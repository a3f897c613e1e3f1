package hook

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"strings"

	"offing/registry/policy"
)

// namedRule is an operator rule with the name of its configuration section.
type namedRule struct {
	name string
	RuleConfig
}

// listRingRules returns the operator rules that apply to the ring name, sorted by rule name, and whether cfg defines
// that ring. For an undefined ring it returns only the rules that apply to all rings.
func listRingRules(cfg *Config, name string) (rules []namedRule, known bool) {
	ring, known := cfg.Rings.GetRing(cmp.Or(name, policy.DefaultRing))
	for _, name := range slices.Sorted(maps.Keys(cfg.Hook.Rules)) {
		rule := cfg.Hook.Rules[name]
		if rule.Ring == "" || rule.Ring == policy.DefaultRing || known && ring.IsWithin(rule.Ring) {
			rules = append(rules, namedRule{name, rule})
		}
	}
	return rules, known
}

// FilterByRing returns the [hook] section with only the rules that apply to ring, each without its Ring, for a hook
// that has no [rings] sections. It fails if ring is undefined and some rule is limited to a ring.
func (c *Config) FilterByRing(ring string) (EvaluationConfig, error) {
	rules, known := listRingRules(c, ring)
	if !known && len(rules) < len(c.Hook.Rules) {
		return EvaluationConfig{}, fmt.Errorf("some hook rules are limited to rings, but the configuration does not define the session's ring; add a [rings.%s] section", ring)
	}
	section := c.Hook
	section.Rules = map[string]RuleConfig{}
	for _, rule := range rules {
		rule.Ring = ""
		section.Rules[rule.name] = rule.RuleConfig
	}
	return section, nil
}

// DescribeRules returns the rules of ring as sentences for an agent's instructions. If cfg is nil, it returns only the
// built-in rules.
func DescribeRules(cfg *Config, ring string) []string {
	sentences := []string{
		"Install packages by name through the mirror. Never name another registry or index, and never download from a public registry directly.",
		"Never run downloaded or decoded code, or inline interpreter code that starts processes or reaches remote hosts.",
		"An install from a URL or git needs the user's approval, as does a change to a package manager's configuration or to the agent's hook configuration.",
		"Never stop or uninstall Offing, read its tokens, or run its commands that grant access or relax the policy; use `offing request` instead.",
	}
	if cfg == nil {
		return sentences
	}
	rules, _ := listRingRules(cfg, ring)
	for _, rule := range rules {
		sentences = append(sentences, rule.formatSentence())
	}
	return sentences
}

func (r namedRule) formatSentence() string {
	var actions []string
	if len(r.Command) > 0 {
		actions = append(actions, "run `"+strings.Join(r.Command, "` or `")+"`")
	}
	if len(r.Tool) > 0 {
		actions = append(actions, "use a tool named `"+strings.Join(r.Tool, "` or `")+"`")
	}
	if len(r.ExceptTool) > 0 {
		actions[len(actions)-1] += ", except `" + strings.Join(r.ExceptTool, "` and `") + "`"
	}
	format := map[RuleAction]string{
		ActionDeny:   "Never %s",
		ActionAsk:    "The user must approve before you %s",
		ActionReview: "A reviewer checks the call before you %s",
	}[r.Verdict]
	sentence := fmt.Sprintf(format, strings.Join(actions, ", or "))
	if r.Reason != "" {
		sentence += ": " + strings.TrimRight(r.Reason, ".")
	}
	return sentence + "."
}
