package osv

import (
	"slices"

	"offing/registry/policy"
)

// Records holds the active records of one package, with their version bounds parsed. The zero value is empty. It is
// safe for concurrent use.
type Records struct {
	order      versionOrder
	advisories []packageAdvisory // sorted by ID
	listed     []listedVersion   // sorted by version
}

// packageAdvisory is one record as it applies to one package.
type packageAdvisory struct {
	advisory policy.Advisory
	group    int // equal for advisories that are aliases of each other
	spans    []versionSpan
	fixes    []bound
}

// listedVersion is a version that appears in the explicit version lists of some advisories.
type listedVersion struct {
	version         version
	advisoryIndexes []int
}

// IsEmpty reports whether no version can match.
func (rs Records) IsEmpty() bool { return len(rs.advisories) == 0 }

// HasMalware reports whether one of the advisories identifies malware.
func (rs Records) HasMalware() bool {
	return slices.ContainsFunc(rs.advisories, func(a packageAdvisory) bool { return a.advisory.Malware })
}

// GetRecords returns the records of the package name, in any spelling.
func (x *Index) GetRecords(name string) Records {
	if x == nil {
		return Records{}
	}
	name = x.ecosystem.normalizeName(name)
	rs := Records{order: x.versionOrder}
	var named map[string][]int
	for i := range x.byName.findCandidates(name) {
		r := x.getEntry(i).decodeRecord(x.ecosystem.Name)
		r.affected = slices.DeleteFunc(r.affected, func(a affected) bool { return x.ecosystem.normalizeName(a.name) != name })
		if len(r.affected) == 0 {
			continue
		}
		if named == nil {
			named = map[string][]int{}
		}
		for _, a := range r.affected {
			for _, v := range a.versions {
				named[v] = append(named[v], len(rs.advisories))
			}
		}
		advisory := x.newPackageAdvisory(r)
		x.inheritSeverity(&advisory, name)
		rs.advisories = append(rs.advisories, advisory)
	}
	if len(rs.advisories) > 0 {
		rs.indexListedVersions(named)
		rs.groupAliases()
	}
	return rs
}

func (x *Index) newPackageAdvisory(r record) packageAdvisory {
	pa := packageAdvisory{advisory: policy.Advisory{
		ID:       r.id,
		Aliases:  r.aliases,
		Summary:  r.summary,
		Severity: r.severity,
		Notice:   r.affected[0].notice,
		Since:    fromNanos(r.since),
		// An alias that is in the index is matched separately, because it may be withdrawn or cover other versions. For
		// any other alias, only its ID can indicate malware.
		Malware: r.malware || slices.ContainsFunc(r.aliases, func(id string) bool {
			return isMalwareID(id) && x.findEntry([]byte(id)) == nil
		}),
	}}
	for _, a := range r.affected {
		if a.notice == "" || pa.advisory.Malware {
			pa.advisory.Notice = ""
		}
		for _, events := range a.ranges {
			spans, fixes := evaluateRange(x.versionOrder, events)
			pa.spans, pa.fixes = append(pa.spans, spans...), append(pa.fixes, fixes...)
		}
	}
	return pa
}

// indexListedVersions parses and sorts the keys of named. It omits a version that does not parse, because MatchVersion
// flags such a version anyway.
func (rs *Records) indexListedVersions(named map[string][]int) {
	for text, advisoryIndexes := range named {
		if v, ok := rs.order.parseVersion(text); ok {
			rs.listed = append(rs.listed, listedVersion{v, advisoryIndexes})
		}
	}
	slices.SortFunc(rs.listed, func(a, b listedVersion) int { return rs.order.compareVersions(a.version, b.version) })
}

// groupAliases sets each advisory's group and Aliases to the transitive closure of the aliases in rs.
func (rs *Records) groupAliases() {
	indexesByID := map[string][]int{}
	ids := make([][]string, len(rs.advisories))
	for i, pa := range rs.advisories {
		ids[i] = append(pa.advisory.Aliases, pa.advisory.ID) //nolint:gocritic // Aliases is replaced below.
		for _, id := range ids[i] {
			indexesByID[id] = append(indexesByID[id], i)
		}
	}
	for first := range rs.advisories {
		if rs.advisories[first].group != 0 {
			continue
		}
		rs.advisories[first].group = first + 1
		members := []int{first}
		var all []string
		for next := 0; next < len(members); next++ {
			for _, id := range ids[members[next]] {
				all = append(all, id)
				for _, i := range indexesByID[id] {
					if rs.advisories[i].group == 0 {
						rs.advisories[i].group = first + 1
						members = append(members, i)
					}
				}
			}
		}
		slices.Sort(all)
		all = slices.Compact(all)
		for _, i := range members {
			a := &rs.advisories[i].advisory
			a.Aliases = nil
			if len(all) > 1 {
				a.Aliases = slices.Clip(slices.DeleteFunc(slices.Clone(all), func(id string) bool { return id == a.ID }))
			}
		}
	}
}

// IsOrderable reports whether text is a valid version in the ecosystem's version order.
func (rs Records) IsOrderable(text string) bool {
	_, ok := rs.order.parseVersion(text)
	return ok
}

// MatchVersion returns the advisories that cover version, sorted by ID, or nil if there are none. Every advisory covers
// a version that does not parse, and an advisory on a PEP 440 version covers its local versions. Callers must not modify the elements of Aliases.
func (rs Records) MatchVersion(version string) []policy.Advisory {
	if rs.IsEmpty() {
		return nil
	}
	v, ok := rs.order.parseVersion(version)
	var matches []int
	if !ok {
		for i := range rs.advisories {
			matches = append(matches, i)
		}
	} else if public, isLocal := rs.order.getPublicVersion(v); isLocal {
		matches = append(rs.findMatches(v), rs.findMatches(public)...)
	} else {
		matches = rs.findMatches(v)
	}
	if len(matches) == 0 {
		return nil
	}
	slices.Sort(matches)
	matches = slices.Compact(matches)

	advisories := make([]policy.Advisory, len(matches))
	for n, i := range matches {
		pa := &rs.advisories[i]
		a := pa.advisory
		if ok {
			a.Fixed = pa.findFixAbove(rs.order, v)
		}
		// Only an alias that also covers this version contributes its severity and malware flag.
		for _, j := range matches {
			if alias := &rs.advisories[j]; alias.group == pa.group {
				a.Severity = max(a.Severity, alias.advisory.Severity)
				a.Malware = a.Malware || alias.advisory.Malware
			}
		}
		if a.Malware {
			a.Notice = ""
		}
		advisories[n] = a
	}
	return advisories
}

// findMatches returns the indexes of the advisories that list v or have a span that contains it.
func (rs Records) findMatches(v version) (matches []int) {
	i, _ := slices.BinarySearchFunc(rs.listed, v, rs.compareListed)
	for ; i < len(rs.listed) && rs.compareListed(rs.listed[i], v) == 0; i++ {
		matches = append(matches, rs.listed[i].advisoryIndexes...)
	}
	for i := range rs.advisories {
		if slices.ContainsFunc(rs.advisories[i].spans, func(s versionSpan) bool { return s.containsVersion(rs.order, v) }) {
			matches = append(matches, i)
		}
	}
	return matches
}

func (rs Records) compareListed(l listedVersion, v version) int {
	return rs.order.compareVersions(l.version, v)
}

func (pa *packageAdvisory) findFixAbove(o versionOrder, v version) string {
	var lowest bound
	for _, fix := range pa.fixes {
		above := o.compareVersions(fix.at, v) > 0 || !fix.exact && o.compareVersions(fix.until, v) > 0
		if above && (lowest.text == "" || o.compareVersions(fix.at, lowest.at) < 0) {
			lowest = fix
		}
	}
	return lowest.text
}

// ListFixedAdvisories returns the IDs of the records that name exactly version as a fix. It omits notices, malware
// records and their aliases.
func (rs Records) ListFixedAdvisories(version string) []string {
	if len(rs.advisories) == 0 {
		return nil
	}
	v, ok := rs.order.parseVersion(version)
	if !ok {
		return nil
	}
	var ids []string
	for i := range rs.advisories {
		pa := &rs.advisories[i]
		if pa.advisory.Notice == "" &&
			slices.ContainsFunc(pa.fixes, func(fix bound) bool { return fix.exact && rs.order.compareVersions(fix.at, v) == 0 }) &&
			!rs.isMalwareGroup(pa.group) {
			ids = append(ids, pa.advisory.ID)
		}
	}
	return ids
}

func (rs Records) isMalwareGroup(group int) bool {
	return slices.ContainsFunc(rs.advisories, func(pa packageAdvisory) bool { return pa.group == group && pa.advisory.Malware })
}

// ExcludePublicMalware returns the records as they apply to a private package. A malware range of every version
// describes a public package that an attacker published under the same name, so it is removed, and the ID of its record
// is in excludedIDs. Listed versions and bounded ranges still apply.
func (rs Records) ExcludePublicMalware() (_ Records, excludedIDs []string) {
	rs.advisories = slices.Clone(rs.advisories)
	for i := range rs.advisories {
		if pa := &rs.advisories[i]; slices.ContainsFunc(pa.spans, versionSpan.coversEveryVersion) && rs.isMalwareGroup(pa.group) {
			pa.spans = slices.DeleteFunc(slices.Clone(pa.spans), versionSpan.coversEveryVersion)
			excludedIDs = append(excludedIDs, pa.advisory.ID)
		}
	}
	return rs, excludedIDs
}
