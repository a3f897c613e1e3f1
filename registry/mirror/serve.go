package mirror

import (
	"bytes"
	"context"
	"errors"
	"net/http"
	"slices"
	"time"

	"offing/internal/lib/response"
	"offing/registry"
	"offing/registry/download"
	"offing/registry/index"
	"offing/registry/metadata"
	"offing/registry/policy"
	"offing/registry/upstream"
	"offing/storage/digest"
)

var varyHeader = []string{"Accept, Accept-Encoding"}

// ServeIndex implements registry.Repository.
func (r *Repository) ServeIndex(w http.ResponseWriter, req *registry.Request, name string, format registry.IndexFormat) error {
	acceptsGzip := req.AcceptsGzip()
	rendered, s, err := r.getIndexResponse(req, name, index.Request{Format: format, AcceptsGzip: acceptsGzip})
	if err != nil {
		if denial, ok := errors.AsType[*registry.DeniedError](err); ok {
			return r.recordDenial(req, denial)
		}
		return err
	}
	if hidden := s.GetSummary().Hidden; hidden != nil {
		r.opts.Observer.RecordHiddenVersions(req, s.Package, hidden)
	}
	w.Header()["Vary"] = varyHeader
	rendered.WriteResponse(w, req.Request, acceptsGzip)
	return nil
}

// RenderIndex implements registry.Repository.
func (r *Repository) RenderIndex(req *registry.Request, name string, format registry.IndexFormat) ([]byte, error) {
	rendered, _, err := r.getIndexResponse(req, name, index.Request{Format: format})
	if err != nil {
		return nil, err
	}
	if !rendered.IsGzip {
		return rendered.Body, nil
	}
	var body bytes.Buffer
	err = rendered.DecompressTo(&body)
	return body.Bytes(), err
}

// getIndexResponse completes request with the package's snapshot and returns its response. If the stored index is
// lost, it recovers the index and retries once.
func (r *Repository) getIndexResponse(req *registry.Request, name string, request index.Request) (*response.Cached, Snapshot, error) {
	ctx := req.Context()
	for isRetry := false; ; isRetry = true {
		s, err := r.GetSnapshot(ctx, name, SnapshotRequest{Ring: req.Caller.Ring, incoming: req.Request, acceptsStale: true})
		if err != nil {
			return nil, s, err
		}
		if s.Record.IsPartial && s.Record.IsMissing {
			return nil, s, registry.NewNotFoundError("upstream has no index of %s", s.Package)
		}
		request.Result, request.Source, request.BaseURL = s.Result, &s.Record.Index, req.BaseURL
		request.PinnedVisibility = s.getPinnedVisibility(req)
		if rendered, ok := r.indexes.FindResponse(request); ok {
			return rendered, s, nil
		}
		p, record := s.State, s.Record
		rendered, err := r.indexes.RenderResponse(ctx, request, func(ctx context.Context) (*registry.Index, error) {
			return r.Metadata.GetIndex(ctx, p, record)
		})
		if isRetry || !errors.Is(err, metadata.ErrIndexLost) {
			return rendered, s, err
		}
		if err := r.Metadata.RecoverIndex(ctx, p); err != nil {
			return nil, s, err
		}
	}
}

// AuthorizeDownload implements registry.Repository.
func (r *Repository) AuthorizeDownload(req *registry.Request, name, file string) error {
	_, _, err := r.authorizeFile(req, name, file)
	return err
}

// AuthorizePackage implements registry.Repository.
func (r *Repository) AuthorizePackage(req *registry.Request, name string) error {
	_, err := r.getAdmittedPackage(name, req.Caller.Ring)
	if denial, ok := errors.AsType[*registry.DeniedError](err); ok {
		return r.recordDenial(req, denial)
	}
	return err
}

// ServeFile implements registry.Repository.
func (r *Repository) ServeFile(w http.ResponseWriter, req *registry.Request, name, file string) error {
	s, ref, err := r.authorizeFile(req, name, file)
	if err != nil {
		return err
	}
	isDelivery := !ref.IsSidecar && !s.IsGraphFile(ref.Index) && req.Method != http.MethodHead
	if isDelivery && s.IsInspectionDue(ref.Index) {
		return r.serveUninspected(w, req, s, ref)
	}
	return r.writeFile(w, req, s, ref, func(fileDigest digest.Digest) {
		r.setChecksumHeader(w.Header(), &s.Files[ref.Index].File)
		if isDelivery {
			r.recordDownload(&s, ref.Index)
			r.reportDelivery(w, req, &s, ref.Index, fileDigest)
		}
	})
}

// writeFile serves the file or sidecar ref of s from the store or from upstream, and calls onStart before the first byte.
func (r *Repository) writeFile(w http.ResponseWriter, req *registry.Request, s Snapshot, ref metadata.FileRef, onStart func(digest.Digest)) error {
	if isServed, err := r.downloads.ServeStored(w, req.Request, s.Files[ref.Index].GetDigest(ref.IsSidecar), onStart); isServed || err != nil {
		return err
	}
	err := r.downloads.FetchAndServe(w, req.Request, r.newDownloadTarget(s, ref), onStart)
	if s.IsPartial && upstream.IsNotFound(err) { // No index has confirmed the file since its probe.
		return registry.NewNotFoundError("upstream no longer has the file %q of %s", s.Files[ref.Index].Name, s.Package)
	}
	return err
}

// authorizeFile evaluates one download, from the package's record alone, and records a denial.
func (r *Repository) authorizeFile(req *registry.Request, name, file string) (s Snapshot, ref metadata.FileRef, err error) {
	if file == "" {
		return s, ref, registry.NewInvalidInputError("the request names no file")
	}
	s, err = r.GetSnapshot(req.Context(), name, SnapshotRequest{Ring: req.Caller.Ring, incoming: req.Request, file: file})
	return r.authorizeInSnapshot(req, file, s, err)
}

// authorizeInSnapshot completes authorizeFile. err is the failure to obtain s, or nil.
func (r *Repository) authorizeInSnapshot(req *registry.Request, file string, s Snapshot, err error) (_ Snapshot, ref metadata.FileRef, _ error) {
	if err == nil {
		if ref, err = s.findAllowedFile(file); err == nil || s.isPinnedSidecar(req, file) {
			return s, ref, nil
		}
	}
	denial, isDenied := errors.AsType[*registry.DeniedError](err)
	if isDenied && (denial.Verdict.Kind == policy.Held || denial.Verdict.Kind == policy.Suspicious) {
		r.reloadSharedState(s, denial.Verdict)
		if s, err = r.evaluateCurrent(s.State, req.Caller.Ring); err == nil {
			ref, err = s.findAllowedFile(file)
		}
		denial, isDenied = errors.AsType[*registry.DeniedError](err)
	}
	if isDenied {
		r.downloadCounts[denial.Verdict.Kind].Inc()
		err = r.recordDenial(req, denial)
	}
	return s, ref, err
}

// recordDenial records denial, which concurrent requests may share, and returns a copy for the caller of req.
func (r *Repository) recordDenial(req *registry.Request, denial *registry.DeniedError) error {
	r.opts.Observer.RecordDenial(req, denial)
	addressed := *denial
	addressed.Rights = req.Caller.Rights
	return &addressed
}

// findAllowedFile returns the file or sidecar called name, or the reason why it cannot be downloaded.
func (s *Snapshot) findAllowedFile(name string) (metadata.FileRef, error) {
	switch ref, ok := s.findFileRef(name); {
	case !ok && s.Descriptor.UploadWindow == 0: // name is a version.
		return ref, s.NewEvaluator().BuildUnlistedError(name)
	case !ok:
		return ref, registry.NewNotFoundError("upstream does not list the file %q for %s", name, s.Package)
	case !s.IsDownloadable(ref.Index):
		return ref, s.NewEvaluator().BuildDenial(&s.Files[ref.Index])
	default:
		return ref, nil
	}
}

// recordDownload adds the delivery of a file to the package's usage statistics.
func (r *Repository) recordDownload(s *Snapshot, index int) {
	isWaived := s.IsInspectionDue(index) // Report mode has allowed a file whose inspection failed.
	if !isWaived && s.HasWaiver(index) {
		isWaived = slices.ContainsFunc(s.NewEvaluator().DecideFile(index).Waived, policy.Finding.IsFromInspection)
	}
	r.Metadata.RecordDownload(s.State, s.Files[index].Version, s.Now, isWaived && s.Ring.Inspect.Mode == policy.InspectEnforce)
}

// reportDelivery reports a download that is about to start.
func (r *Repository) reportDelivery(w http.ResponseWriter, req *registry.Request, s *Snapshot, index int, fileDigest digest.Digest) {
	file := &s.Files[index]
	delivery := registry.Delivery{Package: s.Package, Version: file.Version, File: file.Name, Digest: fileDigest}
	if s.HasWaiver(index) {
		delivery.Waived = s.NewEvaluator().DecideFile(index).Waived
	}
	if req.ViaGateway {
		w.Header().Set(registry.PackageHeader, delivery.String())
	}
	r.downloadCounts[policy.Allowed].Inc()
	r.opts.Observer.RecordDelivery(req, delivery)
}

func (r *Repository) newDownloadTarget(s Snapshot, ref metadata.FileRef) download.Target {
	p, file := s.State, &s.Files[ref.Index]
	return download.Target{
		Package: p.ID, Route: p.Route, File: file.File, IsSidecar: ref.IsSidecar, Digest: file.GetDigest(ref.IsSidecar),
		GetPinnedDigest: func() digest.Digest {
			current := p.GetRecord().FileList
			if i, ok := current.FindFile(file.Name); ok && current.Files[i].Replaced.Equal(file.Replaced) {
				return current.Files[i].GetDigest(ref.IsSidecar)
			}
			return ""
		},
		PinDigest: func(actual digest.Digest) error { return r.Metadata.PinDigest(p, file.Name, ref.IsSidecar, actual) },
	}
}

// EnsureFileStored fetches the file or sidecar ref of s unless the object store has a valid copy. The caller must have
// checked its visibility. It does not count as a delivery.
func (r *Repository) EnsureFileStored(ctx context.Context, s Snapshot, ref metadata.FileRef) (isFetched bool, err error) {
	return r.downloads.EnsureStored(ctx, r.newDownloadTarget(s, ref))
}

// ListAdvisories implements registry.Repository.
func (r *Repository) ListAdvisories(req *registry.Request, name, version string) ([]policy.Advisory, error) {
	s, err := r.GetSnapshot(req.Context(), name, SnapshotRequest{Ring: req.Caller.Ring, incoming: req.Request, acceptsStale: true})
	if err != nil {
		return nil, err
	}
	return s.NewEvaluator().BuildFacts(&metadata.FileRecord{Name: version, Version: version}).Advisories, nil
}

// RecordUnknownFileDenial implements registry.Repository.
func (r *Repository) RecordUnknownFileDenial(req *registry.Request, name string, fileDigest digest.Digest) {
	// Neither report mode nor a minimum age of zero allows such a file.
	rules := policy.Rules{MinAge: max(req.Caller.Ring.MinAge, time.Second)}
	now := r.GetTime()
	r.opts.Observer.RecordDenial(req, &registry.DeniedError{
		Package: policy.Package{Ecosystem: r.Descriptor.ID, Name: name}, Digest: string(fileDigest),
		Verdict: policy.Decide(&policy.Facts{FirstSeen: now}, &rules, policy.Clock{Now: now, FreshUntil: now}),
	})
}

// NewAgeChecker implements registry.Repository.
func (r *Repository) NewAgeChecker(ring *policy.Ring, confirmedAt time.Time) (func(published time.Time) policy.Verdict, error) {
	inputs, advisoriesFreshUntil, err := r.getSharedInputs(ring)
	if err != nil {
		return nil, err
	}
	rules := inputs.RuleSet.SelectRules(ring, policy.Package{}, func(policy.Package) bool { return false })
	rules.Excluded = false
	now := r.newClock(advisoriesFreshUntil, confirmedAt)
	return func(published time.Time) policy.Verdict {
		return policy.Decide(&policy.Facts{Published: published}, &rules, now)
	}, nil
}

// WithUpstreamTimeout implements registry.Repository.
func (r *Repository) WithUpstreamTimeout(ctx context.Context) (context.Context, context.CancelFunc) {
	if r.upstreams.IsFailing(r.Routes.GetPublic()) {
		return context.WithTimeout(ctx, 0)
	}
	return context.WithTimeout(ctx, registry.RefreshTimeout)
}
