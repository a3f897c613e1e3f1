package fix

import (
	"bytes"
	"errors"
	"fmt"
	"os"
)

// backup maps file paths to their original content.
type backup map[string][]byte

// addFile reads path, unless b already has it.
func (b backup) addFile(path string) (err error) {
	if _, isKnown := b[path]; !isKnown {
		b[path], err = os.ReadFile(path)
	}
	return err
}

// restoreFiles writes back each file whose content has changed. It writes in place, which keeps links and permissions.
func (b backup) restoreFiles() error {
	var errs []error
	for path, original := range b {
		if current, err := os.ReadFile(path); err == nil && bytes.Equal(current, original) {
			continue
		}
		if err := os.WriteFile(path, original, 0o644); err != nil {
			errs = append(errs, fmt.Errorf("%w: %w", errNotRestored, err))
		}
	}
	return errors.Join(errs...)
}

var errNotRestored = errors.New("a file could not be restored; restore it from version control")
