package session

import (
	"context"
	"crypto/rand"
	"errors"
	"net"
	"net/http"
	"net/url"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"offing/internal/agent/egress"
	"offing/internal/ecosystem"
)

// Proxy is the loopback proxy of a session without a sandbox. It answers requests for the public registries from the
// mirror, and forwards all others.
type Proxy struct {
	// Env is the complete environment of a command that uses the proxy.
	Env []string

	events    *recorder
	redirects *redirector
	cleanups  []func()
}

// StartProxy starts a session whose ID begins with kind. Of opts it uses Mirror, Transport, Ecosystems and
// Config.Egress.Redirect. If redirectsMirror is true, requests for the mirror itself also pass through opts.Transport.
// ctx applies only until it returns.
func StartProxy(ctx context.Context, opts Options, kind string, redirectsMirror bool) (_ *Proxy, err error) {
	sessionID := kind + "-" + strings.ToLower(rand.Text()[:10])
	mirror, err := connectMirror(ctx, &opts, sessionID)
	if err != nil {
		return nil, err
	}
	ctx = context.WithoutCancel(ctx)
	p := &Proxy{events: newRecorder(mirror)}
	p.cleanups = append(p.cleanups, func() { _ = mirror.close(ctx) }) // Only an embedded mirror can fail to close.
	defer func() {
		if err != nil {
			p.Close()
		}
	}()
	if p.redirects, err = newRedirector(&opts, &gateway{mirror: mirror, ecosystems: opts.Ecosystems, recorder: p.events}); err != nil {
		return nil, err
	}
	trustDir, err := os.MkdirTemp("", "offing-exec-")
	if err != nil {
		return nil, err
	}
	p.cleanups = append(p.cleanups, func() { os.RemoveAll(trustDir) })
	store, err := writeTrustStore(p.redirects, trustDir)
	if err != nil {
		return nil, err
	}
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		return nil, err
	}
	serveCtx, stop := context.WithCancel(ctx)
	p.cleanups = append(p.cleanups, stop, func() { listener.Close() })
	// Other local users can connect to the port, and must not be able to use the mirror's token.
	handler := egress.NewPassthroughProxy(p.events.addEvent)
	handler.Redirector, handler.Authority, handler.Password = p.redirects, p.redirects.authority, rand.Text()
	proxyURL := (&url.URL{Scheme: "http", User: url.UserPassword("offing", handler.Password), Host: listener.Addr().String()}).String()
	javaEnv, err := writeJavaOptions(opts.Ecosystems, store, trustDir, listener.Addr().String(), handler.Password)
	if err != nil {
		return nil, err
	}
	p.Env = slices.Concat(listRedirectDefaults(opts.Ecosystems), os.Environ(), store.Env, javaEnv,
		buildProxyEnv(opts.Ecosystems, proxyURL), buildProxyOverrides(opts.Ecosystems, proxyURL), []string{"OFFING_SESSION=" + sessionID})
	if redirectsMirror {
		handler.Redirector, p.Env = mirrorRedirector{p.redirects}, append(p.Env, "NO_PROXY=", "no_proxy=")
	}
	go egress.Serve(serveCtx, listener, handler)
	return p, nil
}

// Close stops the proxy and ends the session.
func (p *Proxy) Close() {
	for _, cleanup := range slices.Backward(p.cleanups) {
		cleanup()
	}
}

// mirrorRedirector also answers requests for the mirror's own URLs, although the proxy could forward them.
type mirrorRedirector struct{ *redirector }

// FindHandler implements egress.Redirector.
func (r mirrorRedirector) FindHandler(host, port string, _ bool) http.Handler {
	return r.redirector.FindHandler(host, port, false)
}

// writeTrustStore writes the trust files of redirects to dir.
func writeTrustStore(redirects *redirector, dir string) (*egress.TrustStore, error) {
	user, _ := ecosystem.GetCurrentUser() // The variables apply even without a home directory.
	store, err := redirects.authority.BuildTrustStore(redirects.hosts.Ecosystems, dir+string(filepath.Separator), user, ecosystem.Project{Dir: redirects.projectDir})
	if err != nil {
		return nil, err
	}
	for path, content := range store.Files {
		err = errors.Join(err, os.WriteFile(path, content, 0o644))
	}
	// The files contain no secret, and the command may switch to another user.
	return store, errors.Join(err, os.Chmod(dir, 0o755))
}
