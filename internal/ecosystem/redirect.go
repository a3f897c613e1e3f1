package ecosystem

import "io"

// Redirect describes how "offing run" and "offing exec" answer requests for the public registry from the mirror.
// Package managers then keep their default URLs, so lockfiles do not contain the mirror's address.
type Redirect struct {
	// ListHosts returns the exact hosts that are answered from the mirror. Each must be in the domain of one of
	// Ecosystem.ListPublicHosts. It is required.
	ListHosts func() []string
	// Discovery finds one more host of the public registry, which no library provides. It may be nil.
	Discovery *HostDiscovery
	// MapPath converts a decoded path on any of these hosts, without its leading slash, to a path relative to the
	// ecosystem's mount. ok is false if the mirror has no equivalent. If MapPath is nil, the paths are the same.
	MapPath func(publicPath string) (mountPath string, ok bool)
	// BuildBaseURL returns the registry.Request.BaseURL, with a trailing slash, for a request to host.
	// getDiscoveredHost returns the result of Discovery, or "". If BuildBaseURL is nil, the URL is the root of host.
	BuildBaseURL func(host string, getDiscoveredHost func() string) string

	// KeepsConfigFiles makes "offing run" also write the package managers' configuration files, with the gateway's URL.
	// It suits an ecosystem whose lockfiles have no URLs.
	KeepsConfigFiles bool

	// ProxyVariables are set to the proxy's URL, for package managers that ignore HTTPS_PROXY and HTTP_PROXY.
	ProxyVariables []string
	// ProxyOverrides are set to the proxy's URL by "offing exec" only, because the user's configuration files take
	// precedence over HTTPS_PROXY and could select another proxy.
	ProxyOverrides []string
	// JavaVariables hold the JVM options of package managers that run on Java, which reads no other proxy or trust
	// variable. "offing exec" sets them. JavaOptions are further options that those package managers need.
	JavaVariables, JavaOptions []string
	// TrustVariables are set to files that contain the proxy's CA certificate.
	TrustVariables []TrustVariable
	// ListDefaultVariables returns NAME=value pairs that are set unless the user has set them. It may be nil.
	ListDefaultVariables func() []string
}

// TrustVariable is an environment variable that names a PEM file of trusted CA certificates.
type TrustVariable struct {
	Name string
	// IsAdditive is true if the file extends the program's default certificates, and false if it replaces them.
	IsAdditive bool
	// FindConfiguredFile returns the file that the package manager's configuration names for the same purpose, or "".
	// Its certificates remain trusted. It may be nil.
	FindConfiguredFile func(user User, project Project) string
	// IsOverride is true if the variable is set only to replace a file that the user has configured.
	IsOverride bool
}

// HostDiscovery lists the sources of a public registry's host. HostResolver tries them in the order of the fields.
type HostDiscovery struct {
	// Executables are searched for on PATH. ProgramFiles are relative to the directory of each one, both before and
	// after symbolic links are resolved.
	Executables  []string
	ProgramFiles []string
	// Package is the package manager's own package on the public registry, which the mirror serves if none is installed.
	// FormatPackagePath returns the path of a version's archive, relative to the ecosystem's mount. ExtractFile returns
	// the content of that archive in which the host is named.
	Package           string
	FormatPackagePath func(version string) string
	ExtractFile       func(archive []byte) (io.Reader, error)
	// Patterns are regular expressions whose first group matches the host in the content of any of the files, which are
	// given as slash-separated glob patterns. Each expression should start with a literal, for speed.
	Patterns []string
}

// ListRedirects returns the Redirect of every ecosystem that has one.
func (s *Set) ListRedirects() (redirects []*Redirect) {
	for _, e := range s.ecosystems {
		if e.Redirect != nil {
			redirects = append(redirects, e.Redirect)
		}
	}
	return redirects
}
