package server

import (
	"context"
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"strings"

	"offing/internal/config"
	"offing/internal/server/rules"
)

// createRootToken adds the admin token to a new store, with the secret in file. It only logs a failure, because the
// mirror can serve packages without the token.
func (s *Server) createRootToken(ctx context.Context, file config.Path) {
	secret, err := loadOrCreateSecret(string(file))
	if err == nil {
		err = s.approvals.AddRootToken(ctx, secret)
	}
	if err != nil {
		s.opts.Log.Warn("there is no admin token, so rules cannot be changed; set admin_token_file to a writable path, or set OFFING_ADMIN_TOKEN", "error", err)
		return
	}
	s.opts.Log.Info("the admin token is in a file that only you can read; put it in OFFING_TOKEN to manage rules and tokens", "file", string(file))
}

// loadOrCreateSecret returns the secret in file, and creates file with a new secret if it does not exist. It never
// overwrites file, which another store of the same user may depend on.
func loadOrCreateSecret(file string) (string, error) {
	if err := os.MkdirAll(filepath.Dir(file), 0o700); err != nil {
		return "", err
	}
	created, err := os.OpenFile(file, os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o600)
	if errors.Is(err, fs.ErrExist) {
		secret, err := config.ReadSecret("", config.Path(file))
		if err == nil && !strings.HasPrefix(secret, rules.SecretPrefix) {
			err = errors.New(file + " does not contain a token; remove it")
		}
		return secret, err
	}
	if err != nil {
		return "", err
	}
	secret := rules.NewSecret()
	_, err = created.WriteString(secret + "\n")
	return secret, errors.Join(err, created.Sync(), created.Close())
}
