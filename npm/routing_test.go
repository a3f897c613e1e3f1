package npm

import (
	"errors"
	"net/http"
	"net/http/httptest"
	"net/url"
	"slices"
	"strings"
	"testing"
	"time"

	"offing/internal/testutil/fake"
	"offing/internal/testutil/fakenpm"
	"offing/registry"
	"offing/registry/upstream"
)

// allowingRepository allows version 1.0.0 of every package.
type allowingRepository struct{ registry.Repository }

func (allowingRepository) RenderIndex(*registry.Request, string, registry.IndexFormat) ([]byte, error) {
	return []byte(`{"version":"1.0.0"}`), nil
}

func serveRequest(h handler, r *http.Request) (body string, err error) {
	w := httptest.NewRecorder()
	err = h.ServeRequest(w, &registry.Request{Request: r, Path: r.URL.Path[1:]})
	return w.Body.String(), err
}

func TestPrivateNames_NeverReachPublicUpstream(t *testing.T) {
	public, private := fakenpm.New(), fakenpm.New()
	publicServer, privateServer := fake.StartServer(public, time.Now), fake.StartServer(private, time.Now)
	defer publicServer.Close()
	defer privateServer.Close()
	h := handler{allowingRepository{}, upstream.NewRouteTable(upstream.Routes{
		{Server: newUpstreamServer(t, privateServer.URL), Names: []string{"@acme/*", "acme-*"}},
		{Server: newUpstreamServer(t, publicServer.URL)},
	})}

	for _, text := range []string{"@acme/lib", "x acme-lib", "scope:acme", "scope:@acme", "@acme", "@ACME/Lib@1.0.0", `"acme-lib",x`} {
		if _, err := serveRequest(h, httptest.NewRequest("GET", "/"+searchPath+"?text="+url.QueryEscape(text), nil)); !errors.Is(err, registry.ErrForbidden) {
			t.Errorf("search for %s: error = %v, expected ErrForbidden", text, err)
		}
	}
	if requests := publicServer.GetRequests(); len(requests) > 0 {
		t.Errorf("public upstream requests = %v, expected none", requests)
	}
	public.PublishReleases(fakenpm.Release{Name: "lib", Version: "1.0.0"}, fakenpm.Release{Name: "acme-lib", Version: "99.0.0"})
	if body, _ := serveRequest(h, httptest.NewRequest("GET", "/"+searchPath+"?text=lib", nil)); !strings.Contains(body, `"lib"`) || strings.Contains(body, "acme") {
		t.Errorf("search results = %s, expected only lib", body)
	}

	public.AddAdvisory("lib", fakenpm.Advisory{Title: "public advisory"})
	private.AddAdvisory("@acme/lib", fakenpm.Advisory{Title: "private advisory"})
	audit := func() (string, error) {
		return serveRequest(h, httptest.NewRequest("POST", "/"+auditPath, strings.NewReader(`{"lib":["1.0.0"],"@acme/lib":["1.0.0"],"My App":["1.0.0"]}`)))
	}
	if body, _ := audit(); !strings.Contains(body, "public advisory") || !strings.Contains(body, "private advisory") {
		t.Errorf("report = %s, expected both advisories", body)
	}
	privateServer.InjectFault("/", fake.RespondWithStatus(http.StatusInternalServerError))
	if body, err := audit(); !registry.IsTransient(err) {
		t.Errorf("body %s, error %v; expected a transient error while the private upstream fails", body, err)
	}
	if !slices.Equal(public.GetAuditedNames(), []string{"lib"}) || !slices.Equal(private.GetAuditedNames(), []string{"@acme/lib"}) {
		t.Errorf("audited names: public %v, private %v", public.GetAuditedNames(), private.GetAuditedNames())
	}
}

func TestSelectPackumentFormat(t *testing.T) {
	for expected, headers := range map[registry.IndexFormat][]http.Header{
		lockfileFormat: {{"Accept": {abbreviatedType}, "Pacote-Req-Type": {"packument"}, "Npm-Command": {"ci"}}},
		fullFormat:     {{}, {"Accept": {jsonType}, "Pacote-Req-Type": {"packument"}, "Npm-Command": {"install"}}},
		abbreviatedFormat: {
			{"Accept": {abbreviatedType}, "User-Agent": {"yarn/1.22.22 npm/? node/v22.0.0"}},
			{"Accept": {abbreviatedType}, "Pacote-Req-Type": {"packument"}, "Npm-Command": {"exec"}},
		},
	} {
		for _, header := range headers {
			if actual := selectPackumentFormat(header); actual != expected {
				t.Errorf("selectPackumentFormat(%v) = %s", header, actual.Name)
			}
		}
	}
}
