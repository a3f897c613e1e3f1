package setup

import (
	"context"
	"errors"
	"fmt"
	"io"
	"strings"

	"offing/internal/ecosystem"

	"offing/internal/api"
	"offing/internal/lib/textfile"
	"offing/registry/policy"
)

// ReadToken reads a token from r, ignoring surrounding white space and a byte order mark.
func ReadToken(r io.Reader) (string, error) {
	const maxTokenSize = 32 << 10
	data, err := io.ReadAll(io.LimitReader(r, maxTokenSize+1))
	if err != nil {
		return "", err
	}
	text, err := textfile.DecodeText(data)
	token := strings.TrimSpace(string(text))
	if err != nil || token == "" || len(data) > maxTokenSize {
		return "", errors.New(`standard input contains no token; pass the line that "offing token create" printed`)
	}
	return token, nil
}

// VerifyEndpoint checks with the mirror that endpoint is suitable for package managers. Install
// scripts can read their configuration, so the token must have the install right and no granting
// right.
func VerifyEndpoint(ctx context.Context, endpoint ecosystem.Endpoint) error {
	if err := endpoint.Validate(); err != nil {
		return err
	}
	identity, err := (&api.Client{Server: endpoint.Server, Token: endpoint.Token}).GetIdentity(ctx)
	switch {
	case errors.Is(err, api.ErrNoToken) && endpoint.Token == "":
		return errors.New(`the mirror requires a token; run "offing login", or pass yours on standard input with --token-stdin`)
	case errors.Is(err, api.ErrNoToken):
		return errors.New("the mirror rejected the token: it is mistyped, expired or revoked\nrun \"offing login\", or ask an admin for a new token and pass it with --token-stdin")
	case err != nil:
		return err
	case identity.Rights&policy.Granting != 0:
		return fmt.Errorf("the token of %s can grant exceptions, and every install script could read it from the package managers' configuration\n"+
			`create a token for installs with "offing token create NAME --ring RING", in a ring without the approve and admin rights`, identity.Name)
	case !identity.Rights.HasAll(policy.Install):
		return fmt.Errorf("%s, in ring %s, lacks the install right; ask an admin for a token that has it", identity.Name, identity.Ring)
	}
	return nil
}
