package metadata

// This file keeps the probes of a registry.FileSource current if registry.Descriptor.HasMutableFiles is true.

import (
	"cmp"
	"net/http"
	"slices"
	"time"

	"offing/registry"
	"offing/registry/upstream"
)

// NeedsReprobe reports whether upstream should be asked about f again before a download at now. That happens once a day
// for a file that has been downloaded, and otherwise after each refresh interval.
func (s *Store) NeedsReprobe(f *FileRecord, now time.Time) bool {
	interval := s.opts.RefreshInterval
	if f.Digest != "" && f.Removed.IsZero() {
		interval = max(interval, removalCheckInterval)
	}
	return now.Sub(f.ProbedAt) >= interval
}

// ReprobeFile records whether upstream has replaced or removed the file called name. Like a revalidation, it is optional:
// it waits for at most registry.RefreshTimeout, and does nothing during the back-off after a failure.
func (s *Store) ReprobeFile(p *Package, name string, incoming *http.Request) {
	if !p.allowOptionalRequest() {
		return
	}
	ctx := s.backgroundCtx
	if incoming != nil {
		ctx = upstream.WithVia(ctx, incoming)
	}
	s.WaitForUpstream(p, p.probeJobs.JoinOrStart(name, func() (struct{}, error) {
		var files []registry.File
		err := s.sendProbe(p, func() (err error) {
			files, err = p.fileSource.ProbeFiles(ctx, p.ID.Name, name)
			return err
		})
		if err != nil && !upstream.IsNotFound(err) {
			p.delayOptionalRequests()
			return struct{}{}, nil
		}
		now, i := s.opts.Now(), slices.IndexFunc(files, func(file registry.File) bool { return file.Name == name })
		s.commitRecord(p, nil, func(r *PackageRecord) *PackageRecord {
			return r.withEditedFiles(func(f *FileRecord) {
				switch {
				case f.Name != name:
				case i < 0 || err != nil:
					f.ProbedAt, f.Removed = now, cmp.Or(f.Removed, now)
				default:
					f.applyReprobe(files[i], now)
				}
			})
		})
		return struct{}{}, nil
	}))
}

// applyReprobe updates f, which upstream describes as current at now. A later publish time alone does not restart the
// age of pinned content, because a caching upstream reports the time of its own copy.
func (f *FileRecord) applyReprobe(current registry.File, now time.Time) {
	current.Published = normalizeTime(current.Published)
	isReplaced := f.Digest == "" && !f.Published.IsZero() && current.Published.After(f.Published)
	if f.Checksum != "" && current.Checksum != "" {
		isReplaced = f.Checksum != current.Checksum
	}
	if f.ProbedAt, f.Removed = now, (time.Time{}); isReplaced {
		f.File, f.Replaced = current, now
	}
}

// withUnlistedVersionsDue returns the partial record r, whose index has just changed, with a removal check due for each
// file of a version that the index does not list.
func (r *PackageRecord) withUnlistedVersionsDue() *PackageRecord {
	if !r.IsPartial {
		return r
	}
	isListed := map[string]bool{}
	for _, f := range r.FileList.Files {
		isListed[f.Version] = isListed[f.Version] || !f.IsUnlisted
	}
	isDue := func(f *FileRecord) bool { return !isListed[f.Version] && f.Removed.IsZero() }
	if !r.FileList.ContainsFunc(isDue) {
		return r
	}
	return r.withEditedFiles(func(f *FileRecord) {
		if isDue(f) {
			f.ProbedAt = time.Time{}
		}
	})
}
