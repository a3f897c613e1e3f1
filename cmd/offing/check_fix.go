package main

import (
	"cmp"
	"context"
	"fmt"
	"net/http"
	"os/signal"
	"strings"
	"syscall"

	"offing/internal/agent/session"
	"offing/internal/api"
	"offing/internal/client/check"
	"offing/internal/client/fix"
	"offing/registry/policy"
)

func fixLockfiles(ctx context.Context, term *console, client *api.Client, opts check.Options) (*fix.Result, error) {
	ctx, stop := signal.NotifyContext(ctx, syscall.SIGHUP) // The files must also be restored if the terminal closes.
	defer stop()
	transport := newProxyTransport()
	defer transport.CloseIdleConnections()
	return fix.FixLockfiles(ctx, client, fix.Options{
		Check: opts, Transport: transport, Progress: term.err,
		StartRedirection: func(ctx context.Context, transport http.RoundTripper) ([]string, func(), error) {
			proxy, err := session.StartProxy(ctx, session.Options{Ecosystems: ecosystems, Config: &session.Config{}, Mirror: client, Transport: transport}, "fix", true)
			if err != nil {
				return nil, nil, err
			}
			return proxy.Env, proxy.Close, nil
		},
	})
}

// printFixResult prints nothing if r is nil.
func printFixResult(t *table, r *fix.Result) {
	if r == nil {
		return
	}
	if len(r.Changes) > 0 {
		t.writeRow("Changes")
		t.writeRow("  FILE", "PACKAGE", "FROM", "TO", "WHY")
		for _, c := range r.Changes {
			t.writeRow("  "+c.File, c.Package, cmp.Or(c.From, "-"), cmp.Or(c.To, "-"), formatChangeCause(c))
		}
		t.writeRow()
	}
	if len(r.Edits) > 0 {
		t.writeRow("Edits to make by hand; then run offing check --fix again")
		for _, e := range r.Edits {
			t.writeRow("  " + strings.TrimSuffix(fmt.Sprintf("%s:%d", e.File, e.Line), ":0"))
			if e.Old != "" {
				t.writeRow("    - " + e.Old)
			}
			t.writeRow("    + " + e.New)
		}
		t.writeRow()
	}
	t.writeRow(fmt.Sprintf("Fixed %d of %d refused entries.", r.FixedCount, r.RefusedCount))
	t.writeRow()
}

func formatChangeCause(c fix.Change) string {
	switch {
	case c.From == "":
		return "a new version needs it"
	case c.From == c.To:
		return "some of its files were " + string(c.Verdict)
	case c.Verdict != policy.Allowed:
		return string(c.Verdict)
	case c.To == "":
		return "no longer needed"
	default:
		return "tied to a refused version"
	}
}
