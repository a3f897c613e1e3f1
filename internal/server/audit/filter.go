package audit

import (
	"slices"
	"strings"

	"offing/registry"
	"offing/registry/policy"
)

// Selection selects versions of packages.
type Selection interface {
	// GetVersionPredicate returns the predicate for the versions of pkg, or nil if none is selected. A query calls it
	// at most once for each package, and never concurrently.
	GetVersionPredicate(pkg policy.Package) func(version string) bool
}

// targetSelection is a Selection of name patterns and version ranges.
type targetSelection []compiledTarget

type compiledTarget struct {
	policy.Package
	descriptor *registry.Descriptor
	inRange    func(string) bool
}

// NewTargetSelection returns the Selection of the versions that match any target in list.
func NewTargetSelection(descriptors []*registry.Descriptor, list ...policy.Target) (Selection, error) {
	var all targetSelection
	for _, t := range list {
		compiled := compiledTarget{Package: t.Package, descriptor: findDescriptor(descriptors, t.Ecosystem), inRange: func(string) bool { return true }}
		if compiled.descriptor == nil {
			return nil, registry.NewInvalidInputError("this mirror does not serve %q", t.Ecosystem)
		}
		if t.Range != "" {
			var err error
			if compiled.inRange, err = compiled.descriptor.ParseRange(t.Range); err != nil {
				return nil, registry.NewInvalidInputError("%s@%s: %v", t.Package, t.Range, err)
			}
		}
		all = append(all, compiled)
		// In some ecosystems a name can contain @, as in openssl@3, so also match NAME@RANGE as a name.
		if name, err := compiled.descriptor.CanonicalizeName(t.Name + "@" + t.Range); err == nil {
			all = append(all, compiledTarget{Ecosystem: t.Ecosystem, Name: name, descriptor: compiled.descriptor, inRange: func(string) bool { return true }})
		}
	}
	return all, nil
}

func (all targetSelection) GetVersionPredicate(pkg policy.Package) func(string) bool {
	var predicates []func(string) bool
	for _, t := range all {
		if t.Ecosystem == pkg.Ecosystem && t.descriptor.MatchesName(t.Package, pkg.Name) {
			predicates = append(predicates, t.inRange)
		}
	}
	if predicates == nil {
		return nil
	}
	return func(version string) bool {
		return slices.ContainsFunc(predicates, func(inRange func(string) bool) bool { return inRange(version) })
	}
}

func findDescriptor(descriptors []*registry.Descriptor, id string) *registry.Descriptor {
	if i := slices.IndexFunc(descriptors, func(p *registry.Descriptor) bool { return p.ID == id }); i >= 0 {
		return descriptors[i]
	}
	return nil
}

// isSameOrChildIdentity reports whether identity is parent or one of its child tokens.
func isSameOrChildIdentity(identity, parent string) bool {
	remainder, ok := strings.CutPrefix(identity, parent)
	return ok && (remainder == "" || remainder[0] == '/')
}

// parsePackage is the inverse of policy.Package.String.
func parsePackage(text string) policy.Package {
	ecosystem, name, _ := strings.Cut(text, ":")
	return policy.Package{Ecosystem: ecosystem, Name: name}
}
