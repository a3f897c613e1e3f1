package session

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net/http"
	"net/url"
	"strings"
	"sync"
	"time"

	"offing/internal/api"
)

const (
	// childTokenLifetime is the maximum that the mirror grants. The token is revoked when the session ends.
	childTokenLifetime = 7 * 24 * time.Hour
	callTimeout        = 10 * time.Second
)

// mirrorConnection is a session's authenticated access to the mirror.
type mirrorConnection struct {
	// userClient has the token of the user who started the session. client has the session's child token, or is
	// userClient if there is none. Both have a Transport and send the session ID.
	userClient, client *api.Client
	identity           api.Identity
	// baseURL is the mirror's URL, without a trailing slash.
	baseURL *url.URL
	// close revokes the child token, or stops the embedded mirror.
	close func(context.Context) error
}

// connectMirror connects to opts.Mirror, or starts the embedded mirror, and establishes the session's identity.
func connectMirror(ctx context.Context, opts *Options, sessionID string) (*mirrorConnection, error) {
	if opts.Mirror == nil {
		return startEmbeddedMirror(ctx, opts, sessionID)
	}
	client := *opts.Mirror
	client.Session, client.Transport = sessionID, opts.Transport
	c := &mirrorConnection{userClient: &client, client: &client, close: func(context.Context) error { return nil }}
	ctx, cancel := context.WithTimeout(ctx, callTimeout)
	defer cancel()
	var err error
	if c.identity, err = client.GetIdentity(ctx); err != nil {
		return nil, err
	}
	if c.baseURL, err = url.Parse(strings.TrimRight(client.Server, "/")); err != nil {
		return nil, errors.New("the mirror's address is not a valid URL")
	}
	ring := cmp.Or(opts.Config.Run.Ring, c.identity.Ring)
	if c.identity.CanCreateChild {
		err = c.createChildToken(ctx, api.FormatRunLabel(sessionID, opts.getSenderName()), ring)
	}
	if err != nil && c.identity.IsOIDC {
		return nil, fmt.Errorf("exchange the OIDC token, which expires too soon for a session: %w", err)
	}
	// In the user's own ring a child token only labels the session, so a failure to create one is not an error.
	if ring != c.identity.Ring {
		return nil, fmt.Errorf("run in ring %q: %w", ring, cmp.Or(err, fmt.Errorf("%s cannot choose a ring; set OFFING_TOKEN to a named token", c.identity.Name)))
	}
	return c, nil
}

// startConnecting returns a function that waits for the result of connectMirror, and one that closes that connection.
// An external mirror is contacted at once, so that its round trips overlap the setup of the sandbox. The embedded mirror
// is started only by connect.
func startConnecting(ctx context.Context, opts *Options, sessionID string) (connect func() (*mirrorConnection, error), disconnect func() error) {
	ctx, cancel := context.WithCancel(ctx)
	connect = sync.OnceValues(func() (*mirrorConnection, error) {
		if err := ctx.Err(); err != nil {
			return nil, err
		}
		return connectMirror(ctx, opts, sessionID)
	})
	if opts.Mirror != nil {
		go connect() //nolint:errcheck // A later call returns the error.
	}
	return connect, func() error {
		cancel()
		if mirror, _ := connect(); mirror != nil {
			return mirror.close(context.WithoutCancel(ctx))
		}
		return nil
	}
}

// getLastingClient returns the client whose credential is valid for longest: the user's, unless that is an OIDC token.
func (c *mirrorConnection) getLastingClient() *api.Client {
	if c.identity.IsOIDC {
		return c.client
	}
	return c.userClient
}

// buildAuthHeader returns the headers that carry the session's ID and credentials.
func (c *mirrorConnection) buildAuthHeader() http.Header {
	r := &http.Request{Header: http.Header{api.SessionHeader: {c.client.Session}}}
	if password, _ := c.baseURL.User.Password(); c.client.Token != "" {
		r.Header.Set("Authorization", "Bearer "+c.client.Token)
	} else if c.baseURL.User != nil {
		r.SetBasicAuth(c.baseURL.User.Username(), password)
	}
	return r.Header
}

// resolveURL returns the mirror's URL for the path and query of u.
func (c *mirrorConnection) resolveURL(u *url.URL) *url.URL {
	return &url.URL{Scheme: c.baseURL.Scheme, Host: c.baseURL.Host, Path: c.baseURL.Path + u.Path, RawQuery: u.RawQuery}
}

func (c *mirrorConnection) createChildToken(ctx context.Context, label, ring string) error {
	child, err := c.userClient.CreateChildToken(ctx, api.NewToken{Name: label, Ring: ring, Lifetime: childTokenLifetime})
	if err != nil {
		return err
	}
	client := *c.userClient
	client.Token = child.Secret
	if child.Ring != c.identity.Ring { // The agent's context states the ring's minimum age.
		if identity, err := client.GetIdentity(ctx); err == nil {
			c.identity.MinAge = identity.MinAge
		}
	}
	c.client, c.identity.Name, c.identity.Ring = &client, child.Name, child.Ring
	c.close = func(ctx context.Context) error {
		ctx, cancel := context.WithTimeout(ctx, callTimeout)
		defer cancel()
		// A failure is harmless, because the secret exists only in this process.
		_ = client.ReleaseToken(ctx, api.Revocation{ID: child.ID, Reason: "the session has ended"})
		return nil
	}
	return nil
}
