package ecosystem

import (
	"errors"
	"fmt"
	"os"
	"sync"

	"golang.org/x/net/http/httpguts"

	"offing/internal/config"
	"offing/internal/lib/failure"
)

const tokenFileFailure = "token_file_invalid"

// tokenFile is an upstream's token_file, which a credential helper may rewrite at any time.
type tokenFile struct {
	path     config.Path
	failures *failure.Tracker

	mu        sync.Mutex
	lastToken string
}

// openTokenFile reads the first token from path. The file may be empty.
func openTokenFile(path config.Path, failures *failure.Tracker) (*tokenFile, error) {
	token, err := readTokenFile(path)
	return &tokenFile{path: path, failures: failures, lastToken: token}, err
}

func readTokenFile(path config.Path) (string, error) {
	token, err := config.ReadSecret("", path)
	if err == nil && !httpguts.ValidHeaderFieldValue(token) {
		return "", fmt.Errorf("token_file: %s must contain only the token, on one line", path)
	}
	return token, err
}

// readToken returns the token that the file contains now. Reading it costs far less than the upstream request that
// needs it. If the file has become unreadable, empty or invalid, it reports a failure and returns the last valid token.
func (f *tokenFile) readToken() string {
	f.mu.Lock()
	defer f.mu.Unlock()
	if info, err := os.Stat(string(f.path)); err == nil && !info.Mode().IsRegular() && !info.IsDir() {
		return f.lastToken // A pipe can be read only once.
	}
	token, err := readTokenFile(f.path)
	if err == nil && token == "" && f.lastToken != "" {
		err = errors.New("token_file: " + string(f.path) + " is empty")
	}
	if err != nil {
		f.failures.Set(tokenFileFailure, string(f.path), err.Error()+". The mirror sends the previous token until the file is valid again.")
	} else {
		f.failures.Clear(tokenFileFailure, string(f.path))
		f.lastToken = token
	}
	return f.lastToken
}
