package session

import (
	"context"
	"errors"
	"fmt"
	"net/http"

	"offing/internal/agent/hook"
	"offing/internal/agent/review"
	"offing/internal/api"
	"offing/internal/config"
)

// InstalledHook is the configuration and the --ring flag of a hook that is registered on the host.
type InstalledHook struct {
	Config *hook.Config
	Ring   string
}

// mergeHookSections returns the [hook] section of the session: the rules of its ring from its own configuration and
// from the mirror, and the rules that the installed hooks enforce on the host.
func mergeHookSections(ctx context.Context, opts *Options, mirror *mirrorConnection) (hook.EvaluationConfig, error) {
	ring := mirror.identity.Ring
	section, err := opts.HookConfig.FilterByRing(ring)
	if err != nil {
		return section, err
	}
	for _, installed := range opts.InstalledHooks {
		hostSection, err := installed.Config.FilterByRing(installed.Ring)
		if err != nil {
			return section, fmt.Errorf("the installed hook: %w", err)
		}
		section.MergeSection(hostSection)
		// An error means that the file does not define the session's ring, so it has no further rules for that ring.
		if ringSection, err := installed.Config.FilterByRing(ring); err == nil {
			section.MergeSection(ringSection)
		}
	}
	if opts.Mirror == nil {
		return section, nil // The embedded mirror has the session's configuration.
	}

	ctx, cancel := context.WithTimeout(ctx, callTimeout)
	defer cancel()
	var mirrorSection hook.EvaluationConfig
	err = mirror.client.GetHookConfig(ctx, &mirrorSection)
	if apiErr, ok := errors.AsType[*api.Error](err); ok && apiErr.Status == http.StatusNotFound {
		printNotice(opts.Messages, "the mirror's version does not send hook rules, so only the local rules apply; upgrade the mirror")
	} else if err != nil {
		return section, fmt.Errorf("get the mirror's hook rules: %w", err)
	}
	section.MergeSection(mirrorSection)
	return section, nil
}

// buildHookConfig returns the sandbox's configuration file. It contains only section and, if reviewerURL is set, the
// review section with that URL.
func buildHookConfig(opts *Options, section hook.EvaluationConfig, reviewerURL string) ([]byte, error) {
	section.AdaptToSandbox(len(opts.Config.Egress.Allow) > 0)
	sections := []config.Section{{Key: "hook", Value: &section}}
	if cfg := opts.HookConfig.Review; reviewerURL != "" {
		sections = append(sections, config.Section{Key: "review", Value: &review.Config{
			Model: cfg.Model, API: cfg.API, URL: config.URL(reviewerURL), Instructions: cfg.Instructions, Timeout: cfg.Timeout,
		}})
	}
	return config.MarshalSections(sections...)
}
