package session

import (
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"io"
	"maps"
	"slices"
	"strings"

	"offing/internal/agent/egress"
	"offing/internal/agent/hook"
	"offing/internal/api"
	"offing/internal/config"
	"offing/internal/lib/ascii"
	"offing/internal/lib/textfile"
)

// SenderConfig is a [senders.NAME] section: the profile of a person for whom an agent acts.
type SenderConfig struct {
	// Ring replaces run.ring.
	Ring string `toml:"ring"`
	// Tools has patterns for the tools that the agent may call. If it is empty, only the ring's hook rules apply.
	Tools []string `toml:"tools"`
	// Notes is a text file that becomes part of the agent's instructions.
	Notes config.Path `toml:"notes"`
}

const maxSenderNameLength, maxNotesSize = 64, 32 << 10

// Validate implements config.Validator. A sender's name becomes part of a token's name.
func (c *Config) Validate() error {
	for _, name := range slices.Sorted(maps.Keys(c.Senders)) {
		if name == "" || len(name) > maxSenderNameLength || !ascii.IsToken(name, "._@+-") {
			return fmt.Errorf("[senders.%q]: a sender's name has up to %d letters, digits and ._@+-", name, maxSenderNameLength)
		}
	}
	return nil
}

func (o *Options) getSenderName() string {
	if o.Sender == nil {
		return ""
	}
	return *o.Sender
}

// getSender returns the profile of the run's sender, which is zero if there is none.
func (o *Options) getSender() SenderConfig { return o.Config.Senders[o.getSenderName()] }

// getHomeName returns the name of the sandbox's home directory in the workspace's state directory. The hash separates
// names that differ only in case.
func (o *Options) getHomeName() string {
	if o.Sender == nil {
		return "home"
	}
	return fmt.Sprintf("home-%s-%.4x", *o.Sender, sha256.Sum256([]byte(*o.Sender)))
}

// refuseSender records that the run id was not started because opts.Sender is unknown, and returns that as an error.
func refuseSender(ctx context.Context, opts Options, id string) error {
	refusal := fmt.Errorf("the sender %.100q is unknown, so the command was not started; add a [senders.NAME] section to the configuration", *opts.Sender)
	// A child token cannot have the name, which is untrusted.
	named := opts
	opts.Sender = nil
	mirror, err := connectMirror(ctx, &opts, id)
	if err != nil {
		return errors.Join(refusal, fmt.Errorf("log the refusal: %w", err))
	}
	events := newRecorder(mirror)
	finish, err := events.startTranscript(&named, "", func(error) {})
	events.addEvent(api.Event{Kind: api.EventRun, Action: "refuse", Subject: strings.Join(opts.Command, " "), Verdict: egress.VerdictDeny, Reason: refusal.Error()})
	if events.startFlusher(ctx)(io.Discard); err == nil {
		finish(0, refusal)
	}
	return errors.Join(refusal, err, mirror.close(ctx))
}

// addToolRule makes section deny the tools that the sender may not call.
func (s SenderConfig) addToolRule(section *hook.EvaluationConfig) {
	if len(s.Tools) > 0 {
		section.MergeSection(hook.EvaluationConfig{Rules: map[string]hook.RuleConfig{
			"sender-tools": {Tool: []string{"*"}, ExceptTool: s.Tools, Verdict: hook.ActionDeny, Reason: "the sender's profile does not include it"},
		}})
	}
}

// buildContext returns the text of $OFFING_CONTEXT: the rules of the session's ring, and the sender's notes.
func buildContext(opts *Options, identity api.Identity, section hook.EvaluationConfig) (string, error) {
	var text strings.Builder
	fmt.Fprintf(&text, "# Offing\n\nYou run in Offing's sandbox, in the ring %q. Its package mirror hides and refuses versions that are "+
		"younger than %s, vulnerable, suspicious or malicious.\n\n", identity.Ring, identity.MinAge)
	for _, sentence := range hook.DescribeRules(&hook.Config{Hook: section, Rings: opts.HookConfig.Rings}, identity.Ring) {
		fmt.Fprintln(&text, "-", sentence)
	}
	text.WriteString("\nIf an install fails, `offing why` shows what was refused. To request a version and wait for a person's decision, run " +
		"`offing request npm:NAME@VERSION --reason TEXT --wait`. To ask a person a question and wait for the answer, run `offing ask QUESTION`.\n")
	if opts.Sender != nil {
		fmt.Fprintf(&text, "\nYou act for %s.\n", *opts.Sender)
	}
	if path := opts.getSender().Notes; path != "" {
		notes, err := textfile.ReadText(string(path))
		if err != nil {
			return "", fmt.Errorf("read senders.%s.notes: %w", *opts.Sender, err)
		} else if len(notes) > maxNotesSize {
			return "", fmt.Errorf("senders.%s.notes has %d bytes, and the limit is %d; shorten %s", *opts.Sender, len(notes), maxNotesSize, path)
		}
		fmt.Fprintf(&text, "\n## Notes of %s\n\n%s\n", *opts.Sender, notes)
	}
	return text.String(), nil
}

// restrictRoutes disables each route that is limited to a ring which does not contain ring.
func restrictRoutes(opts *Options, routes []*egress.Route, ring string) {
	configured, isConfigured := opts.HookConfig.Rings.GetRing(ring)
	for _, route := range routes {
		route.IsOutsideRing = route.Ring != "" && route.Ring != ring && (!isConfigured || !configured.IsWithin(route.Ring))
	}
}
