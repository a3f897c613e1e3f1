package api

import (
	"context"
	"strings"
	"time"

	"offing/registry"
	"offing/registry/policy"
)

// ExposureQuery selects the downloads that match any of its packages or advisories.
type ExposureQuery struct {
	// Packages are names or patterns, each with an optional version or range.
	Packages []string `json:"packages,omitempty"`
	// Advisories are advisory IDs or aliases.
	Advisories []string `json:"advisories,omitempty"`
}

// Exposure is the result of an ExposureQuery.
type Exposure struct {
	Fetches []ExposureRow `json:"fetches"`
	// Gaps are the intervals from which downloads may be missing.
	Gaps []Gap `json:"gaps,omitempty"`
}

// ExposureRow is a Fetch with the current advisories on its version.
type ExposureRow struct {
	Fetch
	// Advisories has the ID of every advisory that affects the version, including those that the query did not name.
	Advisories []string `json:"advisories,omitempty"`
	Malware    bool     `json:"malware,omitzero"`
}

// Fetch summarises one identity's downloads of one version.
type Fetch struct {
	Package  string `json:"package"`
	Version  string `json:"version"`
	Identity string `json:"identity"`
	Ring     string `json:"ring"`
	// Source is the IP address of an anonymous caller. It is empty for a caller with a token.
	Source    string    `json:"source,omitempty"`
	Digests   []string  `json:"digests"`
	Downloads int64     `json:"downloads"`
	First     time.Time `json:"first"`
	Last      time.Time `json:"last"`
	// WaivedAdvisories are the advisories that were waived in every one of the downloads.
	WaivedAdvisories []policy.Cause `json:"waived,omitempty"`
}

// GetSpec returns the downloaded package and version.
func (f *Fetch) GetSpec() registry.Spec {
	ecosystem, name, _ := strings.Cut(f.Package, ":")
	return registry.Spec{Ecosystem: ecosystem, Name: name, Version: f.Version}
}

// FormatCaller returns the identity, followed by the IP address if the caller was anonymous.
func (f *Fetch) FormatCaller() string {
	if f.Source == "" {
		return f.Identity
	}
	return f.Identity + " at " + f.Source
}

// IsAdvisoryID reports whether text has the syntax of an advisory ID, such as CVE-2026-1, and not of a package.
func IsAdvisoryID(text string) bool {
	prefix, suffix, _ := strings.Cut(text, "-")
	isNotLetter := func(r rune) bool { return (r < 'a' || r > 'z') && (r < 'A' || r > 'Z') }
	return prefix != "" && suffix != "" && !strings.ContainsFunc(prefix, isNotLetter) && !strings.ContainsAny(suffix, "@/* \t")
}

// FindExposure returns the downloads that match query.
func (c *Client) FindExposure(ctx context.Context, query ExposureQuery) (Exposure, error) {
	return postJSON[Exposure](ctx, c, ExposurePath, query)
}
