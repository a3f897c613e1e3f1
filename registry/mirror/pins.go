package mirror

import (
	"strings"

	"offing/registry"
)

// maxPinnedVersions limits the versions of one package that are read from registry.PinsHeader.
const maxPinnedVersions = 64

// getPinnedVisibility returns the result of ComputePinnedVisibility for the versions of the package of s in the
// registry.PinsHeader of req, or "" if that has none.
func (s *Snapshot) getPinnedVisibility(req *registry.Request) string {
	values := req.Header[registry.PinsHeader]
	if values == nil {
		return ""
	}
	var versions []string
	for pin := range strings.FieldsSeq(values[0]) {
		name, version, _ := strings.CutLast(pin, "@")
		if len(versions) < maxPinnedVersions && len(version) <= registry.MaxVersionLength && s.Descriptor.FoldName(name) == s.Descriptor.FoldName(s.Package.Name) {
			versions = append(versions, version)
		}
	}
	if versions == nil {
		return ""
	}
	return s.ComputePinnedVisibility(versions)
}

// isPinnedSidecar reports whether name is the sidecar of a file that the pins of req list. A sidecar is part of the
// index: it has the file's dependencies, and none of its code.
func (s *Snapshot) isPinnedSidecar(req *registry.Request, name string) bool {
	visibility := s.getPinnedVisibility(req)
	ref, ok := s.findFileRef(name)
	return visibility != "" && ok && ref.IsSidecar && registry.Visibility(visibility[ref.Index]) == registry.Visible
}
