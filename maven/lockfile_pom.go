package maven

import (
	"cmp"
	"path/filepath"
	"slices"
	"strings"

	"offing/internal/ecosystem/lockfile"
	"offing/internal/lib/xmltree"
)

const (
	pomName = "pom.xml"
	// maxAncestorCount limits the chain of local parents, which may have a cycle.
	maxAncestorCount = 16
)

var managedPluginPath = []string{"build", "pluginManagement", "plugins", "plugin"}

// isProjectPOM excludes the copies of a POM in build output, and the templates of an archetype.
func isProjectPOM(path string) bool {
	segments := strings.Split(filepath.ToSlash(path), "/")
	return filepath.Base(path) == pomName && !slices.Contains(segments, "META-INF") && !slices.Contains(segments, "archetype-resources")
}

// projectReader reads one pom.xml together with the other POMs of its project.
type projectReader struct {
	*lockfile.Reader
	project *pom
	// sources are the remote repositories that the project declares, whose packages may have private names.
	sources []string
	// isMember has the artifacts that the project builds.
	isMember map[reference]bool
	// isListed has the POMs whose modules have been added to isMember.
	isListed map[string]bool
}

// parseProjectPOM adds an entry for the parent and for each dependency, plugin and extension, in every profile. A POM
// is no lockfile, so one further entry stands for the transitive dependencies.
func parseProjectPOM(reader *lockfile.Reader) error {
	project, err := parsePOM(reader.Text)
	if err != nil {
		return err
	}
	r := &projectReader{Reader: reader, project: project, isMember: map[reference]bool{}, isListed: map[string]bool{}}
	r.loadAncestors()
	r.addReferences(project.root.FindAll("parent"), nil)
	dependencyVersions, pluginVersions := project.listManagedVersions(managedDependencyPath...), project.listManagedVersions(managedPluginPath...)
	for _, section := range append(project.root.FindAll("profiles", "profile"), project.root) {
		plugins := slices.Concat(section.FindAll("build", "plugins", "plugin"), section.FindAll(managedPluginPath...), section.FindAll("reporting", "plugins", "plugin"))
		r.addReferences(plugins, pluginVersions)
		r.addReferences(slices.Concat(section.FindAll(managedDependencyPath...), section.FindAll("build", "extensions", "extension")), nil)
		for _, dependent := range append(plugins, section) {
			r.addReferences(dependent.FindAll("dependencies", "dependency"), dependencyVersions)
		}
	}
	r.AddEntry(r.GetLineNumber(int64(project.root.Start)), project.getCoordinates().name, "",
		lockfile.Entry{SkipReason: "pom.xml does not list its transitive dependencies or Maven's default plugins"})
	slices.SortStableFunc(r.Entries, func(a, b lockfile.Entry) int { return a.Line - b.Line })
	return nil
}

// addReferences adds an entry for each of elements. managedVersions applies to an element without a version.
func (r *projectReader) addReferences(elements []*xmltree.Element, managedVersions map[string]string) {
	for _, element := range elements {
		ref := r.project.resolveReference(element)
		ref.version = cmp.Or(ref.version, managedVersions[ref.name])
		if exact := strings.TrimSuffix(strings.TrimPrefix(ref.version, "["), "]"); isValidVersion(exact) {
			ref.version = exact
		}
		entry := newFileEntry(ref.name, ref.version, "jar", r.sources)
		switch scope := element.GetText("scope"); {
		case r.isMember[ref]:
			entry.SkipReason = lockfile.SkipWorkspaceMember
		case scope == "system":
			entry.SkipReason = lockfile.SkipLocalPath
		case ref.version == "" || strings.Contains(ref.name+ref.version, "${"):
			entry.SkipReason = "its version is inherited, or set by a property that the project's POMs do not define"
		case scope == "import" || element.Name == "parent":
			entry = newFileEntry(ref.name, ref.version, "pom", r.sources)
		}
		addEntry(r.Reader, r.GetLineNumber(int64(element.Start)), ref.name, ref.version, entry)
	}
}

// loadPOM reads the POM at relativePath, a file or a directory, from the POM at fromPath. p is nil if it is unreadable.
func (r *projectReader) loadPOM(fromPath, relativePath string) (p *pom, path string) {
	if path = filepath.Join(filepath.Dir(fromPath), relativePath); !strings.HasSuffix(path, ".xml") {
		path = filepath.Join(path, pomName)
	}
	if file, err := r.OpenRelatedFile(path); err == nil {
		p, _ = parsePOM(file.Text) // An invalid POM is reported when it is checked itself.
	}
	return p, path
}

// loadAncestors links r.project to its parents on disk, adds them and their modules to r.isMember, and
// their repositories to r.sources.
func (r *projectReader) loadAncestors() {
	chain, paths := []*pom{r.project}, []string{r.Path}
	for len(chain) <= maxAncestorCount {
		child, relativePath := chain[len(chain)-1], ".."
		if element := child.root.FindFirst("parent", "relativePath"); element != nil {
			relativePath = element.Text
		}
		parent, path := r.loadPOM(paths[len(paths)-1], relativePath)
		if parent == nil || slices.ContainsFunc([]string{"groupId", "artifactId", "version"}, func(field string) bool {
			return parent.properties["project."+field] != child.root.GetText("parent", field)
		}) {
			break
		}
		child.parent, chain, paths = parent, append(chain, parent), append(paths, path)
	}
	for i, p := range chain {
		r.addMembers(p, paths[i], 0)
		for _, section := range append(p.root.FindAll("profiles", "profile"), p.root) {
			for _, element := range slices.Concat(section.FindAll("repositories", "repository", "url"), section.FindAll("pluginRepositories", "pluginRepository", "url")) {
				if source := r.project.expandProperties(element.Text); !strings.HasPrefix(source, "file:") {
					r.sources = append(r.sources, source)
				}
			}
		}
	}
}

// addMembers adds p, which is at path and depth levels below an ancestor, and its modules to r.isMember.
func (r *projectReader) addMembers(p *pom, path string, depth int) {
	r.isMember[p.getCoordinates()] = true
	if r.isListed[path] || depth > maxAncestorCount {
		return
	}
	r.isListed[path] = true
	for _, element := range slices.Concat(p.root.FindAll("modules", "module"), p.root.FindAll("profiles", "profile", "modules", "module")) {
		if module, modulePath := r.loadPOM(path, element.Text); module != nil {
			module.parent = p
			r.addMembers(module, modulePath, depth+1)
		}
	}
}
