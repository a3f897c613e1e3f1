package storage

import (
	"context"
	"crypto/rand"
	"crypto/sha256"
	"encoding/hex"
	"errors"
	"fmt"
	"io/fs"
	"path"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
)

// recordKey names the file in Store.StateDir that contains the ID of the store that this machine has used.
const recordKey = "store-id"

var (
	// ErrNewerFormat is wrapped when a later version of Offing wrote the store.
	ErrNewerFormat = errors.New("the store has a newer format")
	// ErrWrongStore is wrapped when the location has no store, or another store than Options.ID or the one that this
	// machine has used there.
	ErrWrongStore = errors.New("the expected store is not at this location")
	// ErrNoStore is returned in a mode other than Serve if the location has never had a store.
	ErrNoStore = errors.New("there is no store at this location; pass the mirror's --storage or --config")
)

// Mode selects what Open checks and creates.
type Mode int

const (
	// Serve creates the store, unless one is expected at the location, and probes it.
	Serve Mode = iota
	// Maintain requires the store, and writes nothing to it while opening it, so that it works on a full disk.
	Maintain
	// Recover accepts the store at the location in place of the one that this machine has used, or creates one if it
	// is missing.
	Recover
)

// hashLocation returns a file name that is unique to location.
func hashLocation(location string) string {
	sum := sha256.Sum256([]byte(location))
	return hex.EncodeToString(sum[:12])
}

// identityCheck compares a store with the one that is expected at its location.
type identityCheck struct {
	opts Options
	// local is the bucket of Store.StateDir, and recordedID the content of its recordKey. Either may be empty.
	local      Bucket
	recordedID string
}

// openStateDir sets s.StateDir and s.Local for location, and reads the recorded ID. It creates nothing.
func (s *Store) openStateDir(ctx context.Context, opts Options, location string) *identityCheck {
	if opts.StateDir == "" {
		return &identityCheck{opts: opts}
	}
	s.StateDir = filepath.Join(opts.StateDir, hashLocation(location))
	s.Local = &dirBucket{root: s.StateDir}
	data, err := ReadAll(ctx, s.Local, recordKey)
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		opts.Log.Warn("cannot read state_dir, so a missing or replaced store is not detected", "error", err)
	}
	return &identityCheck{opts, s.Local, strings.TrimSpace(string(data))}
}

// allowCreation returns nil if a store may be created at the location, which has none.
func (c *identityCheck) allowCreation() error {
	switch {
	case c.opts.ID != "":
		return fmt.Errorf("%w: there is none, and storage_id is %q; mount or restore it, or remove storage_id to start with a new store", ErrWrongStore, c.opts.ID)
	case c.recordedID != "" && c.opts.Mode != Recover:
		return fmt.Errorf("%w: there is none, and this machine has used the store %q here; mount or restore it. To start with a new store, run: %s",
			ErrWrongStore, c.recordedID, FormatRecoverCommand(c.opts.Location))
	case c.recordedID == "" && c.opts.Mode != Serve:
		return ErrNoStore
	}
	return nil
}

// verifyIDs returns nil if a store with the given IDs is the expected one.
func (c *identityCheck) verifyIDs(ids []string) error {
	switch {
	case c.opts.ID != "" && !slices.Contains(ids, c.opts.ID):
		return fmt.Errorf("%w: its IDs are %q, and storage_id is %q; mount or restore that store, or correct storage_id", ErrWrongStore, ids, c.opts.ID)
	case c.recordedID != "" && c.opts.Mode != Recover && !slices.Contains(ids, c.recordedID):
		return fmt.Errorf("%w: its IDs are %q, and this machine has used the store %q here; mount or restore that store. To use this one, run: %s",
			ErrWrongStore, ids, c.recordedID, FormatRecoverCommand(c.opts.Location))
	}
	return nil
}

// FormatRecoverCommand returns the command line that opens the store at location in the mode Recover.
func FormatRecoverCommand(location string) string {
	return fmt.Sprintf("offing cache recover --storage %q --reason TEXT (add the mirror's --config)", location)
}

// initializeBucket checks the format and the identity of b, creates them if necessary, and returns the store's ID. It
// writes nothing to a store that fails a check. Each write is idempotent, so the next call completes an interrupted one.
func (c *identityCheck) initializeBucket(ctx context.Context, b Bucket) (id string, err error) {
	err = checkFormat(ctx, b)
	isNew := errors.Is(err, fs.ErrNotExist)
	if isNew {
		err = c.createFormat(ctx, b)
	}
	if err != nil {
		return "", err
	}
	ids, err := listIDs(ctx, b)
	if err != nil {
		return "", err
	}
	if err := c.verifyIDs(ids); err != nil {
		return "", err
	}
	if !isNew && c.opts.Mode != Maintain {
		// After a failed write, Store.Err reports the cause, and the stored objects are still served.
		if err := probeBucket(ctx, b); err != nil && !errors.Is(err, errCannotWrite) {
			return "", err
		}
	}
	if len(ids) == 0 {
		id = strings.ToLower(rand.Text())
		if c.opts.Mode == Maintain || WriteAll(ctx, b, identityPrefix+id, nil) != nil {
			return "", nil // The next start that can write assigns the ID.
		}
		ids = []string{id}
	}
	if c.local != nil && c.opts.Mode != Maintain && !slices.Contains(ids, c.recordedID) {
		if err := WriteAll(ctx, c.local, recordKey, []byte(ids[0]+"\n")); err != nil {
			c.opts.Log.Warn("cannot write state_dir, so a missing or replaced store is not detected", "error", err)
		}
	}
	return ids[0], nil
}

func (c *identityCheck) createFormat(ctx context.Context, b Bucket) error {
	if err := c.allowCreation(); err != nil {
		return err
	}
	if err := probeBucket(ctx, b); err != nil {
		return err
	}
	return WriteAll(ctx, b, FormatKey, fmt.Appendln(nil, FormatVersion))
}

// checkFormat returns nil if this program can read b. The error matches fs.ErrNotExist if b has no format object.
func checkFormat(ctx context.Context, b Bucket) error {
	data, err := ReadAll(ctx, b, FormatKey)
	if errors.Is(err, fs.ErrNotExist) {
		return err
	} else if err != nil {
		return newProbeError(errCannotRead, err)
	}
	version, err := strconv.Atoi(strings.TrimSpace(string(data)))
	if err != nil || version < 1 {
		return fmt.Errorf("the object %q contains %.40q, not a format version; restore that object or choose another location", FormatKey, data)
	}
	if version > FormatVersion {
		return fmt.Errorf("%w: it is format %d and this offing reads format %d; upgrade offing", ErrNewerFormat, version, FormatVersion)
	}
	return nil
}

// listIDs returns the store's IDs. Replicas that initialize a store concurrently each add one, and all remain valid, so
// no conditional write is needed.
func listIDs(ctx context.Context, b Bucket) (ids []string, err error) {
	objects, err := b.List(ctx, identityPrefix)
	if err != nil {
		return nil, newProbeError(errCannotList, err)
	}
	for _, object := range objects {
		ids = append(ids, path.Base(object.Key))
	}
	return ids, nil
}
