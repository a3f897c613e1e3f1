package fix

import (
	"cmp"
	"maps"
	"slices"
)

// maxConflictSteps limits the work on version conflicts in one solution. The package manager resolves those that remain.
const maxConflictSteps = 200

// selection maps each selected release to the edges that it satisfies.
type selection map[release][]*edge

// conflictGroup identifies the versions of a package that exclude each other.
type conflictGroup struct{ name, key string }

// solver selects a release for every edge. It keeps a locked version if it can, and otherwise takes the nearest
// viable one. A release is viable if it is not rejected, and each of its edges has a viable release.
type solver struct {
	*graph
	rejected map[release]bool
	// hasRejection marks the names in rejected.
	hasRejection map[string]bool
	// visited has the releases that the current pass assumes to be viable unless they are rejected.
	visited map[release]bool
	// preferred is the version that resolves each conflict.
	preferred map[conflictGroup]string
	// remainingSteps is shared with the solvers of other branches.
	remainingSteps *int
}

// newSolver returns a solver that never selects one of rejected.
func (g *graph) newSolver(rejected []release) *solver {
	s := &solver{
		graph: g, rejected: map[release]bool{}, hasRejection: map[string]bool{}, visited: map[release]bool{},
		preferred: map[conflictGroup]string{}, remainingSteps: new(maxConflictSteps),
	}
	for _, r := range rejected {
		s.rejectRelease(r)
	}
	return s
}

func (s *solver) rejectRelease(r release) { s.rejected[r], s.hasRejection[r.name] = true, true }

func (s *solver) isViable(r release) bool {
	if s.rejected[r] || s.visited[r] {
		return !s.rejected[r]
	}
	s.visited[r] = true
	// The edges that are most likely to fail come first, so that no metadata is loaded for the others.
	var likely, others []*edge
	for _, e := range s.listEdges(r) {
		if s.hasRejection[e.name] {
			likely = append(likely, e)
		} else {
			others = append(others, e)
		}
	}
	isUnreadable := s.dependencies[r].Failure != "" && !s.isLocked(r)
	if isUnreadable || slices.ContainsFunc(append(likely, others...), func(e *edge) bool { return len(s.resolveEdge(e)) == 0 }) {
		s.rejectRelease(r)
	}
	return !s.rejected[r]
}

// resolveEdge returns every viable locked version that satisfies e, because the graph does not show which one is in
// use. Without one, it returns the nearest viable candidate, or nothing.
func (s *solver) resolveEdge(e *edge) (releases []release) {
	for _, version := range e.locked {
		if r := (release{e.name, version}); s.isViable(r) {
			releases = append(releases, r)
		}
	}
	if len(releases) == 0 {
		candidates := s.listCandidates(e)
		if i := slices.IndexFunc(candidates, func(version string) bool { return s.isViable(release{e.name, version}) }); i >= 0 {
			releases = []release{{e.name, candidates[i]}}
		}
	}
	for i, r := range releases {
		if version, ok := s.preferred[s.getConflictGroup(r)]; ok && e.isInRange(version) && s.isViable(release{e.name, version}) {
			releases[i].version = version
		}
	}
	return releases
}

func (g *graph) getConflictGroup(r release) conflictGroup {
	if g.getConflictKey == nil {
		return conflictGroup{r.name, r.version}
	}
	return conflictGroup{r.name, g.getConflictKey(r.version)}
}

// selectReleases returns the releases that roots lead to, or nil if one of roots has no viable release. It repeats
// its pass until that rejects nothing, because a dependency cycle makes a pass assume that a release is viable.
func (s *solver) selectReleases(roots []*edge) selection {
	for {
		clear(s.visited)
		rejectedCount, selected := len(s.rejected), selection{}
		for queue := slices.Clone(roots); len(queue) > 0; queue = queue[1:] {
			e := queue[0]
			releases := s.resolveEdge(e)
			if len(releases) == 0 && e.owner == (release{}) {
				return nil
			}
			if len(releases) == 0 {
				s.rejectRelease(e.owner)
			}
			for _, r := range releases {
				if selected[r] = append(selected[r], e); len(selected[r]) == 1 {
					queue = append(queue, s.listEdges(r)...)
				}
			}
		}
		if len(s.rejected) == rejectedCount {
			return selected
		}
	}
}

// solveRoots is selectReleases with the version conflicts resolved.
func (s *solver) solveRoots(roots []*edge) selection {
	for {
		selected := s.selectReleases(roots)
		conflict := s.findConflict(selected)
		if *s.remainingSteps--; conflict == nil || *s.remainingSteps < 0 {
			return selected
		}
		var edges []*edge
		for _, r := range conflict {
			edges = append(edges, selected[r]...)
		}
		if s.preferCommonVersion(conflict, edges) {
			continue
		}
		// No version satisfies every dependent. Keep one version, and replace the dependents that exclude it.
		for _, kept := range conflict {
			excluding := slices.DeleteFunc(slices.Clone(edges), func(e *edge) bool { return e.isInRange(kept.version) })
			if len(excluding) == 0 || slices.ContainsFunc(excluding, func(e *edge) bool { return e.owner == release{} }) {
				continue
			}
			branch := s.newSolver(slices.Collect(maps.Keys(s.rejected)))
			branch.remainingSteps = s.remainingSteps
			for _, e := range excluding {
				branch.rejectRelease(e.owner)
			}
			if selected := branch.solveRoots(roots); selected != nil {
				return selected
			}
		}
		return nil
	}
}

// findConflict returns the selected releases of one conflict group that has several, with a locked one last, or nil.
// It ignores a group of which the lockfile already has several versions, as it may for different platforms.
func (s *solver) findConflict(selected selection) []release {
	groups := map[conflictGroup][]release{}
	for r := range selected {
		groups[s.getConflictGroup(r)] = append(groups[s.getConflictGroup(r)], r)
	}
	maps.DeleteFunc(groups, func(group conflictGroup, releases []release) bool {
		isOutside := func(version string) bool { return s.getConflictGroup(release{group.name, version}) != group }
		return len(releases) < 2 || len(slices.DeleteFunc(slices.Clone(s.locked[group.name]), isOutside)) > 1
	})
	if len(groups) == 0 {
		return nil
	}
	first := slices.MinFunc(slices.Collect(maps.Keys(groups)), func(a, b conflictGroup) int { return cmp.Or(cmp.Compare(a.name, b.name), cmp.Compare(a.key, b.key)) })
	getRank := func(r release) int { return slices.Index(s.locked[r.name], r.version) }
	return slices.SortedFunc(slices.Values(groups[first]), func(a, b release) int {
		return cmp.Or(getRank(a)-getRank(b), s.descriptor.CompareVersions(b.version, a.version))
	})
}

// preferCommonVersion adds a viable version that satisfies all of edges to s.preferred, and reports whether there is one.
func (s *solver) preferCommonVersion(conflict []release, edges []*edge) bool {
	group := s.getConflictGroup(conflict[0])
	for _, version := range slices.Concat([]string{conflict[len(conflict)-1].version}, s.listCandidates(edges[0])) {
		r := release{group.name, version}
		if s.getConflictGroup(r) == group && s.preferred[group] != version &&
			!slices.ContainsFunc(edges, func(e *edge) bool { return !e.isInRange(version) }) && s.isViable(r) {
			s.preferred[group] = version
			return true
		}
	}
	return false
}

// replaceReleases returns a selection that avoids as many of refused as roots permit, and those that it avoids.
func (g *graph) replaceReleases(roots []*edge, refused []release) (selected selection, avoided []release) {
	if selected = g.newSolver(refused).solveRoots(roots); selected != nil {
		return selected, refused
	}
	selected = g.newSolver(nil).solveRoots(roots)
	for _, r := range refused {
		if next := g.newSolver(append(avoided, r)).solveRoots(roots); next != nil {
			selected, avoided = next, append(avoided, r)
		}
	}
	return selected, avoided
}
