package dashboard

import (
	"fmt"
	"slices"
	"strings"

	"github.com/dustin/go-humanize/english"

	"offing/internal/ecosystem"
	"offing/internal/lib/sanitize"
	"offing/registry/upstream"
)

// maxFailureRows limits the failures that the overview shows.
const maxFailureRows = 20

// getHealth returns the status of the store, the rules, the failures, the upstreams, the advisory feed and the backends.
func (d *Dashboard) getHealth(r *pageRequest) []ecosystem.ComponentStatus {
	rows := []ecosystem.ComponentStatus{{Name: "Store", Level: ecosystem.StatusOK, Text: "Available"}}
	if d.StoreErr() != nil {
		rows[0].Level = ecosystem.StatusError
		rows[0].Text = "Unavailable. Content that is in memory or cached is still served; see the server log for the cause."
	}
	if _, err := d.Approvals.ChangeLog.GetRuleSet(); err != nil {
		rows = append(rows, ecosystem.ComponentStatus{Name: "Rules", Level: ecosystem.StatusError, Text: "Nothing is served: " + err.Error()})
	}
	for _, f := range takeFirst(d.Failures.ListActive(), maxFailureRows) {
		// A failure's text can name any package or token.
		if !r.CanAudit() || len(r.Caller.Ring.Limits) > 0 {
			f.Text = "An auditor can see the details."
		}
		rows = append(rows, ecosystem.ComponentStatus{Name: "Failure " + f.Kind, Level: ecosystem.StatusError, Text: f.Text})
	}
	return slices.Concat(rows, d.getUpstreamHealth(r), d.getAdvisoryHealth(r), d.ListBackendStatuses(r.Caller.Ring))
}

// getUpstreamHealth returns a row for each ecosystem that is failing, or that has fetches whose last attempt failed.
func (d *Dashboard) getUpstreamHealth(r *pageRequest) (rows []ecosystem.ComponentStatus) {
	failing, fetchErrors := d.Queries.ListFailingUpstreams(), d.Queries.ListFetchErrors()
	for _, descriptor := range d.Protocols {
		var sentences []string
		if slices.Contains(failing, descriptor.ID) {
			sentences = append(sentences, "It is failing, so no version from it leaves quarantine until it recovers.")
		}
		for _, kind := range []string{upstream.KindIndex, upstream.KindFile} {
			failed := slices.DeleteFunc(slices.Clone(fetchErrors), func(e upstream.FetchError) bool { return e.Package.Ecosystem != descriptor.ID || e.Kind != kind })
			if len(failed) == 0 {
				continue
			}
			cause := "An auditor can see the cause."
			if last := failed[len(failed)-1]; r.CanAudit() && d.Queries.IsAdmitted(r.Caller.Ring, last.Package) {
				cause = fmt.Sprintf("The last was %s: %s.", last.Package, sanitize.SanitizeText(last.Err.Error(), 300))
			}
			sentences = append(sentences, fmt.Sprintf("Fetching the %s failed for %s. %s", kind, english.Plural(len(failed), "package", ""), cause))
		}
		if sentences != nil {
			rows = append(rows, ecosystem.ComponentStatus{Name: "Upstream, " + descriptor.ID, Level: ecosystem.StatusWarning, Text: strings.Join(sentences, " ")})
		}
	}
	if rows == nil {
		return []ecosystem.ComponentStatus{{Name: "Upstreams", Level: ecosystem.StatusOK, Text: "No failures"}}
	}
	return rows
}

func (d *Dashboard) getAdvisoryHealth(r *pageRequest) (rows []ecosystem.ComponentStatus) {
	if d.Feed == nil {
		return []ecosystem.ComponentStatus{{Name: "Advisories", Level: ecosystem.StatusNotice, Text: "Off. Known malware is not denied."}}
	}
	for _, descriptor := range d.Protocols {
		if !d.Feed.IsActive(descriptor.OSVEcosystem) {
			continue
		}
		_, syncedAt, err := d.Feed.GetIndex(descriptor.OSVEcosystem)
		level, text := ecosystem.StatusOK, "Synced "+r.FormatRelativeTime(syncedAt)
		if err != nil {
			level, text = ecosystem.StatusError, "Not loaded yet, so nothing is served."
		} else if r.Now.Sub(syncedAt) > 2*d.FeedRefresh {
			level, text = ecosystem.StatusWarning, text+". No version leaves quarantine until the next sync."
		}
		rows = append(rows, ecosystem.ComponentStatus{Name: "Advisories, " + descriptor.ID, Level: level, Text: text})
	}
	return rows
}
