package maven

import (
	"bufio"
	"bytes"
	"cmp"
	"encoding/xml"
	"fmt"
	"slices"
	"strings"
	"unicode/utf8"

	"offing/internal/lib/textfile"
	"offing/internal/lib/xmltree"
	"offing/registry"
)

// maxDocumentSize limits maven-metadata.xml and a POM when they are parsed. It is enough for 100,000 versions.
const maxDocumentSize = 4 << 20

// metadataDocument is maven-metadata.xml. An artifact has versions and a group has plugins. One directory can be both.
type metadataDocument struct {
	XMLName    xml.Name    `xml:"metadata"`
	Group      string      `xml:"groupId,omitempty"`
	Artifact   string      `xml:"artifactId,omitempty"`
	Versioning *versioning `xml:"versioning"`
	Plugins    *pluginList `xml:"plugins"`
}

type versioning struct {
	Latest  string `xml:"latest,omitempty"`
	Release string `xml:"release,omitempty"`
	// Versions are in ascending order. In a parsed document, they are parallel to Index.Files.
	Versions    []string `xml:"versions>version"`
	LastUpdated string   `xml:"lastUpdated,omitempty"`
}

type pluginList struct {
	Plugins []pluginPrefix `xml:"plugin"`
}

// pluginPrefix maps the prefix of a goal, as in "mvn dependency:tree", to an artifact of the group.
type pluginPrefix struct {
	Name     string `xml:"name,omitempty"`
	Prefix   string `xml:"prefix"`
	Artifact string `xml:"artifactId"`
}

// parseDocument returns the root element of text, which must be called rootName.
func parseDocument(text []byte, rootName string) (*xmltree.Element, error) {
	if len(text) > maxDocumentSize {
		return nil, fmt.Errorf("the XML document is larger than %d bytes", maxDocumentSize)
	}
	// Old documents are in Latin-1, which they use only outside coordinates.
	root, err := xmltree.ParseDocument(bytes.ToValidUTF8(textfile.TrimUTF8BOM(text), []byte(string(utf8.RuneError))))
	if err == nil && root.Name != rootName {
		return nil, fmt.Errorf("the root element is <%.50s>, expected <%s>", root.Name, rootName)
	}
	return root, err
}

// parseMetadata returns an index with the POM of each released version.
func parseMetadata(name string, body []byte) (*registry.Index, error) {
	root, err := parseDocument(body, "metadata")
	if err != nil {
		return nil, fmt.Errorf("%s of %s: %w", metadataName, name, err)
	}
	// Skipping a damaged version would hide it until upstream changes the document.
	if slices.ContainsFunc(root.FindAll("versioning", "versions", "version"), func(e *xmltree.Element) bool { return strings.ContainsRune(e.GetText(), utf8.RuneError) }) {
		return nil, fmt.Errorf("%s of %s has a version that is not valid UTF-8", metadataName, name)
	}
	document := &metadataDocument{}
	for _, plugin := range root.FindAll("plugins", "plugin") {
		document.Plugins = cmp.Or(document.Plugins, &pluginList{})
		document.Plugins.Plugins = append(document.Plugins.Plugins, pluginPrefix{plugin.GetText("name"), plugin.GetText("prefix"), plugin.GetText("artifactId")})
	}
	index := &registry.Index{Document: document}
	if c, element := splitName(name), root.FindFirst("versioning"); element != nil && c.artifact != metadataName {
		document.Group, document.Artifact = c.group, c.artifact
		document.Versioning = &versioning{Versions: listReleasedVersions(element), LastUpdated: element.GetText("lastUpdated")}
		for _, version := range document.Versioning.Versions {
			index.Files = append(index.Files, registry.File{Name: formatFileName(name, version, "pom"), Version: version})
		}
	}
	return index, nil
}

// listReleasedVersions returns the distinct versions in the <versioning> element that the mirror can serve, in ascending order.
func listReleasedVersions(element *xmltree.Element) (versions []string) {
	parsedVersions := map[string]*parsedVersion{}
	for _, version := range element.FindAll("versions", "version") {
		if text := version.Text; isValidVersion(text) && !isSnapshot(text) && parsedVersions[text] == nil {
			parsedVersions[text], versions = parseVersion(text), append(versions, text)
		}
	}
	slices.SortStableFunc(versions, func(a, b string) int { return parsedVersions[a].Compare(parsedVersions[b]) })
	return versions
}

// RenderIndex implements registry.Document. If every version is hidden, it returns the denial of the highest one, which
// clients print.
func (d *metadataDocument) RenderIndex(w *bufio.Writer, _ registry.IndexFormat, view *registry.View) error {
	filtered := *d
	if d.Versioning != nil {
		visible, highestDenied := versioning{LastUpdated: d.Versioning.LastUpdated}, -1
		for i, version := range d.Versioning.Versions {
			switch file := view.Files[i]; {
			case file.Visibility == registry.Visible:
				visible.Versions, visible.Latest, visible.Release = append(visible.Versions, version), version, version
			case file.Visibility == registry.Denied && !file.Published.IsZero():
				highestDenied = i
			}
		}
		if len(visible.Versions) == 0 && d.Plugins == nil && highestDenied >= 0 {
			return registry.HiddenFileError(highestDenied)
		}
		filtered.Versioning = &visible
	}
	_, _ = w.WriteString(xml.Header)
	encoder := xml.NewEncoder(w)
	encoder.Indent("", "  ")
	if err := encoder.Encode(filtered); err != nil {
		return err
	}
	return w.WriteByte('\n')
}

// GetManifest implements registry.Document. The dependencies are in the POM.
func (*metadataDocument) GetManifest(int) registry.Manifest { return registry.Manifest{} }
