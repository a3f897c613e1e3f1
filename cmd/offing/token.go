package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/dustin/go-humanize"

	"offing/internal/api"
	"offing/internal/config"
)

type tokenCommand struct {
	Create tokenCreateCommand `cmd:"" help:"Create a named token, or one token for each line of a file."`
	Child  tokenChildCommand  `cmd:"" help:"Create a short-lived child of your token, for one CI job or agent run."`
	List   tokenListCommand   `cmd:"" help:"List the active tokens."`
	Rotate tokenRotateCommand `cmd:"" help:"Replace a named token. The existing one stays valid for an overlap."`
	Revoke tokenRevokeCommand `cmd:"" help:"Revoke a token and its children."`
}

type tokenCreateCommand struct {
	clientFlags
	Name string          `arg:"" optional:"" help:"Identity of the token's holder, as shown in the audit log."`
	Ring string          `help:"Ring of the token."`
	For  config.Duration `aliases:"expires" placeholder:"90d" help:"Lifetime of the token (default: until it is revoked)."`
	From string          `placeholder:"FILE" help:"Create several tokens from a file in which each line is NAME [RING [DURATION]]."`
}

func (c *tokenCreateCommand) Run(ctx context.Context, term *console) error {
	specs, err := c.buildTokenSpecs()
	if err != nil {
		return err
	}
	client, err := c.newClient()
	if err != nil {
		return err
	}
	issued, err := client.CreateTokens(ctx, specs)
	switch {
	case err != nil:
		return err
	case len(issued) != len(specs):
		return api.ErrNotOffing
	case c.From == "":
		return c.printResult(term.out, issued[0], func(t *table) { printSecret(t, issued[0]) })
	}
	return c.printResult(term.out, issued, func(t *table) {
		for _, token := range issued {
			t.writeRow(token.Name, token.Secret)
		}
	})
}

func printSecret(t *table, token api.IssuedToken) { t.writeRow(token.Secret) }

func (c *tokenCreateCommand) buildTokenSpecs() ([]api.NewToken, error) {
	defaults := api.NewToken{Name: c.Name, Ring: c.Ring, Lifetime: time.Duration(c.For)}
	switch {
	case (c.Name == "") == (c.From == ""):
		return nil, errors.New("pass either a name or --from FILE")
	case c.From == "" && c.Ring == "":
		return nil, errors.New("--ring is required, as in --ring default")
	case c.From == "":
		return []api.NewToken{defaults}, nil
	}
	return readTokenSpecs(c.From, defaults)
}

// readTokenSpecs reads token specifications from a plain list or a spreadsheet export. A header row may reorder the
// columns or add others. Empty cells take their values from defaults.
func readTokenSpecs(file string, defaults api.NewToken) ([]api.NewToken, error) {
	lines, err := readList(file)
	if err != nil {
		return nil, err
	}
	columns := []string{"name", "ring", "for"}
	if header := splitCells(strings.ToLower(lines[0].text)); slices.Contains(header, "name") {
		if columns, lines = header, lines[1:]; !slices.Contains(columns, "for") {
			columns = splitCells(strings.NewReplacer("duration", "for", "expires", "for", "expiry", "for").Replace(strings.Join(header, ",")))
		}
	}
	var specs []api.NewToken
	for _, line := range lines {
		row := map[string]string{}
		for i, cell := range splitCells(line.text) {
			if i < len(columns) {
				row[columns[i]] = cell
			} else if cell != "" {
				err = errors.New("the row has too many columns")
			}
		}
		if strings.Trim(line.text, `,;" `+"\t") == "" {
			continue
		}
		token := api.NewToken{Name: row["name"], Ring: cmp.Or(row["ring"], defaults.Ring), Lifetime: defaults.Lifetime}
		if err == nil && row["for"] != "" {
			token.Lifetime, err = config.ParseDuration(row["for"])
		}
		if err == nil && token.Ring == "" {
			err = errors.New("the row has no ring, and --ring is not set")
		}
		if err != nil {
			return nil, fmt.Errorf("%s: %q is not NAME [RING [DURATION]]: %w", line.position, line.text, err)
		}
		specs = append(specs, token)
	}
	if len(specs) == 0 {
		return nil, fmt.Errorf("%s contains no token names; write NAME [RING [DURATION]] on each line", file)
	}
	return specs, nil
}

// splitCells splits a row at its first kind of separator. It needs no CSV parser, because no name, ring or duration
// contains a separator or a quote.
func splitCells(line string) []string {
	at := strings.IndexAny(line, ",;|\t")
	if at < 0 {
		return strings.Fields(line)
	}
	row := strings.Split(line, line[at:at+1])
	for i := range row {
		row[i] = strings.TrimSpace(strings.Trim(strings.TrimSpace(row[i]), `"'`))
	}
	return row
}

type tokenChildCommand struct {
	clientFlags
	Label string          `arg:"" help:"Label of the child token, such as the job ID. The audit log shows YOU/LABEL."`
	For   config.Duration `placeholder:"1h" help:"Lifetime of the token, at most 7d."`
	Ring  string          `help:"Ring of the token: a descendant of your ring (default: your ring)."`
}

func (c *tokenChildCommand) Run(ctx context.Context, term *console) error {
	return callAndPrint(&c.clientFlags, term, func(client *api.Client) (api.IssuedToken, error) {
		return client.CreateChildToken(ctx, api.NewToken{Name: c.Label, Ring: c.Ring, Lifetime: time.Duration(c.For)})
	}, printSecret)
}

type tokenListCommand struct{ clientFlags }

func (c *tokenListCommand) Run(ctx context.Context, term *console) error {
	return callAndPrint(&c.clientFlags, term, func(client *api.Client) ([]api.Token, error) { return client.ListTokens(ctx) },
		func(t *table, tokens []api.Token) {
			t.writeRow("NAME", "RING", "CREATED", "BY", "EXPIRES", "ID", "LAST USED")
			for _, token := range tokens {
				t.writeRow(token.Name, token.Ring, formatTime(token.Created), token.Author, cmp.Or(formatTime(token.Expires), "never"), token.ID, cmp.Or(formatTime(token.LastUsed), "-"))
			}
			for i, token := range tokens {
				hasSameName := func(other api.Token) bool { return other.Name == token.Name }
				if token.Parent == "" && token.IsExpiring(time.Now()) && !slices.ContainsFunc(tokens[i+1:], hasSameName) {
					t.writeRow(fmt.Sprintf("%s expires %s. To replace it: offing token rotate %[1]s", token.Name, humanize.Time(token.Expires)))
				}
			}
		})
}

type tokenRotateCommand struct {
	clientFlags
	Name    string          `arg:"" help:"Token name, from offing token list."`
	Overlap config.Duration `default:"24h" placeholder:"24h" help:"Time for which the existing token and its children stay valid. Use 0s for a leaked token."`
	For     config.Duration `placeholder:"90d" help:"Lifetime of the new token (default: the lifetime that the existing token was created with)."`
}

func (c *tokenRotateCommand) Run(ctx context.Context, term *console) error {
	return callAndPrint(&c.clientFlags, term, func(client *api.Client) (api.RotatedToken, error) {
		return client.RotateToken(ctx, api.Rotation{Name: c.Name, Overlap: time.Duration(c.Overlap), Lifetime: time.Duration(c.For)})
	}, func(t *table, rotated api.RotatedToken) {
		printSecret(t, rotated.IssuedToken)
		fmt.Fprintf(term.err, "The previous token expires at %s.\n", formatTime(rotated.PreviousExpires))
	})
}

type tokenRevokeCommand struct {
	clientFlags
	Name   string `arg:"" help:"Token name or ID, from offing token list."`
	Reason string `help:"Reason, recorded in the audit log with your identity."`
}

func (c *tokenRevokeCommand) Run(ctx context.Context, term *console) error {
	return callAndPrint(&c.clientFlags, term, func(client *api.Client) ([]api.Token, error) {
		return client.RevokeToken(ctx, api.Revocation{ID: c.Name, Reason: c.Reason})
	}, func(t *table, revoked []api.Token) {
		for _, token := range revoked {
			t.writeRow("Revoked " + token.Name + ".")
		}
	})
}
