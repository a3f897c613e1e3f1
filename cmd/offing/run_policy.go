package main

import (
	"errors"
	"fmt"
	"io"
	"os"
	"slices"
	"strings"

	"offing/internal/agent/integration"
	"offing/internal/agent/session"
	"offing/internal/api"
	"offing/internal/client/setup"
	"offing/internal/config"
	"offing/internal/lib/sanitize"
)

// selectMirror returns the client of the mirror that --server names, that setup saved, or that an installed hook
// reports to, in that order. It returns nil for the embedded mirror, which flags select if they are not empty.
func (c *runCommand) selectMirror(flags serverFlags, hooks []integration.Registration, messages io.Writer) (*api.Client, error) {
	server, isEmbedded := strings.TrimSpace(c.Server), flags != serverFlags{}
	if server != "" && isEmbedded {
		return nil, errors.New("--storage, --min-age and --osv apply only to the embedded mirror; omit them, or unset --server and OFFING_SERVER")
	}
	if server == "" {
		home, _ := os.UserHomeDir() // The session reports both errors.
		dir, _ := os.Getwd()
		saved, err := setup.LoadSavedEndpoint(home, dir)
		if err != nil {
			return nil, fmt.Errorf("find the mirror that setup saved: %w", err)
		}
		server = saved.Server
	}
	for _, registration := range hooks {
		if server == "" {
			server = registration.GetFlag("--server")
		}
	}
	if server != "" && isEmbedded {
		fmt.Fprintf(messages, "offing: --storage, --min-age or --osv selects the embedded mirror, so the blocks, hook rules and audit log of %s do not apply\n",
			sanitize.ReplaceUnprintable(sanitize.RedactURL(server)))
	}
	if server == "" || isEmbedded {
		return nil, nil
	}
	return (&clientFlags{Server: server}).newClient()
}

// addInstalledHooks adds the configuration of hooks to opts. The first reviewer applies if opts has none.
func addInstalledHooks(opts *session.Options, hooks []integration.Registration) error {
	var added [][2]string
	for _, registration := range hooks {
		file, ring := registration.GetFlag("--config"), registration.GetFlag("--ring")
		if file == "" || slices.Contains(added, [2]string{file, ring}) {
			continue
		}
		added = append(added, [2]string{file, ring})
		cfg, err := loadConfig(config.Sources{File: file})
		if err != nil {
			return fmt.Errorf("load the rules of the hook in %s: %w", registration.Dir, err)
		}
		opts.InstalledHooks = append(opts.InstalledHooks, session.InstalledHook{Config: cfg.Hook, Ring: ring})
		opts.ConfigFiles = append(opts.ConfigFiles, file)
		opts.KeyFiles = append(opts.KeyFiles, string(cfg.Hook.Review.KeyFile))
		if opts.HookConfig.Review.Model == "" {
			opts.HookConfig.Review = cfg.Hook.Review
		}
	}
	return nil
}
