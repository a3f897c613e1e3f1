package audit

import (
	"bytes"
	"cmp"
	"encoding/json/jsontext"
	"encoding/json/v2"
	"slices"
	"strings"
	"time"

	"offing/internal/api"
	"offing/internal/lib/sanitize"

	"offing/registry/policy"
)

// The maximum lengths of event fields, in bytes.
const (
	maxNameLength = 256
	maxTextLength = 4096
)

// overQuotaText replaces the text of a caller that has exceeded its quota.
const overQuotaText = "[omitted: audit.quota]"

// pendingEvent is an event that has not been encoded. A download with no waiver has caller and file set, which avoids
// an allocation. Any other event has event set.
type pendingEvent struct {
	time   time.Time
	caller callerKey
	file   downloadKey
	event  *api.Event
	// isSanitized is true if event is already the result of encoder.sanitizeEvent.
	isSanitized bool
}

type callerKey struct{ identity, ring, source, client, session string }

func (k callerKey) newEvent(kind api.EventKind) api.Event {
	return api.Event{Kind: kind, Identity: k.identity, Ring: k.ring, Source: k.source, Client: k.client, Session: k.session}
}

type downloadKey struct {
	pkg                   policy.Package
	version, file, digest string
}

func newPendingEvent(e *api.Event) pendingEvent {
	if e.Kind != api.EventDownload || e.Verdict != string(policy.Allowed) || e.Reason != "" || e.Waived != nil {
		return pendingEvent{time: e.Time, event: e}
	}
	return pendingEvent{time: e.Time, caller: callerKey{e.Identity, e.Ring, e.Source, e.Client, e.Session}, file: downloadKey{parsePackage(e.Package), e.Version, e.File, e.Digest}}
}

// isCritical reports whether the event is kept even when the backlog is full. Critical events are rare, because
// installs do not produce them.
func (p *pendingEvent) isCritical() bool {
	return p.event != nil && (p.event.Kind == api.EventRule || p.event.Kind == api.EventToken || p.event.Kind == api.EventRequest || p.event.Kind == api.EventAlert || p.event.Kind == api.EventPolicy || p.event.Kind == api.EventGap)
}

// encoder encodes pending events as JSON lines. For speed, it builds a download's line by concatenating the cached
// encodings of the caller's fields and the file's fields.
type encoder struct {
	secrets    []string
	quota      *quota // nil for no limit
	callers    memoCache[callerKey, *encodedFields]
	files      memoCache[downloadKey, *encodedFields]
	texts      memoCache[sanitizeKey, string]
	second     int64
	timePrefix []byte // the start of a line, up to the decimal point of second
}

// encodedFields holds a subset of an event's fields, and their encoding as JSON members with a comma before each.
type encodedFields struct {
	api.Event
	members []byte
}

type sanitizeKey struct {
	text  string
	limit int
}

// memoCache caches computed values. It is cleared when it is full.
type memoCache[K comparable, V any] map[K]V

func (m memoCache[K, V]) getOrCompute(key K, maxEntries int, compute func() V) V {
	value, ok := m[key]
	if !ok {
		if len(m) >= maxEntries {
			clear(m)
		}
		value = compute()
		m[key] = value
	}
	return value
}

func newEncoder(secrets []string) *encoder {
	// Ignore short secrets, which would match ordinary words.
	secrets = slices.DeleteFunc(slices.Clone(secrets), func(secret string) bool { return len(secret) < 8 })
	return &encoder{secrets: secrets, callers: memoCache[callerKey, *encodedFields]{}, files: memoCache[downloadKey, *encodedFields]{}, texts: memoCache[sanitizeKey, string]{}}
}

func marshalJSON(value any) []byte {
	data, err := json.Marshal(value, jsontext.AllowInvalidUTF8(true))
	if err != nil {
		panic(err) // Callers pass only strings, numbers and validated times.
	}
	return data
}

// encodeMembers returns the JSON members of e other than time and kind, with a comma before each.
func encodeMembers(e *api.Event) []byte {
	fields := *e
	fields.Time, fields.Kind = time.Time{}, ""
	_, remainder, _ := bytes.Cut(marshalJSON(&fields), []byte(`"kind":""`))
	return remainder[:len(remainder)-1]
}

func (enc *encoder) encodeEvent(b *segmentBuilder, p *pendingEvent) {
	at := p.time.UnixMicro()
	line := enc.appendTime(b.raw, p.time)
	if p.event != nil {
		e := *p.event
		if !p.isSanitized {
			e = enc.limitCallerText(enc.sanitizeEvent(e))
		}
		line = append(append(append(line, e.Kind...), '"'), encodeMembers(&e)...)
		b.summary.countEvent(at, &e, &e)
	} else {
		caller := enc.callers.getOrCompute(p.caller, 4096, func() *encodedFields {
			e := enc.limitCallerText(enc.sanitizeEvent(p.caller.newEvent(api.EventDownload)))
			return &encodedFields{e, encodeMembers(&e)}
		})
		file := enc.files.getOrCompute(p.file, 16384, func() *encodedFields {
			e := api.Event{Kind: api.EventDownload, Package: p.file.pkg.String(), Version: p.file.version, File: p.file.file, Digest: p.file.digest, Verdict: string(policy.Allowed)}
			return &encodedFields{e, encodeMembers(&e)}
		})
		line = append(append(append(line, api.EventDownload+`"`...), caller.members...), file.members...)
		b.summary.countEvent(at, &caller.Event, &file.Event)
	}
	b.raw = append(line, "}\n"...)
	b.recordAppended(1, timeRange{at, at})
}

// appendTime appends the start of a line: the time member, and the kind member up to its value.
func (enc *encoder) appendTime(line []byte, t time.Time) []byte {
	if enc.timePrefix == nil || t.Unix() != enc.second {
		enc.second = t.Unix()
		enc.timePrefix = t.UTC().AppendFormat(append(enc.timePrefix[:0], `{"time":"`...), "2006-01-02T15:04:05.")
	}
	line = append(line, enc.timePrefix...)
	for unit, micros := 100_000, t.Nanosecond()/1000; unit > 0; unit /= 10 {
		line = append(line, byte('0'+micros/unit%10))
	}
	return append(line, `Z","kind":"`...)
}

// sanitizeEvent truncates and masks every field of e that a caller or an operator controls.
func (enc *encoder) sanitizeEvent(e api.Event) api.Event {
	names := []*string{&e.Client, &e.Session, &e.Action, &e.ID}
	if e.Kind != api.EventDownload && e.Kind != api.EventHidden {
		names = append(names, &e.Version, &e.File)
	}
	if e.Kind.IsClientReported() {
		names = append(names, &e.Package, &e.Digest, &e.Verdict)
	}
	for _, field := range names {
		*field = enc.sanitizeField(*field, maxNameLength)
	}
	e.Reason, e.Subject = enc.sanitizeField(e.Reason, maxTextLength), enc.sanitizeField(e.Subject, maxTextLength)
	e.Hidden = slices.Clone(e.Hidden)
	for i := range e.Hidden {
		v := &e.Hidden[i]
		v.Reason, v.Published, v.Until = enc.sanitizeField(v.Reason, maxTextLength), toEncodableTime(v.Published), toEncodableTime(v.Until)
	}
	return e
}

// limitCallerText charges the caller of a package request for the text that it chose, and omits that text once its quota
// is exceeded. The rest of such an event repeats, and compresses to a few bytes.
func (enc *encoder) limitCallerText(e api.Event) api.Event {
	fields := []*string{&e.Client, &e.Session}
	switch {
	case enc.quota == nil || e.Kind != api.EventDownload && e.Kind != api.EventHidden && e.Kind != api.EventRefusal:
		return e
	case e.Kind == api.EventRefusal && e.Verdict == string(policy.Malware):
		fields = append(fields, &e.Version, &e.File) // An advisory names the package, so the caller did not invent it.
	case e.Kind == api.EventRefusal:
		fields = append(fields, &e.Package, &e.Version, &e.File, &e.Reason)
	}
	size := 0
	for _, field := range fields {
		size += len(*field)
	}
	if enc.quota.chargeBytes(e.Identity, size) > 0 {
		for _, field := range fields {
			*field = ""
		}
		if e.Client = overQuotaText; e.Kind == api.EventRefusal {
			e.Package, e.Reason = cmp.Or(e.Package, overQuotaText), cmp.Or(e.Reason, e.Verdict)
		}
	}
	return e
}

// toEncodableTime returns t in UTC, or the zero time if its year is outside the range of RFC 3339. Upstream controls
// these times.
func toEncodableTime(t time.Time) time.Time {
	if t = t.UTC(); t.Year() < 0 || t.Year() > 9999 {
		return time.Time{}
	}
	return t
}

func (enc *encoder) sanitizeField(text string, limit int) string {
	if text == "" {
		return ""
	}
	return enc.texts.getOrCompute(sanitizeKey{text, limit}, 4096, func() string {
		for _, secret := range enc.secrets {
			text = strings.ReplaceAll(text, secret, sanitize.Masked)
		}
		return sanitize.SanitizeText(text, limit)
	})
}
