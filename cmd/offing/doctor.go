package main

import (
	"cmp"
	"context"
	"fmt"
	"os"
	"path/filepath"
	"strings"

	"offing/internal/agent/hook"
	"offing/internal/agent/integration"
	"offing/internal/agent/watchdog"
	"offing/internal/config"
	"offing/internal/ecosystem"

	"offing/internal/client/doctor"
	"offing/internal/client/login"
)

type doctorCommand struct {
	clientFlags
	Fix    bool   `help:"Repair the package managers' configuration, and evict denied versions from their caches."`
	Config string `type:"path" placeholder:"FILE" help:"Configuration file of the hook (default: the file that it was installed with)."`
}

func (c *doctorCommand) Run(ctx context.Context, term *console) error {
	user, err := ecosystem.GetCurrentUser()
	if err != nil {
		return err
	}
	dir, err := os.Getwd()
	if err != nil {
		return err
	}
	client, savedToken, err := newSetupClient(c.clientFlags, user.Home, dir)
	if err != nil {
		return err
	}
	if client.Token = cmp.Or(client.Token, savedToken); client.Token == "" {
		if client.Token, err = login.FetchJobToken(ctx, os.Getenv); err != nil {
			return err
		}
	}
	buildReport := doctor.RunDiagnostics
	if c.Fix {
		buildReport = doctor.RepairFindings
	}
	report := buildReport(ctx, doctor.Options{Ecosystems: ecosystems, User: user, Dir: dir, API: client, AgentLayers: c.listAgentLayers(user, dir)})
	host, _ := os.Hostname() // The report is useful without it.
	report.SubmitReport(ctx, client, filepath.Base(user.Home)+"@"+host)
	if err := cmp.Or(ctx.Err(), c.printResult(term.out, report, func(t *table) { printDoctorReport(t, report) })); err != nil {
		return err
	}
	if len(report.Findings) > 0 {
		return errNotAllowed
	}
	return nil
}

// listAgentLayers returns the state of each containment layer other than the mirror.
func (c *doctorCommand) listAgentLayers(user ecosystem.User, dir string) (layers []doctor.Layer) {
	for _, status := range integration.NewMachine(user.Home).InspectHooks(dir) {
		layers = append(layers, doctor.NewLayer("hook:"+string(status.Agent), status.Active, strings.Join(status.Warnings, "; "), status.Reason))
	}
	reviewer := doctor.Layer{Name: "reviewer"}
	if cfg, err := loadInstalledHookConfig(user, c.Config); err != nil {
		reviewer.Detail = err.Error()
	} else {
		reviewer = doctor.NewLayer(reviewer.Name, cfg.Review.Model != "", cfg.Review.Model, "review.model is not set")
	}
	return append(layers,
		doctor.NewLayer("watcher", watchdog.IsRunning(user.Home), "", `start it with "offing watch"`),
		reviewer,
		doctor.NewLayer("run", user.Getenv("OFFING_RUN") != "", `this command runs inside "offing run"`, `this command runs outside "offing run"`))
}

// loadInstalledHookConfig loads the hook's configuration from file. If file is
// empty, it uses the file that the hook was installed with, or else OFFING_CONFIG.
func loadInstalledHookConfig(user ecosystem.User, file string) (*hook.Config, error) {
	return loadHookConfig(config.Sources{File: cmp.Or(file, integration.NewMachine(user.Home).FindHookFlag("--config")), Env: user.Getenv})
}

func printDoctorReport(t *table, report *doctor.Report) {
	for _, change := range report.Changes {
		t.writeRow(change)
	}
	if len(report.Changes) > 0 {
		t.writeRow()
	}
	t.writeRow("Clients")
	for _, client := range report.Clients {
		t.writeRow("  "+client.Name, map[bool]string{true: "uses the mirror", false: "does not use the mirror"}[client.Mirrored], client.Registry)
	}
	t.writeHeading("Agent containment")
	for _, layer := range report.Layers {
		t.writeRow("  "+layer.Name, map[bool]string{true: "on", false: "off"}[layer.On], layer.Detail)
	}
	printDoctorFindings(t, report.Findings)
	t.writeHeading(fmt.Sprintf("Findings: %d", len(report.Findings)))
	for _, note := range report.Notes {
		t.writeRow(note)
	}
}

func printDoctorFindings(t *table, findings []doctor.Finding) {
	for _, finding := range findings {
		const maxDetails = 10
		t.writeHeading(finding.Subject + ": " + finding.Problem)
		for _, detail := range finding.Details[:min(len(finding.Details), maxDetails)] {
			t.writeRow("    " + detail)
		}
		if omittedCount := len(finding.Details) - maxDetails; omittedCount > 0 {
			t.writeRow(fmt.Sprintf("    and %d more; --json lists them all", omittedCount))
		}
		t.writeRow("  Fix: " + finding.Fix)
	}
}
