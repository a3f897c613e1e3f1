package main

import (
	"maps"
	"os"
	"slices"

	"offing/internal/agent/hook"
	"offing/internal/config"
	"offing/internal/server"
)

type configCommand struct {
	Check configCheckCommand `cmd:"" help:"Validate a configuration and the files that it names, without starting anything, and print its policy."`
}

type configCheckCommand struct {
	Config string `placeholder:"FILE" help:"TOML configuration file. OFFING_* variables also apply."`
	JSON   bool   `name:"json" help:"Print JSON."`
}

// configReport is the output of the command.
type configReport struct {
	Hash     string        `json:"hash"`
	Policy   server.Policy `json:"policy"`
	Warnings []string      `json:"warnings"`
}

func (c *configCheckCommand) Run(term *console) error {
	cfg, err := loadConfig(config.Sources{File: c.Config, Env: os.Getenv})
	if err != nil {
		return err
	}
	if err := cfg.Server.CheckFiles(); err != nil {
		return err
	}
	if _, err := hook.NewEvaluator(cfg.Hook, ecosystems, "", "http://"+config.DefaultListen, hook.GetProtectedPaths(c.Config)); err != nil {
		return err
	}
	policy := cfg.Server.GetSharedPolicy()
	report := configReport{policy.GetHash(), policy, cfg.Server.ListWarnings()}
	return (&clientFlags{JSON: c.JSON}).printResult(term.out, report, func(t *table) {
		for _, key := range slices.Sorted(maps.Keys(policy)) {
			t.writeRow(key, policy[key])
		}
		t.writeHeading("The configuration is valid. Its policy has the hash " + report.Hash + ".")
		for _, warning := range report.Warnings {
			t.writeRow("Warning: " + warning + ".")
		}
	})
}
