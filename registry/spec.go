package registry

import (
	"errors"
	"fmt"
	"slices"
	"strings"

	packageurl "github.com/package-url/packageurl-go"

	"offing/registry/policy"
)

// Spec names a package and, optionally, a version.
type Spec struct {
	policy.Package
	Version string `json:"version,omitempty"`
}

func (s Spec) String() string {
	if s.Version == "" {
		return s.Package.String()
	}
	return s.Package.String() + "@" + s.Version
}

// ParseSpec parses "npm:axios@1.14.1", "pypi:requests" or a package URL. The name in the result is canonical.
func ParseSpec(descriptors []*Descriptor, text string) (Spec, error) {
	descriptor, spec, err := splitSpec(descriptors, text)
	if err != nil {
		return spec, err
	}
	if spec.Name, err = descriptor.CanonicalizeName(spec.Name); err != nil {
		return spec, NewInvalidInputError("%v", err)
	}
	return spec, nil
}

// ParseTarget is like ParseSpec, but the name may contain "*" and the version may be a range.
func ParseTarget(descriptors []*Descriptor, text string) (policy.Target, error) {
	descriptor, spec, err := splitSpec(descriptors, text)
	target := policy.Target{Package: spec.Package, Range: spec.Version}
	if err != nil {
		return target, err
	}
	if strings.Contains(spec.Name, "*") {
		err = validatePattern(descriptor, spec.Name)
	} else {
		target.Name, err = descriptor.CanonicalizeName(spec.Name)
	}
	if err == nil && target.Range != "" {
		_, err = descriptor.ParseRange(target.Range)
	}
	if isVersionList(target.Range) {
		err = errors.New("a list of versions is parsed as their intersection, which is empty; name each version separately")
	}
	if err != nil {
		return target, NewInvalidInputError("%q: %v", text, err)
	}
	return target, nil
}

// validatePattern returns an error unless some valid name matches pattern. A wildcard may have to supply the separator
// that a name requires, as in "@acme*", or the dot of a host name.
func validatePattern(descriptor *Descriptor, pattern string) (err error) {
	if descriptor.ValidatePattern != nil {
		return descriptor.ValidatePattern(pattern)
	}
	for _, replacement := range []string{"x.x/x", "x:x", "x/x", "x"} {
		for _, wildcard := range []int{strings.LastIndexByte(pattern, '*'), strings.IndexByte(pattern, '*')} {
			sample := strings.ReplaceAll(pattern[:wildcard]+replacement+pattern[wildcard+1:], "*", "x")
			if _, err = descriptor.CanonicalizeName(sample); err == nil {
				return nil
			}
		}
	}
	return err
}

// isVersionList reports whether a range is two or more bare versions, as in "1.0.0, 1.0.1".
func isVersionList(versionRange string) bool {
	parts := strings.Fields(strings.NewReplacer(",", " ", "=", " ", "v", "").Replace(versionRange))
	return len(parts) > 1 && !slices.ContainsFunc(parts, func(part string) bool { return part[0] < '0' || part[0] > '9' })
}

func splitSpec(descriptors []*Descriptor, text string) (*Descriptor, Spec, error) {
	var spec Spec
	if text = strings.TrimSpace(text); len(text) > MaxSpecLength {
		return nil, spec, NewInvalidInputError("%.40q... is longer than %d bytes; write a shorter name or range", text, MaxSpecLength)
	}
	prefix, remainder, _ := strings.Cut(text, ":")
	if prefix == "pkg" {
		purl, err := packageurl.FromString(text)
		if err != nil {
			return nil, spec, NewInvalidInputError("%q is not a package URL: %v", text, err)
		}
		prefix, spec.Version = purl.Type, purl.Version
		spec.Name = strings.TrimPrefix(purl.Namespace+"/"+purl.Name, "/")
	} else if at := strings.LastIndexByte(remainder, '@'); at > 0 {
		spec.Name, spec.Version = remainder[:at], strings.TrimSpace(remainder[at+1:])
	} else {
		spec.Name, spec.Version, _ = strings.Cut(remainder, "==") // pip's syntax for a pinned version.
	}
	var syntaxes []string
	for _, descriptor := range descriptors {
		if spec.Name != "" && (strings.EqualFold(prefix, descriptor.ID) || strings.EqualFold(prefix, descriptor.PURLType)) {
			spec.Ecosystem = descriptor.ID
			return descriptor, spec, nil
		}
		syntaxes = append(syntaxes, fmt.Sprintf("%s:NAME", descriptor.ID))
	}
	return nil, spec, NewInvalidInputError("%q does not name a package; write %s or a package URL, with @VERSION if you mean one", text, strings.Join(syntaxes, ", "))
}
