package lockfiles

import (
	"bytes"
	"cmp"
	"errors"
	"fmt"
	"io"
	"iter"
	"slices"
	"strings"

	"offing/internal/ecosystem/lockfile"

	"go.yaml.in/yaml/v4"
)

// parseYAMLDocuments returns the root node of each non-empty document in r.Text. It does not decode
// into Go values, because nodes have line numbers and decoding a mapping takes quadratic time.
func parseYAMLDocuments(r *lockfile.Reader) ([]*yaml.Node, error) {
	if err := r.CheckYAMLNodeCount(); err != nil {
		return nil, err
	}
	var documents []*yaml.Node
	for decoder := yaml.NewDecoder(bytes.NewReader(r.Text)); ; {
		var document yaml.Node
		if err := decoder.Decode(&document); errors.Is(err, io.EOF) {
			return documents, nil
		} else if err != nil {
			return nil, fmt.Errorf("invalid YAML: %s", strings.TrimPrefix(err.Error(), "yaml: "))
		}
		if line := findYAMLAlias(&document); line != 0 {
			return nil, fmt.Errorf("line %d has a YAML alias or merge key, which no package manager writes", line)
		}
		if root := document.Content[0]; root.Tag != "!!null" {
			documents = append(documents, root)
		}
	}
}

// findYAMLAlias returns the line of the first alias or merge key below node, or 0. Either could hide a package.
func findYAMLAlias(node *yaml.Node) (line int) {
	if node.Kind == yaml.AliasNode || node.Tag == "!!merge" {
		return node.Line
	}
	for _, child := range node.Content {
		if line = findYAMLAlias(child); line != 0 {
			break
		}
	}
	return line
}

// iterateMapping yields the keys and values of node, or nothing if node is not a mapping.
func iterateMapping(node *yaml.Node) iter.Seq2[*yaml.Node, *yaml.Node] {
	return func(yield func(key, value *yaml.Node) bool) {
		for i := 0; node.Kind == yaml.MappingNode && i+1 < len(node.Content); i += 2 {
			if !yield(node.Content[i], node.Content[i+1]) {
				return
			}
		}
	}
}

// getMappingValue returns the value of the key name in node, or a zero node if there is none.
func getMappingValue(node *yaml.Node, name string) *yaml.Node {
	for key, value := range iterateMapping(node) {
		if key.Value == name {
			return value
		}
	}
	return &yaml.Node{}
}

func parsePnpmLock(r *lockfile.Reader) error {
	// pnpm may lock its own version and plugins in a separate document before the project's.
	documents, err := parseYAMLDocuments(r)
	if err != nil {
		return err
	}
	if len(documents) == 0 {
		return lockfile.ErrNoFormatVersion
	}
	for _, lock := range documents {
		format := getMappingValue(lock, "lockfileVersion").Value
		if format == "" {
			return lockfile.ErrNoFormatVersion
		}
		major, _, _ := strings.Cut(format, ".")
		packages := getMappingValue(lock, "packages")
		hasRegistryDependency := addPnpmLinks(r, lock)
		for _, importer := range iterateMapping(getMappingValue(lock, "importers")) {
			hasRegistryDependency = addPnpmLinks(r, importer) || hasRegistryDependency
		}
		// Format 9 lists every package in both "packages" and "snapshots".
		if hasRegistryDependency && (len(packages.Content) == 0 || major == "9" && len(getMappingValue(lock, "snapshots").Content) < len(packages.Content)) {
			r.DeferError(lockfile.ErrTruncated)
		}
		for key, p := range iterateMapping(packages) {
			addPnpmPackage(r, key, p, len(major) == 1 && major <= "5")
		}
	}
	return nil
}

// addPnpmLinks adds the "link:" dependencies of importer, which have no entry in "packages", and
// reports whether importer has any other dependency.
func addPnpmLinks(r *lockfile.Reader, importer *yaml.Node) (hasRegistryDependency bool) {
	legacySpecifiers := map[string]string{}
	for name, specifier := range iterateMapping(getMappingValue(importer, "specifiers")) {
		legacySpecifiers[name.Value] = specifier.Value
	}
	for _, kind := range []string{"dependencies", "devDependencies", "optionalDependencies"} {
		for name, dependency := range iterateMapping(getMappingValue(importer, kind)) {
			if !strings.HasPrefix(cmp.Or(dependency.Value, getMappingValue(dependency, "version").Value), "link:") {
				hasRegistryDependency = true
				continue
			}
			skipReason := lockfile.SkipWorkspaceMember
			specifier := cmp.Or(getMappingValue(dependency, "specifier").Value, legacySpecifiers[name.Value])
			if strings.HasPrefix(specifier, "link:") || strings.HasPrefix(specifier, "file:") {
				skipReason = lockfile.SkipLocalPath
			}
			addPackage(r, name.Line, name.Value, "", "", "", lockfile.Entry{SkipReason: skipReason})
		}
	}
	return hasRegistryDependency
}

// addPnpmPackage adds one element of "packages". key is NAME@[REGISTRY:]VERSION(PEERS), or /NAME/VERSION_PEERS if
// isLegacyKey is set (format 5 and earlier).
func addPnpmPackage(r *lockfile.Reader, key, p *yaml.Node, isLegacyKey bool) {
	id, _, _ := strings.Cut(strings.TrimPrefix(key.Value, "/"), "(")
	var e lockfile.Entry
	// Before format 9, a key without a leading slash starts with the host of another registry.
	if host, hostlessID, ok := strings.Cut(id, "/"); ok && !strings.HasPrefix(key.Value, "/") && strings.Contains(host, ".") && !strings.ContainsAny(host, "@:") {
		id, e.Sources = hostlessID, []string{"https://" + strings.Replace(host, "+", ":", 1)}
	}
	name, version := splitNameAndVersion(id)
	if index := strings.LastIndexByte(id, '/'); isLegacyKey && index >= 0 {
		name = id[:index]
		version, _, _ = strings.Cut(id[index+1:], "_")
	}
	name = cmp.Or(getMappingValue(p, "name").Value, name)
	resolution := getMappingValue(p, "resolution")
	tarball := getMappingValue(resolution, "tarball").Value
	if prefix, exactVersion, _ := strings.Cut(version, ":"); lockfile.IsExactVersion(exactVersion) && !slices.Contains([]string{"file", "link", "runtime"}, prefix) {
		version, e.Sources = exactVersion, []string{prefix + ":"}
	} else if declaredVersion := getMappingValue(p, "version").Value; declaredVersion != "" && (tarball != "" || getMappingValue(p, "name").Value != "") {
		version = declaredVersion
	}
	if tarball != "" {
		e.Sources = nil
	} else if registryURL := getMappingValue(resolution, "registry").Value; registryURL != "" {
		e.Sources = []string{registryURL}
	}
	switch getMappingValue(resolution, "type").Value {
	case "git":
		e.SkipReason = lockfile.SkipGitSource
	case "directory":
		e.SkipReason = lockfile.SkipLocalPath
	}
	addPackage(r, key.Line, name, version, tarball, getMappingValue(resolution, "integrity").Value, e)
}
