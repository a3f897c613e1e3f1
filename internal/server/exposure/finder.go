// Package exposure finds the identities that downloaded a version or any version that an advisory affects, and raises
// an alert when a downloaded version is later flagged, blocked or removed.
package exposure

import (
	"context"
	"slices"
	"strings"

	"offing/internal/api"
	"offing/internal/server/audit"
	"offing/registry"
	"offing/registry/osv"
	"offing/registry/policy"
)

// Source supplies the advisories of one ecosystem.
type Source struct {
	*registry.Descriptor
	// GetIndex returns the current advisories, or nil if the ecosystem has none or they are off.
	GetIndex func() (*osv.Index, error)
	// IsPrivate reports whether the package called name comes from a private upstream.
	IsPrivate func(name string) bool
	// Threshold, if not nil, replaces the severity threshold of every ring for this ecosystem.
	Threshold *policy.Threshold
}

// Finder queries the downloads in the audit log. It is safe for concurrent use.
type Finder struct {
	auditLog  *audit.Log
	protocols []*registry.Descriptor
	// sources is keyed by ecosystem ID.
	sources map[string]Source
}

// NewFinder returns a Finder for the ecosystems of sources.
func NewFinder(auditLog *audit.Log, sources []Source) *Finder {
	f := &Finder{auditLog: auditLog, sources: map[string]Source{}}
	for _, source := range sources {
		f.protocols, f.sources[source.ID] = append(f.protocols, source.Descriptor), source
	}
	return f
}

// selectionFunc adapts a function to audit.Selection.
type selectionFunc func(policy.Package) func(version string) bool

func (f selectionFunc) GetVersionPredicate(pkg policy.Package) func(string) bool { return f(pkg) }

// FindExposure returns the downloads that match query and are visible to viewer.
func (f *Finder) FindExposure(ctx context.Context, viewer *registry.Caller, query api.ExposureQuery) (api.Exposure, error) {
	if len(query.Packages)+len(query.Advisories) == 0 {
		return api.Exposure{}, registry.NewInvalidInputError("name a package, such as npm:axios@1.14.1, or an advisory")
	}
	byPackage, err := f.selectByPackages(viewer.Ring, query.Packages)
	if err != nil {
		return api.Exposure{}, err
	}
	byAdvisory, err := f.selectByAdvisories(query.Advisories)
	if err != nil {
		return api.Exposure{}, err
	}
	fetches, gaps, err := f.auditLog.ViewFor(viewer).ListFetches(ctx, selectionFunc(func(pkg policy.Package) func(string) bool {
		a, b := byPackage.GetVersionPredicate(pkg), byAdvisory(pkg)
		switch {
		case a == nil:
			return b
		case b == nil:
			return a
		default:
			return func(version string) bool { return a(version) || b(version) }
		}
	}))
	rows := make([]api.ExposureRow, len(fetches))
	for i, fetch := range fetches {
		rows[i].Fetch = fetch
		if i > 0 && fetch.GetSpec() == fetches[i-1].GetSpec() {
			rows[i].Advisories, rows[i].Malware = rows[i-1].Advisories, rows[i-1].Malware
			continue
		}
		for _, a := range f.getRecords(fetch.GetSpec().Package).MatchVersion(fetch.Version) {
			rows[i].Advisories, rows[i].Malware = append(rows[i].Advisories, a.ID), rows[i].Malware || a.Malware
		}
	}
	return api.Exposure{Fetches: rows, Gaps: gaps}, err
}

// selectByPackages selects the versions that match any of packages. A package outside the limits of ring is an error,
// because an empty result would wrongly suggest that it was never downloaded.
func (f *Finder) selectByPackages(ring *policy.Ring, packages []string) (_ audit.Selection, err error) {
	targets := make([]policy.Target, len(packages))
	for i, text := range packages {
		if targets[i], err = registry.ParseTarget(f.protocols, text); err != nil {
			return nil, err
		}
		pkg := targets[i].Package
		matchesPackage := func(pattern policy.Package) bool { return f.sources[pkg.Ecosystem].MatchesName(pattern, pkg.Name) }
		if !strings.Contains(pkg.Name, "*") && !ring.AllowsPackage(matchesPackage) {
			return nil, registry.NewError(registry.ErrForbidden, "ring %s is limited to other packages than %s; ask an auditor who has no such limit", ring.Name, pkg)
		}
	}
	return audit.NewTargetSelection(f.protocols, targets...)
}

// selectByAdvisories selects the versions that any of the advisories in ids affects. An unknown ID is an error,
// because an empty result would wrongly suggest that nothing affected was downloaded.
func (f *Finder) selectByAdvisories(ids []string) (selectionFunc, error) {
	idsByPackage := map[policy.Package][]string{}
	for _, id := range ids {
		isKnown := false
		prefix, suffix, _ := strings.Cut(strings.TrimSpace(id), "-")
		// IDs are upper case, except that GHSA IDs are lower case after the prefix.
		spellings := []string{id, strings.ToUpper(prefix + "-" + suffix), strings.ToUpper(prefix) + "-" + strings.ToLower(suffix)}
		for _, p := range f.protocols {
			index, err := f.sources[p.ID].GetIndex()
			if err != nil && !p.IsOptional { // An optional ecosystem is loaded before its first download.
				return nil, err
			}
			for _, spelling := range spellings {
				for _, name := range index.ListAffectedPackages(spelling) {
					pkg := policy.Package{Ecosystem: p.ID, Name: p.FoldName(name)}
					idsByPackage[pkg], isKnown = append(idsByPackage[pkg], spelling), true
				}
			}
		}
		if !isKnown {
			return nil, registry.NewNotFoundError("this mirror has no current advisory %q: it may be mistyped, withdrawn or not yet synced, "+
				"or advisories are off; query by package instead, as in npm:axios@1.14.1", id)
		}
	}
	return func(pkg policy.Package) func(string) bool {
		ids := idsByPackage[f.foldPackage(pkg)]
		if ids == nil {
			return nil
		}
		records := f.getRecords(pkg)
		return func(version string) bool {
			return slices.ContainsFunc(records.MatchVersion(version), func(a policy.Advisory) bool { return slices.ContainsFunc(ids, a.HasID) })
		}
	}, nil
}

// foldPackage applies Descriptor.FoldName to pkg. The audit log can contain ecosystems that this server does not
// have; their packages are returned unchanged.
func (f *Finder) foldPackage(pkg policy.Package) policy.Package {
	if source, ok := f.sources[pkg.Ecosystem]; ok {
		pkg.Name = source.FoldName(pkg.Name)
	}
	return pkg
}

// getRecords returns the advisories of pkg, which are empty until its ecosystem is loaded.
func (f *Finder) getRecords(pkg policy.Package) osv.Records {
	source, ok := f.sources[pkg.Ecosystem]
	if !ok {
		return osv.Records{}
	}
	index, _ := source.GetIndex()
	records := index.GetRecords(pkg.Name)
	if !records.IsEmpty() && source.IsPrivate(pkg.Name) {
		records, _ = records.ExcludePublicMalware()
	}
	return records
}
