// Package egress implements a sandbox's network access: an HTTP proxy to allowed hosts, and credential routes, which
// add an API key that the sandboxed command never sees.
package egress

import (
	"context"
	"fmt"
	"net"
	"net/netip"
	"slices"
	"strings"

	"offing/internal/ecosystem"
	"offing/registry/upstream"
)

// DeniedError means that the egress rules deny a request. Reason gives the cause and, if possible, how to allow the
// request.
type DeniedError struct{ Reason string }

func (e *DeniedError) Error() string { return e.Reason }

// NewDeniedError returns a *DeniedError with a formatted Reason.
func NewDeniedError(format string, args ...any) error {
	return &DeniedError{fmt.Sprintf(format, args...)}
}

// target is a request's destination, in canonical form.
type target struct {
	host, port string
	// addr is valid only if host is an IP address or "localhost".
	addr netip.Addr
}

func parseTarget(hostPort string) (target, error) {
	var canonical Destination
	err := canonical.UnmarshalText([]byte(hostPort))
	host, port := canonical.SplitHostPort()
	if err != nil || port == "" || strings.HasPrefix(host, "*") {
		return target{}, NewDeniedError("the target is not a host name or address with a port")
	}
	t := target{host: host, port: port}
	t.addr, _ = netip.ParseAddr(host) // addr stays invalid for a host name.
	if host == "localhost" {
		t.addr = netip.AddrFrom4([4]byte{127, 0, 0, 1})
	}
	return t, nil
}

func (t target) String() string { return net.JoinHostPort(t.host, t.port) }

func (t target) isWebPort() bool { return t.port == "80" || t.port == "443" }

// formatAllowHint returns the flag and the configuration entry that would allow t.
func (t target) formatAllowHint() string {
	entry := t.String()
	if t.isWebPort() {
		entry = t.host
	}
	return fmt.Sprintf("to allow it, start offing run with --allow %s, or set allow = [%q] under [egress]", entry, entry)
}

func (p *Proxy) isAllowed(t target) bool {
	return slices.ContainsFunc(p.Allow, func(d Destination) bool {
		host, port := d.SplitHostPort()
		domain, isWildcard := strings.CutPrefix(host, "*")
		return (port == t.port || port == "" && t.isWebPort()) && (host == t.host || isWildcard && strings.HasSuffix(t.host, domain))
	})
}

// NewPublicRegistryError returns the *DeniedError for host, which belongs to a public registry.
func NewPublicRegistryError(host string) error {
	return NewDeniedError("%s is a public package registry, which cannot be allowed; package managers need no entry, because their requests are answered from the mirror", host)
}

// CheckHost returns a *DeniedError if host is denied regardless of the allow list.
func CheckHost(ecosystems *ecosystem.Set, host string) error {
	if ecosystems.IsPublicHost(strings.TrimPrefix(host, "*.")) {
		return NewPublicRegistryError(host)
	}
	if addr, err := netip.ParseAddr(host); err == nil && isMetadata(addr) {
		return NewDeniedError("%s is a link-local or cloud metadata address, which cannot be allowed", host)
	}
	return nil
}

// checkTarget checks t without resolving it. A denied name must never be resolved, because a DNS query can
// exfiltrate data.
func (p *Proxy) checkTarget(t target) error {
	if err := CheckHost(p.Ecosystems, t.host); err != nil {
		return err
	}
	if !p.isAllowed(t) {
		return NewDeniedError("%s is not on the egress list; %s", t, t.formatAllowHint())
	}
	return nil
}

// resolveAllowedAddrs resolves t, which must have passed checkTarget, and returns the addresses that may be dialed.
// The caller must not resolve t again.
func (p *Proxy) resolveAllowedAddrs(ctx context.Context, t target) ([]netip.Addr, error) {
	if t.addr.IsValid() {
		return []netip.Addr{t.addr}, nil
	}
	addrs, err := p.Resolve(ctx, t.host)
	if err != nil {
		return nil, err
	}
	var allowed []netip.Addr
	lastErr := fmt.Errorf("%s has no address", t.host)
	for _, addr := range addrs {
		addr = addr.Unmap()
		literal := target{host: addr.String(), port: t.port}
		switch {
		case isMetadata(addr):
			return nil, NewDeniedError("%s resolves to %s, a link-local or cloud metadata address, which cannot be allowed", t.host, addr)
		case isPrivate(addr) && !p.isAllowed(literal):
			lastErr = NewDeniedError("%s resolves to %s, a private address that is not on the egress list; %s", t.host, addr, literal.formatAllowHint())
		default:
			allowed = append(allowed, addr)
		}
	}
	if len(allowed) == 0 {
		return nil, lastErr
	}
	return allowed, nil
}

// extractIPv4 returns the IPv4 address embedded in an IPv4-mapped, IPv4-compatible, NAT64 or 6to4 address. It
// returns any other address without its zone.
func extractIPv4(addr netip.Addr) netip.Addr {
	addr = addr.Unmap().WithZone("")
	bytes := addr.As16()
	switch {
	case isInPrefixes(addr, "64:ff9b::/96", "::/96"):
		return netip.AddrFrom4([4]byte(bytes[12:]))
	case isInPrefixes(addr, "2002::/16"):
		return netip.AddrFrom4([4]byte(bytes[2:]))
	}
	return addr
}

// isMetadata reports whether addr is link-local, or is one of the metadata addresses of Alibaba Cloud, Azure and
// Google Cloud outside that range.
func isMetadata(addr netip.Addr) bool {
	addr = extractIPv4(addr)
	return upstream.IsLinkLocal(addr) || isInPrefixes(addr, "100.100.100.200/32", "168.63.129.16/32", "fd20:ce::254/128")
}

func isPrivate(addr netip.Addr) bool {
	addr = extractIPv4(addr)
	return !addr.IsGlobalUnicast() || addr.IsPrivate() ||
		isInPrefixes(addr, "0.0.0.0/8", "100.64.0.0/10", "192.0.0.0/24", "198.18.0.0/15", "240.0.0.0/4", "64:ff9b:1::/48", "fec0::/10")
}

func isInPrefixes(addr netip.Addr, prefixes ...string) bool {
	return slices.ContainsFunc(prefixes, func(prefix string) bool { return netip.MustParsePrefix(prefix).Contains(addr) })
}
