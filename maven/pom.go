package maven

import (
	"cmp"
	"strings"

	"offing/internal/lib/xmltree"
	"offing/registry"
)

// maxSubstitutions limits the properties in one value, which may refer to each other in a cycle.
const maxSubstitutions = 32

// pom is a parsed POM. It resolves only what the POM and its loaded ancestors state.
type pom struct {
	root       *xmltree.Element
	properties map[string]string
	// parent is nil if the POM has none, or if it was not loaded.
	parent *pom
}

// reference is a <parent>, <dependency>, <plugin> or <extension> element with its properties substituted.
type reference struct{ name, version string }

func parsePOM(text []byte) (*pom, error) {
	root, err := parseDocument(text, "project")
	if err != nil {
		return nil, err
	}
	p := &pom{root: root, properties: map[string]string{}}
	for _, properties := range root.FindAll("properties") {
		for _, property := range properties.Children {
			p.properties[property.Name] = property.Text
		}
	}
	for _, field := range []string{"groupId", "artifactId", "version"} {
		p.properties["project.parent."+field] = root.GetText("parent", field)
		p.properties["project."+field] = cmp.Or(root.GetText(field), root.GetText("parent", field))
	}
	return p, nil
}

// expandProperties substitutes the ${NAME} expressions in text. It stops at the first one that is undefined.
func (p *pom) expandProperties(text string) string {
	for range maxSubstitutions {
		before, remaining, _ := strings.Cut(text, "${")
		name, after, isExpression := strings.Cut(remaining, "}")
		value, isDefined := "", false
		for ancestor := p; isExpression && ancestor != nil && !isDefined; ancestor = ancestor.parent {
			value, isDefined = ancestor.properties[name]
		}
		if !isDefined || len(text)+len(value) > registry.MaxSpecLength {
			break
		}
		text = before + value + after
	}
	return text
}

// resolveReference returns the coordinates in element.
func (p *pom) resolveReference(element *xmltree.Element) reference {
	group := element.GetText("groupId")
	if group == "" && element.Name == "plugin" {
		group = "org.apache.maven.plugins"
	}
	return reference{p.expandProperties(group + ":" + element.GetText("artifactId")), p.expandProperties(element.GetText("version"))}
}

// getCoordinates returns the name and version of the POM's own artifact.
func (p *pom) getCoordinates() reference {
	return reference{p.expandProperties("${project.groupId}:${project.artifactId}"), p.expandProperties("${project.version}")}
}

// listManagedVersions returns the versions, by name, of the elements at path in p and its ancestors. The nearest applies.
func (p *pom) listManagedVersions(path ...string) map[string]string {
	versions := map[string]string{}
	for ancestor := p; ancestor != nil; ancestor = ancestor.parent {
		for _, element := range ancestor.root.FindAll(path...) {
			managed := p.resolveReference(element)
			versions[managed.name] = cmp.Or(versions[managed.name], managed.version)
		}
	}
	return versions
}

var managedDependencyPath = []string{"dependencyManagement", "dependencies", "dependency"}

// parseManifest returns the parent, the imported POMs and the runtime dependencies whose versions text states.
func parseManifest(text []byte) (manifest registry.Manifest) {
	p, err := parsePOM(text)
	if err != nil {
		return manifest
	}
	elements := p.root.FindAll("parent")
	for _, element := range p.root.FindAll(managedDependencyPath...) {
		if element.GetText("scope") == "import" {
			elements = append(elements, element)
		}
	}
	for _, element := range p.root.FindAll("dependencies", "dependency") {
		if scope := element.GetText("scope"); (scope == "" || scope == "compile" || scope == "runtime") && element.GetText("optional") != "true" {
			elements = append(elements, element)
		}
	}
	managedVersions := p.listManagedVersions(managedDependencyPath...)
	for _, element := range elements {
		r := p.resolveReference(element)
		version := cmp.Or(r.version, managedVersions[r.name])
		isExact := isValidVersion(version) && !isSnapshot(version)
		isRange := strings.ContainsAny(version, "[(") && len(version) <= registry.MaxSpecLength
		if name, err := canonicalizeName(r.name); err == nil && (isExact || isRange) {
			manifest.Dependencies = append(manifest.Dependencies, registry.Dependency{Name: name, Range: version, Exact: isExact})
		}
	}
	return manifest
}
