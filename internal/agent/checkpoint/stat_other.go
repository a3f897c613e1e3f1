//go:build !linux && !darwin

package checkpoint

import (
	"errors"
	"os"
)

const readFlags = os.O_RDONLY

// statFile is unreachable, because this system has no sandbox.
func statFile(string) (fileRecord, error) { return fileRecord{}, errors.ErrUnsupported }
