// Command offing is a quarantine mirror for package registries, with its client commands and agent containment tools.
package main

import (
	"cmp"
	"context"
	"crypto/x509"
	"errors"
	"fmt"
	"io"
	"net/http"
	"os"
	"os/signal"
	"reflect"
	"runtime/debug"
	"strings"
	"syscall"

	"github.com/alecthomas/kong"

	"offing/internal/agent/integration"
	"offing/internal/api"
	"offing/internal/config"
	"offing/internal/lib/sanitize"
)

// commands is the kong grammar. Each command has a Run method, which may take a context.Context and a *console.
type commands struct {
	Version kong.VersionFlag `help:"Print the version."`

	Serve      serveCommand      `cmd:"" group:"Server" help:"Run the mirror."`
	Cache      cacheCommand      `cmd:"" group:"Server" help:"Warm, verify and garbage-collect the store."`
	Advisories advisoriesCommand `cmd:"" group:"Server" help:"Accept an advisory export that has shrunk."`
	Token      tokenCommand      `cmd:"" group:"Server" help:"Create, list, rotate and revoke tokens."`
	Config     configCommand     `cmd:"" group:"Server" help:"Validate a configuration."`

	Setup   setupCommand   `cmd:"" group:"Client" help:"Configure your package managers to use the mirror."`
	Login   loginCommand   `cmd:"" group:"Client" help:"Sign in at the mirror's identity provider, and configure your package managers."`
	Logout  logoutCommand  `cmd:"" group:"Client" help:"Revoke the token of your sign-in, and remove it from your package managers."`
	Exec    execCommand    `cmd:"" group:"Client" help:"Run a command whose requests for the public registries are answered from the mirror."`
	Doctor  doctorCommand  `cmd:"" group:"Client" help:"Check which registry each package manager uses, and report what bypasses the mirror."`
	Check   checkCommand   `cmd:"" group:"Client" help:"Evaluate every entry of a project's lockfiles."`
	Explain explainCommand `cmd:"" group:"Client" help:"Show a version's verdict, the reason, and when it will be served."`
	Diff    diffCommand    `cmd:"" group:"Client" help:"Show a release's signals, and its differences from the preceding release."`
	Why     whyCommand     `cmd:"" group:"Client" help:"Show the versions that were recently denied to you or hidden from you."`
	Request requestCommand `cmd:"" group:"Client" help:"Request an exception for a version."`
	Ask     askCommand     `cmd:"" group:"Client" help:"Ask an approver a question, and wait for the answer."`

	Requests requestsCommand `cmd:"" group:"Approval and audit" help:"List the open requests."`
	Approve  approveCommand  `cmd:"" group:"Approval and audit" help:"Approve a request."`
	Answer   answerCommand   `cmd:"" group:"Approval and audit" help:"Answer an agent's question."`
	Deny     denyCommand     `cmd:"" group:"Approval and audit" help:"Deny a request."`
	Allow    allowCommand    `cmd:"" group:"Approval and audit" help:"Create an expiring exception for one version."`
	Renew    renewCommand    `cmd:"" group:"Approval and audit" help:"Extend an exception."`
	Block    blockCommand    `cmd:"" group:"Approval and audit" help:"Block packages or versions."`
	Freeze   freezeCommand   `cmd:"" group:"Approval and audit" help:"Deny all versions that were published after a given time."`
	Thaw     thawCommand     `cmd:"" group:"Approval and audit" help:"Revoke a freeze."`
	Rules    rulesCommand    `cmd:"" group:"Approval and audit" help:"List the active exceptions, blocks and freezes."`
	Revoke   revokeCommand   `cmd:"" group:"Approval and audit" help:"Revoke a rule."`
	Exposure exposureCommand `cmd:"" group:"Approval and audit" help:"Show who downloaded a package, or any version that an advisory affects."`
	Log      logCommand      `cmd:"" group:"Approval and audit" help:"Show the audit log."`

	Sandbox runCommand    `cmd:"" group:"Agent containment" name:"run" help:"Run a command in a sandbox that has no credentials and can reach only the mirror and allowed hosts."`
	Runs    runsCommand   `cmd:"" group:"Agent containment" help:"List, search, show and stop runs, and restore their checkpoints."`
	Outbox  outboxCommand `cmd:"" group:"Agent containment" help:"Push commits on behalf of an agent that has no git credential."`
	Hook    hookCommand   `cmd:"" group:"Agent containment" help:"Evaluate an agent's tool calls."`
	Watch   watchCommand  `cmd:"" group:"Agent containment" help:"Restore the hook and the package managers' configuration when they are removed."`
	Review  reviewCommand `cmd:"" group:"Agent containment" help:"Ask a model whether the plan or action on standard input is safe."`
	MCP     mcpCommand    `cmd:"" group:"Agent containment" name:"mcp" help:"Serve verdicts and requests to an agent, over the Model Context Protocol on stdio."`
}

// buildGrammar returns the grammar of only the command that args[0] names, or of all commands if it names none. Parsing
// the tags of all commands takes longer than running many of them.
func buildGrammar(args []string) any {
	all := reflect.TypeFor[commands]()
	for field := range all.Fields() {
		if _, isCommand := field.Tag.Lookup("cmd"); isCommand && len(args) > 0 && args[0] == cmp.Or(field.Tag.Get("name"), strings.ToLower(field.Name)) {
			return reflect.New(reflect.StructOf([]reflect.StructField{all.Field(0), field})).Interface()
		}
	}
	return &commands{}
}

// console holds a command's output streams: out for results, and err for everything else.
type console struct{ out, err io.Writer }

// errNotAllowed is returned by a command that has printed a verdict other than "allowed".
var errNotAllowed = errors.New("not allowed")

// exitStatus is returned by a command that has printed all its output and must exit with this status.
type exitStatus int

func (s exitStatus) Error() string { return fmt.Sprint("exit status ", int(s)) }

// release is set by the linker, with -X main.release=VERSION.
var release string

func getVersion() string {
	if info, ok := debug.ReadBuildInfo(); ok && info.Main.Version != "(devel)" {
		return cmp.Or(release, info.Main.Version, "dev")
	}
	return cmp.Or(release, "dev")
}

func main() {
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	context.AfterFunc(ctx, stop) // Restore default handling, so that a second signal terminates the process.
	term := &console{out: os.Stdout, err: os.Stderr}
	os.Exit(term.reportError(runCLI(ctx, term, os.Args[1:])))
}

func runCLI(ctx context.Context, term *console, args []string) error {
	if hook, ok := parseHookFastPath(args); ok {
		return hook.Run(ctx, term)
	}
	parser, err := kong.New(buildGrammar(args),
		kong.Name("offing"),
		kong.Description("A package registry mirror that quarantines new versions and denies flagged ones, and a sandbox that restricts agents to that mirror."),
		kong.Vars{"agents": strings.Join(integration.ListAgentNames(), ","), "version": "offing " + getVersion(), "server": "http://" + config.DefaultListen},
		kong.Writers(term.out, term.err),
		kong.ConfigureHelp(kong.HelpOptions{Compact: true}),
		kong.BindTo(ctx, (*context.Context)(nil)),
		kong.Bind(term),
	)
	if err != nil {
		return err
	}
	command, err := parser.Parse(args)
	if err != nil {
		return err
	}
	return command.Run()
}

// reportError prints err and a hint, and returns the exit status: 0 for success or allowed, 1 for not allowed, and 2
// for a usage error or a failure.
func (c *console) reportError(err error) int {
	if status, ok := errors.AsType[exitStatus](err); ok {
		return int(status)
	}
	switch {
	case err == nil:
		return 0
	case errors.Is(err, errNotAllowed):
		return 1
	}
	for line := range strings.SplitSeq(err.Error(), "\n") {
		fmt.Fprintln(c.err, "offing:", sanitize.ReplaceUnprintable(line))
	}
	if hint := getErrorHint(err); hint != "" {
		fmt.Fprintln(c.err, hint)
	}
	if apiErr, ok := errors.AsType[*api.Error](err); ok && apiErr.Status == http.StatusForbidden {
		return 1
	}
	return 2
}

func getErrorHint(err error) string {
	if usage, ok := errors.AsType[*kong.ParseError](err); ok {
		command := "offing"
		if usage.Context != nil && usage.Context.Selected() != nil {
			command = usage.Context.Selected().FullPath()
		}
		return fmt.Sprintf("Run %q for usage.", command+" --help")
	}
	if _, untrusted := errors.AsType[x509.UnknownAuthorityError](err); untrusted {
		return "If you trust the certificate's issuer, add it to the system's CA certificates, or set SSL_CERT_FILE to its PEM file."
	}
	switch {
	case errors.Is(err, api.ErrNoServer):
		return `Start one with "offing serve", or set the mirror's URL with --server or OFFING_SERVER.`
	case errors.Is(err, api.ErrNoToken):
		return `Run "offing login", or set OFFING_TOKEN to your token. If it is set, the token is mistyped, expired or revoked: ask an administrator for a new one.`
	case errors.Is(err, api.ErrNotOffing):
		return "Set --server or OFFING_SERVER to the mirror's root URL, without an ecosystem path such as /npm/."
	}
	return ""
}
