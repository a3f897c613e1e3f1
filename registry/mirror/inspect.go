package mirror

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"os"
	"slices"
	"sync/atomic"
	"time"

	"offing/registry"
	"offing/registry/download"
	"offing/registry/inspect/content"
	"offing/registry/metadata"
	"offing/registry/policy"
	"offing/registry/upstream"
	"offing/storage/digest"
)

const (
	// scanTimeout limits the reading of one stored archive.
	scanTimeout = 10 * time.Minute
	// sharedScanAge is the age of a record from which the store is checked for another replica's scan first.
	sharedScanAge = 10 * time.Second
)

// InspectFile completes the inspection of file of s, whatever its verdict, and returns a current snapshot. The work
// continues in the background if ctx ends. After an error, the next call resumes it.
func (r *Repository) InspectFile(ctx context.Context, s Snapshot, file int) (_ Snapshot, err error) {
	const maxSteps = 8 // The file, its baseline and a trusted release take three. More need a concurrent change.
	name := s.Files[file].Name
	for range maxSteps {
		if s, err = r.evaluateCurrent(s.State, s.Ring); err == nil {
			s, err = r.loadEvidence(ctx, s)
		}
		if err != nil {
			return s, err
		}
		file, ok := s.FileList.FindFile(name)
		if !ok || !s.IsInspectable(file) || s.GetAssessment(file).IsComplete(file) {
			return s, nil
		}
		task := s.GetAssessment(file).GetTask(file)
		for _, target := range task.Files {
			if err := r.scanFile(ctx, s, target, target != file); err != nil {
				return s, err
			}
		}
		if err := r.lookUpDependencies(ctx, s.State, task.Dependencies); err != nil {
			return s, err
		}
	}
	return s, registry.NewUnavailableError(time.Second, "the inspection of %s of %s did not complete; try again", name, s.Package)
}

// scanFile scans file once for all concurrent callers, and records the result. If a baseline cannot be obtained and a
// retry would not change that, it is recorded without facts, so that everything in the release counts as added.
func (r *Repository) scanFile(ctx context.Context, s Snapshot, file int, isBaseline bool) error {
	p, f := s.State, &s.Files[file]
	_, err := getDerivedState(p).scanJobs.JoinOrStart(f.File, func() (struct{}, error) {
		if s.Now.Sub(s.Record.CheckedAt) > sharedScanAge {
			r.Metadata.WaitForStore(r.Metadata.StartSync(p), registry.RefreshTimeout)
		}
		if scan, ok := new(p.GetUsage()).FindScan(f); ok && scan.Facts != nil {
			return struct{}{}, nil
		}
		err := r.readArchive(s, file)
		r.scanCounts.WithLabelValues(r.Descriptor.ID, map[bool]string{true: "ok", false: "error"}[err == nil]).Inc()
		return struct{}{}, err
	}).Wait(ctx)
	if _, isMismatch := errors.AsType[*digest.MismatchError](err); isBaseline && (isMismatch || upstream.IsNotFound(err) || errors.Is(err, download.ErrTooLarge)) {
		r.Metadata.RecordScan(p, f.Name, metadata.Scan{Digest: f.Digest, Version: content.Version, ScannedAt: r.GetTime()})
		return nil
	}
	return err
}

func (r *Repository) readArchive(s Snapshot, file int) error {
	ctx, f := r.backgroundCtx, &s.Files[file]
	archive, size, storedDigest, err := r.downloads.OpenFile(ctx, r.newDownloadTarget(s, metadata.FileRef{Index: file}))
	if err != nil {
		return err
	}
	defer archive.Close()
	r.scanSlots <- struct{}{}
	defer func() { <-r.scanSlots }()
	ctx, cancel := context.WithTimeout(ctx, scanTimeout)
	defer cancel()
	facts, err := content.Scan(ctx, r.Descriptor, f.File, archive, size)
	if err != nil {
		return registry.NewUnavailableError(time.Second, "cannot inspect %s of %s: %v; try again", f.Name, s.Package, err)
	}
	scan := metadata.Scan{Digest: storedDigest, Version: content.Version, ScannedAt: r.GetTime(), Facts: facts}
	release := content.Release{Descriptor: r.Descriptor, Name: s.Package.Name, Version: f.Version, Facts: facts}
	if r.Descriptor.ParseSidecarManifest == nil {
		manifest, isListed, err := r.Metadata.GetManifest(ctx, s.State, s.Record, file)
		if errors.Is(err, metadata.ErrIndexLost) {
			return r.Metadata.RecoverIndex(ctx, s.State) // The next step of the caller scans the file again.
		} else if err != nil {
			return err
		} else if isListed {
			release.Declared = &manifest
		}
	}
	scan.Signals = slices.DeleteFunc(content.Compare(release), func(s policy.Signal) bool { return s.ID != policy.SignalManifestMismatch })
	r.Metadata.RecordScan(s.State, f.Name, scan)
	return nil
}

// OpenFile stores file of s if necessary, and opens it. It applies no policy, and does not count as a delivery.
func (r *Repository) OpenFile(ctx context.Context, s Snapshot, file int) (*os.File, int64, error) {
	archive, size, _, err := r.downloads.OpenFile(ctx, r.newDownloadTarget(s, metadata.FileRef{Index: file}))
	return archive, size, err
}

// SelectSampleFiles returns those of files, which belong to one version, that represent it.
func (s *Snapshot) SelectSampleFiles(files []int) []int {
	files = slices.DeleteFunc(slices.Clone(files), func(file int) bool { return !s.Files[file].Removed.IsZero() })
	if rules := s.Descriptor.Inspection; rules != nil && rules.SelectSampleFiles != nil {
		names := make([]string, len(files))
		for i, file := range files {
			names[i] = s.Files[file].Name
		}
		samples := rules.SelectSampleFiles(names)
		for i, position := range samples {
			samples[i] = files[position]
		}
		return samples
	}
	return files
}

// allowedFile is a file that its snapshot allows.
type allowedFile struct {
	Snapshot
	index int
}

// serveUninspected serves the file ref of s, and completes the response only if the file is still allowed after its
// inspection.
func (r *Repository) serveUninspected(w http.ResponseWriter, req *registry.Request, s Snapshot, ref metadata.FileRef) error {
	var servedDigest digest.Digest
	var inspected atomic.Pointer[allowedFile]
	inspected.Store(&allowedFile{s, ref.Index})
	gate := download.Gate{
		Check: func(ctx context.Context) error {
			allowed, err := r.inspectAndAuthorize(ctx, req, s, ref.Index)
			if err == nil {
				inspected.Store(&allowed)
				r.recordDownload(&allowed.Snapshot, allowed.index)
			}
			return err
		},
		// The audit event has the waiver of the signals, unless the response starts before they are known.
		OnStart: func() {
			allowed := inspected.Load()
			r.reportDelivery(w, req, &allowed.Snapshot, allowed.index, servedDigest)
		},
	}
	return gate.ServeResponse(w, req.Request, func(w http.ResponseWriter) error {
		return r.writeFile(w, req, s, ref, func(d digest.Digest) { servedDigest = d })
	})
}

// inspectAndAuthorize inspects file of s, evaluates it again, and records a denial.
func (r *Repository) inspectAndAuthorize(ctx context.Context, req *registry.Request, s Snapshot, file int) (allowedFile, error) {
	served := &s.Files[file]
	inspected, err := r.InspectFile(ctx, s, file)
	if err != nil {
		if s.Ring.IsInspectionEnforced() || ctx.Err() != nil {
			return allowedFile{}, fmt.Errorf("inspect %s of %s: %w", served.Name, s.Package, err)
		}
		r.opts.Log.Warn("an inspection failed, and report mode allows the file", "package", s.Package.String(), "file", served.Name, "error", err)
		return allowedFile{s, file}, nil
	}
	current, ref, err := r.authorizeInSnapshot(req, served.Name, inspected, nil)
	if err == nil && (current.IsInspectionDue(ref.Index) || !current.Files[ref.Index].Replaced.Equal(served.Replaced)) {
		err = registry.NewUnavailableError(time.Second, "%s of %s changed during its inspection; try again", served.Name, s.Package)
	}
	return allowedFile{current, ref.Index}, err
}
