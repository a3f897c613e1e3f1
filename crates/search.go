package crates

import (
	"context"
	"encoding/json/v2"
	"net/http"
	"net/url"
	"strconv"
	"strings"
	"time"

	"offing/internal/ecosystem"
	"offing/internal/lib/ascii"
	"offing/internal/lib/jsonscan"
	"offing/registry"
	"offing/registry/upstream"
)

const (
	searchPath = "api/v1/crates"
	// The default and the maximum of per_page are those of cargo.
	defaultSearchResults, maxSearchResults = 10, 100
	// maxSearchDelay limits the wait for the API's rate limit, so that searches cannot starve publish time lookups.
	maxSearchDelay = 5 * time.Second
)

// newestFormat renders the newest allowed version, or nothing, for search results.
var newestFormat = registry.IndexFormat{Name: "newest", ContentType: plainTextType}

var errNoSearchAPI = registry.NewNotFoundError("the upstream registry has no search API; for one crate, run: cargo info NAME --registry %s", ecosystem.RegistryName)

// searchPage is a response of the search API. List is the type of the results.
type searchPage[List any] struct {
	Crates List `json:"crates"`
	Meta   struct {
		Total int `json:"total"`
	} `json:"meta"`
}

type searchResult struct {
	Name        string `json:"name"`
	Version     string `json:"max_version"`
	Description string `json:"description"`
}

// IsRelayedPath reports whether path is the search route, whose response comes from upstream without being cached.
func (handler) IsRelayedPath(path string) bool { return path == searchPath }

// serveSearch forwards the public upstream's search results, replacing each version with the newest allowed one.
func (h handler) serveSearch(w http.ResponseWriter, r *registry.Request) error {
	query := r.URL.Query()
	text, resultCount := query.Get("q"), defaultSearchResults
	if requested, err := strconv.Atoi(query.Get("per_page")); err == nil {
		resultCount = min(max(requested, 1), maxSearchResults)
	}
	for word := range strings.FieldsFuncSeq(text, func(r rune) bool { return !ascii.IsToken(string(r), "-_") }) {
		if h.routes.SelectRoute(Protocol, word).IsPrivate() {
			return registry.NewError(registry.ErrForbidden, "the search text names a private crate, so it is not sent to the public registry: use `cargo info %s --registry %s`", word, ecosystem.RegistryName)
		}
	}
	page, err := h.routes.GetPublic().Source.(*source).searchCrates(r.Context(), text, resultCount)
	if err != nil {
		return err
	}
	if page.Crates, err = ecosystem.FilterSearchResults(r, page.Crates, h.rewriteResult); err != nil {
		return err
	}
	w.Header().Set("Content-Type", "application/json")
	w.Header().Set("Cache-Control", "no-store")
	_ = json.MarshalWrite(w, page) // A write error means that the client disconnected.
	return nil
}

// rewriteResult returns result with the newest allowed version, or nil if result must be dropped.
func (h handler) rewriteResult(r *registry.Request, result searchResult) (*searchResult, error) {
	if h.routes.SelectRoute(Protocol, result.Name).IsPrivate() {
		return nil, nil // An install would use the private crate of this name instead of this public one.
	}
	version, err := h.repo.RenderIndex(r, result.Name, newestFormat)
	if result.Version = string(version); result.Version == "" {
		return nil, err
	}
	return &result, err
}

// searchCrates returns up to resultCount results from the API that upstream's config.json names.
func (s *source) searchCrates(ctx context.Context, text string, resultCount int) (result searchPage[[]searchResult], err error) {
	config, err := s.getIndexConfig(ctx)
	if err != nil {
		return result, upstream.WrapError(err)
	}
	if config.API == "" {
		return result, errNoSearchAPI
	}
	waitCtx, cancel := context.WithTimeout(ctx, maxSearchDelay)
	defer cancel()
	if s.apiLimiter.Wait(waitCtx) != nil {
		return result, registry.NewUnavailableError(maxSearchDelay, "the upstream API allows one request per %s, and others are waiting; search again later", apiRequestInterval)
	}
	page := searchPage[jsonscan.ElementVisitor[searchResult]]{Crates: func(crate *searchResult) error {
		if len(result.Crates) < resultCount {
			result.Crates = append(result.Crates, *crate)
		}
		return nil
	}}
	query := url.Values{"q": {text}, "per_page": {strconv.Itoa(resultCount)}}
	if err := s.getJSON(upstream.WithRequestKind(ctx, "search"), strings.TrimSuffix(config.API, "/")+"/"+searchPath+"?"+query.Encode(), &page); upstream.IsNotFound(err) {
		return result, errNoSearchAPI
	} else if err != nil {
		return result, upstream.WrapError(err)
	}
	result.Meta = page.Meta
	return result, nil
}
