package npm

import (
	"encoding/json/jsontext"
	"encoding/json/v2"
	"errors"
	"net/http"
	"net/url"
	"strings"

	"offing/internal/ecosystem"
	"offing/internal/lib/ascii"
	"offing/internal/lib/jsonscan"
	"offing/registry"
	"offing/registry/upstream"
)

// maxSearchResults limits a search, because each result requires a packument.
const maxSearchResults = 250

type searchPage struct {
	Objects searchResults  `json:"objects"`
	Total   jsontext.Value `json:"total,omitzero"`
	Time    jsontext.Value `json:"time,omitzero"`
}

// searchResults are the first maxSearchResults results of a search.
type searchResults []rawObject

// UnmarshalJSONFrom implements json.UnmarshalerFrom. It leaves r nil unless the value is an array.
func (r *searchResults) UnmarshalJSONFrom(decoder *jsontext.Decoder) error {
	if decoder.PeekKind() != '[' {
		return decoder.SkipValue()
	}
	*r = searchResults{}
	return jsonscan.ElementVisitor[rawObject](func(result *rawObject) error {
		if len(*r) < maxSearchResults {
			*r = append(*r, *result)
		}
		return nil
	}).UnmarshalJSONFrom(decoder)
}

// serveSearch forwards the public upstream's search results, replacing each version with the allowed latest version.
func (h handler) serveSearch(w http.ResponseWriter, r *registry.Request) error {
	clientQuery, query := r.URL.Query(), url.Values{}
	for _, key := range []string{"text", "size", "from", "quality", "popularity", "maintenance"} {
		if clientQuery.Has(key) {
			query.Set(key, clientQuery.Get(key))
		}
	}
	if strings.TrimSpace(query.Get("text")) == "" {
		return registry.NewInvalidInputError("the text query parameter is required")
	}
	if h.mentionsPrivatePackage(query.Get("text")) {
		return registry.NewError(registry.ErrForbidden, "the search text names a private package, so it is not sent to the public registry: use `npm view NAME`")
	}
	var page searchPage
	if err := getJSON(upstream.WithRequestKind(r.Context(), "search"), h.routes.GetPublic().Server, searchPath+"?"+query.Encode(), &page); err != nil {
		return err
	}
	if page.Objects == nil {
		return upstream.WrapError(errors.New(`the search response has no "objects"`))
	}
	var err error
	if page.Objects, err = ecosystem.FilterSearchResults(r, page.Objects, h.rewriteResult); err != nil {
		return err
	}
	return writeJSON(w, page)
}

// mentionsPrivatePackage reports whether any word of the search text is a private package name or scope.
func (h handler) mentionsPrivatePackage(text string) bool {
	text = strings.ReplaceAll(text+" "+strings.ToLower(text), "scope:", " @")
	for word := range strings.FieldsFuncSeq(text, func(r rune) bool { return !ascii.IsToken(string(r), "@/-._~") }) {
		word = strings.Replace(word, "@@", "@", 1)
		name, _ := splitSpec(word)
		name, _ = splitName(name)
		if strings.HasPrefix(name, "@") && !strings.Contains(name, "/") {
			name += "/x"
		}
		if h.routes.SelectRoute(Protocol, name).IsPrivate() {
			return true
		}
	}
	return false
}

// rewriteResult returns result with the allowed latest version and its date, or nil if result must be dropped.
func (h handler) rewriteResult(r *registry.Request, result rawObject) (*rawObject, error) {
	packageFields := rawObject{}
	jsonscan.VisitMembers(result["package"], func(name string, value jsontext.Value) { packageFields[name] = value })
	name := string(jsonscan.Unquote(packageFields["name"]))
	if h.routes.SelectRoute(Protocol, name).IsPrivate() {
		return nil, nil // An install would use the private package of this name instead of this public one.
	}
	rendered, err := h.repo.RenderIndex(r, name, latestFormat)
	if err != nil {
		return nil, err
	}
	delete(packageFields, "date")
	jsonscan.VisitMembers(rendered, func(name string, value jsontext.Value) { packageFields[name] = value })
	if result["package"], err = json.Marshal(packageFields, json.Deterministic(true), jsontext.AllowInvalidUTF8(true)); err != nil {
		return nil, err
	}
	return &result, nil
}
