package fix

import (
	"context"
	"maps"
	"slices"

	"offing/internal/ecosystem"
	"offing/internal/ecosystem/lockfile"
	"offing/registry"
)

// plan is the intended result of fixing one lockfile.
type plan struct {
	moves []ecosystem.Move
	// retained are the refused versions that no move can replace.
	retained []registry.Spec
	// pins has the versions of each package that the new lockfile should have.
	pins map[string][]string
	// newVersions has, for each requirement that keeps a refused version in the lockfile, the version to require instead.
	newVersions map[ecosystem.Requirement]requirementChange
	// overrides are allowed replacements for the retained versions that no change of a requirement removes.
	overrides []registry.Spec
}

type requirementChange struct {
	version     string
	isDowngrade bool
}

// isMovable reports whether e is a version that the package manager takes from the mirror's registry.
func isMovable(e *lockfile.Entry) bool {
	return e.SkipReason == "" && !e.IsBundled && e.ThirdPartySource == ""
}

func newGraph(ctx context.Context, source metadataSource, file *lockfile.File, updater *ecosystem.Updater) *graph {
	g := &graph{
		ctx: ctx, source: source, descriptor: file.Format.Descriptor, getConflictKey: updater.GetConflictKey,
		locked: map[string][]string{}, refused: map[release]bool{}, isForeign: map[string]bool{},
		allowedVersions: map[string][]string{}, dependencies: map[release]registry.VersionDependencies{}, edges: map[release][]*edge{},
	}
	for i := range file.Entries {
		if e := &file.Entries[i]; isMovable(e) {
			g.locked[e.Spec.Name] = append(g.locked[e.Spec.Name], e.Spec.Version)
		} else if !e.IsBundled {
			g.isForeign[e.Spec.Name] = true
		}
	}
	for name, versions := range g.locked {
		g.locked[name] = slices.Compact(slices.SortedFunc(slices.Values(versions), g.descriptor.CompareVersions))
		delete(g.isForeign, name)
	}
	return g
}

// buildPlan replaces as many of the refused entries as requirements permit.
func (g *graph) buildPlan(requirements []ecosystem.Requirement, isRefused func(registry.Spec) bool) (*plan, error) {
	p := &plan{pins: map[string][]string{}}
	var refused []release
	for _, r := range g.listLocked() {
		isSameVersion := func(version string) bool { return g.descriptor.CompareVersions(version, r.version) == 0 }
		switch {
		case !isRefused(g.buildSpec(r)):
		case slices.ContainsFunc(g.listAllowedVersions(r.name), isSameVersion): // Only some of its files are denied.
			p.moves = append(p.moves, ecosystem.Move{Spec: g.buildSpec(r), Target: r.version})
		default:
			g.refused[r], refused = true, append(refused, r)
		}
	}
	roots := g.buildRootEdges(requirements)
	selected, avoided := g.replaceReleases(roots, refused)
	for r := range selected {
		p.pins[r.name] = append(p.pins[r.name], r.version)
	}
	isSelectedName := maps.Clone(p.pins)
	for _, r := range g.listLocked() {
		switch {
		case selected[r] != nil && g.refused[r]:
			p.retained = append(p.retained, g.buildSpec(r))
		case selected[r] != nil:
		case isSelectedName[r.name] != nil:
			p.moves = append(p.moves, ecosystem.Move{Spec: g.buildSpec(r), Target: g.sortByDistance(p.pins[r.name], r.version)[0]})
		case g.refused[r]:
			p.moves = append(p.moves, ecosystem.Move{Spec: g.buildSpec(r)})
		default: // The package manager removes the entry, unless it has a dependent that the graph lacks.
			p.pins[r.name] = append(p.pins[r.name], r.version)
		}
	}
	if len(avoided) < len(refused) {
		g.planManifestChanges(p, roots, refused)
	}
	return p, g.err
}

// planManifestChanges sets p.newVersions and p.overrides, from a solution that ignores the manifests' ranges.
func (g *graph) planManifestChanges(p *plan, roots []*edge, refused []release) {
	relaxed := make([]*edge, len(roots))
	for i, root := range roots {
		relaxed[i] = g.newEdge(release{}, root.name, "")
		relaxed[i].locked, relaxed[i].reference = root.locked, root.reference
	}
	selected, _ := g.replaceReleases(relaxed, refused)
	isSatisfied := map[int]bool{}
	p.newVersions = map[ecosystem.Requirement]requirementChange{}
	for r, edges := range selected {
		for _, e := range edges {
			if i := slices.Index(relaxed, e); i >= 0 && roots[i].requirement != nil {
				isSatisfied[i] = isSatisfied[i] || roots[i].isInRange(r.version)
				p.newVersions[*roots[i].requirement] = requirementChange{r.version, g.descriptor.CompareVersions(r.version, e.reference) < 0}
			}
		}
	}
	for i := range isSatisfied {
		if isSatisfied[i] {
			delete(p.newVersions, *roots[i].requirement)
		}
	}
	for _, r := range refused {
		if selected[r] == nil {
			continue
		}
		e := g.newEdge(release{}, r.name, "")
		e.locked, e.reference = []string{r.version}, r.version
		if replacements := g.newSolver(refused).resolveEdge(e); len(replacements) > 0 {
			p.overrides = append(p.overrides, g.buildSpec(replacements[0]))
		}
	}
}

// listPinSets returns the pins for each attempt, from the strictest: those of all packages, then those of the moved
// and retained ones, and then those of the retained ones. A later attempt leaves more to the package manager, which
// also knows the constraints that the plan ignores, such as the versions of Python that a release supports.
func (p *plan) listPinSets() []map[string][]string {
	retained := map[string][]string{}
	for _, spec := range p.retained {
		retained[spec.Name] = p.pins[spec.Name]
	}
	changed := maps.Clone(retained)
	for _, move := range p.moves {
		if versions := p.pins[move.Name]; versions != nil {
			changed[move.Name] = versions
		}
	}
	return slices.CompactFunc([]map[string][]string{p.pins, changed, retained}, func(a, b map[string][]string) bool { return len(a) == len(b) })
}
