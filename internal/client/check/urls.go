package check

import (
	"context"
	"errors"
	"fmt"
	"slices"

	"offing/internal/api"
	"offing/internal/ecosystem/lockfile"
	"offing/registry"
)

// URLTarget selects the host that rewritten URLs refer to.
type URLTarget string

// The values of URLTarget.
const (
	PublicTarget URLTarget = "public"
	MirrorTarget URLTarget = "mirror"
)

// rewriteURLs rewrites the URLs in files to target. It never changes a digest.
func (r *Report) rewriteURLs(ctx context.Context, client *api.Client, files []*lockfile.File, target URLTarget, roots *registryRoots, results *entryResults) error {
	initialMessageCount := len(r.Changes) + len(r.Errors)
	specs, specIndexes := collectSpecs(files, func(e *lockfile.Entry) bool {
		return e.IsRewritable() && (e.ThirdPartySource == "" || isDisclosed(results.getResult(e.Spec)))
	})
	locations, err := client.LocateVersions(ctx, specs)
	if err != nil {
		return err
	}
	p := rewritePlanner{target: target, locations: &locations, registryRoots: roots}
	p.mirror = append(p.mirror, locations.Mirror)
	for _, f := range files {
		var rewrites []lockfile.URLRewrite
		for i := range f.Entries {
			e := &f.Entries[i]
			if !e.IsRewritable() {
				continue
			}
			location := &registry.VersionLocation{OmitReason: describeUndisclosed(e)}
			if index, isLocated := specIndexes[e.Spec]; isLocated {
				location = &locations.Versions[index]
			}
			rewrite, err := p.planRewrite(f.Format, e, location)
			if err != nil {
				message := fmt.Sprintf("%s:%d: the URL of %s was not rewritten: %v", e.Path, e.Line, e.Spec, err)
				// This is an error only for a public package whose URL does not already refer to target.
				if atMirror := e.FindBypassOrigin(p.mirror...) == ""; location.Private || p.isOtherRegistry(e) || atMirror == (target == MirrorTarget) {
					r.Changes = append(r.Changes, message)
				} else {
					r.Errors = append(r.Errors, message)
				}
			} else if changesAnyURL(rewrite) {
				rewrites = append(rewrites, rewrite)
			}
		}
		if len(rewrites) == 0 {
			continue
		}
		if err := f.RewriteURLs(rewrites); err != nil {
			r.Errors = append(r.Errors, err.Error())
		} else if target == PublicTarget {
			r.Changes = append(r.Changes, fmt.Sprintf("%s: rewrote %s to public URLs; installing from them bypasses the mirror", f.Path, formatEntryCount(len(rewrites))))
		} else {
			r.Changes = append(r.Changes, fmt.Sprintf("%s: rewrote %s to the mirror's URLs", f.Path, formatEntryCount(len(rewrites))))
		}
	}
	if len(r.Changes)+len(r.Errors) == initialMessageCount {
		r.Changes = append(r.Changes, "No URL needed rewriting.")
	}
	return nil
}

func changesAnyURL(rewrite lockfile.URLRewrite) bool {
	return !slices.EqualFunc(rewrite.Entry.Artifacts, rewrite.URLs, func(artifact lockfile.Artifact, newURL string) bool { return artifact.URL == newURL }) ||
		slices.ContainsFunc(rewrite.Entry.Indexes, func(index string) bool { return index != rewrite.Index })
}

type rewritePlanner struct {
	*registryRoots
	target    URLTarget
	locations *api.Locations
}

// planRewrite returns the new URLs of all files of e, or an error that explains why e must not be rewritten.
func (p *rewritePlanner) planRewrite(format *lockfile.Format, e *lockfile.Entry, location *registry.VersionLocation) (lockfile.URLRewrite, error) {
	rewrite := lockfile.URLRewrite{Entry: e}
	if location.OmitReason != "" && (p.target == PublicTarget || len(location.Files) == 0) {
		return rewrite, errors.New(location.OmitReason)
	}
	for _, artifact := range e.Artifacts {
		fileIndex := slices.IndexFunc(location.Files, func(file registry.FileLocation) bool { return file.Name == artifact.Name })
		if fileIndex < 0 {
			return rewrite, fmt.Errorf("upstream has no file %s", artifact.Name)
		}
		file := location.Files[fileIndex]
		if hasDigestMismatch(artifact, file) {
			return rewrite, fmt.Errorf("upstream's %s has a different digest", artifact.Name)
		}
		if len(artifact.Digests) == 0 && artifact.URL != file.URL && p.isOtherRegistry(e) {
			return rewrite, errors.New("it comes from another registry, and has no digest to show that it is the same package")
		}
		rewrite.URLs = append(rewrite.URLs, p.buildFileURL(format, e.Spec, file))
	}
	if len(e.Indexes) > 0 {
		rewrite.Index = format.Rewriter.FormatIndexURL(p.buildIndexURL(format.Descriptor), e.Indexes[0])
	}
	return rewrite, nil
}

func (p *rewritePlanner) buildFileURL(format *lockfile.Format, spec registry.Spec, file registry.FileLocation) string {
	switch {
	case p.target == MirrorTarget:
		return p.locations.Mirror + spec.Ecosystem + "/" + format.Rewriter.BuildMirrorPath(spec, file.Name)
	case format.Rewriter.OmitsPublicURLs && lockfile.HasURLPrefix(file.URL, format.Descriptor.GetDefaultUpstream()):
		return ""
	}
	return file.URL
}

func (p *rewritePlanner) buildIndexURL(descriptor *registry.Descriptor) string {
	if p.target == PublicTarget {
		return p.locations.Upstreams[descriptor.ID]
	}
	return p.locations.Mirror + descriptor.ID + "/" + descriptor.IndexPath
}
