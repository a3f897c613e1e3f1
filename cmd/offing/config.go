package main

import (
	"offing/internal/agent/hook"
	"offing/internal/agent/outbox"
	"offing/internal/agent/session"
	"offing/internal/config"
	"offing/internal/server"
)

// appConfig is the complete schema of the configuration file. Every command loads all of it, so that one file can serve
// all commands and an unknown key is always an error.
type appConfig struct {
	Server  *server.Config
	Hook    *hook.Config
	Session *session.Config
	Outbox  outbox.Config
}

// loadConfig returns the defaults of every component, overridden by sources and validated.
func loadConfig(sources config.Sources) (*appConfig, error) {
	cfg := &appConfig{Server: server.NewConfig(ecosystems), Session: &session.Config{}, Outbox: outbox.NewConfig()}
	cfg.Hook = hook.NewConfig(&cfg.Server.Config)
	cfg.Server.HookSection = &cfg.Hook.Hook
	cfg.Server.GetHookSection = func(ring string) (any, error) { return cfg.Hook.FilterByRing(ring) }
	sections := append(cfg.Server.ListSections(),
		config.Section{Value: cfg.Hook},
		config.Section{Value: cfg.Session},
		config.Section{Key: "outbox", Value: &cfg.Outbox},
	)
	if err := config.Load(sources, sections...); err != nil {
		return nil, err
	}
	cfg.Hook.PublicURL, cfg.Hook.Storage = cfg.Server.PublicURL, cfg.Server.Storage
	return cfg, nil
}

// loadHookConfig is loadConfig for callers that need only the hook's configuration.
func loadHookConfig(sources config.Sources) (*hook.Config, error) {
	cfg, err := loadConfig(sources)
	if err != nil {
		return nil, err
	}
	return cfg.Hook, nil
}

// serverFlags are the flags that override configuration keys. An empty flag is unset.
type serverFlags struct {
	Listen  string `placeholder:"HOST:PORT" help:"Address to listen on (default: 127.0.0.1:7447)."`
	Storage string `placeholder:"LOCATION" help:"Object store: a directory or s3://bucket/prefix (default: in the user data directory)."`
	MinAge  string `placeholder:"AGE" help:"Minimum age of a served version, such as 36h or 2w (default: 7d)."`
	OSV     string `name:"osv" placeholder:"SOURCE" help:"Advisory source: a URL or directory with the layout of OSV's export, or \"off\" (default: OSV)."`
}

func (f serverFlags) listOverrides() []config.Flag {
	return []config.Flag{
		{Name: "--listen", Key: "listen", Value: f.Listen},
		{Name: "--storage", Key: "storage", Value: f.Storage},
		{Name: "--min-age", Key: "min_age", Value: f.MinAge},
		{Name: "--osv", Key: "osv.source", Value: f.OSV},
	}
}
