package setup

import (
	"bytes"
	"crypto/sha256"
	"encoding/json/jsontext"
	"encoding/json/v2"
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"offing/internal/ecosystem"

	"offing/internal/lib/configfile"
)

// journalPath is relative to the home directory. It ignores XDG variables, so that the watchdog service finds the same file.
const journalPath = ".local/state/offing/setup.json"

// userScope is the scope of user-level setup. A project's scope is its directory.
const userScope = "user"

// journal records the edits that setup has made for one user. It contains tokens.
type journal struct {
	Endpoints map[string]ecosystem.Endpoint `json:"mirrors"` // by scope
	Files     []*fileRecord                 `json:"files"`
	// IsUndoing stops the watchdog from restoring settings while they are being reverted.
	IsUndoing bool `json:"undoing,omitzero"`
}

// fileRecord records the edits that setup has made to one file.
type fileRecord struct {
	Path   string            `json:"path"`
	Format configfile.Format `json:"format"`
	// Original is the file without setup's settings, as of setup's last write.
	Original configfile.FileState `json:"original"`
	// WrittenDigest is the SHA-256 of the content that setup last wrote.
	WrittenDigest [sha256.Size]byte               `json:"written"`
	Settings      map[string][]configfile.Setting `json:"settings"` // by scope
	// CreatedDirectories are the parent directories that setup created for the file.
	CreatedDirectories []string `json:"folders,omitempty"`
}

// IsJournalFile reports whether path is the setup journal of any user.
func IsJournalFile(path string) bool {
	return strings.HasSuffix(ecosystem.NormalizePath(path), "/"+journalPath)
}

func readJournal(home string) (*journal, error) {
	path := filepath.Join(home, journalPath)
	j := &journal{Endpoints: map[string]ecosystem.Endpoint{}}
	saved, err := configfile.ReadFileState(path)
	if err != nil || !saved.Exists {
		return j, err
	}
	if err := json.Unmarshal(saved.Data, j); err != nil || j.Endpoints == nil || slices.Contains(j.Files, nil) {
		return nil, fmt.Errorf("the setup journal %s is corrupt; delete it to start again, after which --undo cannot revert earlier runs", path)
	}
	return j, nil
}

// saveToFile writes the journal, or removes it and its empty parent directories if it lists no files.
func (j *journal) saveToFile(home string) error {
	path := filepath.Join(home, journalPath)
	old, err := configfile.ReadFileState(path)
	if err != nil {
		return err
	}
	next := configfile.FileState{Exists: len(j.Files) > 0, Mode: 0o600}
	if next.Data, err = json.Marshal(j, jsontext.WithIndent("  "), json.Deterministic(true)); err != nil || next.IsEqual(old) {
		return err
	}
	if err := next.WriteToPath(path); err != nil || next.Exists {
		return err
	}
	for dir := filepath.Dir(path); dir != filepath.Clean(home) && removeEmptyDirectory(dir); {
		dir = filepath.Dir(dir)
	}
	return nil
}

// removeEmptyDirectory removes dir if it is an empty directory and not a symbolic link, and reports whether it did.
func removeEmptyDirectory(dir string) bool {
	info, err := os.Lstat(dir)
	return err == nil && info.IsDir() && os.Remove(dir) == nil
}

// listSettings returns the settings of every scope.
func (r *fileRecord) listSettings() (settings []configfile.Setting) {
	for _, scope := range slices.Sorted(maps.Keys(r.Settings)) {
		settings = append(settings, r.Settings[scope]...)
	}
	return settings
}

// revertSettings restores the original value of each of settings that document still has. It keeps
// values that the user has changed.
func (r *fileRecord) revertSettings(document *configfile.Document, settings []configfile.Setting) error {
	original, err := configfile.ParseDocument(r.Format, r.Original.Data)
	if err != nil {
		return err
	}
	for _, s := range slices.Backward(settings) {
		if !document.HasSetting(s) {
			continue
		}
		if value, ok := original.GetValue(s.Key); ok {
			err = document.ApplySetting(configfile.Setting{Key: s.Key, Value: value})
		} else {
			err = document.DeleteKey(s.Key)
		}
		if err != nil {
			return err
		}
	}
	return nil
}

// computeOriginal returns current without setup's settings.
func (r *fileRecord) computeOriginal(current configfile.FileState) (configfile.FileState, error) {
	if current.Exists && sha256.Sum256(current.Data) == r.WrittenDigest {
		return r.Original, nil
	}
	document, err := configfile.ParseDocument(r.Format, current.Data)
	if err == nil {
		err = r.revertSettings(document, r.listSettings())
	}
	if err != nil {
		return current, err
	}
	// The mode is not widened again, because the user may have added their own secrets.
	current.Data = document.Bytes()
	current.Exists = current.Exists && (r.Original.Exists || len(bytes.TrimSpace(current.Data)) > 0)
	return current, nil
}

// LoadSavedEndpoint returns the endpoint that setup last configured for dir: that of the nearest
// enclosing project, or else the user-level one. Server is empty if there is none.
// If dir is empty, it returns the user-level one.
func LoadSavedEndpoint(home, dir string) (ecosystem.Endpoint, error) {
	if home == "" {
		return ecosystem.Endpoint{}, nil // The journal path would be relative, so a project could supply the file.
	}
	j, err := readJournal(home)
	if err != nil || len(j.Endpoints) == 0 {
		return ecosystem.Endpoint{}, err
	}
	for dir, _ = configfile.ResolveSymlinks(dir); dir != filepath.Dir(dir); dir = filepath.Dir(dir) {
		if endpoint, ok := j.Endpoints[dir]; ok {
			return endpoint, nil
		}
	}
	return j.Endpoints[userScope], nil
}
