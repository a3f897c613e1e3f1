package hook

import (
	"maps"
	"slices"
	"strings"
	"time"

	"offing/internal/agent/integration"
	"offing/internal/agent/review"
	"offing/internal/config"
	"offing/internal/config/ringconfig"
)

// Config is the configuration that the hook reads. It holds the [hook] and [review] sections, so its config.Section
// has an empty Key.
type Config struct {
	Hook   EvaluationConfig `toml:"hook"`
	Review review.Config    `toml:"review"`

	// Rings resolves the ring names in Hook.Rules.
	Rings *ringconfig.Config
	// PublicURL and Storage are copies of the server's keys: another URL of the mirror, and a protected path.
	PublicURL config.PublicURL
	Storage   config.Location
}

// EvaluationConfig is the [hook] section. A mirror sends it as JSON to each run.
type EvaluationConfig struct {
	// MaxCommand is the maximum size of a shell command.
	MaxCommand config.Size `toml:"max_command" json:"max_command,omitzero"`
	// Timeout limits the evaluation of one call, excluding a model review.
	Timeout config.Interval `toml:"timeout" json:"timeout,omitzero"`
	// Unattended is true if no user responds to the agent's permission prompts.
	Unattended config.Bool `toml:"unattended" json:"unattended,omitzero"`
	// Rules are the operator's rules, by name.
	Rules map[string]RuleConfig `toml:"rules" json:"rules,omitzero"`
	// Verdicts replace the verdicts of built-in rules, by rule name.
	Verdicts map[string]BuiltinVerdict `toml:"verdicts" json:"verdicts,omitzero"`
}

// BuiltinVerdict is a value in [hook.verdicts].
type BuiltinVerdict integration.Level

// UnmarshalText implements encoding.TextUnmarshaler.
func (v *BuiltinVerdict) UnmarshalText(text []byte) error {
	return config.ParseEnum(v, text, "pass", "ask", "deny")
}

// MarshalText implements encoding.TextMarshaler.
func (v BuiltinVerdict) MarshalText() ([]byte, error) { return integration.Level(v).MarshalText() }

// AdaptToSandbox makes the built-in rules that a sandbox already enforces pass, unless [hook.verdicts] names them.
// hasAllowedHosts is true if the sandbox can reach hosts whose traffic Offing does not see.
func (c *EvaluationConfig) AdaptToSandbox(hasAllowedHosts bool) {
	verdicts := map[string]BuiltinVerdict{ruleInlineCode.id: BuiltinVerdict(integration.Pass)}
	if !hasAllowedHosts {
		for _, r := range networkRules {
			verdicts[r.id] = BuiltinVerdict(integration.Pass)
		}
	}
	maps.Copy(verdicts, c.Verdicts)
	c.Verdicts = verdicts
}

// RuleConfig is a [hook.rules.NAME] section. Command or Tool must be set.
type RuleConfig struct {
	// Ring limits the rule to one ring and its descendants. Empty means all rings.
	Ring string `toml:"ring" json:"ring,omitzero"`
	// Command holds patterns, each a program followed by arguments that must all be present.
	Command []string `toml:"command" json:"command,omitzero"`
	// Tool holds patterns for the tool name.
	Tool []string `toml:"tool" json:"tool,omitzero"`
	// ExceptTool holds patterns for the tools that Tool does not match.
	ExceptTool []string   `toml:"except_tool" json:"except_tool,omitzero"`
	Verdict    RuleAction `toml:"verdict" json:"verdict"`
	Reason     string     `toml:"reason" json:"reason,omitzero"`
}

// RuleAction is the effect of a RuleConfig on a matching call. No action overrides a built-in rule.
type RuleAction uint8

// The values of RuleAction.
const (
	ActionDeny RuleAction = iota
	ActionAsk
	ActionReview
)

var ruleActionNames = []string{"deny", "ask", "review"}

// UnmarshalText implements encoding.TextUnmarshaler.
func (a *RuleAction) UnmarshalText(text []byte) error {
	return config.ParseEnum(a, text, ruleActionNames...)
}

// MarshalText implements encoding.TextMarshaler.
func (a RuleAction) MarshalText() ([]byte, error) { return []byte(ruleActionNames[a]), nil }

// NewConfig returns the defaults. rings must be loaded by the same call of config.Load.
func NewConfig(rings *ringconfig.Config) *Config {
	return &Config{
		Hook:   EvaluationConfig{MaxCommand: 1 << 20, Timeout: config.Interval(5 * time.Second)},
		Review: review.NewConfig(),
		Rings:  rings,
	}
}

// Validate implements config.Validator.
func (c *Config) Validate() error {
	var adjustableNames []string
	for _, r := range adjustableRules {
		adjustableNames = append(adjustableNames, r.id)
	}
	for _, name := range slices.Sorted(maps.Keys(c.Hook.Verdicts)) {
		if !slices.Contains(adjustableNames, name) {
			return config.NewKeyError("hook.verdicts."+name, "", "this rule does not exist or protects Offing itself; use one of %s", strings.Join(adjustableNames, ", "))
		}
	}
	for _, name := range slices.Sorted(maps.Keys(c.Hook.Rules)) {
		rule, key := c.Hook.Rules[name], "hook.rules."+name
		if len(rule.Command)+len(rule.Tool) == 0 {
			return config.NewKeyError(key, "", `the rule matches nothing; set command, such as "git push", or tool, such as "mcp__*"`)
		}
		for field, patterns := range map[string][]string{"command": rule.Command, "tool": rule.Tool} {
			if slices.ContainsFunc(patterns, func(pattern string) bool { return strings.TrimSpace(pattern) == "" }) {
				return config.NewKeyError(key+"."+field, "", "an item is empty; write a pattern, or remove the item")
			}
		}
		if rule.Ring != "" {
			if err := c.Rings.ValidateRingName(key+".ring", rule.Ring); err != nil {
				return err
			}
		}
	}
	return c.Review.Validate()
}
