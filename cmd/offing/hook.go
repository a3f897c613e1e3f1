package main

import (
	"cmp"
	"context"
	"errors"
	"os"
	"os/exec"
	"slices"
	"strings"

	"offing/internal/agent/hook"
	"offing/internal/agent/integration"
	"offing/internal/api"
	"offing/internal/client/auditqueue"
	"offing/internal/config"
)

type hookCommand struct {
	Evaluate  hookEvaluateCommand  `cmd:"" name:"judge" default:"withargs" help:"Evaluate the tool call on standard input. This is the default subcommand."`
	Test      hookTestCommand      `cmd:"" help:"Print the verdict on a shell command, and the rule that produces it."`
	Install   hookInstallCommand   `cmd:"" help:"Register the hook with the coding agents (${agents})."`
	Uninstall hookUninstallCommand `cmd:"" help:"Remove the hook from the coding agents' configuration."`
	Send      hookSendCommand      `cmd:"" name:"ship" hidden:"" help:"Send queued events to the audit log."`
}

// hookFlags select the rules and the mirror of the hook.
type hookFlags struct {
	Config string `placeholder:"FILE" help:"Configuration file with the operator's rules."`
	Server string `placeholder:"URL" help:"URL of the mirror (default: from --config, then from setup, then ${server})."`
	Ring   string `help:"Ring whose rules apply."`
}

// applyEnvDefaults fills the unset flags from OFFING_CONFIG and OFFING_SERVER.
func (f *hookFlags) applyEnvDefaults() {
	f.Config, f.Server = cmp.Or(f.Config, os.Getenv("OFFING_CONFIG")), cmp.Or(f.Server, os.Getenv("OFFING_SERVER"))
}

// loadConfig loads f.Config without environment overrides. It returns a client even with an error, so that the caller
// can log the failure.
func (f *hookFlags) loadConfig() (*hook.Config, *api.Client, error) {
	cfg, err := loadConfig(config.Sources{File: f.Config})
	if err != nil {
		cfg = &appConfig{}
	}
	server := f.Server
	if server == "" && f.Config != "" && err == nil {
		server = string(cfg.Server.PublicURL)
		if cfg.Server.Listen.IsLoopback() {
			server = cmp.Or(server, string(cfg.Server.Listen))
		}
	}
	client, serverErr := (&clientFlags{Server: server}).newOfflineClient()
	return cfg.Hook, cmp.Or(client, &api.Client{}), errors.Join(err, serverErr)
}

type hookEvaluateCommand struct {
	Agent string `enum:",${agents}" default:"" placeholder:"NAME" help:"Calling agent (one of ${agents}). With this flag, OFFING_CONFIG and OFFING_SERVER are ignored."`
	hookFlags
}

// parseHookFastPath parses the command line with which an agent runs the hook, because initialising kong takes longer
// than evaluating a call. It returns false for any other command line, including an invalid one, which kong then
// handles.
func parseHookFastPath(args []string) (*hookEvaluateCommand, bool) {
	if len(args)%2 == 0 || args[0] != "hook" {
		return nil, false
	}
	c := &hookEvaluateCommand{}
	flags := map[string]*string{"--agent": &c.Agent, "--config": &c.Config, "--server": &c.Server, "--ring": &c.Ring}
	for pair := range slices.Chunk(args[1:], 2) {
		value, known := flags[pair[0]]
		if !known || strings.HasPrefix(pair[1], "-") {
			return nil, false
		}
		*value = pair[1]
	}
	return c, c.Agent == "" || integration.Agent(c.Agent).GetDescriptor() != nil
}

func (c *hookEvaluateCommand) Run(ctx context.Context, term *console) error {
	// An installed hook has --agent, and ignores the environment because a project's files can set it.
	if c.Agent == "" {
		c.applyEnvDefaults()
	}
	// A proxy could impersonate a mirror that does not use TLS.
	os.Unsetenv("HTTP_PROXY")
	os.Unsetenv("http_proxy")
	cfg, client, err := c.loadConfig()
	h := hook.Hook{
		Agent: cmp.Or(integration.Agent(c.Agent).GetDescriptor(), integration.CodingAgents[0]), Ecosystems: ecosystems, Ring: c.Ring, Paths: hook.GetProtectedPaths(c.Config),
		Config: cfg, ConfigErr: err, Client: client, Getenv: os.Getenv,
		IsRegistered: isHookRegistered,
		NewSenderCommand: func() (*exec.Cmd, error) {
			program, err := os.Executable()
			return exec.Command(program, "hook", "ship", "--server", client.Server), err
		},
	}
	return exitStatus(h.HandleCall(ctx, os.Stdin, term.out, term.err))
}

// isHookRegistered reports whether the agent runs this process's exact command line at event.
func isHookRegistered(event string) bool {
	// Only a command line from "hook install" can match, and that has --agent NAME as its first flag.
	home, err := os.UserHomeDir()
	if err != nil || len(os.Args) < 4 || os.Args[2] != "--agent" {
		return false
	}
	return integration.NewMachine(home).IsRegisteredForEvent(event, slices.Concat(os.Args[:2], os.Args[4:])...)
}

type hookTestCommand struct {
	Command string `arg:"" optional:"" help:"Shell command to evaluate, as one argument. It is not run."`
	Tool    string `placeholder:"NAME" help:"Evaluate a call of the tool NAME instead of a shell command."`
	JSON    bool   `name:"json" help:"Print JSON."`
	hookFlags
}

func (c *hookTestCommand) Run(term *console) error {
	if strings.TrimSpace(c.Command) == "" && c.Tool == "" {
		return errors.New(`pass a quoted command, as in offing hook test 'npm install left-pad', or --tool NAME`)
	}
	c.applyEnvDefaults()
	cfg, client, err := c.loadConfig()
	if err != nil {
		return err
	}
	evaluator, err := hook.NewEvaluator(cfg, ecosystems, c.Ring, client.Server, hook.GetProtectedPaths(c.Config))
	if err != nil {
		return err
	}
	dir, err := os.Getwd()
	if err != nil {
		return err
	}
	verdict := evaluator.EvaluateCall(integration.Call{Tool: cmp.Or(c.Tool, integration.ShellTool), Command: c.Command, Dir: dir})
	if cfg.Review.Model == "" {
		verdict = verdict.WithoutReviewer()
	}
	err = (&clientFlags{JSON: c.JSON}).printResult(term.out, verdict, func(t *table) {
		t.writeRow(verdict.Level.String())
		t.writeField("rule", verdict.Rule)
		t.writeField("why", verdict.Reason)
		t.writeField("next", verdict.Hint)
		t.writeField("sensitive by", verdict.Review)
	})
	if err == nil && verdict.Level != integration.Pass {
		return errNotAllowed
	}
	return err
}

type hookSendCommand struct {
	Server string `required:"" placeholder:"URL" help:"URL of the mirror."`
}

func (c *hookSendCommand) Run(ctx context.Context) error {
	client, err := (&clientFlags{Server: c.Server}).newClient()
	if err != nil {
		return err
	}
	return auditqueue.NewQueue(client).RunSender(ctx)
}
