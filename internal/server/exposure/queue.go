package exposure

import (
	"maps"
	"sync"

	"offing/internal/api"
	"offing/registry"
	"offing/registry/policy"
)

// Queue holds the checks that a Monitor has not run yet. It is separate from the Monitor so that the mirror and the
// advisory sources, on which the Monitor depends, can be constructed first. The zero value is an empty queue. Its
// methods are safe for concurrent use, and do not block.
type Queue struct {
	mu      sync.Mutex
	pending checkSet
}

type checkSet struct {
	// changed has names in the form of Descriptor.FoldName. An empty name selects every package of the ecosystem.
	changed map[policy.Package]bool
	removed map[registry.Spec]bool
	blocks  []*api.Rule
}

// AddChangedPackages schedules a check of the packages of p whose advisories have changed.
func (q *Queue) AddChangedPackages(p *registry.Descriptor, names []string) {
	changed := map[policy.Package]bool{}
	for _, name := range names {
		changed[policy.Package{Ecosystem: p.ID, Name: p.FoldName(name)}] = true
	}
	q.addChecks(checkSet{changed: changed})
}

// AddChangedEcosystem schedules a check of every downloaded package of the ecosystem with the given id.
func (q *Queue) AddChangedEcosystem(id string) {
	q.addChecks(checkSet{changed: map[policy.Package]bool{{Ecosystem: id}: true}})
}

// AddRemovedVersion schedules a check of a version that upstream has removed.
func (q *Queue) AddRemovedVersion(version registry.Spec) {
	q.addChecks(checkSet{removed: map[registry.Spec]bool{version: true}})
}

// AddBlock schedules a check of the versions that rule blocks.
func (q *Queue) AddBlock(rule *api.Rule) { q.addChecks(checkSet{blocks: []*api.Rule{rule}}) }

func (q *Queue) addChecks(checks checkSet) {
	q.mu.Lock()
	defer q.mu.Unlock()
	if q.pending.changed == nil {
		q.pending = checkSet{changed: map[policy.Package]bool{}, removed: map[registry.Spec]bool{}}
	}
	maps.Copy(q.pending.changed, checks.changed)
	maps.Copy(q.pending.removed, checks.removed)
	q.pending.blocks = append(q.pending.blocks, checks.blocks...)
}

// takeChecks removes and returns all pending checks.
func (q *Queue) takeChecks() (checks checkSet) {
	q.mu.Lock()
	defer q.mu.Unlock()
	checks, q.pending = q.pending, checkSet{}
	return checks
}
