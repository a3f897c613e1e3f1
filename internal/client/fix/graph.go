package fix

import (
	"cmp"
	"context"
	"maps"
	"slices"
	"strings"

	"offing/internal/ecosystem"
	"offing/registry"
	"offing/registry/policy"
)

// maxCandidates limits the versions that are tried for one dependency.
const maxCandidates = 50

// metadataSource provides the mirror's view of packages. *api.Client implements it.
type metadataSource interface {
	ListAllowedVersions(ctx context.Context, pkg policy.Package) ([]string, error)
	ListDependencies(ctx context.Context, specs []registry.Spec) ([]registry.VersionDependencies, error)
}

// release is one version of a package in the graph's ecosystem.
type release struct{ name, version string }

// edge is a dependency on a version range.
type edge struct {
	// owner is zero for a dependency of the project. requirement is nil unless a manifest declares that.
	owner       release
	requirement *ecosystem.Requirement

	name, versionRange string
	isInRange          func(version string) bool
	// locked are the lockfile's versions that satisfy the edge.
	locked []string
	// reference is the locked version to which a replacement should be nearest. It is empty for a new package.
	reference string
	// candidates caches the result of graph.listCandidates.
	candidates []string
}

// graph is the dependency graph of a lockfile and of the versions that could replace its entries. It loads metadata
// on demand.
type graph struct {
	ctx        context.Context
	source     metadataSource
	descriptor *registry.Descriptor
	// getConflictKey is ecosystem.Updater.GetConflictKey.
	getConflictKey func(version string) string

	// locked has the versions of each package that the lockfile takes from the mirror's registry, in ascending order.
	locked  map[string][]string
	refused map[release]bool
	// isForeign marks the names that the lockfile takes only from other sources. They are never sent to the mirror.
	isForeign map[string]bool

	allowedVersions map[string][]string
	dependencies    map[release]registry.VersionDependencies
	edges           map[release][]*edge
	// err is the first failed call of source. Results are invalid once it is set.
	err error
}

func (g *graph) buildSpec(r release) registry.Spec {
	return registry.Spec{Ecosystem: g.descriptor.ID, Name: r.name, Version: r.version}
}

func (g *graph) isLocked(r release) bool { return slices.Contains(g.locked[r.name], r.version) }

func (g *graph) listLocked() (releases []release) {
	for _, name := range slices.Sorted(maps.Keys(g.locked)) {
		for _, version := range g.locked[name] {
			releases = append(releases, release{name, version})
		}
	}
	return releases
}

func (g *graph) listAllowedVersions(name string) []string {
	if _, isLoaded := g.allowedVersions[name]; !isLoaded && g.err == nil {
		g.allowedVersions[name], g.err = g.source.ListAllowedVersions(g.ctx, policy.Package{Ecosystem: g.descriptor.ID, Name: name})
	}
	return g.allowedVersions[name]
}

// loadDependencies adds the missing ones of releases to g.dependencies.
func (g *graph) loadDependencies(releases ...release) {
	var specs []registry.Spec
	for _, r := range releases {
		if _, isLoaded := g.dependencies[r]; !isLoaded {
			specs = append(specs, g.buildSpec(r))
		}
	}
	if len(specs) == 0 || g.err != nil {
		return
	}
	var results []registry.VersionDependencies
	results, g.err = g.source.ListDependencies(g.ctx, specs)
	for i, result := range results {
		g.dependencies[release{specs[i].Name, specs[i].Version}] = result
	}
}

// newEdge returns an edge of owner. An empty or invalid versionRange matches every version.
func (g *graph) newEdge(owner release, name, versionRange string) *edge {
	e := &edge{owner: owner, name: name, versionRange: versionRange}
	var err error
	if e.isInRange, err = g.descriptor.ParseRange(versionRange); err != nil || versionRange == "" {
		e.isInRange = func(string) bool { return true }
	}
	for _, version := range g.locked[name] {
		if e.isInRange(version) {
			e.locked = append(e.locked, version)
		}
		if e.isInRange(version) || len(e.locked) == 0 {
			e.reference = version
		}
	}
	return e
}

// listEdges returns the dependencies of r that apply to the project. Markers, extras and overrides are not evaluated.
// Instead, a dependency of a locked version applies if the lockfile satisfies it, and that of a replacement applies if
// it did to the locked version.
func (g *graph) listEdges(r release) []*edge {
	if edges, isKnown := g.edges[r]; isKnown {
		return edges
	}
	g.loadDependencies(r)
	var edges []*edge
	wasApplied := g.classifyLockedDependencies(r)
	for _, dependency := range g.dependencies[r].Dependencies {
		e := g.newEdge(r, dependency.Name, dependency.Range)
		applies, isKnown := wasApplied[e.name]
		if g.isLocked(r) {
			applies = len(e.locked) > 0
		} else if !isKnown {
			applies = !dependency.IsExtra && !g.isForeign[e.name]
		}
		if applies {
			edges = append(edges, e)
		}
	}
	g.edges[r] = edges
	return edges
}

// classifyLockedDependencies maps each dependency name of the locked version nearest to r to whether the lockfile
// satisfies all dependencies with that name.
func (g *graph) classifyLockedDependencies(r release) map[string]bool {
	isSatisfied := map[string]bool{}
	if versions := g.locked[r.name]; len(versions) > 0 && !g.isLocked(r) {
		nearest := g.sortByDistance(versions, r.version)[0]
		for _, dependency := range g.dependencies[release{r.name, nearest}].Dependencies {
			wasSatisfied, isRepeated := isSatisfied[dependency.Name]
			isSatisfied[dependency.Name] = (wasSatisfied || !isRepeated) && len(g.newEdge(r, dependency.Name, dependency.Range).locked) > 0
		}
	}
	return isSatisfied
}

// listCandidates returns the allowed versions that satisfy e, nearest first. An allowed version is never replaced by
// one of an older major version: that would trade one denied dependency for years of lost fixes.
func (g *graph) listCandidates(e *edge) []string {
	if e.candidates != nil {
		return e.candidates
	}
	d := g.descriptor
	keepsMajor := len(e.locked) > 0 && !g.refused[release{e.name, e.reference}]
	e.candidates = []string{}
	for _, version := range g.listAllowedVersions(e.name) {
		switch {
		case !e.isInRange(version):
		case d.IsPrerelease(version) && !d.IsPrerelease(e.reference) && !strings.Contains(e.versionRange, version):
		case keepsMajor && !hasSameMajor(version, e.reference) && d.CompareVersions(version, e.reference) < 0:
		default:
			e.candidates = append(e.candidates, version)
		}
	}
	e.candidates = g.sortByDistance(e.candidates, e.reference)
	e.candidates = e.candidates[:min(len(e.candidates), maxCandidates)]
	return e.candidates
}

// hasSameMajor compares the first component of two versions, and also the second if the first is zero.
func hasSameMajor(a, b string) bool {
	count := registry.CountSharedComponents(a, b)
	return count > 1 || count == 1 && !strings.HasPrefix(a, "0.")
}

// sortByDistance returns versions in the order of registry.Descriptor.CompareDistance. If reference is empty, the
// highest version is first.
func (g *graph) sortByDistance(versions []string, reference string) []string {
	return slices.SortedFunc(slices.Values(versions), func(a, b string) int {
		if reference == "" {
			return g.descriptor.CompareVersions(b, a)
		}
		return g.descriptor.CompareDistance(reference, a, b)
	})
}

// buildRootEdges returns an edge for each of requirements that the lockfile satisfies, and an unconstrained edge for
// each entry that those do not lead to.
func (g *graph) buildRootEdges(requirements []ecosystem.Requirement) (roots []*edge) {
	releases := g.listLocked()
	g.loadDependencies(releases...)
	isReached := map[release]bool{}
	var visitEdge func(*edge)
	visitEdge = func(e *edge) {
		for _, version := range e.locked {
			if r := (release{e.name, version}); !isReached[r] {
				isReached[r] = true
				for _, child := range g.listEdges(r) {
					visitEdge(child)
				}
			}
		}
	}
	for i, requirement := range requirements {
		if e := g.newEdge(release{}, requirement.Name, requirement.Range); len(e.locked) > 0 {
			e.requirement, roots = &requirements[i], append(roots, e)
			visitEdge(e)
		}
	}
	dependentCounts := map[string]int{}
	for _, r := range releases {
		for _, e := range g.listEdges(r) {
			dependentCounts[e.name]++
		}
	}
	slices.SortStableFunc(releases, func(a, b release) int { return cmp.Compare(dependentCounts[a.name], dependentCounts[b.name]) })
	for _, r := range releases {
		if !isReached[r] {
			e := g.newEdge(release{}, r.name, "")
			e.locked, e.reference, roots = []string{r.version}, r.version, append(roots, e)
			visitEdge(e)
		}
	}
	return roots
}
