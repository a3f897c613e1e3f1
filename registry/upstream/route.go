package upstream

import (
	"slices"
	"strings"
	"sync/atomic"
	"time"

	"offing/registry"
	"offing/registry/policy"
)

// Route is one upstream of an ecosystem.
type Route struct {
	// Server is used to download files.
	Server *Server
	Source registry.MetadataSource
	// Names are the name patterns of a private upstream, and empty for the public one. A name that matches a pattern,
	// in any spelling, is never sent to the public upstream.
	Names []string
	// Qualifier is the prefix of the package names that select a further public upstream, such as "google/", or empty.
	// Descriptor.FoldName must remove it. AssignedNames are the patterns of the names that select it without the prefix.
	Qualifier     string
	AssignedNames []string
	// MinAge, unless it is nil, replaces the minimum age of every ring.
	MinAge *time.Duration
}

// IsPrivate reports whether the route serves an organisation's own packages.
func (r *Route) IsPrivate() bool { return len(r.Names) > 0 }

// Routes are the upstreams of one ecosystem: any private ones in order of precedence, then any further public ones,
// and the default public one.
type Routes []*Route

// GetPublic returns the default public route.
func (routes Routes) GetPublic() *Route { return routes[len(routes)-1] }

// SelectRoute returns the route that serves the package called name.
func (routes Routes) SelectRoute(descriptor *registry.Descriptor, name string) *Route {
	foldName := func(name string) string { return descriptor.FoldName(strings.ToLower(name)) }
	matches := func(pattern string) bool { return policy.MatchGlob(foldName(pattern), foldName(name)) }
	for _, route := range routes {
		if name != "" && slices.ContainsFunc(route.Names, matches) || route.Qualifier != "" && strings.HasPrefix(name, route.Qualifier) {
			return route
		}
	}
	for _, route := range routes {
		if slices.ContainsFunc(route.AssignedNames, matches) {
			return route
		}
	}
	return routes.GetPublic()
}

// RouteTable holds the current Routes of an ecosystem, whose private routes a reload can replace. It is safe for
// concurrent use.
type RouteTable struct{ current atomic.Pointer[Routes] }

// NewRouteTable returns a table that has routes.
func NewRouteTable(routes Routes) *RouteTable {
	t := &RouteTable{}
	t.current.Store(&routes)
	return t
}

// GetRoutes returns the current routes. The result keeps its address until they change, and must not be modified.
func (t *RouteTable) GetRoutes() *Routes { return t.current.Load() }

// GetPublic returns the default public route, which never changes.
func (t *RouteTable) GetPublic() *Route { return t.GetRoutes().GetPublic() }

// SelectRoute returns the current route that serves the package called name.
func (t *RouteTable) SelectRoute(descriptor *registry.Descriptor, name string) *Route {
	return t.GetRoutes().SelectRoute(descriptor, name)
}

// ReplacePrivate replaces the private routes with those of routes. It must not be called concurrently.
func (t *RouteTable) ReplacePrivate(routes Routes) {
	private := slices.DeleteFunc(slices.Clone(routes), func(r *Route) bool { return !r.IsPrivate() })
	t.current.Store(new(append(private, slices.DeleteFunc(slices.Clone(*t.GetRoutes()), (*Route).IsPrivate)...)))
}
