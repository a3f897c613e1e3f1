package audit

import (
	"fmt"
	"time"

	"offing/internal/api"
	"offing/registry"
)

const (
	// rejectionInterval is the minimum time between two events about one revoked or expired token.
	rejectionInterval = 10 * time.Minute
	maxRejectedTokens = 4096
	// rejectionBytes is charged to the quota for each event, which bounds the events of many child tokens.
	rejectionBytes = 1024
)

// RecordRejectedToken records a request with token, which has expired or else has been revoked, unless it recorded one
// within rejectionInterval. caller supplies the address, the User-Agent and the session.
func (l *Log) RecordRejectedToken(caller *registry.Caller, token api.Token, isExpired bool) {
	now := l.opts.Now()
	if last, exists, _ := l.rejectedTokens.PeekOrAdd(token.ID, now); exists && now.Sub(last).Abs() < rejectionInterval {
		return
	}
	l.rejectedTokens.Add(token.ID, now)
	if l.encoder.quota.chargeBytes(token.Name, rejectionBytes) > 0 {
		return
	}
	event := api.NewCallerEvent(caller, api.EventToken)
	event.Identity, event.Ring, event.Client = token.Name, token.Ring, limitHeaderValue(event.Client)
	event.Action, event.ID, event.Subject, event.Reason = "rejected", token.ID, token.Name, "the token has expired"
	if !isExpired {
		event.Reason = "the token is no longer valid: it or its parent was revoked, or its ring was removed"
		l.opts.Failures.Report(failureRevoked, registry.GetRootTokenName(token.Name), fmt.Sprintf(
			"The revoked token %s was used from %s, and was rejected. Find out who still has it: offing log --kind token --identity %[1]s", token.Name, caller.RemoteAddress))
	}
	l.AddEvents(event)
}
