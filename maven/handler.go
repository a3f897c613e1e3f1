package maven

import (
	"encoding/json/v2"
	"net/http"
	"slices"
	"strings"

	"offing/internal/lib/response"
	"offing/registry"
	"offing/registry/upstream"
	"offing/storage/digest"
)

const (
	plainTextType = "text/plain; charset=utf-8"
	problemType   = "application/problem+json"
)

var metadataFormat = registry.IndexFormat{Name: "metadata", ContentType: "application/xml"}

type handler struct {
	repo   registry.Repository
	routes *upstream.RouteTable
	// locations select the public routes.
	locations []location
}

// location is a prefix that selects a route: a repository's name, or its URL without the scheme. It ends in a slash.
type location struct {
	prefix string
	route  *upstream.Route
}

// ServeRequest implements registry.Handler.
func (h *handler) ServeRequest(w http.ResponseWriter, r *registry.Request) error {
	if r.Method != http.MethodGet && r.Method != http.MethodHead {
		return registry.NewHTTPError(http.StatusMethodNotAllowed, "this mirror is read-only; deploy to the upstream repository")
	}
	route, path, err := h.findRoute(r)
	if err != nil {
		return err
	}
	res, isValid := parsePath(path)
	if isValid && (isSnapshot(res.version) || res.file == "" && isSnapshot(res.directory)) {
		return newSnapshotError(res)
	}
	name, isValidName := h.resolveName(res)
	if !isValid || !isValidName {
		return registry.NewNotFoundError("this is a Maven repository without directory listings; files are at GROUP/ARTIFACT/VERSION/ARTIFACT-VERSION.EXTENSION")
	}
	if name, err = h.qualifyName(name, route); err != nil {
		return err
	}
	switch {
	case res.checksumAlgorithm != "":
		return h.serveChecksum(w, r, name, res)
	case res.file == "":
		return h.repo.ServeIndex(w, r, name, metadataFormat)
	default:
		return h.repo.ServeFile(w, r, name, res.file)
	}
}

// findRoute returns the route of the repository that r addresses, and the path below that repository's root. A request
// selects a repository by a path that starts with "@", or by the host from which it was redirected.
func (h *handler) findRoute(r *registry.Request) (*upstream.Route, string, error) {
	target, isSelected := strings.CutPrefix(r.Path, "@")
	if r.MirrorBaseURL != "" {
		target, isSelected = formatLocationPrefix(r.BaseURL)+r.Path, true
	}
	if !isSelected {
		return h.routes.GetPublic(), r.Path, nil
	}
	var longest location
	for _, l := range h.listLocations() {
		if strings.HasPrefix(target, l.prefix) && len(l.prefix) > len(longest.prefix) {
			longest = l
		}
	}
	if longest.route != nil {
		return longest.route, target[len(longest.prefix):], nil
	}
	// Serving the default repository instead would send the names of a private repository to a public one.
	return nil, "", registry.NewError(registry.ErrForbidden, "Offing has no repository for %.300s. Ask the mirror's operator to add it as "+
		"[maven.repositories.NAME] or [[maven.private]], or remove it from the build.", target)
}

// listLocations returns h.locations, followed by those of the current private routes.
func (h *handler) listLocations() []location {
	locations := slices.Clip(h.locations)
	for _, route := range *h.routes.GetRoutes() {
		if route.IsPrivate() {
			locations = append(locations, location{formatLocationPrefix(route.Server.BuildURL("")), route})
		}
	}
	return locations
}

// newSnapshotError reports the files that clients use to locate a version as absent, so that they try their other
// repositories, such as a local one. Maven then requests the archive, and prints the reason.
func newSnapshotError(res resource) error {
	kind := registry.ErrForbidden
	if res.file == "" || isGraphFile(res.file) {
		kind = registry.ErrNotFound
	}
	return registry.NewError(kind, "Offing serves no snapshots, because their content changes; depend on a released version, or build the snapshot locally")
}

// resolveName returns the package name for res, without a repository. The metadata of a group has the path of an
// artifact's metadata, and is treated as such unless the group has one segment or only the group is private.
func (h *handler) resolveName(res resource) (name string, isValid bool) {
	name, isValid = formatName(res.directory)
	if res.file != "" || isValid && (!(*h.routes.GetRoutes())[0].IsPrivate() || h.routes.SelectRoute(Protocol, name).IsPrivate()) {
		return name, isValid
	}
	groupName, isValidGroup := formatName(res.directory + "/" + metadataName)
	if isValidGroup && (!isValid || h.routes.SelectRoute(Protocol, groupName).IsPrivate()) {
		return groupName, true
	}
	return name, isValid
}

// qualifyName returns the package name under which route serves name.
func (h *handler) qualifyName(name string, route *upstream.Route) (string, error) {
	if route == h.routes.GetPublic() {
		return name, nil
	}
	switch defaultRoute := h.routes.SelectRoute(Protocol, name); {
	case defaultRoute == route || defaultRoute.IsPrivate():
		return name, nil
	case route.IsPrivate():
		return "", registry.NewNotFoundError("%s matches no names of this repository in [[maven.private]]", name)
	default:
		return route.Qualifier + name, nil
	}
}

// serveChecksum writes the checksum of the bytes that the mirror serves for res, which differ from upstream's for metadata.
func (h *handler) serveChecksum(w http.ResponseWriter, r *registry.Request, name string, res resource) (err error) {
	var checksum digest.Digest
	if res.file != "" {
		checksum, err = h.repo.GetFileChecksum(r, name, res.file, res.checksumAlgorithm)
	} else {
		var body []byte
		body, err = h.repo.RenderIndex(r, name, metadataFormat)
		digester := digest.NewDigester(res.checksumAlgorithm)
		_, _ = digester.Write(body) // A hash's Write never fails.
		checksum = digester.GetDigest()
	}
	if err == nil {
		w.Header().Set("Content-Type", plainTextType)
		w.Header()["Cache-Control"] = response.CacheControl
		w.Write([]byte(checksum.GetHex()))
	}
	return err
}

// FormatError implements registry.Handler. Maven prints only a problem document, and Gradle only the reason phrase.
func (*handler) FormatError(p *registry.HTTPError, r *registry.Request, header http.Header) []byte {
	if p.Status == http.StatusMethodNotAllowed {
		header.Set("Allow", "GET, HEAD")
	}
	if !strings.Contains(strings.Join(r.Header["Accept"], ","), problemType) {
		header.Set("Content-Type", plainTextType)
		return []byte(p.FormatText() + "\n")
	}
	header.Set("Content-Type", problemType)
	problem := struct {
		Status int    `json:"status"`
		Title  string `json:"title"`
		Detail string `json:"detail"`
	}{p.Status, http.StatusText(p.Status), strings.ReplaceAll(p.FormatText(), "\n", " ")}
	body, _ := json.Marshal(problem) // FormatText returns valid UTF-8.
	return body
}
