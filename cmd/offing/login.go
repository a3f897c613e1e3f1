package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"

	"offing/internal/api"
	"offing/internal/client/login"
	"offing/internal/client/setup"
	"offing/internal/ecosystem"
)

type loginCommand struct {
	clientFlags
	Device   bool `help:"Sign in on another device. This is the default on a machine without a browser."`
	NoVerify bool `help:"Do not query the package managers afterwards, and so do not fail if one still bypasses the mirror."`
}

func (c *loginCommand) Run(ctx context.Context, term *console) error {
	user, err := ecosystem.GetCurrentUser()
	if err != nil {
		return err
	}
	client, _, err := newSetupClient(c.clientFlags, user.Home, "")
	if err != nil {
		return err
	}
	idToken, err := login.SignIn(ctx, client, login.Options{UseDevice: c.Device, Messages: term.err})
	if err != nil {
		return err
	}
	token, err := exchangeOIDCToken(ctx, term.err, ecosystem.Endpoint{Server: client.Server, Token: idToken})
	if err != nil {
		return err
	}
	return (&setupCommand{clientFlags: c.clientFlags, NoVerify: c.NoVerify}).configureClients(ctx, term, user, "", ecosystem.Endpoint{Server: client.Server, Token: token})
}

// exchangeOIDCToken returns an Offing token for the OIDC token of endpoint. It returns "" if the mirror does not trust
// the token's issuer and serves callers without a token.
func exchangeOIDCToken(ctx context.Context, messages io.Writer, endpoint ecosystem.Endpoint) (string, error) {
	client := &api.Client{Server: endpoint.Server, Token: endpoint.Token}
	if identity, err := client.GetIdentity(ctx); errors.Is(err, api.ErrNoToken) {
		return "", errors.New("the mirror rejected the OIDC token: it has expired, has another issuer or audience, or matches no [[oidc.rules]]\n" +
			`ask the mirror's operator, whose server log has the reason in the line "rejected an OIDC token"`)
	} else if err != nil || !identity.IsOIDC {
		return "", err
	}
	issued, err := client.CreateChildToken(ctx, api.NewToken{})
	if err != nil {
		return "", err
	}
	return issued.Secret, (&clientFlags{}).printResult(messages, nil, func(t *table) {
		t.writeRow(fmt.Sprintf("Signed in as %s, in ring %s, until %s.", issued.Name, issued.Ring, formatTime(issued.Expires)))
	})
}

// signInAgain implements api.Client.SignIn.
func signInAgain(ctx context.Context, client *api.Client) (string, error) {
	fmt.Fprintln(os.Stderr, "This command needs a fresh sign-in.")
	return login.SignIn(ctx, client, login.Options{IsFresh: true, Messages: os.Stderr})
}

type logoutCommand struct {
	JSON bool `name:"json" help:"Print JSON."`
}

// Run leaves the package managers configured for the mirror, so that they fail instead of using the public registries.
func (c *logoutCommand) Run(ctx context.Context, term *console) error {
	user, err := ecosystem.GetCurrentUser()
	if err != nil {
		return err
	}
	saved, err := setup.LoadSavedEndpoint(user.Home, "")
	if err != nil {
		return err
	}
	plan := &setup.Plan{}
	setupFlags := &setupCommand{JSON: c.JSON, DryRun: saved.Token == ""}
	if saved.Token != "" {
		if plan, err = setup.PlanSetup(ecosystems, user, "", ecosystem.Endpoint{Server: saved.Server}); err != nil {
			return err
		}
		plan.Notes = []string{revokeSavedToken(ctx, saved)}
	}
	return setupFlags.applyPlan(term, plan, nil)
}

// revokeSavedToken revokes the token of saved unless it is a named one, and describes the outcome.
func revokeSavedToken(ctx context.Context, saved ecosystem.Endpoint) string {
	client := &api.Client{Server: saved.Server, Token: saved.Token}
	identity, err := client.GetIdentity(ctx)
	if err == nil && identity.Token.Parent == "" {
		return fmt.Sprintf("The token of %s is removed from this machine, and is still valid. An admin can revoke it: offing token revoke %[1]s", identity.Name)
	}
	if err == nil {
		_, err = client.RevokeToken(ctx, api.Revocation{ID: identity.Token.ID, Reason: "logout"})
	}
	if err != nil && !errors.Is(err, api.ErrNoToken) {
		return fmt.Sprintf("The token is removed from this machine, but stays valid until it expires, because it could not be revoked: %v", err)
	}
	return "Signed out. To install packages again, run: offing login"
}
