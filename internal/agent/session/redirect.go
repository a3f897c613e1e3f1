package session

import (
	"cmp"
	"context"
	"fmt"
	"io"
	"net/http"
	"net/url"
	"os"
	"slices"
	"strings"
	"sync"

	"offing/internal/agent/egress"
	"offing/internal/ecosystem"
	"offing/registry"
	"offing/registry/policy"
)

// redirector implements egress.Redirector. It answers requests for the public registries from the mirror. In a
// sandbox it also answers those for the mirror's own URLs, which a project's configuration or lockfile may contain.
type redirector struct {
	authority  *egress.Authority
	hosts      *ecosystem.HostResolver
	gateway    *gateway
	projectDir string
	// listMirrorURLs returns the root URLs of the mirror.
	listMirrorURLs func() []*url.URL
}

// newRedirector creates the session's certificate authority, and checks the redirected hosts.
func newRedirector(opts *Options, g *gateway) (*redirector, error) {
	user, _ := ecosystem.GetCurrentUser() // Without these directories, discovery uses its other sources.
	dir, _ := os.Getwd()
	r := &redirector{hosts: opts.Ecosystems.NewHostResolver(user, dir), gateway: g, projectDir: dir}
	r.hosts.UntrustedDirs = append(r.hosts.UntrustedDirs, getStateDir())
	for _, path := range opts.Config.Run.Write {
		r.hosts.UntrustedDirs = append(r.hosts.UntrustedDirs, resolveSymlinks(string(path)))
	}
	r.hosts.ExtraHosts, r.hosts.FetchHost = map[string]string{}, r.fetchHost
	r.listMirrorURLs = sync.OnceValue(r.fetchMirrorURLs)
	for _, rule := range opts.Config.Egress.Redirect {
		id, host := rule.SplitRule()
		if e := opts.Ecosystems.FindEcosystem(id); e == nil || e.Redirect == nil {
			return nil, fmt.Errorf("--redirect or egress.redirect has %q, but %q is not an ecosystem that can be redirected", rule, id)
		}
		r.hosts.ExtraHosts[host] = id
	}
	var err error
	r.authority, err = egress.NewAuthority(g.mirror.client.Session)
	return r, err
}

// checkAllowList returns an error if a destination of opts.AllowFlags can never be allowed. For a destination of the
// configuration file it only writes a notice, because the proxy ignores it.
func (r *redirector) checkAllowList(opts *Options) error {
	for _, destination := range opts.Config.Egress.Allow {
		host, _ := destination.SplitHostPort()
		err := egress.CheckHost(opts.Ecosystems, host)
		if err == nil && r.matchesRegistryHost(host) {
			err = egress.NewPublicRegistryError(host)
		}
		if err != nil && slices.Contains(opts.AllowFlags, destination) {
			return fmt.Errorf("--allow: %w", err)
		} else if err != nil {
			fmt.Fprintln(opts.Messages, "offing:", err)
		}
	}
	return nil
}

// matchesRegistryHost reports whether pattern, a host that may start with "*.", matches a redirected registry host.
func (r *redirector) matchesRegistryHost(pattern string) bool {
	if domain, isWildcard := strings.CutPrefix(pattern, "*"); isWildcard {
		// The pattern for a top-level domain is valid, because redirection takes precedence over it.
		return strings.Count(domain, ".") > 1 && slices.ContainsFunc(r.hosts.Ecosystems.ListEcosystems(), func(e *ecosystem.Ecosystem) bool {
			return strings.HasSuffix(r.hosts.GetDiscoveredHost(e), domain)
		})
	}
	return r.hosts.FindEcosystem(pattern) != nil
}

// FindHandler implements egress.Redirector.
func (r *redirector) FindHandler(host, port string, isAllowed bool) http.Handler {
	if e := r.hosts.FindEcosystem(host); e != nil {
		return r.newRegistryHandler(e, host)
	}
	if isAllowed {
		return nil
	}
	for _, root := range r.listMirrorURLs() {
		if strings.EqualFold(root.Hostname(), host) && port == getPort(root) {
			return r.newMirrorHandler(root)
		}
	}
	return nil
}

func getPort(u *url.URL) string {
	return cmp.Or(u.Port(), map[string]string{"http": "80", "https": "443"}[u.Scheme])
}

// newRegistryHandler returns the handler for host, which belongs to the public registry of e.
func (r *redirector) newRegistryHandler(e *ecosystem.Ecosystem, host string) http.Handler {
	baseURL := "https://" + host + "/"
	if e.Redirect.BuildBaseURL != nil {
		baseURL = e.Redirect.BuildBaseURL(host, func() string { return r.hosts.GetDiscoveredHost(e) })
	}
	return r.gateway.withPathMapping(baseURL, func(method, path string) (string, error) {
		mountPath, ok := path[1:], true
		if e.Redirect.MapPath != nil {
			mountPath, ok = e.Redirect.MapPath(mountPath)
		}
		if mountPath = e.Descriptor.ID + "/" + mountPath; !ok || !r.gateway.isAllowed(method, mountPath) {
			return "", egress.NewDeniedError("requests for %s are answered from the mirror, which serves only installs; "+
				"to publish, log in or use other routes, run the command without offing", host)
		}
		return "/" + mountPath, nil
	})
}

// newMirrorHandler returns the handler for the host of root, a root URL of the mirror.
func (r *redirector) newMirrorHandler(root *url.URL) http.Handler {
	g := r.gateway.withPathMapping("", func(_, path string) (string, error) {
		if subpath, ok := strings.CutPrefix(path, strings.TrimSuffix(root.Path, "/")+"/"); ok {
			return "/" + subpath, nil
		}
		return path, nil
	})
	if root.String() != strings.TrimSuffix(g.baseURL, "/") {
		g.baseURL = ""
	}
	return g
}

// fetchMirrorURLs returns the URLs of the gateway and the mirror, and the mirror's public_url if it can be fetched.
func (r *redirector) fetchMirrorURLs() []*url.URL {
	ctx, cancel := context.WithTimeout(context.Background(), callTimeout)
	defer cancel()
	locations, _ := r.gateway.mirror.client.LocateVersions(ctx, nil)
	roots := []*url.URL{r.gateway.mirror.baseURL}
	for _, address := range []string{r.gateway.baseURL, locations.Mirror} {
		if root, err := url.Parse(strings.TrimSuffix(address, "/")); err == nil && root.Host != "" {
			roots = append(roots, root)
		}
	}
	return roots
}

// fetchHost returns the host that the mirror's copy of the HostDiscovery.Package of e names, or "". If the upstream is
// the public registry and has its files on a second host, that is the result, even if every version is refused. Another
// upstream's file host may also serve private packages.
func (r *redirector) fetchHost(e *ecosystem.Ecosystem) string {
	const maxFileSize = 32 << 20
	ctx, cancel := context.WithTimeout(context.Background(), callTimeout)
	defer cancel()
	mirror, discovery := r.gateway.mirror, e.Redirect.Discovery
	pkg := policy.Package{Ecosystem: e.Descriptor.ID, Name: discovery.Package}
	newest, err := mirror.client.FindNewestVersion(ctx, policy.Target{Package: pkg})
	if err != nil {
		return ""
	}
	version := newest.Version
	if version == "" && len(newest.Hidden) > 0 {
		version = newest.Hidden[0].Version
	}
	locations, err := mirror.client.LocateVersions(ctx, []registry.Spec{{Package: pkg, Version: version}})
	if err == nil && len(locations.Versions[0].Files) > 0 && ecosystem.NormalizeURL(locations.Upstreams[pkg.Ecosystem]) == ecosystem.NormalizeURL(e.Descriptor.GetDefaultUpstream()) {
		if host := ecosystem.GetHostname(locations.Versions[0].Files[0].URL); host != "" && !slices.Contains(e.Redirect.ListHosts(), host) {
			return host
		}
	}
	request := &http.Request{URL: mirror.resolveURL(&url.URL{Path: "/" + pkg.Ecosystem + "/" + discovery.FormatPackagePath(version)}), Header: mirror.buildAuthHeader()}
	resp, err := mirror.client.Transport.RoundTrip(request.WithContext(ctx))
	if err != nil {
		return ""
	}
	defer resp.Body.Close()
	archive, _ := io.ReadAll(io.LimitReader(resp.Body, maxFileSize)) // A truncated archive or a denial fails below.
	file, err := discovery.ExtractFile(archive)
	if err != nil {
		return ""
	}
	content, _ := io.ReadAll(io.LimitReader(file, maxFileSize))
	return discovery.FindHost(content)
}
