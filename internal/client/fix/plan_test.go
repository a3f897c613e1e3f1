package fix

import (
	"context"
	"fmt"
	"slices"
	"strings"
	"testing"

	"offing/internal/ecosystem"
	"offing/internal/ecosystem/lockfile"
	"offing/npm"
	"offing/registry"
	"offing/registry/policy"
)

// fakeSource has one line for each release: NAME@VERSION, with the prefix "!" if it is refused, and its dependencies
// as NAME@RANGE, with the prefix "?" for an extra.
type fakeSource []string

func (s fakeSource) ListAllowedVersions(_ context.Context, pkg policy.Package) (versions []string, err error) {
	for _, line := range s {
		if version, ok := strings.CutPrefix(strings.Fields(line)[0], pkg.Name+"@"); ok {
			versions = append(versions, version)
		}
	}
	if pkg.Name == "private" {
		err = fmt.Errorf("%s was sent to the mirror", pkg)
	}
	return versions, err
}

func (s fakeSource) ListDependencies(_ context.Context, specs []registry.Spec) ([]registry.VersionDependencies, error) {
	results := make([]registry.VersionDependencies, len(specs))
	for i, spec := range specs {
		for _, line := range s {
			if fields := strings.Fields(strings.TrimPrefix(line, "!")); fields[0] == spec.Name+"@"+spec.Version {
				for _, field := range fields[1:] {
					name, versionRange, _ := strings.Cut(strings.TrimPrefix(field, "?"), "@")
					results[i].Dependencies = append(results[i].Dependencies, registry.ListedDependency{Name: name, Range: versionRange, IsExtra: field[0] == '?'})
				}
			}
		}
	}
	return results, nil
}

func TestBuildPlan(t *testing.T) {
	for _, c := range []struct {
		name, releases, locked, requirements string
		hasOneVersion                        bool
		expected                             string
	}{
		{"the range excludes the nearest version", "a@1.0.0; !a@1.1.0; a@1.2.0", "a@1.1.0", "a@<=1.1.0", false, "a 1.1.0>1.0.0"},
		{"a prerelease is no candidate", "a@1.0.0; a@1.1.0-rc.1; !a@1.1.0", "a@1.1.0", "a@^1.0.0", false, "a 1.1.0>1.0.0"},
		{
			"grandparents follow", "a@1.0.0 b@1.0.0; a@1.1.0 b@1.1.0; b@1.0.0 c@1.0.0; b@1.1.0 c@1.1.0; !c@1.0.0; c@1.1.0",
			"a@1.0.0 b@1.0.0 c@1.0.0", "a@^1.0.0", false, "a 1.0.0>1.1.0, b 1.0.0>1.1.0, c 1.0.0>1.1.0",
		},
		{
			"a cycle does not hide a refused dependency", "a@1.0.0 b@1.0.0 c@1.0.0; b@1.0.0 a@1.0.0; !c@1.0.0; a@1.1.0 b@1.1.0; b@1.1.0 a@1.1.0",
			"a@1.0.0 b@1.0.0 c@1.0.0", "a@^1.0.0 b@^1.0.0", false, "a 1.0.0>1.1.0, b 1.0.0>1.1.0, c 1.0.0>",
		},
		{
			"an allowed parent keeps its major version", "a@1.0.0; a@2.0.0 b@*; !b@1.0.0", "a@2.0.0 b@1.0.0", "a@*", false, "retain b@1.0.0",
		},
		{
			"an extra in use pins its dependency", "a@1.0.0 ?b@1.0.0 ?x@1.0.0; a@1.1.0 ?b@1.1.0 ?x@1.0.0; !b@1.0.0; b@1.1.0; !x@1.0.0",
			"a@1.0.0 b@1.0.0", "a@*", true, "a 1.0.0>1.1.0, b 1.0.0>1.1.0",
		},
		{"a private dependency is not looked up", "!a@1.1.0; a@1.0.0 private@*", "a@1.1.0 private@1.0.0", "a@*", false, "a 1.1.0>1.0.0"},
		{
			"versions coexist", "!a@1.0.0; a@1.1.0 c@>=2.0.0; b@1.0.0 c@*; c@1.0.0; c@2.0.0", "a@1.0.0 b@1.0.0 c@1.0.0", "a@* b@*", false, "a 1.0.0>1.1.0",
		},
		{
			"a shared dependency moves", "!a@1.0.0; a@1.1.0 c@>=2.0.0; b@1.0.0 c@*; c@1.0.0; c@2.0.0; c@3.0.0",
			"a@1.0.0 b@1.0.0 c@1.0.0", "a@* b@*", true, "a 1.0.0>1.1.0, c 1.0.0>2.0.0",
		},
		{
			"a conflicting dependent moves", "!a@1.0.0; a@1.1.0 c@2.0.0; b@1.0.0 c@1.0.0; b@1.1.0 c@1.0.0; b@1.2.0 c@2.0.0; c@1.0.0; c@2.0.0",
			"a@1.0.0 b@1.0.0 c@1.0.0", "a@* b@*", true, "a 1.0.0>1.1.0, b 1.0.0>1.2.0, c 1.0.0>2.0.0",
		},
		{
			"a conflicting candidate is skipped", "!a@1.0.0; a@1.1.0 c@2.0.0; a@1.2.0 c@*; c@1.0.0; c@2.0.0", "a@1.0.0 c@1.0.0", "a@* c@1.0.0", true, "a 1.0.0>1.2.0",
		},
		{
			"the parent's requirement must change", "a@1.0.0 b@1.0.0; a@2.0.0 b@2.0.0; !b@1.0.0; b@2.0.0; !c@1.0.0; c@1.0.1",
			"a@1.0.0 b@1.0.0 c@1.0.0", "a@^1.0.0 c@^1.0.0", false, "c 1.0.0>1.0.1, require a@2.0.0, retain b@1.0.0",
		},
		{"only an override helps", "a@1.0.0 b@1.0.0; !b@1.0.0; b@1.0.1", "a@1.0.0 b@1.0.0", "a@*", false, "override b@1.0.1, retain b@1.0.0"},
	} {
		t.Run(c.name, func(t *testing.T) {
			source, updater := fakeSource(strings.Split(c.releases, "; ")), &ecosystem.Updater{}
			if c.hasOneVersion {
				updater.GetConflictKey = func(string) string { return "" }
			}
			file := &lockfile.File{Format: &lockfile.Format{Descriptor: npm.Protocol}}
			for field := range strings.FieldsSeq(c.locked) {
				var e lockfile.Entry
				if e.Spec.Name, e.Spec.Version, _ = strings.Cut(field, "@"); e.Spec.Name == "private" {
					e.ThirdPartySource = "https://private.test"
				}
				file.Entries = append(file.Entries, e)
			}
			var requirements []ecosystem.Requirement
			for field := range strings.FieldsSeq(c.requirements) {
				name, versionRange, _ := strings.Cut(field, "@")
				requirements = append(requirements, ecosystem.Requirement{Name: name, Range: versionRange})
			}
			p, err := newGraph(t.Context(), source, file, updater).buildPlan(requirements, func(spec registry.Spec) bool {
				return strings.Contains(c.releases, "!"+spec.Name+"@"+spec.Version)
			})
			var steps []string
			for _, move := range p.moves {
				steps = append(steps, fmt.Sprintf("%s %s>%s", move.Name, move.Version, move.Target))
			}
			for _, spec := range p.retained {
				steps = append(steps, "retain "+spec.Name+"@"+spec.Version)
			}
			for requirement, change := range p.newVersions {
				steps = append(steps, "require "+requirement.Name+"@"+change.version)
			}
			for _, spec := range p.overrides {
				steps = append(steps, "override "+spec.Name+"@"+spec.Version)
			}
			if actual := strings.Join(slices.Sorted(slices.Values(steps)), ", "); actual != c.expected || err != nil {
				t.Errorf("got %q (%v), expected %q", actual, err, c.expected)
			}
		})
	}
}

func TestFormatSpecifier(t *testing.T) {
	for _, c := range []struct{ specifier, version, expected string }{
		{"^2.1.0", "2.0.0", "^2.0.0"}, {"2.1", "2.0.0", "2.0.0"}, {"~= 2.1", "2.0.0", "~= 2.0.0"}, {">=2.1,<3", "2.0.0", ">=2.0.0,<3"},
		{">=2.1 <3", "3.0.0", "==3.0.0"}, {"<3", "3.0.0", "==3.0.0"}, {"==2.*", "3.0.0", "==3.0.0"}, {"^2.1 || ^4", "2.0.0", "==2.0.0"},
	} {
		if actual := formatSpecifier(c.specifier, requirementChange{c.version, c.version == "2.0.0"}, "=="); actual != c.expected {
			t.Errorf("%q with %s: got %q, expected %q", c.specifier, c.version, actual, c.expected)
		}
	}
}
