package setup

import (
	"errors"
	"fmt"
	"path/filepath"
	"slices"
	"strings"

	"github.com/dustin/go-humanize/english"

	"offing/internal/ecosystem"
	"offing/internal/lib/configfile"
)

// ErrNotProject reports a directory in which there is no project to set up.
var ErrNotProject = errors.New("not a project")

// editBuilder collects the edits and notes of every package manager for one scope.
type editBuilder struct {
	ecosystems *ecosystem.Set
	user       ecosystem.User
	// project has an empty Dir in the user scope.
	project  ecosystem.Project
	endpoint ecosystem.Endpoint

	edits []ecosystem.ConfigEdit
	notes []string
	// managers are the names of the package managers that the project uses.
	managers []string
}

// addUserEdits adds the user-level edits of each installed package manager.
func (b *editBuilder) addUserEdits() error {
	for _, configurer := range b.ecosystems.ListConfigurers() {
		if !slices.ContainsFunc(configurer.Executables, b.user.HasExecutable) {
			continue
		}
		var edits []ecosystem.ConfigEdit
		if configurer.BuildUserEdits != nil {
			edits = configurer.BuildUserEdits(b.user, b.endpoint)
		}
		if b.addNote(configurer.UserNote); configurer.BuildUserNote != nil {
			b.addNote(configurer.BuildUserNote(b.endpoint))
		}
		if err := b.addEdits(configurer, edits); err != nil {
			return err
		}
	}
	if len(b.edits) == 0 {
		return errors.New("no package manager is on PATH; install one and run this command again")
	}
	return nil
}

// addProjectEdits adds the edits of each package manager that the project uses.
// The token goes only to user-level files, because project files are committed.
// If selectedManagers is not nil, it omits the managers that are not among them.
func (b *editBuilder) addProjectEdits(selectedManagers []string) error {
	if home, _ := configfile.ResolveSymlinks(b.user.Home); home == b.project.Dir {
		return fmt.Errorf("%s is your home directory, %w; omit --project", home, ErrNotProject)
	}
	for _, manager := range b.ecosystems.ListPackageManagers() {
		configurer := manager.Configurer
		if configurer == nil || configurer.BuildProjectEdits == nil || selectedManagers != nil && !slices.Contains(selectedManagers, manager.Name) {
			continue
		}
		edits, note := configurer.BuildProjectEdits(b.user, b.project, ecosystem.Endpoint{Server: b.endpoint.Server, IsTokenOmitted: b.endpoint.Token != ""})
		if len(edits) > 0 || note != "" {
			b.managers = append(b.managers, manager.Name)
		}
		if b.addNote(note); len(edits) == 0 {
			continue
		}
		for _, edit := range edits {
			if target, _ := configfile.ResolveSymlinks(edit.Path); !strings.HasPrefix(target, b.project.Dir+string(filepath.Separator)) {
				return fmt.Errorf("%s resolves to a path outside the project; replace the symbolic link by a regular file", edit.Path)
			}
		}
		if err := b.addEdits(configurer, edits); err != nil {
			return err
		}
	}
	if len(b.edits)+len(b.notes) == 0 {
		var manifests []string
		for _, e := range b.ecosystems.ListEcosystems() {
			manifests = append(manifests, e.ManifestFiles...)
		}
		return fmt.Errorf("%s is %w: it has no %s; run this command in a project's root directory", b.project.Dir, ErrNotProject, english.WordSeries(manifests, "or"))
	}
	return nil
}

// addEdits adds edits and, if there is a token, configurer's authentication edits.
func (b *editBuilder) addEdits(configurer *ecosystem.Configurer, edits []ecosystem.ConfigEdit) error {
	b.edits = append(b.edits, edits...)
	if b.endpoint.Token != "" && configurer.BuildAuthEdits != nil {
		b.edits = append(b.edits, configurer.BuildAuthEdits(b.user, b.endpoint)...)
	}
	if configurer.ValidateConfig == nil {
		return nil
	}
	return configurer.ValidateConfig(b.user, b.project)
}

func (b *editBuilder) addNote(note string) {
	if note != "" {
		b.notes = append(b.notes, note)
	}
}
