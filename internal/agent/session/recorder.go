package session

import (
	"cmp"
	"context"
	"fmt"
	"io"
	"maps"
	"net/http"
	"slices"
	"strings"
	"sync"
	"time"

	"offing/internal/agent/egress"
	"offing/internal/agent/transcript"
	"offing/internal/api"
	"offing/internal/client/auditqueue"
	"offing/internal/lib/sanitize"
	"offing/registry"
)

const (
	flushInterval = 250 * time.Millisecond
	// maxRecordedEntries limits the memory that a command can make the recorder use.
	maxRecordedEntries = 10_000
)

// recorder sends a session's events to the audit log and collects the data for its summary.
type recorder struct {
	mirror *mirrorConnection
	// queue stores the events that the mirror does not accept. It uses the user's token, which outlives the
	// session's.
	queue *auditqueue.Queue
	// transcript is nil outside a sandbox. alertAfter is the number of denials that is reported, or zero.
	transcript *transcript.Writer
	alertAfter int

	mu        sync.Mutex
	pending   []api.Event
	installed map[string]bool
	hidden    map[string]bool
	// denials counts the occurrences of each denial message.
	denials     map[string]int
	denialCount int
}

func newRecorder(mirror *mirrorConnection) *recorder {
	return &recorder{mirror: mirror, queue: auditqueue.NewQueue(mirror.getLastingClient()), installed: map[string]bool{}, hidden: map[string]bool{}, denials: map[string]int{}}
}

func (r *recorder) addEvent(event api.Event) { r.observeEvent(r.enqueueEvent(event)) }

// addRouteEvent is addEvent, but keeps a forwarded model request out of the transcript, which has its content.
func (r *recorder) addRouteEvent(event api.Event) {
	if event.Verdict == egress.VerdictPass && transcript.IsModelRequest(event.Action, event.Subject) {
		r.enqueueEvent(event)
	} else {
		r.addEvent(event)
	}
}

// enqueueEvent completes event, queues it for the audit log, and returns it.
func (r *recorder) enqueueEvent(event api.Event) api.Event {
	event.Time, event.Session = time.Now().UTC(), r.mirror.client.Session
	event.Subject, event.Reason = r.queue.SanitizeText(event.Subject), r.queue.SanitizeText(event.Reason)
	r.mu.Lock()
	defer r.mu.Unlock()
	if len(r.pending) < maxRecordedEntries {
		r.pending = append(r.pending, event)
	} else {
		r.queue.AddEvent(event)
	}
	return event
}

func (r *recorder) addEntry(entry api.Entry) {
	if r.transcript != nil {
		r.transcript.AddEntries(entry)
	}
}

// observeEvent adds event to the transcript, and to the summary if it is a denial.
func (r *recorder) observeEvent(event api.Event) {
	r.addEntry(convertEvent(event))
	switch {
	case event.Verdict != egress.VerdictDeny:
	case event.Kind == api.EventCall:
		r.countDenial(fmt.Sprintf("%s call: %s", event.Action, event.Reason))
	default:
		r.countDenial(event.Reason)
	}
}

func (r *recorder) countDenial(line string) {
	line = line[:min(len(line), 300)]
	r.mu.Lock()
	if len(r.denials) < maxRecordedEntries {
		r.denials[line]++
	}
	r.denialCount++
	isAlert := r.denialCount == r.alertAfter
	r.mu.Unlock()
	if isAlert {
		r.addEvent(api.Event{Kind: api.EventRun, Action: api.RunDenialsAction, Reason: fmt.Sprintf("%d denials, most recently: %s", r.alertAfter, line)})
	}
}

// countResponse adds the mirror's response to a GET of path to the summary and the transcript. The mirror writes the audit event.
func (r *recorder) countResponse(path string, resp *http.Response) {
	switch version := resp.Header.Get(registry.PackageHeader); {
	case resp.StatusCode == http.StatusForbidden:
		summary := cmp.Or(resp.Header.Get(registry.DenialHeader), resp.Header.Get("X-Reason"), path)
		spec, reason, _ := strings.Cut(summary, ": ")
		r.addEntry(api.Entry{Time: time.Now(), Kind: api.EntryRefusal, Subject: spec, Text: reason, Verdict: egress.VerdictDeny})
		r.countDenial(summary)
	case version != "" && (resp.StatusCode == http.StatusOK || resp.StatusCode == http.StatusPartialContent):
		r.addEntry(api.Entry{Time: time.Now(), Kind: api.EntryInstall, Subject: version})
		r.mu.Lock()
		defer r.mu.Unlock()
		r.installed[version] = true
	}
}

// fetchHiddenVersions adds the versions that the mirror omitted from indexes during the session to the transcript
// and, if hasFailed is true, to the summary. A client that needs such a version fails without requesting its file, so there is no denial to report.
func (r *recorder) fetchHiddenVersions(ctx context.Context, since time.Time, hasFailed bool) {
	ctx, cancel := context.WithTimeout(ctx, time.Second)
	defer cancel()
	page, _ := r.mirror.client.ListRecentDenials(ctx, time.Since(since)+time.Minute) // On failure, the summary omits them.
	r.mu.Lock()
	defer r.mu.Unlock()
	for _, event := range page.Events {
		if event.Kind == api.EventHidden && event.Session == r.mirror.client.Session {
			for _, version := range event.Hidden {
				spec := event.Package + "@" + version.Version
				r.addEntry(api.Entry{Time: event.Time, Kind: api.EntryHidden, Subject: spec, Text: "it is " + string(version.Verdict)})
				if hasFailed {
					r.hidden[spec] = true
				}
			}
		}
	}
}

func (r *recorder) hasConversation() bool {
	return r.transcript != nil && r.transcript.GetRun().Tokens.GetTotal() > 0
}

// startFlusher sends events in the background. The returned function stops it, sends the remaining events and prints
// the summary.
func (r *recorder) startFlusher(ctx context.Context) func(io.Writer) {
	stop, stopped := make(chan struct{}), make(chan error)
	go func() {
		for {
			select {
			case <-time.After(flushInterval):
				_ = r.flushEvents(ctx) // The final flush reports any error that persists.
			case <-stop:
				stopped <- r.flushEvents(ctx)
				return
			}
		}
	}()
	return func(out io.Writer) {
		close(stop)
		if err := <-stopped; err != nil {
			fmt.Fprintln(out, "offing: some audit events remain queued on disk until the next session:", sanitize.ReplaceUnprintable(err.Error()))
		}
		r.printSummary(out)
	}
}

func (r *recorder) flushEvents(ctx context.Context) error {
	r.mu.Lock()
	events := r.pending
	r.pending = nil
	r.mu.Unlock()
	ctx, cancel := context.WithTimeout(ctx, 3*time.Second)
	defer cancel()
	if r.mirror.client.RecordEvents(ctx, events) != nil {
		for _, event := range events {
			r.queue.AddEvent(event)
		}
	}
	return r.queue.FlushEvents(ctx)
}

func (r *recorder) printSummary(out io.Writer) {
	r.mu.Lock()
	defer r.mu.Unlock()
	const maxNames, maxLines = 8, 10
	id := r.mirror.client.Session
	fmt.Fprintf(out, "offing: %s: %d installed, %d refused\n", id, len(r.installed), len(r.denials))
	printList := func(label string, set map[string]bool) {
		names := slices.Sorted(maps.Keys(set))
		line := strings.Join(names[:min(len(names), maxNames)], ", ")
		if len(names) > maxNames {
			line += fmt.Sprintf(" and %d more", len(names)-maxNames)
		}
		if line != "" {
			fmt.Fprintf(out, "  %-9s %s\n", label, sanitize.ReplaceUnprintable(line))
		}
	}
	printList("installed", r.installed)
	printList("hidden", r.hidden)
	if r.hasConversation() {
		defer fmt.Fprintf(out, "  %-9s offing runs show %s\n", "timeline", id)
	}
	for i, line := range slices.Sorted(maps.Keys(r.denials)) {
		if i == maxLines {
			fmt.Fprintf(out, "  and %d more: offing log --session %s\n", len(r.denials)-i, id)
			break
		}
		if times := r.denials[line]; times > 1 {
			line += fmt.Sprintf(" (%d times)", times)
		}
		fmt.Fprintln(out, "  refused  ", sanitize.ReplaceUnprintable(line))
	}
}
