package httpapi

import (
	"fmt"
	"net/http"
	"net/netip"
	"net/url"
	"strconv"
	"strings"
	"sync/atomic"

	"offing/internal/config"
	"offing/internal/lib/ascii"
	"offing/registry"
)

// baseURLResolver validates Host headers, and derives from them the base URLs of generated links.
type baseURLResolver struct {
	opts   *Options
	scheme string
	// publicHost and prefix are the host name of Options.PublicURL and its path without the outer slashes.
	publicHost, prefix string
	// last caches the most recent result, because nearly all requests have the same Host header.
	last atomic.Pointer[hostURLs]
}

// hostURLs has the base URLs for one Host header. Each ends in a slash.
type hostURLs struct {
	host string
	root string
	// mounts is parallel to Options.Mounts.
	mounts []string
}

func newBaseURLResolver(opts *Options) (*baseURLResolver, error) {
	publicURL, err := url.Parse(opts.PublicURL)
	if err != nil {
		return nil, fmt.Errorf("public_url: %w", err)
	}
	b := &baseURLResolver{opts: opts, scheme: "http", publicHost: publicURL.Hostname(), prefix: strings.Trim(publicURL.Path, "/")}
	if opts.GetAccess().Certificate != nil {
		b.scheme = "https"
	}
	return b, nil
}

// resolveHost validates the Host header host, and returns its base URLs.
func (b *baseURLResolver) resolveHost(host string) (*hostURLs, error) {
	if last := b.last.Load(); last != nil && last.host == host {
		return last, nil
	}
	name, ok := parseHostName(host)
	if !ok {
		return nil, registry.NewInvalidInputError("the Host header must be a host name or an address, with an optional port")
	}
	// This prevents DNS rebinding, in which a web page resolves its own name to loopback and reads the responses.
	if b.opts.IsLoopback && !config.IsLoopbackHost(name) && !strings.EqualFold(name, b.publicHost) {
		return nil, registry.NewHTTPError(http.StatusForbidden, "this mirror does not serve the host name %q; use localhost, or set public_url", name)
	}
	urls := &hostURLs{host: host, root: b.opts.PublicURL}
	if urls.root == "" {
		urls.root = b.scheme + "://" + host + "/"
	}
	for _, m := range b.opts.Mounts {
		urls.mounts = append(urls.mounts, urls.root+m.Descriptor.ID+"/")
	}
	b.last.Store(urls)
	return urls, nil
}

// applyGatewayURL makes the links in the response from target point to the gateway that r names in
// registry.BaseURLHeader, if any. Only a loopback URL is accepted, so the header cannot direct a client to another
// machine. Built-in routes ignore the header.
func applyGatewayURL(r *registry.Request, target *mount) error {
	values := r.Header[registry.BaseURLHeader]
	if target == nil {
		return nil
	}
	if values == nil {
		return applyPublicURL(r)
	}
	host, hasScheme := strings.CutPrefix(values[0], "http://")
	host, hasSlash := strings.CutSuffix(host, "/")
	if name, ok := parseHostName(host); !hasScheme || !hasSlash || !ok || !config.IsLoopbackHost(name) {
		return registry.NewInvalidInputError("the %s header must have the form http://HOST:PORT/ with a loopback host", registry.BaseURLHeader)
	}
	r.BaseURL, r.ViaGateway = values[0]+target.id+"/", true
	return applyPublicURL(r)
}

// applyPublicURL makes the links in the response point to the public registry that r names in
// registry.PublicURLHeader, if any. Responses are marked as private, so a shared cache cannot serve those links to
// another client.
func applyPublicURL(r *registry.Request) error {
	values := r.Header[registry.PublicURLHeader]
	if r.ViaGateway = r.ViaGateway || values != nil; values == nil || values[0] == "" {
		return nil
	}
	const maxLength = 512
	address, hasScheme := strings.CutPrefix(values[0], "https://")
	host, _, _ := strings.Cut(address, "/")
	if _, ok := parseHostName(host); !hasScheme || !ok || len(address) > maxLength || !strings.HasSuffix(address, "/") || !ascii.IsToken(address, "/._-") {
		return registry.NewInvalidInputError("the %s header must have the form https://HOST/ or https://HOST/PATH/", registry.PublicURLHeader)
	}
	r.BaseURL, r.MirrorBaseURL = values[0], r.BaseURL
	return nil
}

// parseHostName returns host without its port and brackets, and whether host is safe to include in a URL.
func parseHostName(host string) (string, bool) {
	if name, port, ok := strings.CutLast(host, ":"); ok && !strings.Contains(port, "]") {
		if _, err := strconv.ParseUint(port, 10, 16); err != nil {
			return "", false
		}
		host = name
	}
	if address, isBracketed := strings.CutPrefix(host, "["); isBracketed {
		address, isClosed := strings.CutSuffix(address, "]")
		addr, err := netip.ParseAddr(address)
		return address, isClosed && err == nil && addr.Is6() && addr.Zone() == ""
	}
	const maxLength, alphabet = 253, "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789._-"
	return host, host != "" && len(host) <= maxLength && strings.Trim(host, alphabet) == ""
}
