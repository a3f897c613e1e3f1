package server

import (
	"fmt"
	"strings"

	"offing/internal/lib/textfile"
	"offing/internal/server/alert"
	"offing/registry"
	"offing/registry/policy"
)

// readPopularNames returns the canonical names in the file inspect.popular_names, by ecosystem ID. Each line is
// ECOSYSTEM:NAME, or a bare name for every ecosystem in which it is valid. "#" starts a comment.
func (c *Config) readPopularNames() (map[string][]string, error) {
	path := string(c.Inspect.PopularNames)
	if path == "" {
		return nil, nil
	}
	text, err := textfile.ReadText(path)
	if err != nil {
		return nil, fmt.Errorf("inspect.popular_names: %w", err)
	}
	names := map[string][]string{}
	for i, line := range strings.Split(strings.NewReplacer("\r\n", "\n", "\r", "\n").Replace(string(text)), "\n") {
		line, _, _ = strings.Cut(line, "#")
		if line = strings.TrimSpace(line); line == "" {
			continue
		}
		isValid := false
		for _, descriptor := range c.descriptors {
			if name, err := descriptor.CanonicalizeName(strings.TrimPrefix(line, descriptor.ID+":")); err == nil && descriptor.Inspection != nil {
				names[descriptor.ID], isValid = append(names[descriptor.ID], name), true
			}
		}
		if !isValid {
			return nil, fmt.Errorf("inspect.popular_names: %s:%d: %.100q is not the name of a package that is inspected; write one name on each line, such as npm:react or react", path, i+1, line)
		}
	}
	if len(names) == 0 {
		return nil, fmt.Errorf("inspect.popular_names: %s has no names; restore the list, or remove the key", path)
	}
	return names, nil
}

// raiseSuspicionAlert reports a suspicious release of a package that the mirror has delivered, once for each version.
// isInUse is true if the mirror had delivered that version before it found the signals.
func (s *Server) raiseSuspicionAlert(spec registry.Spec, signals []policy.Signal, isInUse bool) {
	outcome := "Clients have installed other versions of this package."
	if isInUse {
		outcome = fmt.Sprintf("The mirror had already delivered it, so it is still served. To list the recipients: offing exposure %s. To stop it: offing block %[1]s --reason WHY.", spec)
	}
	s.alerts.RaiseAlert(alert.Alert{
		Key: fmt.Sprintf("suspicious/%s/%t", spec, isInUse), Kind: string(policy.Suspicious), Package: spec.Package.String(), Version: spec.Version,
		Text: fmt.Sprintf("%s is suspicious (%s). %s To review it: offing diff %[1]s", spec, policy.FormatSignals(signals), outcome),
	})
}
