package main

import (
	"context"
	"errors"
	"time"

	"offing/internal/api"
	"offing/internal/config"
)

// timeFlag is a flag value that accepts a time, a date, or a duration before now.
type timeFlag time.Time

func (i *timeFlag) UnmarshalText(text []byte) error {
	for _, layout := range []string{time.RFC3339, "2006-01-02T15:04Z07:00", "2006-01-02T15:04:05", "2006-01-02T15:04", time.DateTime, "2006-01-02 15:04", time.DateOnly} {
		if at, err := time.Parse(layout, string(text)); err == nil {
			*i = timeFlag(at)
			return nil
		}
	}
	elapsed, err := config.ParseDuration(string(text))
	if err != nil {
		return errors.New("write a time such as 2027-01-04T09:00:00Z or 2027-01-04 (UTC unless it has an offset), or a duration before now, such as 10d")
	}
	*i = timeFlag(time.Now().Add(-elapsed))
	return nil
}

type freezeCommand struct {
	clientFlags
	At     timeFlag `placeholder:"TIME" help:"Cutoff time, such as 2027-01-04T09:00:00Z, or 10d for ten days ago (default: now minus the minimum age)."`
	Reason string   `help:"Reason, shown with your identity in each denial."`
	Ring   string   `help:"Freeze this ring and its descendants (default: all rings)."`
}

func (c *freezeCommand) Run(ctx context.Context, term *console) error {
	return callAndPrint(&c.clientFlags, term, func(client *api.Client) (*api.Rule, error) {
		return client.CreateFreeze(ctx, api.NewFreeze{At: time.Time(c.At), Reason: c.Reason, Ring: c.Ring})
	}, printRule)
}

type thawCommand struct {
	clientFlags
	Reason string `help:"Reason, recorded in the audit log with your identity."`
	Ring   string `help:"Revoke only the freezes of this ring (default: all freezes)."`
}

func (c *thawCommand) Run(ctx context.Context, term *console) error {
	return callAndPrint(&c.clientFlags, term, func(client *api.Client) ([]*api.Rule, error) {
		return client.RevokeFreezes(ctx, api.NewFreeze{Reason: c.Reason, Ring: c.Ring})
	}, func(t *table, revoked []*api.Rule) {
		if len(revoked) == 0 {
			t.writeRow("No freeze is active.")
		}
		for _, rule := range revoked {
			printRevokedRule(t, rule)
		}
	})
}
