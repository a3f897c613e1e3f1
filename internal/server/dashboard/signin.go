package dashboard

import (
	"crypto/rand"
	"net/http"
	"net/url"
	"strings"
	"time"

	"golang.org/x/oauth2"

	"offing/internal/api"
	"offing/internal/server/httpapi"
	"offing/internal/server/identity"
	"offing/registry"
)

const (
	// loginCookie holds a sign-in while the browser is at the provider, so that any replica can complete it.
	loginCookie   = "offing_login"
	loginLifetime = 10 * time.Minute
	callbackPath  = Prefix + "callback"
)

// signInPage is the data of the page for a browser that fails authentication. It does not depend on the cause.
type signInPage struct {
	HasLogin bool
	// Next is the requested page, relative to the base URL.
	Next string
}

func (d *Dashboard) serveUnauthorized(w http.ResponseWriter, r *registry.Request) error {
	data := signInPage{HasLogin: d.Identity.GetPolicy().HasLogin()}
	if r.Path != callbackPath {
		data.Next = strings.TrimSuffix(r.Path+"?"+r.URL.RawQuery, "?")
	}
	// The challenge opens the browser's password dialog, which a person who signs in at the provider does not need.
	if !data.HasLogin || r.URL.Query().Has("token") {
		w.Header().Set("WWW-Authenticate", `Basic realm="Offing"`)
	}
	request, err := d.newPageRequest(r, page{name: "signin", title: "Sign in"})
	if err != nil {
		return err
	}
	request.Data = data
	return request.renderPage(w, http.StatusUnauthorized, "signin")
}

// setCookie sets a cookie that no script can read, or deletes it if lifetime is negative.
func setCookie(w http.ResponseWriter, r *registry.Request, name, value string, lifetime time.Duration) {
	root, _ := url.Parse(r.BaseURL) // The server has validated it.
	http.SetCookie(w, &http.Cookie{
		Name: name, Value: value, Path: root.EscapedPath(), MaxAge: int(lifetime.Seconds()),
		HttpOnly: true, Secure: root.Scheme == "https", SameSite: http.SameSiteLaxMode,
	})
}

func redirectTo(w http.ResponseWriter, r *registry.Request, address string) error {
	w.Header().Set("Cache-Control", "no-store")
	http.Redirect(w, r.Request, address, http.StatusSeeOther)
	return nil
}

func (d *Dashboard) startLogin(w http.ResponseWriter, r *registry.Request) error {
	login := identity.BrowserLogin{RedirectURL: r.BaseURL + callbackPath, State: rand.Text(), Verifier: oauth2.GenerateVerifier()}
	address, err := d.Identity.BuildLoginURL(r.Context(), login)
	if err != nil {
		return err
	}
	setCookie(w, r, loginCookie, url.Values{"state": {login.State}, "verifier": {login.Verifier}, "next": {r.URL.Query().Get("next")}}.Encode(), loginLifetime)
	return redirectTo(w, r, address)
}

// completeLogin exchanges the provider's response for a token like that of `offing login`, and stores it in a cookie.
func (d *Dashboard) completeLogin(w http.ResponseWriter, r *registry.Request) error {
	var saved url.Values
	if cookie, err := r.Cookie(loginCookie); err == nil {
		saved, _ = url.ParseQuery(cookie.Value) // A damaged cookie fails the comparison below.
	}
	setCookie(w, r, loginCookie, "", -time.Second)
	login := identity.BrowserLogin{RedirectURL: r.BaseURL + callbackPath, State: saved.Get("state"), Verifier: saved.Get("verifier")}
	if login.State == "" || login.State != r.URL.Query().Get("state") {
		return d.serveUnauthorized(w, r)
	}
	person, err := d.Identity.CompleteLogin(r.Context(), login, r.URL.Query().Get("code"))
	if err != nil {
		return d.serveUnauthorized(w, r)
	}
	person.RemoteAddress, person.UserAgent = r.Caller.RemoteAddress, r.Caller.UserAgent
	issued, err := d.Approvals.CreateChildToken(r.Context(), person, api.NewToken{})
	if err != nil {
		return err
	}
	setCookie(w, r, httpapi.SessionCookie, issued.Secret, issued.Expires.Sub(issued.Created))
	return redirectTo(w, r, r.BaseURL+strings.TrimLeft(saved.Get("next"), `/\`))
}

// endSession revokes the token in the cookie. A link on another site has no effect.
func (d *Dashboard) endSession(w http.ResponseWriter, r *registry.Request) error {
	if site := r.Header.Get("Sec-Fetch-Site"); site == "cross-site" || site == "same-site" || !hasSessionCookie(r) {
		return redirectTo(w, r, r.BaseURL)
	}
	if r.Caller.TokenID != "" {
		if _, err := d.Approvals.RevokeToken(r.Context(), r.Caller, api.Revocation{ID: r.Caller.TokenID, Reason: "logout"}); err != nil {
			return err
		}
	}
	setCookie(w, r, httpapi.SessionCookie, "", -time.Second)
	return redirectTo(w, r, r.BaseURL)
}

func hasSessionCookie(r *registry.Request) bool {
	return r.Header.Get("Authorization") == "" && len(r.CookiesNamed(httpapi.SessionCookie)) > 0
}

// HasSession reports whether the viewer has signed in at the provider.
func (r *pageRequest) HasSession() bool { return hasSessionCookie(r.Request) }

// CanSignIn reports whether the viewer is anonymous on a mirror that has a provider.
func (r *pageRequest) CanSignIn() bool {
	return r.Caller.Name == registry.Anonymous && r.dashboard.Identity.GetPolicy().HasLogin()
}
