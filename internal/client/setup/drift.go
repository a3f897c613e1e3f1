package setup

import (
	"errors"
	"slices"

	"offing/internal/ecosystem"
	"offing/internal/lib/configfile"
)

// DriftedFile is a configuration file that no longer has some of the settings that setup wrote.
type DriftedFile struct {
	Path string
	// Keys are the keys of those settings. They contain no secrets.
	Keys []string

	home string
}

// loadUserConfigs returns the settings and the token of the user scope, or nothing while an undo is in progress.
func loadUserConfigs(home string) (files []ecosystem.ConfigEdit, token string, err error) {
	j, err := readJournal(home)
	if err != nil || j.IsUndoing {
		return nil, "", err
	}
	for _, r := range j.Files {
		if settings := r.Settings[userScope]; len(settings) > 0 {
			files = append(files, ecosystem.ConfigEdit{Path: r.Path, Format: r.Format, Settings: settings})
		}
	}
	return files, j.Endpoints[userScope].Token, nil
}

// ListWatchedFiles returns the files that DetectDrift checks. There are none if user-level setup never ran or was undone.
func ListWatchedFiles(home string) (paths []string) {
	files, _, _ := loadUserConfigs(home) // DetectDrift reports a corrupt journal.
	for _, config := range files {
		paths = append(paths, config.Path)
	}
	return paths
}

// DetectDrift returns the files in which a user-level setting of setup no longer applies. If some
// files are unreadable, it returns the results for the others and an error that names them.
func DetectDrift(home string) ([]DriftedFile, error) {
	files, _, err := loadUserConfigs(home)
	var driftedFiles []DriftedFile
	for _, config := range files {
		document, _, loadErr := configfile.LoadDocument(config.Path, config.Format)
		if err = errors.Join(err, loadErr); loadErr != nil {
			continue
		}
		drifted := DriftedFile{Path: config.Path, home: home}
		for _, s := range config.Settings {
			if !document.HasSetting(s) {
				drifted.Keys = append(drifted.Keys, s.Key.String())
			}
		}
		if len(drifted.Keys) > 0 {
			driftedFiles = append(driftedFiles, drifted)
		}
	}
	return driftedFiles, err
}

// RestoreSettings applies setup's settings to the file's current content, and changes no other key.
func (d DriftedFile) RestoreSettings() error {
	files, token, err := loadUserConfigs(d.home)
	i := slices.IndexFunc(files, func(config ecosystem.ConfigEdit) bool { return config.Path == d.Path })
	if i < 0 {
		return err
	}
	document, current, err := configfile.LoadDocument(d.Path, files[i].Format)
	if err != nil {
		return err
	}
	next, err := applySettings(d.Path, document, current, files[i].Settings, token)
	if err != nil || next.IsEqual(current) {
		return err
	}
	return next.WriteToPath(d.Path)
}
