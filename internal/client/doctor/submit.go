package doctor

import (
	"context"
	"crypto/rand"
	"fmt"
	"strings"

	"offing/internal/api"
)

// maxSubmittedVersions limits the cached versions in one report to the mirror.
const maxSubmittedVersions = 400

// SubmitReport records the result in the mirror's audit log under the name machine: one event with the summary, and one
// for each cached version that the mirror denies. It sends no path, URL or name of another package. It does nothing if
// the mirror was unreachable, and adds a note to r if it fails.
func (r *Report) SubmitReport(ctx context.Context, client *api.Client, machine string) {
	if !r.isMirrorReachable {
		return
	}
	summary := api.Event{Kind: api.EventDoctor, Action: api.DoctorSummary, ID: strings.ToLower(rand.Text()[:10]), Subject: machine, Verdict: api.DoctorConfigured}
	var mirrored, problems []string
	for _, c := range r.Clients {
		if c.Mirrored {
			mirrored = append(mirrored, c.Name)
		}
	}
	for _, finding := range r.Findings {
		switch finding.Kind {
		case "cache", "lockfile": // The events below describe the caches, and a lockfile belongs to a project.
		case "drift":
			problems = append(problems, "changed settings")
		default:
			problems = append(problems, fmt.Sprintf("%s (%s)", finding.Subject, finding.Kind))
		}
	}
	if summary.Reason = "uses the mirror: " + strings.Join(mirrored, ", "); len(mirrored) == 0 {
		summary.Reason = "no client uses the mirror"
	}
	if len(problems) > 0 {
		summary.Verdict, summary.Reason = api.DoctorBypassed, "findings: "+strings.Join(problems, ", ")+"; "+summary.Reason
	}
	if len(r.cacheEvents) > maxSubmittedVersions {
		summary.Reason += fmt.Sprintf("; %d more cached versions are not listed", len(r.cacheEvents)-maxSubmittedVersions)
	}
	events := []api.Event{summary}
	for _, event := range r.cacheEvents[:min(len(r.cacheEvents), maxSubmittedVersions)] {
		event.ID, event.Subject = summary.ID, machine
		events = append(events, event)
	}
	ctx, cancel := context.WithTimeout(ctx, mirrorTimeout)
	defer cancel()
	if err := client.RecordEvents(ctx, events); err != nil {
		r.Notes = append(r.Notes, fmt.Sprintf("The result was not reported to the mirror: %v", err))
	}
}
