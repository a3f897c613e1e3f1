// Package maintenance verifies and repairs the store, recovers its change log, and deletes unused package files. All are
// safe while mirrors are serving from the store.
package maintenance

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"log/slog"
	"os"
	"path/filepath"
	"strings"
	"time"

	"offing/internal/server"
	"offing/storage"
	"offing/storage/s3"
)

const (
	// concurrency is the number of objects that are processed in parallel.
	concurrency = 8
	// closeTimeout limits the wait for uploads that a mirror left pending in a shared local cache.
	closeTimeout = 30 * time.Second
)

// WithStore opens the store of the mirror that cfg configures in mode, calls work, and closes the store.
func WithStore[T any](ctx context.Context, cfg *server.Config, mode storage.Mode, log *slog.Logger, work func(*storage.Store) (T, error)) (result T, err error) {
	if err := validateDirectory(string(cfg.Storage)); err != nil {
		return result, err
	}
	client, err := cfg.NewHTTPClient("")
	if err != nil {
		return result, err
	}
	defer client.Close()
	opts := cfg.GetStoreOptions(client, log)
	opts.Mode = mode
	store, err := s3.OpenStore(ctx, opts)
	if err != nil {
		return result, err
	}
	result, err = work(store)
	closeCtx, cancel := context.WithTimeout(ctx, closeTimeout)
	defer cancel()
	if err := store.Close(closeCtx); err != nil {
		log.Warn("the store was not flushed", "error", err)
	}
	return result, err
}

// validateDirectory checks that the current user owns the store at a directory location, if there is one. Another user
// could write files that the mirror cannot read.
func validateDirectory(location string) error {
	if strings.Contains(location, "://") {
		return nil
	}
	info, err := os.Stat(filepath.Join(location, storage.FormatKey))
	switch {
	case errors.Is(err, fs.ErrNotExist):
	case err != nil:
		return fmt.Errorf("%w; run this as the mirror's user", err)
	case !isOwnedByCurrentUser(info):
		return fmt.Errorf("the store in %q belongs to another user, who could not read the files that this command writes; run it as that user with sudo -u", location)
	}
	return nil
}
