package pypi

import (
	"bytes"
	"encoding/json/jsontext"
	"encoding/json/v2"
	"errors"
	"io"
	"net/http"
	"net/url"
	"slices"
	"strings"

	"offing/registry"
	"offing/registry/upstream"
)

const (
	releaseFormatName = "release"
	// maxCoreMetadataSize limits the core metadata file or JSON API response that serveRelease reads.
	maxCoreMetadataSize = 4 << 20
)

// release is a response of the JSON API.
type release struct {
	Info struct {
		Name    string `json:"name"`
		Version string `json:"version"`
		releaseDescription
		RequiresPython string `json:"requires_python"`
		// Requirements is null if it is unknown. Poetry then reads the requirements from a file.
		Requirements *[]string `json:"requires_dist"`
		Yanked       bool      `json:"yanked"`
		YankedReason string    `json:"yanked_reason,omitempty"`
	} `json:"info"`
	Files []releaseFile `json:"urls"`
	// AllFiles maps each version to its files. Only the response for a whole project has it.
	AllFiles        jsontext.Value  `json:"releases,omitzero"`
	Vulnerabilities []vulnerability `json:"vulnerabilities"`
}

// releaseDescription has the fields of a release that do not affect an install.
type releaseDescription struct {
	Summary           string            `json:"summary"`
	Author            string            `json:"author"`
	AuthorEmail       string            `json:"author_email"`
	HomePage          string            `json:"home_page"`
	License           string            `json:"license"`
	LicenseExpression string            `json:"license_expression"`
	Classifiers       []string          `json:"classifiers"`
	ProjectURLs       map[string]string `json:"project_urls"`
}

// vulnerability is an advisory in the form that pip-audit reads.
type vulnerability struct {
	ID      string   `json:"id"`
	Aliases []string `json:"aliases"`
	Summary string   `json:"summary"`
	FixedIn []string `json:"fixed_in"`
}

// isJSONAPIPath reports whether path has the form [pypi/]PROJECT[/VERSION]/json.
func isJSONAPIPath(path string) bool {
	return strings.HasSuffix(strings.TrimSuffix(path, "/"), "/json") && !strings.HasPrefix(path, "simple/")
}

// serveRelease serves the JSON API. The response is built from the simple API page, so it has the same policy and needs
// no JSON API upstream. Tools derive the path either from the index URL or from the mount, so "pypi/" is optional.
func (h *handler) serveRelease(w http.ResponseWriter, r *registry.Request) error {
	subject := strings.TrimPrefix(strings.TrimSuffix(strings.TrimSuffix(r.Path, "/"), "/json"), "pypi/")
	requestedName, version, hasVersion := strings.Cut(subject, "/")
	if hasVersion && !isValidFilename(version) {
		return registry.NewNotFoundError("%.100q is not a version; request %spypi/<project>/json or %[2]spypi/<project>/<version>/json", version, r.BaseURL)
	}
	project, err := canonicalizeName(requestedName)
	if err != nil {
		return registry.NewInvalidInputError("%v", err)
	}
	format := registry.IndexFormat{Name: releaseFormatName, Argument: version, ContentType: "application/json"}
	body, err := h.repo.RenderIndex(r, project, h.selectLinkStyle(r, project, format))
	if err != nil {
		return err
	}
	var result release
	if err := json.Unmarshal(body, &result); err != nil {
		return err
	}
	if !h.readReleaseInfo(r, &result) {
		h.fetchReleaseDescription(r, &result)
	}
	advisories, err := h.repo.ListAdvisories(r, project, result.Info.Version)
	if err != nil {
		return err
	}
	for _, a := range advisories {
		if a.Notice == "" {
			result.Vulnerabilities = append(result.Vulnerabilities, vulnerability{a.ID, a.Aliases, a.Summary, strings.Fields(a.Fixed)})
		}
	}
	w.Header().Set("Content-Type", format.ContentType)
	w.Header().Set("Cache-Control", "private, no-cache")
	_ = json.MarshalWrite(w, result, jsontext.AllowInvalidUTF8(true)) // A write error means that the client disconnected.
	return nil
}

// readReleaseInfo sets the description and the requirements of result from a core metadata file. It reports whether it
// did.
func (h *handler) readReleaseInfo(r *registry.Request, result *release) bool {
	i := slices.IndexFunc(result.Files, func(f releaseFile) bool { return f.HasMetadata })
	if i < 0 {
		return false
	}
	metadata, err := h.readCoreMetadata(r, result.Info.Name, result.Files[i].Filename)
	if err == nil {
		result.Info.releaseDescription = parseDescription(metadata)
		result.Info.Requirements = new(readMetadataField(metadata, "Requires-Dist"))
	}
	return err == nil
}

func parseDescription(metadata []byte) releaseDescription {
	readText := func(name string) string { return strings.Join(readMetadataField(metadata, name), " ") }
	description := releaseDescription{
		Summary: readText("Summary"), Author: readText("Author"), AuthorEmail: readText("Author-email"), HomePage: readText("Home-page"),
		License: readText("License"), LicenseExpression: readText("License-Expression"),
		Classifiers: readMetadataField(metadata, "Classifier"), ProjectURLs: map[string]string{},
	}
	for _, value := range readMetadataField(metadata, "Project-URL") {
		if label, address, ok := strings.Cut(value, ","); ok {
			description.ProjectURLs[label] = strings.TrimSpace(address)
		}
	}
	return description
}

// fetchReleaseDescription sets the description of result from upstream's JSON API. On failure it remains empty. The
// requirements remain unknown, because that API's copy of them is not verified.
func (h *handler) fetchReleaseDescription(r *registry.Request, result *release) {
	server := h.routes.SelectRoute(Protocol, result.Info.Name).Server
	origin, ok := strings.CutSuffix(server.BuildURL(""), "/simple/")
	if !ok {
		return
	}
	ctx, cancel := h.repo.WithUpstreamTimeout(r.Context())
	defer cancel()
	resp, err := server.Get(upstream.WithRequestKind(ctx, "release"), origin+"/pypi/"+result.Info.Name+"/"+url.PathEscape(result.Info.Version)+"/json", http.Header{"Accept": {"application/json"}})
	if err != nil {
		return
	}
	defer resp.Body.Close()
	var upstreamRelease struct {
		Info releaseDescription `json:"info"`
	}
	if json.UnmarshalRead(io.LimitReader(resp.Body, maxCoreMetadataSize), &upstreamRelease, jsontext.AllowInvalidUTF8(true)) == nil {
		result.Info.releaseDescription = upstreamRelease.Info
	}
}

// readCoreMetadata returns the verified core metadata file of filename.
func (h *handler) readCoreMetadata(r *registry.Request, project, filename string) ([]byte, error) {
	request := *r
	request.Request = r.WithContext(r.Context())
	request.Method, request.Header = http.MethodGet, http.Header{"User-Agent": r.Header["User-Agent"], registry.PinsHeader: r.Header[registry.PinsHeader]}
	response := &responseBuffer{header: http.Header{}}
	err := h.repo.ServeFile(response, &request, project, filename+sidecarSuffix)
	if err == nil && response.isTruncated {
		err = errMetadataTooLarge
	}
	return response.body.Bytes(), err
}

var errMetadataTooLarge = errors.New("the core metadata file exceeds maxCoreMetadataSize")

// responseBuffer is an http.ResponseWriter that keeps a body of up to maxCoreMetadataSize bytes.
type responseBuffer struct {
	header      http.Header
	body        bytes.Buffer
	isTruncated bool
}

func (b *responseBuffer) Header() http.Header { return b.header }
func (*responseBuffer) WriteHeader(int)       {}

func (b *responseBuffer) Write(data []byte) (int, error) {
	if b.isTruncated = b.isTruncated || b.body.Len()+len(data) > maxCoreMetadataSize; !b.isTruncated {
		b.body.Write(data)
	}
	return len(data), nil
}

// readMetadataField returns each value of the header name in a core metadata file, with its white space normalised.
func readMetadataField(metadata []byte, name string) (values []string) {
	for value := range iterateHeaderValues(metadata, name) {
		values = append(values, strings.Join(strings.Fields(value), " "))
	}
	return values
}
