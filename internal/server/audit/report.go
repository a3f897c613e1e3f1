package audit

import (
	"cmp"
	"time"

	"offing/internal/api"
	"offing/internal/lib/sanitize"

	"offing/registry"
)

const (
	// maxReportedEventAge is how long a client may have queued an event while it was offline.
	maxReportedEventAge = 30 * 24 * time.Hour
	// eventOverheadBytes is charged for each reported event, in addition to the members that encodeMembers returns.
	eventOverheadBytes = 64
)

// CheckReportQuota returns an error of kind registry.ErrQuotaExceeded if caller may not report events now.
func (l *Log) CheckReportQuota(caller *registry.Caller) error { return l.chargeReport(caller, 0) }

func (l *Log) chargeReport(caller *registry.Caller, size int) error {
	retryAfter := l.reportQuota.chargeBytes(caller.Name, size)
	if retryAfter == 0 {
		return nil
	}
	err := registry.NewError(registry.ErrQuotaExceeded, "%s has exceeded its quota of audit events; send them again in %s, or ask an administrator to raise audit.quota", registry.GetRootTokenName(caller.Name), retryAfter)
	err.RetryAfter = retryAfter
	return err
}

// RecordReportedEvents records client-reported events under the caller's identity. If any event is invalid or the
// caller has exceeded its quota, it records none. An event keeps its Time, unless
// that is in the future or older than maxReportedEventAge.
func (l *Log) RecordReportedEvents(caller *registry.Caller, events []api.Event) error {
	if len(events) > api.MaxReportedEvents {
		return registry.NewInvalidInputError("send at most %d events in one request", api.MaxReportedEvents)
	}
	for _, e := range events {
		if !e.Kind.IsClientReported() {
			return registry.NewInvalidInputError("a caller cannot report the event kind %q; use one of call, review, restore, egress, run and doctor", sanitize.SanitizeText(string(e.Kind), maxNameLength))
		}
	}
	// Sanitise on the request's goroutine, so that the cost does not delay the encoding of other callers' events.
	enc, now := newEncoder(l.opts.Secrets), l.opts.Now()
	sanitized, size := make([]api.Event, len(events)), 0
	for i, e := range events {
		event := api.NewCallerEvent(caller, e.Kind)
		event.Time, event.Session = e.Time, cmp.Or(e.Session, event.Session)
		if e.Time.After(now) || e.Time.Before(now.Add(-maxReportedEventAge)) {
			event.Time = now
		}
		event.Package, event.Version, event.File, event.Digest = e.Package, e.Version, e.File, e.Digest
		event.Verdict, event.Reason, event.Action, event.ID, event.Subject = e.Verdict, e.Reason, e.Action, e.ID, e.Subject
		sanitized[i] = enc.sanitizeEvent(event)
		size += eventOverheadBytes + len(encodeMembers(&sanitized[i]))
	}
	if err := l.chargeReport(caller, size); err != nil {
		return err
	}
	for i := range sanitized {
		l.enqueueEvent(&pendingEvent{time: sanitized[i].Time, event: &sanitized[i], isSanitized: true})
	}
	return nil
}
