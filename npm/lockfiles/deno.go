package lockfiles

import (
	"encoding/json/jsontext"
	"fmt"
	"strings"

	"offing/internal/ecosystem/lockfile"
)

// denoPackages maps NAME@VERSION, with an optional _PEERS suffix, to a package.
type denoPackages map[string]lockfile.WithOffset[struct {
	Integrity string `json:"integrity"`
	Tarball   string `json:"tarball"`
}]

type denoSections struct {
	Npm denoPackages `json:"npm"`
	JSR denoPackages `json:"jsr"`
}

func parseDenoLock(r *lockfile.Reader) error {
	var header struct {
		Version string                                         `json:"version"`
		Remote  map[string]lockfile.WithOffset[jsontext.Value] `json:"remote"`
	}
	err := r.DecodeJSON(r.Text, &header)
	if err != nil {
		return err
	}
	var sections denoSections
	switch header.Version {
	case "":
		return lockfile.ErrNoFormatVersion
	case "2":
		var lock struct {
			Npm struct {
				Packages denoPackages `json:"packages"`
			} `json:"npm"`
		}
		err = r.DecodeJSON(r.Text, &lock)
		sections.Npm = lock.Npm.Packages
	case "3":
		err = r.DecodeJSON(r.Text, &struct {
			Packages *denoSections `json:"packages"`
		}{&sections})
	default:
		err = r.DecodeJSON(r.Text, &sections)
	}
	if err != nil {
		return err
	}
	for id, p := range sections.Npm {
		line := r.GetLineNumber(p.Offset)
		name, version := splitNameAndVersion(id)
		if version, _, _ = strings.Cut(version, "_"); version == "" {
			r.DeferError(fmt.Errorf("the package on line %d has no version", line))
			continue
		}
		addPackage(r, line, name, version, p.Value.Tarball, p.Value.Integrity, lockfile.Entry{})
	}
	for id, p := range sections.JSR {
		name, _ := splitNameAndVersion(id)
		r.AddEntry(r.GetLineNumber(p.Offset), name, "", lockfile.Entry{SkipReason: "it comes from JSR, which the mirror does not serve"})
	}
	for moduleURL, hash := range header.Remote { // The modules of one origin are duplicates, and yield one entry.
		r.AddEntry(r.GetLineNumber(hash.Offset), lockfile.FormatOrigin(moduleURL), "", lockfile.Entry{SkipReason: lockfile.SkipDirectURL})
	}
	return nil
}
