package main

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"offing/internal/agent/hook"
	"offing/internal/agent/integration"
	"offing/internal/client/setup"
	"offing/internal/lib/sanitize"
)

// scopeFlags select the user or the managed configuration of the agents.
type scopeFlags struct {
	Managed bool   `help:"Use the machine-wide configuration, which no user or project can override. Requires root."`
	Root    string `type:"path" placeholder:"DIR" help:"Resolve machine-wide paths below DIR, to test --managed without root."`
}

func (f scopeFlags) resolveScope() (integration.Machine, integration.Scope, error) {
	home, err := os.UserHomeDir()
	machine := integration.NewMachine(home)
	machine.Root = f.Root
	if f.Managed {
		return machine, integration.ManagedScope, nil
	}
	return machine, integration.UserScope, err
}

// agentSelectionFlags are the flags that install and uninstall share.
type agentSelectionFlags struct {
	scopeFlags
	Only []integration.Agent `enum:"${agents}" default:"${agents}" placeholder:"AGENT" help:"Limit the command to these agents (default: ${agents})."`
}

func (c agentSelectionFlags) listAgents() (agents []*integration.CodingAgent) {
	for _, name := range c.Only {
		agents = append(agents, name.GetDescriptor())
	}
	return agents
}

func (c agentSelectionFlags) printChanges(term *console, changes []integration.Change, err error) error {
	for _, change := range changes {
		fmt.Fprintln(term.out, sanitize.ReplaceUnprintable("Changed "+change.Path))
		for _, overwritten := range change.Overwritten {
			fmt.Fprintln(term.out, sanitize.ReplaceUnprintable("  "+overwritten))
		}
	}
	if c.Managed && errors.Is(err, fs.ErrPermission) {
		return fmt.Errorf("%w\nthe machine-wide configuration requires root: run this command with sudo", err)
	}
	if err == nil && len(changes) == 0 {
		fmt.Fprintln(term.out, "Nothing to change.")
	}
	return err
}

type hookInstallCommand struct {
	agentSelectionFlags
	hookFlags
}

// buildHookCommand returns the command line to register. It validates the flags, since an invalid value would make the
// hook deny every call.
func (c *hookInstallCommand) buildHookCommand(home string) ([]string, error) {
	// The installed hook ignores the environment, so the current values become flags.
	c.applyEnvDefaults()
	if c.Server == "" && c.Config == "" && !c.Managed {
		saved, err := setup.LoadSavedEndpoint(home, home)
		if err != nil {
			return nil, err
		}
		c.Server = saved.Server
	}
	cfg, client, err := c.loadConfig()
	if err != nil {
		return nil, err
	}
	if _, err := hook.NewEvaluator(cfg, ecosystems, c.Ring, client.Server, hook.GetProtectedPaths(c.Config)); err != nil {
		return nil, err
	}
	program, err := integration.FindExecutablePath()
	if err != nil {
		return nil, err
	}
	command := []string{program, "hook"}
	if c.Config != "" {
		path, err := filepath.Abs(c.Config)
		if err != nil {
			return nil, err
		}
		command = append(command, "--config", path)
	}
	if c.Server != "" {
		if sanitize.RedactURL(client.Server) != client.Server {
			return nil, errors.New("the mirror's URL contains credentials, which the agent could read in its configuration; remove them and set OFFING_TOKEN")
		}
		command = append(command, "--server", client.Server)
	}
	if c.Ring != "" {
		command = append(command, "--ring", c.Ring)
	}
	return command, nil
}

func (c *hookInstallCommand) Run(term *console) error {
	machine, scope, err := c.resolveScope()
	if err != nil {
		return err
	}
	command, err := c.buildHookCommand(machine.Home)
	if err != nil {
		return err
	}
	changes, err := machine.InstallHook(scope, c.listAgents(), command)
	if err := c.printChanges(term, changes, err); err != nil {
		return err
	}
	var result error
	for _, status := range machine.InspectHooks(".") {
		if !slices.Contains(c.Only, status.Agent) {
			continue
		}
		state := "on"
		if !status.Active {
			state, result = "off: "+status.Reason, errNotAllowed
		}
		fmt.Fprintf(term.out, "%s: the hook is %s\n", status.Agent.GetDescriptor().Title, sanitize.ReplaceUnprintable(strings.Join(append([]string{state}, status.Warnings...), "; ")))
	}
	return result
}

type hookUninstallCommand struct{ agentSelectionFlags }

func (c *hookUninstallCommand) Run(term *console) error {
	machine, scope, err := c.resolveScope()
	if err != nil {
		return err
	}
	changes, err := machine.UninstallHook(scope, c.listAgents())
	return c.printChanges(term, changes, err)
}
