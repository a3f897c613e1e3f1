package metadata

import (
	"maps"
	"time"

	"offing/internal/lib/clock"
)

// useInterval is the resolution of UsageStats.UsedAt.
const useInterval = 24 * time.Hour

// UsageStats are the mirror's own observations of a package. Merging only adds to them, and the maps are copied on
// write. They are part of the stored format.
type UsageStats struct {
	// UsedAt is when a client last requested the package, to within useInterval.
	UsedAt time.Time `json:"used,omitzero"`
	// FirstDownloads maps each delivered version to the time of its first delivery.
	FirstDownloads map[string]time.Time `json:"fetched,omitempty"`
	// FastTrackedBy maps each version that a fast-tracked fix pins to an advisory that the fix resolves.
	FastTrackedBy map[string]string `json:"sponsored,omitempty"`
	// WaivedInspections has the versions that were delivered only because a waiver covered their inspection.
	WaivedInspections map[string]bool `json:"waived_inspections,omitempty"`
	// Scans are by file name, and DependencyAges by package name.
	Scans          map[string]Scan          `json:"scans,omitempty"`
	DependencyAges map[string]DependencyAge `json:"dependency_ages,omitempty"`
}

// mergeWith returns the union of u and other, and whether it differs from u in a way that can change a verdict.
func (u UsageStats) mergeWith(other UsageStats) (merged UsageStats, affectsVerdicts bool) {
	downloads, hasNewDownloads := mergeMaps(u.FirstDownloads, other.FirstDownloads, time.Time.Before)
	fastTracked, hasNewFastTracked := mergeMaps(u.FastTrackedBy, other.FastTrackedBy, func(_, _ string) bool { return false })
	waived, hasNewWaived := mergeMaps(u.WaivedInspections, other.WaivedInspections, func(_, _ bool) bool { return false })
	scans, hasNewScans := mergeScans(u.Scans, other.Scans)
	ages, hasNewAges := mergeMaps(u.DependencyAges, other.DependencyAges, func(a, b DependencyAge) bool { return a.CheckedAt.After(b.CheckedAt) })
	return UsageStats{clock.GetLatest(u.UsedAt, other.UsedAt), downloads, fastTracked, waived, scans, ages},
		hasNewDownloads || hasNewFastTracked || hasNewWaived || hasNewScans || hasNewAges
}

// mergeMaps returns base with the entries of other that it lacks or that supersede its own. It does not modify base.
func mergeMaps[V any](base, other map[string]V, supersedes func(candidate, existing V) bool) (merged map[string]V, isChanged bool) {
	merged = base
	for key, value := range other {
		if existing, ok := base[key]; ok && !supersedes(value, existing) {
			continue
		}
		if !isChanged {
			merged, isChanged = make(map[string]V, len(base)+1), true
			maps.Copy(merged, base)
		}
		merged[key] = value
	}
	return merged, isChanged
}

// GetUsage returns the package's current usage statistics. The caller must not modify their maps.
func (p *Package) GetUsage() UsageStats {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.usage
}

// GetUsageRevision returns a counter that increases when the usage statistics change in a way that can affect a verdict.
func (p *Package) GetUsageRevision() uint64 { return p.usageRevision.Load() }

// mergeUsage adds other to the package's usage statistics, and returns the second result of UsageStats.mergeWith.
func (p *Package) mergeUsage(other UsageStats) (isChanged bool) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.usage, isChanged = p.usage.mergeWith(other)
	return isChanged
}

// IsInUse reports whether a client has requested the package within inUsePeriod before now.
func (p *Package) IsInUse(now time.Time) bool {
	return now.Sub(p.GetUsage().UsedAt) <= inUsePeriod+useInterval
}

// RecordUse records that a client requested p at now.
func (s *Store) RecordUse(p *Package, now time.Time) {
	last := p.useRecordedAt.Load()
	if now.Unix()-last < int64(useInterval/time.Second) || !p.useRecordedAt.CompareAndSwap(last, now.Unix()) {
		return
	}
	s.markRecent(p.ID)
	defer s.keepConfirmation(p)
	if now.Sub(p.GetUsage().UsedAt) >= useInterval {
		p.mergeUsage(UsageStats{UsedAt: now})
		s.unsaved.addChange(p)
	}
}

// RecordDownload records that version of p was delivered at now. isWaived is true if only a waiver of its inspection
// allowed that. The first delivery of a package can change its verdicts. A later one matters only for an advisory or a
// signal that appears afterwards.
func (s *Store) RecordDownload(p *Package, version string, now time.Time, isWaived bool) {
	usage := p.GetUsage()
	if first, ok := usage.FirstDownloads[version]; ok && !now.Before(first) && (!isWaived || usage.WaivedInspections[version]) {
		return
	}
	added := UsageStats{FirstDownloads: map[string]time.Time{version: now}}
	if isWaived {
		added.WaivedInspections = map[string]bool{version: true}
	}
	p.mergeUsage(added)
	s.unsaved.addChange(p)
	if len(usage.FirstDownloads) == 0 {
		s.firstDeliveryCount.Add(1)
	}
	if len(usage.FirstDownloads) == 0 || len(usage.Scans) > 0 {
		p.usageRevision.Add(1)
	}
}

// MarkFastTracked applies the fast_track age to version of p, because the fix for advisoryID pins it.
func (s *Store) MarkFastTracked(p *Package, version, advisoryID string) {
	if p.mergeUsage(UsageStats{FastTrackedBy: map[string]string{version: advisoryID}}) {
		p.usageRevision.Add(1)
		s.WaitForStore(s.startSave(p), storeWriteTimeout)
	}
}
