package session

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"net"
	"net/http"
	"net/url"
	"slices"
	"strconv"
	"sync"

	"offing/internal/agent/egress"
	"offing/internal/agent/review"
	"offing/internal/config"
)

// mirrorPort is the mirror's default port, so that a lockfile created in the sandbox also works on the host. The
// proxy and the routes use the following ports.
const mirrorPort = 7447

// Indexes into the result of listPorts.
const mirrorIndex, proxyIndex, firstRouteIndex = 0, 1, 2

// Port is a TCP port number.
type Port uint16

// UnmarshalText implements encoding.TextUnmarshaler.
func (p *Port) UnmarshalText(text []byte) error {
	number, err := strconv.ParseUint(string(text), 10, 16)
	if *p = Port(number); err != nil || number == 0 {
		return errors.New("expected a port from 1 to 65535, which is the same in the sandbox and on the host")
	}
	return nil
}

// portPlan assigns the sandbox's loopback ports, in the order mirror, proxy, routes, alias ports, forwarded ports.
type portPlan struct {
	routes []*egress.Route
	// forwardedPorts are the loopback ports of the host that egress.allow lists.
	forwardedPorts []int
	// aliasPorts has the port of a mirror on the host's loopback, if it is not one of the above. The gateway serves it,
	// because a project's configuration or lockfile may contain that address.
	aliasPorts []int
	// publishedPorts are served by the command.
	publishedPorts []int
}

func planPorts(opts *Options) (p portPlan, err error) {
	for _, destination := range opts.Config.Egress.Allow {
		host, port := destination.SplitHostPort()
		number, _ := strconv.Atoi(port)
		if (host == "127.0.0.1" || host == "localhost") && number != 0 && !slices.Contains(p.forwardedPorts, number) {
			p.forwardedPorts = append(p.forwardedPorts, number)
		}
	}
	if opts.Mirror != nil {
		if u, err := url.Parse(opts.Mirror.Server); err == nil && u.Scheme == "http" && config.IsLoopbackHost(u.Hostname()) {
			if number, _ := strconv.Atoi(getPort(u)); number != mirrorPort && !slices.Contains(p.forwardedPorts, number) {
				p.aliasPorts = []int{number}
			}
		}
	}
	if p.routes, err = buildRoutes(opts); err != nil {
		return p, err
	}
	for _, port := range slices.Compact(slices.Sorted(slices.Values(opts.Config.Run.Publish))) {
		// Any local user could use the run's token and API keys through such a port.
		if p.publishedPorts = append(p.publishedPorts, int(port)); slices.Contains(p.listPorts(), int(port)) {
			return p, fmt.Errorf("port %d cannot be published, because the sandbox uses it for the mirror, the proxy, a route or an allowed host; use another port", port)
		}
	}
	return p, nil
}

// buildRoutes returns the configured routes, those of listModelRoutes, and the route to the review model.
func buildRoutes(opts *Options) ([]*egress.Route, error) {
	routeConfigs := map[string]egress.RouteConfig{}
	for _, name := range listModelRoutes(opts) {
		routeConfigs[name] = egress.RouteConfig{}
	}
	maps.Copy(routeConfigs, opts.Config.Egress.Routes)
	var routes []*egress.Route
	for _, name := range slices.Sorted(maps.Keys(routeConfigs)) {
		route, err := newRoute(name, routeConfigs[name])
		if err != nil {
			return nil, err
		}
		routes = append(routes, route)
	}
	reviewer := review.NewReviewer(opts.HookConfig.Review)
	if reviewer == nil {
		return routes, nil
	}
	// This is the only route without URLEnv and KeyEnv. Its URL is written to the hook's configuration instead.
	endpoint, err := reviewer.ResolveEndpoint()
	return append(routes, &egress.Route{Name: "reviewer", Key: endpoint.Key, StripPrefix: "/v1",
		Upstream: config.URL(endpoint.Base), Header: egress.HeaderName(endpoint.Header), Allow: []egress.Endpoint{egress.Endpoint("POST /v1" + endpoint.Path)}}), err
}

func (p portPlan) listPorts() (ports []int) {
	for port := mirrorPort; len(ports) < firstRouteIndex+len(p.routes); port++ {
		if !slices.Contains(p.forwardedPorts, port) && !slices.Contains(p.aliasPorts, port) {
			ports = append(ports, port)
		}
	}
	return slices.Concat(ports, p.aliasPorts, p.forwardedPorts)
}

// startServers serves listeners, which correspond to listPorts, until stop is called, which may happen more than once.
func (p portPlan) startServers(opts *Options, listeners []net.Listener, redirects *redirector, events *recorder) (stop func()) {
	ctx, cancel := context.WithCancel(context.Background())
	proxy := egress.NewProxy(opts.Config.Egress.Allow, opts.Ecosystems, events.addEvent)
	proxy.Redirector, proxy.Authority = redirects, redirects.authority
	handlers := []http.Handler{mirrorIndex: redirects.gateway, proxyIndex: proxy}
	for _, route := range p.routes {
		route.Transport, route.Record = opts.Transport, events.addEvent
		if route.URLEnv != "" { // The hook's entry has the reviewer's result.
			route.Record, route.Intercept = events.addRouteEvent, events.transcript.RecordExchange
		}
		handlers = append(handlers, route)
	}
	for range p.aliasPorts {
		handlers = append(handlers, redirects.newMirrorHandler(redirects.gateway.mirror.baseURL))
	}
	var servers sync.WaitGroup
	for i, listener := range listeners {
		if i < len(handlers) {
			servers.Go(func() { egress.Serve(ctx, listener, handlers[i]) })
		} else {
			go proxy.ForwardPort(ctx, listener, "127.0.0.1:"+strconv.Itoa(p.forwardedPorts[i-len(handlers)]))
		}
	}
	return func() {
		cancel()
		servers.Wait()
	}
}
