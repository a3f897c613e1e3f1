package lockfiles

import (
	"cmp"
	"slices"
	"strings"

	"offing/internal/ecosystem/lockfile"
	"offing/storage/digest"
)

type pipenvPackage struct {
	Version string   `json:"version"`
	Index   string   `json:"index"`
	Hashes  []string `json:"hashes"`
	Git     string   `json:"git"`
	File    string   `json:"file"`
	Path    string   `json:"path"`
}

func parsePipfileLock(r *lockfile.Reader) error {
	var lock struct {
		Meta *struct {
			Sources []struct {
				Name string `json:"name"`
				URL  string `json:"url"`
			} `json:"sources"`
		} `json:"_meta"`
		// Categories are "default", "develop" and any that the Pipfile adds.
		Categories map[string]map[string]lockfile.WithOffset[pipenvPackage] `json:",embed"`
	}
	if err := r.DecodeJSON(r.Text, &lock); err != nil {
		return err
	}
	if lock.Meta == nil {
		return lockfile.ErrNoFormatVersion
	}
	indexURLs := map[string]string{"": r.Format.Descriptor.GetDefaultUpstream()}
	for _, source := range slices.Backward(lock.Meta.Sources) { // A package that names no index comes from the first.
		indexURLs[source.Name], indexURLs[""] = source.URL, source.URL
	}
	for _, packages := range lock.Categories {
		for name, located := range packages {
			p, version := located.Value, strings.TrimLeft(located.Value.Version, "= ")
			e := lockfile.Entry{Indexes: []string{cmp.Or(indexURLs[p.Index], indexURLs[""])}}
			switch source := cmp.Or(p.File, p.Path); {
			case p.Git != "":
				e.SkipReason = lockfile.SkipGitSource
			case source == ".":
				e.SkipReason = lockfile.SkipWorkspaceMember
			case source != "":
				e = newSourceEntry(r, source, name, version)
			}
			for _, hash := range p.Hashes {
				if parsed, err := digest.Parse(hash); err == nil {
					e.Artifacts = append(e.Artifacts, lockfile.Artifact{Digests: []digest.Digest{parsed}})
				}
			}
			r.AddEntry(r.GetLineNumber(located.Offset), name, version, e)
		}
	}
	return nil
}
