package session

import (
	"bytes"
	"encoding/json/jsontext"
	"encoding/json/v2"
	"io"
	"net/http"
	"slices"
	"strings"

	"offing/internal/agent/egress"
	"offing/internal/api"
	"offing/registry"
	"offing/registry/policy"
)

// maxAPIBodySize equals the mirror's default request body limit.
const maxAPIBodySize = 16 << 20

// forwardAPIRequest forwards a request for route, a path relative to api.Root, and restricts it to the session.
// Routes that are not listed here are denied, so a new API route is denied by default.
func (g *gateway) forwardAPIRequest(r *http.Request, route string) (*http.Response, error) {
	session := g.mirror.client.Session
	if id, ok := strings.CutPrefix(route, api.RequestsPath+"/"); ok && r.Method == http.MethodGet && !strings.Contains(id, "/") {
		return filterResponseBody(g, r, func(request *jsontext.Value) error {
			if g.isOtherUsersRequest(*request) {
				return egress.NewDeniedError("the request belongs to another user")
			}
			return nil
		})
	}
	switch r.Method + " " + route {
	case "GET " + api.ExplainPath, "GET " + api.NewestPath, "POST " + api.CheckPath, "POST " + api.LocatePath,
		"GET " + api.VersionsPath, "POST " + api.DependenciesPath, "POST " + api.RequestsPath, "POST " + api.SubmitCallPath:
		return g.forwardRequest(r)
	case "GET " + api.WhoamiPath:
		return filterResponseBody(g, r, func(identity *api.Identity) error {
			identity.Rights &= policy.Install | policy.Request
			identity.CanCreateChild = false
			return nil
		})
	case "GET " + api.RequestsPath:
		return filterResponseBody(g, r, func(requests *[]jsontext.Value) error {
			*requests = slices.DeleteFunc(*requests, g.isOtherUsersRequest)
			return nil
		})
	case "GET " + api.WhyPath:
		return filterResponseBody(g, r, func(list *api.EventList) error {
			list.Events = slices.DeleteFunc(list.Events, func(e api.Event) bool { return e.Session != session })
			return nil
		})
	case "POST " + api.LogPath:
		return rewriteRequestBody(g, r, func(filter *api.EventFilter) { filter.Session = session })
	case "POST " + api.FollowPath:
		return rewriteRequestBody(g, r, func(in *api.FollowInput) { in.Session = session })
	case "POST " + api.EventsPath:
		return rewriteRequestBody(g, r, func(list *api.EventList) {
			// Only the host side may report these kinds of event.
			list.Events = slices.DeleteFunc(list.Events, func(e api.Event) bool {
				return !e.Kind.IsClientReported() || e.Kind == api.EventEgress || e.Kind == api.EventRun || e.Kind == api.EventDoctor
			})
			for i := range list.Events {
				list.Events[i].Session = session
				g.recorder.observeEvent(list.Events[i])
			}
		})
	}
	return nil, errHostOnly
}

// isOtherUsersRequest reports whether request, an approval request in JSON, has another author or sender, or cannot
// be decoded.
func (g *gateway) isOtherUsersRequest(request jsontext.Value) bool {
	var decoded struct {
		Author  string `json:"author"`
		Session string `json:"session"`
	}
	if json.Unmarshal(request, &decoded) != nil {
		return true
	}
	_, sender := api.ParseRunLabel(decoded.Author)
	isOtherSender := sender != g.sender && decoded.Session != g.mirror.client.Session // A run without a token has no label.
	return isOtherSender || registry.GetRootTokenName(decoded.Author) != registry.GetRootTokenName(g.mirror.identity.Name)
}

// rewriteRequestBody decodes the JSON body of r as a T, applies change and forwards the request.
func rewriteRequestBody[T any](g *gateway, r *http.Request, change func(*T)) (*http.Response, error) {
	var value T
	if r.Body == nil || json.UnmarshalRead(io.LimitReader(r.Body, maxAPIBodySize), &value) != nil {
		return nil, egress.NewDeniedError("the request body is not valid JSON for this route")
	}
	change(&value)
	body, err := api.MarshalIndented(value)
	if err != nil {
		return nil, err
	}
	r.Body, r.ContentLength, r.TransferEncoding = io.NopCloser(bytes.NewReader(body)), int64(len(body)), nil
	r.Header.Del("Content-Encoding")
	return g.forwardRequest(r)
}

// filterResponseBody forwards r. Unless the response is an error, it decodes the JSON body as a T and applies
// change.
func filterResponseBody[T any](g *gateway, r *http.Request, change func(*T) error) (*http.Response, error) {
	r.Header.Del("Accept-Encoding")
	resp, err := g.forwardRequest(r)
	if err != nil || resp.StatusCode >= http.StatusBadRequest {
		return resp, err
	}
	defer resp.Body.Close()
	var value T
	if err := json.UnmarshalRead(resp.Body, &value); err != nil {
		return nil, api.ErrNotOffing
	}
	if err := change(&value); err != nil {
		return nil, err
	}
	body, err := api.MarshalIndented(value)
	if err != nil {
		return nil, err
	}
	return &http.Response{StatusCode: http.StatusOK, Header: http.Header{"Content-Type": {"application/json"}},
		Body: io.NopCloser(bytes.NewReader(body)), ContentLength: int64(len(body))}, nil
}
