package httpapi

import (
	"bytes"
	"context"
	"crypto/tls"
	"encoding/base64"
	"errors"
	"net"
	"net/http"
	"net/netip"
	"slices"
	"strings"

	"offing/internal/api"
	"offing/internal/lib/sanitize"
	"offing/internal/server/identity"
	"offing/internal/server/rules"
	"offing/registry"
	"offing/registry/policy"
)

// errUnauthenticated reveals neither whether the route exists nor why the token was rejected.
var errUnauthenticated = &registry.HTTPError{Status: http.StatusUnauthorized, Summary: http.StatusText(http.StatusUnauthorized)}

// secretBufferSize is the size up to which a credential is parsed without a heap allocation.
const secretBufferSize = 2048

// SessionCookie holds the token of a person who has signed in to the dashboard. Only the dashboard's pages accept it.
const SessionCookie = "offing_session"

// maxReloadWaiters limits the requests with an unknown token that wait for the change log to be reloaded.
const maxReloadWaiters = 1024

// Access is the part of the configuration that a reload replaces atomically. It is immutable.
type Access struct {
	rules.Scope
	OIDC *identity.Policy
	// AnonymousCaller is the identity of a request without a token, which is accepted only if AllowAnonymous is true.
	AnonymousCaller registry.Caller
	AllowAnonymous  bool

	TrustedProxies []netip.Prefix
	// UserHeader is the canonical name of the header in which a trusted proxy sends the user name. Such a user has
	// read-only access in ViewerRing.
	UserHeader string
	ViewerRing *policy.Ring

	Certificate *tls.Certificate // nil for plain HTTP
}

// authenticateCaller fills in caller. On failure, caller is anonymous and has no rights. A user name from a trusted
// proxy is accepted only if allowProxyUser is true, and SessionCookie only if allowCookie is true.
func (s *Server) authenticateCaller(r *http.Request, caller *registry.Caller, allowProxyUser, allowCookie bool) error {
	access := s.opts.GetAccess()
	var buffer [secretBufferSize]byte
	secret, isBasic := parseCredential(r.Header, buffer[:0])
	if allowCookie && len(secret) == 0 {
		if cookie, err := r.Cookie(SessionCookie); err == nil {
			secret, isBasic = append(buffer[:0], cookie.Value...), true
		}
	}
	isValid, err := s.authenticateToken(r.Context(), secret, access, caller)
	address, isProxied := access.getClientAddress(r)

	switch user := r.Header[access.UserHeader]; {
	case isValid && isBasic:
		// Browsers sign in with Basic authentication, and must not grant anything.
		caller.Rights, caller.WithheldRights = caller.Rights&^policy.Granting, caller.WithheldRights|caller.Rights&policy.Granting
	case isValid:
	case err != nil || bytes.HasPrefix(secret, []byte(rules.SecretPrefix)):
		*caller = registry.Caller{Name: registry.Anonymous, Ring: access.AnonymousCaller.Ring}
		if err == nil || errors.Is(err, identity.ErrRejected) {
			err = errUnauthenticated
		}
	case allowProxyUser && isProxied && len(user) == 1 && user[0] != "":
		name := "sso:" + strings.ReplaceAll(sanitizeHeaderValue(user[0]), "/", "_")
		*caller = registry.Caller{Name: name, Ring: access.ViewerRing, Rights: access.ViewerRing.Can & (policy.Install | policy.Audit), WithheldRights: access.ViewerRing.Can & policy.Granting}
	default:
		// A credential that is not an Offing token, such as brew's placeholder, is treated as absent.
		if *caller = access.AnonymousCaller; !access.AllowAnonymous {
			err = errUnauthenticated
		}
	}
	caller.RemoteAddress, caller.UserAgent = address, r.UserAgent()
	if session := r.Header[api.SessionHeader]; session != nil {
		caller.Session = sanitizeHeaderValue(session[0])
	}
	if !isValid && len(secret) > 0 && errors.Is(err, errUnauthenticated) {
		if token := s.opts.ChangeLog.IdentifyToken(secret); token != nil {
			s.opts.Services.AuditLog.RecordRejectedToken(caller, token.ToAPI(), s.opts.ChangeLog.HasExpired(token))
		}
	}
	return err
}

func (s *Server) authenticateToken(ctx context.Context, secret []byte, access *Access, caller *registry.Caller) (bool, error) {
	if len(secret) == 0 {
		return false, nil
	}
	if bytes.HasPrefix(secret, []byte(api.OIDCTokenPrefix)) {
		if isValid, err := s.opts.Services.Identity.AuthenticateToken(ctx, secret, caller); isValid || err != nil {
			return isValid, err
		}
	}
	isValid, err := s.opts.ChangeLog.AuthenticateToken(secret, &access.Scope, caller)
	if isValid || err != nil || !bytes.HasPrefix(secret, []byte(rules.SecretPrefix)) {
		return isValid, err
	}
	// Another replica may have created the token since the last reload.
	defer s.reloadWaiterCount.Add(-1)
	if s.reloadWaiterCount.Add(1) > maxReloadWaiters {
		return false, errBusy
	}
	s.opts.ChangeLog.LoadRecentState(ctx)
	return s.opts.ChangeLog.AuthenticateToken(secret, &access.Scope, caller)
}

// parseCredential appends the token in the Authorization header to buffer. It accepts a bearer token, the Basic
// password, the Basic user name if the password is empty, and a value without a scheme, which cargo sends.
func parseCredential(header http.Header, buffer []byte) (secret []byte, isBasic bool) {
	values := header["Authorization"]
	if values == nil {
		return nil, false
	}
	scheme, credential, hasScheme := strings.Cut(values[0], " ")
	credential = strings.TrimSpace(credential)
	switch {
	case hasScheme && strings.EqualFold(scheme, "Bearer"):
		return append(buffer, credential...), false
	case hasScheme && strings.EqualFold(scheme, "Basic"):
		decoded, _ := base64.StdEncoding.AppendDecode(buffer, []byte(credential))
		user, password, _ := bytes.Cut(decoded, []byte(":"))
		if len(password) == 0 {
			return user, true
		}
		return password, true
	default:
		return append(buffer, values[0]...), false
	}
}

// getClientAddress returns the client's IP address, and whether a trusted proxy forwarded the request.
func (a *Access) getClientAddress(r *http.Request) (address string, isProxied bool) {
	address, _, _ = net.SplitHostPort(r.RemoteAddr)
	if len(a.TrustedProxies) == 0 || !a.isTrustedProxy(address) {
		return address, false
	}
	// Each proxy appends the address of its peer, so only the entries that trusted proxies appended are reliable.
	for hops := strings.Join(r.Header["X-Forwarded-For"], ","); hops != "" && a.isTrustedProxy(address); {
		start := strings.LastIndexByte(hops, ',') + 1
		hop := strings.TrimSpace(hops[start:])
		if _, err := netip.ParseAddr(hop); err != nil {
			break
		}
		address, hops = hop, hops[:max(start-1, 0)]
	}
	return address, true
}

func (a *Access) isTrustedProxy(address string) bool {
	addr, err := netip.ParseAddr(address)
	return err == nil && slices.ContainsFunc(a.TrustedProxies, func(p netip.Prefix) bool { return p.Contains(addr.Unmap()) })
}

// sanitizeHeaderValue truncates a client-supplied value and replaces its unprintable characters.
func sanitizeHeaderValue(text string) string {
	const maxLength = 128
	return sanitize.ReplaceUnprintable(text[:min(len(text), maxLength)])
}

// isFromBrowser reports whether r has a header that only browsers send and that a page's script cannot remove.
func isFromBrowser(r *http.Request) bool {
	return r.Header["Origin"] != nil || r.Header["Sec-Fetch-Site"] != nil
}
