package main

import (
	"cmp"
	"context"
	"fmt"
	"io"
	"os"
	"strings"
	"text/tabwriter"

	"offing/internal/ecosystem"

	"offing/internal/api"
	"offing/internal/client/login"
	"offing/internal/client/setup"
	"offing/internal/config"
	"offing/internal/lib/sanitize"
)

// clientFlags are embedded in every command that calls the mirror's API. The token has no flag, because other users can
// read a process's arguments.
type clientFlags struct {
	Server string `env:"OFFING_SERVER" placeholder:"URL" help:"URL of the mirror (default: the URL saved by setup, or ${server}). OFFING_TOKEN holds your token."`
	JSON   bool   `name:"json" help:"Print JSON."`
}

// newClient returns a client for --server or, by default, for the mirror that setup saved for the working directory. If
// OFFING_TOKEN is unset, the client uses the token that setup saved for that mirror, or else the CI job's OIDC token. It
// signs the user in if a call needs that.
func (f *clientFlags) newClient() (*api.Client, error) {
	client, err := f.newOfflineClient()
	if err != nil {
		return nil, err
	}
	if client.SignIn = signInAgain; client.Token == "" {
		client.Token, err = login.FetchJobToken(context.Background(), os.Getenv)
	}
	return client, err
}

// newOfflineClient is newClient without the credentials that need another server.
func (f *clientFlags) newOfflineClient() (*api.Client, error) {
	// If there is no home directory or no readable setup journal, only the flags and defaults apply.
	home, _ := os.UserHomeDir()
	dir, _ := os.Getwd()
	saved, _ := setup.LoadSavedEndpoint(home, dir)
	client, savedToken, err := f.newClientFromSaved(saved)
	if err == nil {
		client.Token = cmp.Or(client.Token, savedToken)
	}
	return client, err
}

// newClientFromSaved returns a client for --server, which defaults to saved.Server. savedToken is saved.Token if the
// client is for saved.Server, and otherwise empty.
func (f *clientFlags) newClientFromSaved(saved ecosystem.Endpoint) (client *api.Client, savedToken string, err error) {
	address := cmp.Or(strings.TrimSpace(f.Server), saved.Server, config.DefaultListen)
	if !strings.Contains(address, "://") {
		address = "http://" + address
	}
	var server config.URL
	if err := server.UnmarshalText([]byte(address)); err != nil {
		return nil, "", fmt.Errorf("--server or OFFING_SERVER is %q: %w", sanitize.RedactURL(f.Server), err)
	}
	client = &api.Client{Server: strings.TrimRight(string(server), "/"), Token: strings.TrimSpace(os.Getenv("OFFING_TOKEN")), Session: os.Getenv("OFFING_SESSION")}
	if client.Server == saved.Server {
		savedToken = saved.Token
	}
	return client, savedToken, nil
}

// printResult writes result as JSON if --json is set, and otherwise calls printText.
func (f *clientFlags) printResult(out io.Writer, result any, printText func(*table)) error {
	if !f.JSON {
		t := &table{tabwriter.NewWriter(out, 0, 0, 2, ' ', 0)}
		printText(t)
		return t.columns.Flush()
	}
	body, err := api.MarshalIndented(result)
	if err == nil {
		_, err = out.Write(body)
	}
	return err
}

// callAndPrint creates a client, passes it to callAPI, and prints the result.
func callAndPrint[T any](f *clientFlags, term *console, callAPI func(*api.Client) (T, error), printText func(*table, T)) error {
	client, err := f.newClient()
	if err != nil {
		return err
	}
	result, err := callAPI(client)
	if err != nil {
		return err
	}
	return f.printResult(term.out, result, func(t *table) { printText(t, result) })
}

// table writes text in aligned columns. It replaces control characters, so that a cell cannot contain terminal escape
// sequences.
type table struct{ columns *tabwriter.Writer }

// writeRow writes one row. A row with a single cell ends the current column alignment.
func (t *table) writeRow(cells ...string) {
	printable := make([]string, len(cells))
	for i, cell := range cells {
		printable[i] = sanitize.ReplaceUnprintable(cell)
	}
	fmt.Fprintln(t.columns, strings.TrimRight(strings.Join(printable, "\t"), "\t"))
}

// writeField writes an indented label and value, unless value is empty.
func (t *table) writeField(label, value string) {
	if value != "" {
		t.writeRow("  "+label, value)
	}
}

// writeHeading writes an empty line and a heading.
func (t *table) writeHeading(text string) {
	t.writeRow()
	t.writeRow(text)
}
