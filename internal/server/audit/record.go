package audit

import (
	"crypto/sha256"
	"strings"
	"sync"
	"time"

	"offing/internal/api"
	"offing/internal/lib/sanitize"

	"offing/registry"
	"offing/registry/policy"
)

// hiddenDedupInterval is how long repeated requests of one caller for one package produce no new hidden event.
const hiddenDedupInterval = 10 * time.Minute

// RecordDelivery records a download. It does not allocate unless d has waived causes.
func (l *Log) RecordDelivery(r *registry.Request, d registry.Delivery) {
	if len(d.Waived) == 0 {
		l.enqueueEvent(&pendingEvent{time: l.opts.Now(), caller: getCallerKey(r), file: downloadKey{d.Package, d.Version, d.File, string(d.Digest)}})
		return
	}
	event := getCallerKey(r).newEvent(api.EventDownload)
	event.Package, event.Version, event.File, event.Digest = d.Package.String(), d.Version, d.File, string(d.Digest)
	event.Verdict, event.Reason = string(policy.Allowed), (&policy.Verdict{Kind: policy.Allowed, Waived: d.Waived}).FormatReason()
	for _, finding := range d.Waived {
		event.Waived = append(event.Waived, api.Waiver{Cause: finding.Cause, By: finding.Waiver})
	}
	l.enqueueEvent(&pendingEvent{time: l.opts.Now(), event: &event})
}

// RecordDenial records a refusal event.
func (l *Log) RecordDenial(r *registry.Request, refusal *registry.DeniedError) {
	event := getCallerKey(r).newEvent(api.EventRefusal)
	event.Package, event.Version, event.File, event.Digest = refusal.Package.String(), limitHeaderValue(refusal.Version), limitHeaderValue(refusal.File), refusal.Digest
	event.Verdict, event.Reason, event.NewestAllowed = string(refusal.Verdict.Kind), refusal.Verdict.FormatReason(), refusal.NewestAllowed
	l.AddEvents(event)
}

// RecordHiddenVersions records the versions that were omitted from an index response, unless the same set was recorded
// for this caller within hiddenDedupInterval.
func (l *Log) RecordHiddenVersions(r *registry.Request, pkg policy.Package, hidden *registry.HiddenVersions) {
	now := l.opts.Now()
	if len(hidden.Versions) == 0 || !l.hidden.shouldRecord(hiddenKey{r.Caller.Name, getAnonymousHost(r.Caller.Name, r.Caller.RemoteAddress), r.Caller.Session, pkg}, hidden, now) {
		return
	}
	event, newestVersion := getCallerKey(r).newEvent(api.EventHidden), hidden.Versions[0]
	event.Time, event.Package, event.Version = now, pkg.String(), newestVersion.Version
	event.Verdict, event.Reason = string(newestVersion.Verdict), newestVersion.Reason
	event.Hidden, event.More, event.NewestAllowed = hidden.Versions, hidden.Count-len(hidden.Versions), hidden.NewestAllowed
	l.AddEvents(event)
}

func getCallerKey(r *registry.Request) callerKey {
	c, client := r.Caller, ""
	if values := r.Header["User-Agent"]; len(values) > 0 {
		client = values[0]
	}
	return callerKey{c.Name, c.Ring.Name, c.RemoteAddress, limitHeaderValue(client), limitHeaderValue(c.Session)}
}

// limitHeaderValue truncates and copies a long header value, so that a pending event does not retain it.
func limitHeaderValue(text string) string {
	const maxLength = 2 * maxNameLength
	if len(text) <= maxLength {
		return text
	}
	return strings.Clone(sanitize.SanitizeText(text, maxNameLength))
}

// getAnonymousHost returns source, which distinguishes anonymous callers, if identity is anonymous. Otherwise it
// returns "".
func getAnonymousHost(identity, source string) string {
	if identity != registry.Anonymous {
		return ""
	}
	return source
}

type hiddenKey struct {
	identity, host, session string
	pkg                     policy.Package
}

type hiddenState struct {
	files    [sha256.Size]byte
	verdicts uint64
}

type hiddenRecord struct {
	state hiddenState
	time  time.Time
}

// hiddenDeduplicator remembers recent hidden events. Evicting an entry only causes a duplicate event.
type hiddenDeduplicator struct {
	mu      sync.Mutex
	records map[hiddenKey]hiddenRecord
}

func (h *hiddenDeduplicator) shouldRecord(key hiddenKey, hidden *registry.HiddenVersions, now time.Time) bool {
	const maxRecords = 50_000
	state := hiddenState{files: hidden.Key}
	for i := range hidden.Versions {
		state.verdicts = state.verdicts*31 + uint64(hidden.Versions[i].Verdict[0]) // Each verdict has a distinct first letter.
	}
	h.mu.Lock()
	defer h.mu.Unlock()
	if last, ok := h.records[key]; ok && last.state == state && now.Sub(last.time).Abs() < hiddenDedupInterval {
		return false
	}
	if h.records == nil || len(h.records) >= maxRecords {
		h.records = map[hiddenKey]hiddenRecord{}
	}
	key.pkg.Name, key.session = strings.Clone(key.pkg.Name), strings.Clone(key.session)
	h.records[key] = hiddenRecord{state, now}
	return true
}
