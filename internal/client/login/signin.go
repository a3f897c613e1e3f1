package login

import (
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"os"
	"os/exec"
	"runtime"
	"strings"
	"time"

	"github.com/cli/browser"
	"github.com/coreos/go-oidc/v3/oidc"
	"golang.org/x/oauth2"

	"offing/internal/api"
	"offing/internal/lib/sanitize"
)

const (
	signInTimeout = 10 * time.Minute
	// callbackAddress is preferred over a random port, because some providers match the port of a redirect URI.
	callbackAddress = "127.0.0.1:7448"
	callbackPath    = "/callback"
)

// Options configure SignIn.
type Options struct {
	// UseDevice selects the device flow even if a browser is available.
	UseDevice bool
	// IsFresh makes the provider authenticate the person again, even if the browser has a session.
	IsFresh bool
	// Messages receives the instructions for the person.
	Messages io.Writer
}

// SignIn authenticates a person at the identity provider of the mirror, and returns the ID token. The mirror verifies it.
func SignIn(ctx context.Context, mirror *api.Client, opts Options) (string, error) {
	login, err := mirror.GetLogin(ctx)
	if err != nil {
		return "", err
	}
	ctx, cancel := context.WithTimeoutCause(oidc.ClientContext(ctx, &http.Client{Timeout: requestTimeout}), signInTimeout, errors.New("it was not completed in time"))
	defer cancel()
	tokens, err := requestTokens(ctx, login, opts)
	if err != nil {
		return "", fmt.Errorf("sign in at %s: %w", login.Issuer, cmp.Or(context.Cause(ctx), err))
	}
	idToken, _ := tokens.Extra("id_token").(string)
	if idToken == "" {
		return "", fmt.Errorf(`%s returned no ID token; ask the mirror's operator to allow the scope "openid" for the client %s`, login.Issuer, login.ClientID)
	}
	return idToken, nil
}

func requestTokens(ctx context.Context, login api.Login, opts Options) (*oauth2.Token, error) {
	provider, err := oidc.NewProvider(ctx, login.Issuer)
	if err != nil {
		return nil, err
	}
	oauth := &oauth2.Config{ClientID: login.ClientID, Endpoint: provider.Endpoint(), Scopes: login.Scopes}
	oauth.Endpoint.AuthStyle = oauth2.AuthStyleInParams
	var parameters []oauth2.AuthCodeOption
	if opts.IsFresh {
		// max_age obliges the provider to state the time of the sign-in in the token.
		parameters = append(parameters, oauth2.SetAuthURLParam("prompt", "login"), oauth2.SetAuthURLParam("max_age", "1"))
	}
	if opts.UseDevice || !hasBrowser() && oauth.Endpoint.DeviceAuthURL != "" {
		return runDeviceFlow(ctx, oauth, parameters, opts.Messages)
	}
	return runBrowserFlow(ctx, oauth, parameters, opts.Messages)
}

func hasBrowser() bool {
	isDesktop := runtime.GOOS != "linux" || os.Getenv("DISPLAY")+os.Getenv("WAYLAND_DISPLAY") != ""
	return os.Getenv("BROWSER") != "" || isDesktop && os.Getenv("SSH_CONNECTION") == ""
}

func runDeviceFlow(ctx context.Context, oauth *oauth2.Config, parameters []oauth2.AuthCodeOption, messages io.Writer) (*oauth2.Token, error) {
	if oauth.Endpoint.DeviceAuthURL == "" {
		return nil, errors.New("the provider has no device flow; omit --device")
	}
	device, err := oauth.DeviceAuth(ctx, parameters...)
	if err != nil {
		return nil, err
	}
	fmt.Fprintln(messages, sanitize.ReplaceUnprintable(fmt.Sprintf("To sign in, open %s on any device, and confirm the code %s.",
		cmp.Or(device.VerificationURIComplete, device.VerificationURI), device.UserCode)))
	return oauth.DeviceAccessToken(ctx, device)
}

// runBrowserFlow runs the authorization code flow with PKCE, and receives the code on loopback.
func runBrowserFlow(ctx context.Context, oauth *oauth2.Config, parameters []oauth2.AuthCodeOption, messages io.Writer) (*oauth2.Token, error) {
	if !strings.HasPrefix(oauth.Endpoint.AuthURL, "https://") && !strings.HasPrefix(oauth.Endpoint.AuthURL, "http://") {
		return nil, errors.New("the provider's authorization endpoint is not a web address")
	}
	listener, err := new(net.ListenConfig).Listen(ctx, "tcp", callbackAddress)
	if err != nil {
		if listener, err = new(net.ListenConfig).Listen(ctx, "tcp", "127.0.0.1:0"); err != nil {
			return nil, err
		}
	}
	state, verifier, callbacks := rand.Text(), oauth2.GenerateVerifier(), make(chan *http.Request, 1)
	server := &http.Server{ReadHeaderTimeout: requestTimeout, Handler: http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if r.URL.Path != callbackPath || r.FormValue("state") != state {
			http.NotFound(w, r)
			return
		}
		fmt.Fprintln(w, "Offing has received the provider's response. Close this tab, and return to the terminal.")
		select {
		case callbacks <- r:
		default:
		}
	})}
	go server.Serve(listener) //nolint:errcheck // It returns only after Shutdown.
	defer func() {
		ctx, cancel := context.WithTimeout(ctx, 200*time.Millisecond) // A browser may hold an unused connection open.
		defer cancel()
		_ = server.Shutdown(ctx)
	}()

	oauth.RedirectURL = "http://" + listener.Addr().String() + callbackPath
	address := oauth.AuthCodeURL(state, append(parameters, oauth2.S256ChallengeOption(verifier))...)
	fmt.Fprintln(messages, "To sign in, open this URL if your browser does not:", sanitize.ReplaceUnprintable(address))
	go openBrowser(address) //nolint:errcheck // The person can open the printed URL.
	select {
	case <-ctx.Done():
		return nil, ctx.Err()
	case r := <-callbacks:
		if r.FormValue("code") == "" {
			return nil, fmt.Errorf("the provider answered %.100q: %.300s", r.FormValue("error"), r.FormValue("error_description"))
		}
		return oauth.Exchange(ctx, r.FormValue("code"), oauth2.VerifierOption(verifier))
	}
}

func openBrowser(address string) error {
	if program := os.Getenv("BROWSER"); program != "" {
		return exec.Command(program, address).Run()
	}
	browser.Stdout, browser.Stderr = nil, nil
	return browser.OpenURL(address)
}
