// Package session implements `offing run`. It decides which files and variables a sandboxed command can access,
// and serves the mirror gateway, the egress proxy and the credential routes to it from the host.
package session

import (
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"io"
	"net/http"
	"path/filepath"
	"strings"
	"time"

	"offing/internal/agent/egress"
	"offing/internal/agent/hook"
	"offing/internal/agent/outbox"
	"offing/internal/agent/sandbox"
	"offing/internal/api"
	"offing/internal/ecosystem"
)

// Options describe one session. Its workspace is the current directory.
type Options struct {
	Command    []string
	Ecosystems *ecosystem.Set
	Config     *Config
	HookConfig *hook.Config
	// InstalledHooks are the hooks of the host, whose rules also apply in the sandbox.
	InstalledHooks []InstalledHook
	// Outbox names the git remote that the command may fetch.
	Outbox outbox.Options
	// ConfigFiles are the absolute paths of the configuration files of the session and of InstalledHooks.
	ConfigFiles []string
	// ExtraEnv contains additional NAME=value pairs.
	ExtraEnv []string
	// Sender is nil unless the run acts for a person. It is a key of Config.Senders, or else the run is refused.
	Sender *string
	// SkipsCheckpoint starts the command without saving the workspace first.
	SkipsCheckpoint bool
	// AllowFlags are the elements of Config.Egress.Allow that come from the command line.
	AllowFlags []egress.Destination

	// StorePaths and KeyFiles are hidden from the command, and ProtectedPaths are read-only for it. Elements that
	// are not absolute paths, such as URLs, are ignored.
	StorePaths, KeyFiles, ProtectedPaths []string

	// Mirror is the client of an external mirror. If it is nil, the session calls NewEmbeddedMirror.
	Mirror            *api.Client
	NewEmbeddedMirror func(context.Context) (EmbeddedMirror, error)
	// Transport sends the requests to an external mirror and to the upstreams of credential routes.
	Transport http.RoundTripper

	// OnStart is called once the command has started.
	OnStart func()
	// Messages receives notices and the summary.
	Messages io.Writer
}

// RunCommand runs opts.Command in a sandbox and returns its exit status. ctx applies only until the command starts;
// after that, signals are forwarded to the command.
func RunCommand(ctx context.Context, opts Options) (status int, err error) {
	sessionID := "run-" + strings.ToLower(rand.Text()[:10])
	if _, isKnown := opts.Config.Senders[opts.getSenderName()]; opts.Sender != nil && !isKnown {
		return 0, refuseSender(ctx, opts, sessionID)
	}
	opts.Config.Run.Ring = cmp.Or(opts.getSender().Ring, opts.Config.Run.Ring)
	limits, err := opts.Config.Run.getSandboxLimits()
	if err != nil {
		return 0, err
	}
	ports, err := planPorts(&opts)
	if err != nil {
		return 0, err
	}
	connect, disconnect := startConnecting(ctx, &opts, sessionID)
	defer func() { err = errors.Join(err, disconnect()) }()
	commandSandbox, err := sandbox.Open(ports.listPorts(), ports.publishedPorts...)
	if err != nil {
		return 0, err
	}
	defer commandSandbox.Close()
	paths, err := findHostPaths(&opts)
	if err != nil {
		return 0, err
	}

	mounts := newMountPlan(paths, opts.Ecosystems)
	mounts.startPlanning(ctx, &opts, sessionID)
	mirror, err := connect()
	defer mounts.cleanUp(opts.Messages)
	if err != nil {
		return 0, cmp.Or(mounts.waitForPlan(), err)
	}
	getURL := func(portIndex int) string { return "http://" + commandSandbox.GetAddress(portIndex) }
	events := newRecorder(mirror)
	mirrorGateway := &gateway{mirror: mirror, ecosystems: opts.Ecosystems, recorder: events, sender: opts.getSenderName(), baseURL: getURL(mirrorIndex) + "/",
		gitRemote: outbox.NewFetchHandler(opts.Outbox, egress.Recorder(events.addEvent).RecordAttempt)}
	redirects, err := newRedirector(&opts, mirrorGateway)
	if err != nil {
		return 0, err
	}
	if err := redirects.checkAllowList(&opts); err != nil {
		return 0, err
	}
	hookSection, err := mergeHookSections(ctx, &opts, mirror)
	if err != nil {
		return 0, err
	}
	opts.getSender().addToolRule(&hookSection)
	restrictRoutes(&opts, ports.routes, mirror.identity.Ring)
	if mounts.agentContext, err = buildContext(&opts, mirror.identity, hookSection); err != nil {
		return 0, err
	}
	spec, err := mounts.buildSpec(&opts, sessionID, hookSection, ports.routes, redirects.authority, getURL)
	if err = cmp.Or(err, ctx.Err()); err != nil {
		return 0, err
	}

	defer mounts.reportMissingRoutes(&opts, ports.routes, time.Now())
	runCtx, terminate := context.WithCancelCause(context.WithoutCancel(ctx))
	defer terminate(nil)
	finishTranscript, err := events.startTranscript(&opts, paths.workspace, terminate)
	if err != nil {
		return 0, err
	}
	defer func() { finishTranscript(status, err) }()
	spec.Limits = limits
	listeners, err := commandSandbox.Start(spec)
	if err != nil {
		return 0, err
	}
	opts.OnStart()
	if timeout := time.Duration(opts.Config.Run.Timeout); timeout > 0 {
		defer time.AfterFunc(timeout, func() { terminate(errTimeout) }).Stop()
	}
	go mirror.watchToken(runCtx, terminate)
	ctx = context.WithoutCancel(ctx)
	defer events.startFlusher(ctx)(opts.Messages)
	description := "in " + paths.workspace
	if opts.Sender != nil {
		description += ", for " + *opts.Sender
	}
	return events.recordCommand(ctx, opts.Command, description, func() (int, error) {
		defer mounts.guard.startMonitor()()
		status, err := waitForCommand(runCtx, commandSandbox, ports.startServers(&opts, listeners, redirects, events))
		return status, opts.Config.Run.describeTermination(err, limits)
	})
}

// recordCommand records the start of command with reason, calls wait, and records the result that it returns.
func (r *recorder) recordCommand(ctx context.Context, command []string, reason string, wait func() (status int, err error)) (int, error) {
	startTime := time.Now()
	r.addEvent(api.Event{Kind: api.EventRun, Action: "start", Subject: strings.Join(command, " "), Reason: reason})
	status, err := wait()
	exitEvent := api.Event{Kind: api.EventRun, Action: "exit", Subject: filepath.Base(command[0]),
		Reason: fmt.Sprintf("status %d after %s", status, time.Since(startTime).Round(time.Millisecond))}
	if err != nil {
		exitEvent.Reason = err.Error()
	}
	r.addEvent(exitEvent)
	if status != 0 || r.hasConversation() {
		r.fetchHiddenVersions(ctx, startTime, status != 0)
	}
	return status, err
}
