package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"net/url"
	"os"
	"path/filepath"
	"runtime"
	"runtime/debug"
	"strings"
	"sync/atomic"

	"offing/internal/agent/egress"
	"offing/internal/agent/integration"
	"offing/internal/api"
	"offing/internal/server"
	"offing/registry/policy"

	"offing/internal/agent/session"
	"offing/internal/config"
)

type runCommand struct {
	Server   string                `env:"OFFING_SERVER" placeholder:"URL" help:"URL of the mirror (default: the URL saved by setup, or else an embedded mirror). OFFING_TOKEN holds your token."`
	Config   string                `env:"OFFING_CONFIG" placeholder:"FILE" help:"TOML configuration file for the sandbox, its hook and the embedded mirror."`
	Ring     string                `xor:"ring" placeholder:"RING" help:"Ring of the command (default: your ring)."`
	Allow    []egress.Destination  `placeholder:"HOST[:PORT]" help:"Host that the egress proxy allows (default ports: 80 and 443)."`
	Redirect []egress.RedirectRule `placeholder:"ECOSYSTEM=HOST" help:"Additional public host to answer from the mirror."`
	Route    []string              `sep:"none" placeholder:"NAME[=URL]" help:"Credential route, which adds the API key on the host: anthropic, openai or github."`
	Env      []string              `sep:"none" placeholder:"NAME[=VALUE]" help:"Environment variable to inherit or set."`
	Read     []string              `sep:"none" type:"path" placeholder:"PATH" help:"Additional path to expose read-only."`
	Write    []string              `sep:"none" type:"path" placeholder:"PATH" help:"Additional path to expose with write access."`
	Storage  string                `placeholder:"LOCATION" help:"Object store of the embedded mirror (default: in the user data directory)."`
	MinAge   string                `placeholder:"AGE" help:"Minimum age of the embedded mirror (default: 7d)."`
	OSV      string                `name:"osv" placeholder:"SOURCE" help:"Advisory source of the embedded mirror: a URL, a directory or \"off\" (default: OSV)."`

	Sender       *string         `xor:"ring" placeholder:"NAME" help:"Person for whom the command acts. [senders.NAME] selects the ring, the tools and the notes."`
	Publish      []session.Port  `placeholder:"PORT" help:"Port in the sandbox to make reachable on the host's loopback."`
	Timeout      config.Duration `placeholder:"DURATION" help:"Terminate the run after this time, such as 30m (default: no limit)."`
	MaxTokens    config.Count    `placeholder:"N" help:"Terminate the run when its model requests have used N tokens (default: no limit)."`
	Memory       config.Size     `placeholder:"SIZE" help:"Limit on the memory of all processes, such as 4GiB (default: three quarters of the machine's)."`
	MaxProcesses config.Count    `placeholder:"N" help:"Limit on processes and threads (default: 8192)."`
	MaxTempSize  config.Size     `placeholder:"SIZE" help:"Limit on temporary files (default: a quarter of the machine's memory)."`

	NoCheckpoint bool `help:"Do not save the working directory before the command starts. What the command deletes cannot be restored."`

	Command []string `arg:"" passthrough:"partial" help:"Command and its arguments, after --."`
}

func (c *runCommand) Run(ctx context.Context, term *console) error {
	opts, serverConfig, err := c.buildOptions(term.err)
	if err != nil {
		return err
	}
	client, err := serverConfig.NewHTTPClient(getVersion())
	if err != nil {
		return err
	}
	defer client.Close()
	opts.Transport, opts.Messages = client.NewPlainClient().Transport, term.err

	progressBar := newProgress(term.err, "Loading advisories")
	var started atomic.Bool
	opts.NewEmbeddedMirror = func(ctx context.Context) (session.EmbeddedMirror, error) {
		return newEmbeddedMirror(ctx, *serverConfig, opts.Config.Run.Ring, func(ecosystem string, done, total int64) {
			if !started.Load() { // After that, the command owns the terminal.
				progressBar.updateTask(ecosystem, done, total)
			}
		})
	}
	if opts.Mirror != nil {
		debug.SetGCPercent(400) // The heap is small, and collecting it would delay the start.
	}
	opts.OnStart = func() {
		started.Store(true)
		if opts.Mirror == nil {
			return
		}
		if u, err := url.Parse(opts.Mirror.Server); err == nil && u.Scheme == "http" && config.IsLoopbackHost(u.Hostname()) {
			// With a loopback mirror this process only copies bytes. Waking a second thread for each request
			// would take CPU time from the command.
			runtime.GOMAXPROCS(1)
		}
	}
	code, err := session.RunCommand(ctx, opts)
	if errors.Is(err, api.ErrNoServer) && opts.Mirror != nil {
		err = fmt.Errorf("%w; the command was not started, because the mirror's rules would not apply", err)
	}
	progressBar.clearBar()
	return convertCommandResult(term, code, err)
}

// newEmbeddedMirror creates the mirror of a session that has no external mirror. It listens on no port, so it can serve
// anonymous requests in ring whatever cfg requires for authentication.
func newEmbeddedMirror(ctx context.Context, cfg server.Config, ring string, progress func(ecosystem string, done, total int64)) (session.EmbeddedMirror, error) {
	cfg.Listen, cfg.PublicURL, cfg.TLS, cfg.Proxy = config.DefaultListen, "", server.TLSConfig{}, server.ProxyConfig{}
	cfg.OIDC = nil
	cfg.Anonymous = cmp.Or(ring, cfg.Anonymous, policy.DefaultRing)
	if _, ok := cfg.GetRing(cfg.Anonymous); !ok {
		return nil, fmt.Errorf("ring %q is not configured; add [rings.%[1]s], or select another with --ring", cfg.Anonymous)
	}
	return server.New(ctx, server.Options{Config: &cfg, Version: getVersion(), Progress: progress, IsEmbedded: true})
}

func (c *runCommand) buildOptions(messages io.Writer) (opts session.Options, _ *server.Config, err error) {
	opts = session.Options{Command: getCommandArguments(c.Command), Ecosystems: ecosystems}
	if len(opts.Command) == 0 {
		return opts, nil, errors.New("a command is required, for example: offing run -- npm install")
	}
	flags := serverFlags{Storage: c.Storage, MinAge: c.MinAge, OSV: c.OSV}
	home, _ := os.UserHomeDir() // The session reports the error.
	hooks := integration.NewMachine(home).ListRegistrations()
	if opts.Mirror, err = c.selectMirror(flags, hooks, messages); err != nil {
		return opts, nil, err
	}
	cfg, err := loadConfig(config.Sources{File: c.Config, Env: os.Getenv, Flags: flags.listOverrides()})
	if err != nil {
		return opts, nil, err
	}
	opts.Config, opts.HookConfig = cfg.Session, cfg.Hook
	opts.Outbox = buildOutboxOptions(cfg.Outbox, ".", c.Config)
	opts.StorePaths = []string{string(cfg.Server.Storage), string(cfg.Server.S3.CacheDir), string(cfg.Server.StateDir)}
	opts.KeyFiles = []string{string(cfg.Server.AdminTokenFile), string(cfg.Server.TLS.Key), string(cfg.Hook.Review.KeyFile)}
	opts.ProtectedPaths = []string{string(cfg.Server.OSV.Source)}
	for _, file := range cfg.Server.CAFiles {
		opts.ProtectedPaths = append(opts.ProtectedPaths, string(file))
	}
	if c.Config != "" {
		path, err := filepath.Abs(c.Config)
		if err != nil {
			return opts, nil, err
		}
		opts.ConfigFiles = []string{path}
	}
	if err := addInstalledHooks(&opts, hooks); err != nil {
		return opts, nil, err
	}
	return opts, cfg.Server, c.applyFlags(&opts)
}

// applyFlags merges the flags into opts.
func (c *runCommand) applyFlags(opts *session.Options) error {
	runConfig, egressConfig := &opts.Config.Run, &opts.Config.Egress
	opts.SkipsCheckpoint, opts.Sender = c.NoCheckpoint, c.Sender
	runConfig.Publish = append(runConfig.Publish, c.Publish...)
	runConfig.LimitConfig = session.LimitConfig{
		Timeout: cmp.Or(c.Timeout, runConfig.Timeout), Memory: cmp.Or(c.Memory, runConfig.Memory), MaxTokens: cmp.Or(c.MaxTokens, runConfig.MaxTokens),
		MaxProcesses: cmp.Or(c.MaxProcesses, runConfig.MaxProcesses), MaxTempSize: cmp.Or(c.MaxTempSize, runConfig.MaxTempSize),
	}
	runConfig.Ring = cmp.Or(c.Ring, runConfig.Ring)
	egressConfig.Allow, opts.AllowFlags = append(egressConfig.Allow, c.Allow...), c.Allow
	egressConfig.Redirect = append(egressConfig.Redirect, c.Redirect...)
	for _, path := range c.Read {
		runConfig.Read = append(runConfig.Read, config.Path(path))
	}
	for _, path := range c.Write {
		runConfig.Write = append(runConfig.Write, config.Path(path))
	}
	for _, variable := range c.Env {
		var name config.VariableName
		text, _, hasValue := strings.Cut(variable, "=")
		if err := name.UnmarshalText([]byte(text)); err != nil {
			return fmt.Errorf("--env: %w", err)
		}
		if hasValue {
			opts.ExtraEnv = append(opts.ExtraEnv, variable)
		} else {
			runConfig.Env = append(runConfig.Env, name)
		}
	}
	for _, flag := range c.Route {
		name, address, hasAddress := strings.Cut(flag, "=")
		route := egressConfig.Routes[name]
		if hasAddress {
			if err := route.Upstream.UnmarshalText([]byte(address)); err != nil {
				return fmt.Errorf("--route %s: %w", name, err)
			}
		}
		if egressConfig.Routes == nil {
			egressConfig.Routes = map[string]egress.RouteConfig{}
		}
		egressConfig.Routes[name] = route
	}
	return nil
}
