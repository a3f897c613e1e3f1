package ecosystem

import (
	"fmt"
	"net/url"
	"path"
	"slices"
	"strings"
	"sync"

	"offing/internal/ecosystem/lockfile"
	"offing/registry"
)

// Set is an ordered, immutable collection of ecosystems. It is safe for concurrent use.
type Set struct {
	ecosystems []*Ecosystem
	managers   []*PackageManager
	// getPublicDomains is lazy because loading the package URL type table would slow every hook call.
	getPublicDomains func() []string
}

// NewSet returns a Set of ecosystems. It panics if an ID is repeated or a
// required field is missing, because both are programming errors.
func NewSet(ecosystems ...*Ecosystem) *Set {
	s := &Set{}
	for i, e := range ecosystems {
		if e.Descriptor == nil || e.Descriptor.ID == "" {
			panic(fmt.Sprintf("ecosystem at index %d: Descriptor.ID is required", i))
		}
		if s.FindEcosystem(e.Descriptor.ID) != nil {
			panic(fmt.Sprintf("ecosystem %q is registered twice", e.Descriptor.ID))
		}
		if err := e.validateFields(); err != nil {
			panic(fmt.Sprintf("ecosystem %q: %v", e.Descriptor.ID, err))
		}
		s.ecosystems = append(s.ecosystems, e)
		s.managers = append(s.managers, e.PackageManagers...)
	}
	s.getPublicDomains = sync.OnceValue(func() (domains []string) {
		for _, e := range s.ecosystems {
			for _, host := range e.ListPublicHosts() {
				if !e.HasSharedDomain {
					host = getDomain(host)
				}
				domains = append(domains, host)
			}
		}
		return domains
	})
	return s
}

// ListEcosystems returns the ecosystems in registration order. The caller must not modify the slice.
func (s *Set) ListEcosystems() []*Ecosystem { return s.ecosystems }

// FindEcosystem returns the ecosystem with the given ID, or nil.
func (s *Set) FindEcosystem(id string) *Ecosystem {
	for _, e := range s.ecosystems {
		if e.Descriptor.ID == id {
			return e
		}
	}
	return nil
}

// ListDescriptors returns each ecosystem's Descriptor in registration order.
func (s *Set) ListDescriptors() (descriptors []*registry.Descriptor) {
	for _, e := range s.ecosystems {
		descriptors = append(descriptors, e.Descriptor)
	}
	return descriptors
}

// ListPackageManagers returns the package managers of all ecosystems. The caller must not modify the slice.
func (s *Set) ListPackageManagers() []*PackageManager { return s.managers }

// NewLockfileCatalog returns a catalog that finds and reads the lockfiles of all ecosystems.
func (s *Set) NewLockfileCatalog() *lockfile.Catalog {
	catalog := &lockfile.Catalog{}
	for _, e := range s.ecosystems {
		catalog.Formats = append(catalog.Formats, e.LockfileFormats...)
		catalog.InstallDirectories = append(catalog.InstallDirectories, e.InstallDirectories...)
		catalog.InstallMarkers = append(catalog.InstallMarkers, e.InstallMarkers...)
	}
	return catalog
}

// IsPublicHost reports whether hostname, which has no port, is a public registry or in the domain of one.
func (s *Set) IsPublicHost(hostname string) bool {
	domains := s.getPublicDomains()
	return slices.Contains(domains, getDomain(hostname)) || slices.Contains(domains, strings.ToLower(strings.TrimRight(hostname, ".")))
}

// IsArtifactPath reports whether urlPath has the shape of a package file's path in any ecosystem.
func (s *Set) IsArtifactPath(urlPath string) bool {
	urlPath = path.Clean("/" + strings.ToLower(urlPath))
	return slices.ContainsFunc(s.ecosystems, func(e *Ecosystem) bool { return e.IsArtifactPath(urlPath) })
}

// IsPublicURL reports whether u is on a public registry, or has the path of a
// package file on any host. The mirror's own file URLs have such paths too, so
// the caller must exclude them first.
func (s *Set) IsPublicURL(u *url.URL) bool {
	return s.IsArtifactPath(u.Path) || s.IsPublicHost(u.Hostname())
}

// getDomain returns the last two labels of hostname in lower case.
func getDomain(hostname string) string {
	labels := strings.Split(strings.ToLower(strings.TrimRight(hostname, ".")), ".")
	return strings.Join(labels[max(0, len(labels)-2):], ".")
}
