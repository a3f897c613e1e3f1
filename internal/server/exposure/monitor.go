package exposure

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"slices"
	"strings"
	"time"

	"offing/internal/api"
	"offing/internal/server/alert"
	"offing/registry"
	"offing/registry/policy"
	"offing/storage"
)

const (
	// checkDelay lets other replicas flush their latest download events before a check reads the audit log.
	checkDelay = 700 * time.Millisecond
	retryDelay = 10 * time.Second
	// recentUseWindow is the maximum age of a download for which the Monitor requests a fix.
	recentUseWindow = 30 * 24 * time.Hour
	// packageBatchSize limits the packages whose downloads are in memory at the same time.
	packageBatchSize   = 200
	maxNamesInText     = 10
	maxAlertIdentities = 1000
)

// Monitor raises an alert when a downloaded version is flagged by an advisory, blocked or removed upstream. It also
// requests the fixed version, if that is denied only for its age. Alerts and requests are deduplicated by key, so repeating a
// check has no effect. Every field is required.
type Monitor struct {
	*Finder
	Queue *Queue
	Store storage.Bucket
	// GetRings returns the rings of the current configuration, by name.
	GetRings       func() map[string]*policy.Ring
	ExplainVersion func(context.Context, *registry.Caller, registry.Spec) (*registry.Explanation, error)
	RaiseAlert     func(alert.Alert)
	// RequestFix opens a request for fix in ring, unless one was opened before.
	RequestFix func(ctx context.Context, ring string, fix registry.Spec, reason string) error
	Now        func() time.Time
	Log        *slog.Logger
}

// Run processes the queue until ctx is done. When an ecosystem's advisories first load, it checks every download of
// that ecosystem, to find the versions that were flagged while the server was not running. It checks the stored removals
// too, and repeats both checks when old events are recovered.
func (m *Monitor) Run(ctx context.Context) {
	loaded, recoveryCount, hasCheckedRemovals := map[string]bool{}, int64(0), false
	for delay := checkDelay; ; {
		if count := m.auditLog.GetRecoveryCount(); count != recoveryCount {
			recoveryCount, hasCheckedRemovals = count, false
			clear(loaded)
		}
		for id, source := range m.sources {
			if index, _ := source.GetIndex(); index != nil && !loaded[id] {
				loaded[id] = true
				m.Queue.AddChangedEcosystem(id)
			}
		}
		checks := m.Queue.takeChecks()
		err := m.storeRemovals(ctx, checks.removed)
		select {
		case <-ctx.Done():
			m.Queue.addChecks(checks)
			return
		case <-time.After(delay):
		}
		delay = checkDelay
		if err == nil && !hasCheckedRemovals {
			err = m.checkStoredRemovals(ctx)
			hasCheckedRemovals = err == nil
		}
		for _, rule := range checks.blocks {
			err = errors.Join(err, m.checkBlock(ctx, rule))
		}
		if err := errors.Join(err, m.checkRemoved(ctx, checks.removed), m.checkChanged(ctx, checks.changed)); err != nil {
			if m.Queue.addChecks(checks); ctx.Err() == nil {
				m.Log.Warn("the exposure check failed, and will be retried", "error", err)
			}
			delay = retryDelay
		}
	}
}

// Close stores and checks the removals that are still queued after Run returns.
func (m *Monitor) Close(ctx context.Context) error {
	removed := m.Queue.takeChecks().removed
	return errors.Join(m.storeRemovals(ctx, removed), m.checkRemoved(ctx, removed))
}

// forEachVersion calls visit with the downloads of each version in selection, and the gaps of the log. It continues
// after an error from visit, and returns the first one.
func (m *Monitor) forEachVersion(ctx context.Context, selection selectionFunc, visit func([]api.Fetch, []api.Gap) error) error {
	var packages []policy.Package
	_, _, firstErr := m.auditLog.ViewAll().ListFetches(ctx, selectionFunc(func(pkg policy.Package) func(string) bool {
		if selection(pkg) != nil {
			packages = append(packages, pkg)
		}
		return nil
	}))
	// Each batch reads the whole log, so the packages that may be malware come first.
	var malware, others []policy.Package
	for _, pkg := range packages {
		if m.getRecords(pkg).HasMalware() {
			malware = append(malware, pkg)
		} else {
			others = append(others, pkg)
		}
	}
	for _, batch := range slices.AppendSeq(slices.Collect(slices.Chunk(malware, packageBatchSize)), slices.Chunk(others, packageBatchSize)) {
		fetches, gaps, err := m.auditLog.ViewAll().ListFetches(ctx, selectionFunc(func(pkg policy.Package) func(string) bool {
			if slices.Contains(batch, pkg) {
				return selection(pkg)
			}
			return nil
		}))
		if err != nil {
			return err
		}
		for len(fetches) > 0 {
			n := 1
			for n < len(fetches) && fetches[n].GetSpec() == fetches[0].GetSpec() {
				n++
			}
			firstErr, fetches = cmp.Or(firstErr, visit(fetches[:n], gaps)), fetches[n:]
		}
	}
	return firstErr
}

func (m *Monitor) checkRemoved(ctx context.Context, removed map[registry.Spec]bool) error {
	if len(removed) == 0 {
		return nil
	}
	versions := map[policy.Package][]string{}
	for spec := range removed {
		versions[spec.Package] = append(versions[spec.Package], spec.Version)
	}
	return m.forEachVersion(ctx, func(pkg policy.Package) func(string) bool {
		if versions[pkg] == nil {
			return nil
		}
		return func(version string) bool { return slices.Contains(versions[pkg], version) }
	}, func(fetches []api.Fetch, gaps []api.Gap) error {
		m.RaiseAlert(buildAlert(fetches, gaps, "removed", "has been removed upstream, as malicious versions are", nil))
		return nil
	})
}

func (m *Monitor) checkChanged(ctx context.Context, changed map[policy.Package]bool) error {
	if len(changed) == 0 {
		return nil
	}
	return m.forEachVersion(ctx, func(pkg policy.Package) func(string) bool {
		if !changed[policy.Package{Ecosystem: pkg.Ecosystem}] && !changed[m.foldPackage(pkg)] {
			return nil
		}
		records := m.getRecords(pkg)
		if records.IsEmpty() {
			return nil
		}
		return func(version string) bool { return len(records.MatchVersion(version)) > 0 }
	}, func(fetches []api.Fetch, gaps []api.Gap) error { return m.checkVersion(ctx, fetches, gaps) })
}

// checkVersion raises an alert for each new advisory on the version that fetches downloaded, and requests the highest
// fixed version for each affected ring.
func (m *Monitor) checkVersion(ctx context.Context, fetches []api.Fetch, gaps []api.Gap) error {
	spec, rings := fetches[0].GetSpec(), m.GetRings()
	source := m.sources[spec.Ecosystem]
	fixes := map[*policy.Ring]*policy.Advisory{}
	for _, advisory := range deduplicateAdvisories(m.getRecords(spec.Package).MatchVersion(spec.Version)) {
		var exposed []api.Fetch
		var finding policy.Finding
		isNew := false
		for _, fetch := range fetches {
			ring := cmp.Or(rings[fetch.Ring], rings[policy.DefaultRing]) // The ring may have been deleted since the download.
			verdict := source.evaluateAdvisory(ring, spec.Version, advisory)
			if verdict.Kind == policy.Allowed {
				continue
			}
			finding, exposed = verdict.Findings[0], append(exposed, fetch)
			// An advisory that was waived at download time needs no alert, unless it has since been classified as malware.
			if slices.ContainsFunc(fetch.WaivedAdvisories, func(c policy.Cause) bool { return advisory.HasID(c.Ref) && c.Kind.Compare(finding.Kind) <= 0 }) {
				continue
			}
			isNew = true
			isRecent := m.Now().Sub(fetch.Last) < recentUseWindow
			if fix := fixes[ring]; advisory.Fixed != "" && isRecent && (fix == nil || source.CompareVersions(advisory.Fixed, fix.Fixed) > 0) {
				fixes[ring] = &advisory
			}
		}
		if isNew {
			m.RaiseAlert(buildAlert(exposed, gaps, string(finding.Kind)+"/"+advisory.ID, "is "+finding.String(), append([]string{advisory.ID}, advisory.Aliases...)))
		}
	}
	var errs []error
	for ring, advisory := range fixes {
		errs = append(errs, m.requestFixIfHeld(ctx, ring, spec, advisory))
	}
	return errors.Join(errs...)
}

// deduplicateAdvisories returns the oldest record of each group of aliases, so that a new alias raises no second
// alert. A later record replaces one that is only an informational notice.
func deduplicateAdvisories(records []policy.Advisory) (distinct []policy.Advisory) {
	records = slices.Clone(records)
	slices.SortStableFunc(records, func(a, b policy.Advisory) int { return a.Since.Compare(b.Since) })
	for _, record := range records {
		if i := slices.IndexFunc(distinct, func(a policy.Advisory) bool { return a.HasID(record.ID) }); i < 0 {
			distinct = append(distinct, record)
		} else if distinct[i].Notice != "" {
			distinct[i] = record
		}
	}
	return distinct
}

// evaluateAdvisory returns the verdict that advisory alone gives version in ring, ignoring age and all waivers.
func (s Source) evaluateAdvisory(ring *policy.Ring, version string, advisory policy.Advisory) policy.Verdict {
	rules := policy.Rules{Block: *cmp.Or(s.Threshold, &ring.Block), AllowUnfixed: ring.AllowUnfixed}
	return policy.Decide(&policy.Facts{Version: version, Advisories: []policy.Advisory{advisory}}, &rules, policy.Clock{})
}

func (m *Monitor) requestFixIfHeld(ctx context.Context, ring *policy.Ring, affected registry.Spec, advisory *policy.Advisory) error {
	fix := registry.Spec{Package: affected.Package, Version: advisory.Fixed}
	explanation, err := m.ExplainVersion(ctx, &registry.Caller{Ring: ring, Rights: policy.Install}, fix)
	if err != nil && !registry.IsTransient(err) {
		return nil // The fixed version does not exist upstream.
	}
	if err != nil || explanation.Verdict != policy.Held {
		return err
	}
	return m.RequestFix(ctx, ring.Name, fix, fmt.Sprintf("fixes %s in %s, which is in use", advisory.ID, affected))
}

// buildAlert returns the alert for the downloads of one version. cause ends the alert's key, and description follows
// the version in its text.
func buildAlert(fetches []api.Fetch, gaps []api.Gap, cause, description string, advisories []string) alert.Alert {
	spec := fetches[0].GetSpec()
	var identities, names []string
	for _, fetch := range fetches {
		identities, names = append(identities, fetch.Identity), append(names, fetch.FormatCaller())
	}
	lastDownload := slices.MaxFunc(fetches, func(a, b api.Fetch) int { return a.Last.Compare(b.Last) }).Last
	identities, names = slices.Compact(identities), slices.Compact(names)
	nameList := strings.Join(names[:min(len(names), maxNamesInText)], ", ")
	if omittedCount := len(names) - maxNamesInText; omittedCount > 0 {
		nameList += fmt.Sprintf(" and %d more", omittedCount)
	}
	gapNotice := ""
	if len(gaps) > 0 {
		gapNotice = " The audit log has gaps, so this list may be incomplete."
	}
	return alert.Alert{
		Key: fmt.Sprintf("exposure/%s/%s", spec, cause), Kind: "exposure",
		Text:    fmt.Sprintf("%s %s. It was fetched by %s, last at %s.%s For who and when: offing exposure %s", spec, description, nameList, lastDownload.Format(time.RFC3339), gapNotice, spec),
		Package: spec.Package.String(), Version: spec.Version, Advisories: advisories, Incomplete: len(gaps) > 0,
		Identities: identities[:min(len(identities), maxAlertIdentities)],
	}
}
