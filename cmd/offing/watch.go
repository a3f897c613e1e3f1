package main

import (
	"context"
	"encoding/json/v2"
	"fmt"
	"sync"
	"time"

	"offing/internal/agent/integration"
	"offing/internal/agent/watchdog"
	"offing/internal/api"
	"offing/internal/client/auditqueue"
	"offing/internal/lib/sanitize"
)

const watchFlushInterval = 5 * time.Second

type watchCommand struct {
	clientFlags
	scopeFlags
	Project []string `type:"existingdir" sep:"none" placeholder:"DIR" help:"Project directory to watch, in addition to the current directory and the agents' known projects."`
}

func (c *watchCommand) Run(ctx context.Context, term *console) error {
	machine, scope, err := c.resolveScope()
	if err != nil {
		return err
	}
	var installed integration.Registration
	if record, _ := machine.ReadRecord(scope); record != nil && len(record.Hooks) > 0 { // The watchdog reports an invalid record.
		installed = record.Hooks[0]
	} else {
		fmt.Fprintln(term.err, "No hook is installed. It will be watched once you run `offing hook install`.")
	}
	client, err := c.newMirrorClient(installed)
	if err != nil {
		return err
	}
	fmt.Fprintln(term.err, "Watching. Press Ctrl-C to stop.")

	events, added := auditqueue.NewQueue(client), make(chan struct{}, 1)
	monitor := watchdog.NewWatchdog(machine, scope, append(c.Project, "."), func(event api.Event) {
		event.Reason = events.SanitizeText(event.Reason)
		events.AddEvent(event)
		c.printEvent(term, event)
		select {
		case added <- struct{}{}:
		default:
		}
	})
	ctx, stop := context.WithCancel(ctx)
	var sender sync.WaitGroup
	defer sender.Wait()
	defer stop()
	sender.Go(func() { flushPeriodically(ctx, term, events, added) })
	return monitor.RunUntilCanceled(ctx)
}

// newMirrorClient returns a client for the mirror of --server, or else that of the installed hook, or else that of
// setup. It ignores an invalid hook configuration, which must not prevent the watchdog from starting.
func (c *watchCommand) newMirrorClient(installed integration.Registration) (*api.Client, error) {
	flags := c.clientFlags
	if installedFlags := (hookFlags{Config: installed.GetFlag("--config"), Server: installed.GetFlag("--server")}); flags.Server == "" && installedFlags != (hookFlags{}) {
		_, client, _ := installedFlags.loadConfig()
		flags.Server = client.Server
	}
	return flags.newClient()
}

// printEvent prints event on one line. It ignores write errors, which must not stop the watchdog.
func (c *watchCommand) printEvent(term *console, event api.Event) {
	line := sanitize.ReplaceUnprintable(fmt.Sprintf("%s %s %s: %s", event.Time.Format(time.RFC3339), event.Action, event.Subject, event.Reason))
	if encoded, err := json.Marshal(event); c.JSON && err == nil {
		line = string(encoded)
	}
	fmt.Fprintln(term.out, line)
}

// flushPeriodically flushes events after each signal on added, and every watchFlushInterval. It runs in its own
// goroutine, so that a slow mirror does not delay a restoration.
func flushPeriodically(ctx context.Context, term *console, events *auditqueue.Queue, added <-chan struct{}) {
	ticks, failing := time.Tick(watchFlushInterval), false
	for {
		err := events.FlushEvents(ctx)
		if err != nil && !failing && ctx.Err() == nil {
			fmt.Fprintln(term.err, sanitize.ReplaceUnprintable(fmt.Sprintf("Audit events are queued on disk until the mirror accepts them: %v", err)))
		}
		failing = err != nil
		select {
		case <-ctx.Done():
			return
		case <-ticks:
		case <-added:
		}
	}
}
