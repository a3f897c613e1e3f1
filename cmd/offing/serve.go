package main

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"os"
	"os/signal"
	"strconv"
	"strings"
	"syscall"

	"offing/internal/config"
	"offing/internal/server"
)

type serveCommand struct {
	Config string `placeholder:"FILE" help:"TOML configuration file. Flags override OFFING_* variables, which override the file."`
	serverFlags
}

func (c *serveCommand) Run(ctx context.Context, term *console) error {
	tuneGarbageCollector()
	reloadSignals := make(chan os.Signal, 1)
	signal.Notify(reloadSignals, syscall.SIGHUP)
	defer signal.Stop(reloadSignals)
	cfg, err := c.loadConfig()
	if err != nil {
		return err
	}
	listener, err := new(net.ListenConfig).Listen(ctx, "tcp", string(cfg.Listen))
	if err != nil {
		return fmt.Errorf("listen = %q: %w; stop the process that uses this address, or choose another with --listen", cfg.Listen, err)
	}
	status := newProgress(term.err, "Loading advisories")
	defer status.clearBar()
	log := slog.New(slog.NewTextHandler(status, nil))
	mirror, err := server.New(ctx, server.Options{
		Config: cfg, Log: log, Version: getVersion(), Progress: status.updateTask,
		AdminToken: strings.TrimSpace(os.Getenv("OFFING_ADMIN_TOKEN")),
	})
	if err != nil {
		return errors.Join(err, listener.Close())
	}

	log.Info("serving", "version", getVersion(), "listen", listener.Addr().String(), "storage", string(cfg.Storage), "min_age", cfg.MinAge.String(), "policy", cfg.GetSharedPolicy().GetHash())
	for _, warning := range cfg.ListWarnings() {
		log.Warn(warning)
	}
	if cfg.Anonymous == "" && !cfg.IsSingleUser() {
		log.Info(`every caller needs a token: create one with "offing token create", or set anonymous = "default" to serve everyone`)
	}
	go c.reloadOnSignal(ctx, reloadSignals, mirror, log)
	fmt.Fprint(term.out, ecosystems.BuildSnippets(getRootURL(cfg, listener.Addr().(*net.TCPAddr))).Banner)
	stopping := context.AfterFunc(ctx, func() { log.Info("stopping after in-flight requests finish; a second signal stops immediately") })
	defer stopping()
	return mirror.Serve(ctx, listener)
}

func (c *serveCommand) loadConfig() (*server.Config, error) {
	cfg, err := loadConfig(config.Sources{File: c.Config, Env: os.Getenv, Flags: c.listOverrides()})
	if err != nil {
		return nil, err
	}
	return cfg.Server, nil
}

func (c *serveCommand) reloadOnSignal(ctx context.Context, reloadSignals <-chan os.Signal, mirror *server.Server, log *slog.Logger) {
	for range reloadSignals {
		if err := mirror.ReloadConfig(ctx, c.loadConfig); err != nil {
			log.Error("configuration reload failed; the previous configuration remains active", "error", err)
		} else {
			log.Info("configuration reloaded")
		}
	}
}

// getRootURL returns the base URL for clients, with a trailing slash.
func getRootURL(cfg *server.Config, bound *net.TCPAddr) string {
	if cfg.PublicURL != "" {
		return string(cfg.PublicURL)
	}
	host := bound.IP.String()
	if bound.IP.IsUnspecified() {
		host = "localhost"
	}
	return cfg.GetScheme() + "://" + net.JoinHostPort(host, strconv.Itoa(bound.Port)) + "/"
}
