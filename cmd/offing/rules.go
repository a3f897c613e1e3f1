package main

import (
	"cmp"
	"context"
	"fmt"
	"time"

	"offing/internal/api"
	"offing/internal/config"
)

type rulesCommand struct {
	clientFlags
	Expiring bool `help:"List only the exceptions that are still needed and expire within 7 days."`
}

func (c *rulesCommand) Run(ctx context.Context, term *console) error {
	return callAndPrint(&c.clientFlags, term, func(client *api.Client) ([]*api.Rule, error) { return client.ListRules(ctx, c.Expiring) },
		func(t *table, rules []*api.Rule) {
			if len(rules) == 0 {
				t.writeRow("No rules.")
				return
			}
			t.writeRow("ID", "ACTION", "WHAT", "RING", "EXPIRES", "BY", "REASON")
			for _, r := range rules {
				t.writeRow(r.ID, string(r.Action), r.FormatSubjects(), r.FormatRings(), cmp.Or(formatTime(r.Expires), "never"), r.Author, truncateCell(r.Reason))
			}
		})
}

func printRule(t *table, r *api.Rule) {
	if r.IsPending() {
		t.writeRow(fmt.Sprintf("Request %s is open: %s %s, for %s", r.RequestID, r.Action, r.FormatSubjects(), r.FormatRings()))
		t.writeRow("Nothing is allowed yet, because this mirror requires a second person. Another approver can run: offing approve " + r.RequestID)
		return
	}
	t.writeRow(fmt.Sprintf("Rule %s: %s %s, for %s", r.ID, r.Action, r.FormatSubjects(), r.FormatRings()))
	t.writeField("Expires", formatTime(r.Expires))
	t.writeField("To revoke", "offing revoke "+r.ID)
}

func printRevokedRule(t *table, r *api.Rule) {
	t.writeRow(fmt.Sprintf("Revoked rule %s: %s %s", r.ID, r.Action, r.FormatSubjects()))
}

type renewCommand struct {
	clientFlags
	ID     string          `arg:"" help:"Rule ID, from offing rules."`
	For    config.Duration `placeholder:"30d" help:"New lifetime of the exception, counted from now."`
	Reason string          `help:"Reason (default: the previous reason)."`
}

func (c *renewCommand) Run(ctx context.Context, term *console) error {
	return callAndPrint(&c.clientFlags, term, func(client *api.Client) (*api.Rule, error) {
		return client.RenewException(ctx, api.Renewal{ID: c.ID, Reason: c.Reason, Lifetime: time.Duration(c.For)})
	}, printRule)
}

type revokeCommand struct {
	clientFlags
	ID     string `arg:"" help:"Rule ID, from offing rules."`
	Reason string `help:"Reason, recorded in the audit log with your identity."`
}

func (c *revokeCommand) Run(ctx context.Context, term *console) error {
	return callAndPrint(&c.clientFlags, term, func(client *api.Client) (*api.Rule, error) {
		return client.RevokeRule(ctx, api.Revocation{ID: c.ID, Reason: c.Reason})
	}, printRevokedRule)
}
