package upstream

import (
	"context"
	"fmt"
	"net/http"
	"net/url"
	"strings"
	"sync/atomic"
)

// discovery resolves the root URL of a Server on its first request.
type discovery struct {
	findRoot func(context.Context) (root string, err error)
	parent   *Server
	resolved atomic.Pointer[Server]
}

// NewDiscoveredServer returns an upstream whose root URL is named in s's metadata, from which find reads it. The
// result's BuildURL returns placeholder URLs that only its own Get and Do resolve.
func (s *Server) NewDiscoveredServer(find func(context.Context) (root string, err error), authorization string) *Server {
	placeholder := &url.URL{Scheme: "https", Host: "discovered.invalid", Path: "/"}
	return &Server{client: s.client, root: placeholder, authorization: authorization, discovery: &discovery{findRoot: find, parent: s}}
}

func (d *discovery) sendRequest(placeholder *Server, req *http.Request) (*http.Response, error) {
	server := d.resolved.Load()
	if server == nil {
		root, err := d.findRoot(req.Context())
		if err != nil {
			return nil, err
		}
		if server, err = placeholder.client.NewServer(root, placeholder.authorization); err != nil {
			return nil, err
		}
		if server.root.Scheme != "https" && getOrigin(server.root) != getOrigin(d.parent.root) {
			return nil, fmt.Errorf("%w: %s is not https", ErrForbiddenURL, getOrigin(server.root))
		}
		d.resolved.Store(server)
	}
	address, err := url.Parse(strings.Replace(req.URL.String(), placeholder.BuildURL(""), server.BuildURL(""), 1))
	if err != nil {
		return nil, err
	}
	req = req.Clone(req.Context())
	req.URL, req.Host = address, ""
	return server.Do(req)
}
