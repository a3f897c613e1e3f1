package main

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"os"

	"offing/internal/agent/egress"
	"offing/internal/agent/sandbox"
	"offing/internal/agent/session"
	"offing/internal/lib/sanitize"
)

type execCommand struct {
	Server   string                `env:"OFFING_SERVER" placeholder:"URL" help:"URL of the mirror (default: the URL saved by setup, or ${server}). OFFING_TOKEN holds your token."`
	Redirect []egress.RedirectRule `env:"OFFING_EGRESS_REDIRECT" placeholder:"ECOSYSTEM=HOST" help:"Additional public host to answer from the mirror."`
	Command  []string              `arg:"" passthrough:"partial" help:"Command and its arguments, after --."`
}

func (c *execCommand) Run(ctx context.Context, term *console) error {
	command := getCommandArguments(c.Command)
	if len(command) == 0 {
		return errors.New("a command is required, for example: offing exec -- uv sync --frozen")
	}
	client, err := (&clientFlags{Server: c.Server}).newClient()
	if err != nil {
		return err
	}
	transport := newProxyTransport()
	defer transport.CloseIdleConnections()
	status, err := session.ExecCommand(ctx, session.Options{
		Command: command, Ecosystems: ecosystems, Config: &session.Config{Egress: egress.Config{Redirect: c.Redirect}},
		Mirror: client, Transport: transport, Messages: term.err,
	})
	return convertCommandResult(term, status, err)
}

// newProxyTransport returns a transport that passes the mirror's responses to a package manager unchanged.
func newProxyTransport() *http.Transport {
	transport := http.DefaultTransport.(*http.Transport).Clone()
	transport.MaxIdleConnsPerHost, transport.DisableCompression = 64, true
	return transport
}

// getCommandArguments returns the command that kong parsed as arguments, without a leading "--". It takes them from
// os.Args, because kong replaces bytes that are not valid UTF-8.
func getCommandArguments(parsed []string) []string {
	command := os.Args[len(os.Args)-len(parsed):]
	if len(command) > 0 && command[0] == "--" {
		return command[1:]
	}
	return command
}

// convertCommandResult returns the error with which offing exits after it has run a command.
func convertCommandResult(term *console, status int, err error) error {
	if startErr, ok := errors.AsType[*sandbox.StartError](err); ok {
		fmt.Fprintln(term.err, "offing:", sanitize.ReplaceUnprintable(startErr.Message))
		return exitStatus(startErr.Status)
	}
	if termination, ok := errors.AsType[*session.TerminationError](err); ok {
		fmt.Fprintln(term.err, "offing:", sanitize.ReplaceUnprintable(err.Error()))
		return exitStatus(termination.Status)
	}
	if err != nil {
		return err
	}
	return exitStatus(status)
}
