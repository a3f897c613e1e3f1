package server

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"slices"
	"strings"
	"time"

	"offing/internal/api"
	"offing/internal/config"
	"offing/internal/ecosystem"
	"offing/internal/lib/sanitize"
	"offing/internal/server/alert"
	"offing/registry"
	"offing/registry/osv"
	"offing/registry/policy"
)

// maxReasonLength limits api.AdvisoryAcceptance.Reason.
const maxReasonLength = 2000

// newFeed returns the OSV feed of the ecosystems that have an OSV name, or nil if advisories are off.
func (s *Server) newFeed() *osv.Feed {
	cfg := s.opts.Config.OSV
	if cfg.Source == config.SourceOff {
		return nil
	}
	var ecosystems []osv.Ecosystem
	protocolsByOSVName := map[string]*registry.Descriptor{}
	for _, p := range s.protocols {
		if p.OSVEcosystem != "" {
			ecosystems = append(ecosystems, osv.Ecosystem{ID: p.ID, Name: p.OSVEcosystem, NormalizeName: p.FoldName, IsOptional: p.IsOptional})
			protocolsByOSVName[p.OSVEcosystem] = p
		}
	}
	return osv.New(osv.Options{
		Source:     cmp.Or(string(cfg.Source), osv.DefaultSource),
		Ecosystems: ecosystems,
		Refresh:    time.Duration(cfg.Refresh),
		MaxAge:     time.Duration(cfg.MaxAge),
		Failures:   s.failures,
		Client:     s.client,
		Store:      s.store.Objects,
		NewSignal:  s.store.NewSignal,
		Now:        s.opts.Now,
		Log:        s.opts.Log,
		Progress:   s.opts.Progress,
		OnChange: func(name string, packages []string) {
			s.exposureQueue.AddChangedPackages(protocolsByOSVName[name], packages)
		},
	})
}

// usesFeed reports whether the OSV feed supplies the advisories of p.
func (s *Server) usesFeed(p *registry.Descriptor) bool { return s.feed != nil && p.OSVEcosystem != "" }

// SyncAdvisories synchronises the OSV feed immediately. It does nothing if advisories are off.
func (s *Server) SyncAdvisories(ctx context.Context) error {
	if s.feed == nil {
		return nil
	}
	return s.feed.Sync(ctx)
}

// WaitForAdvisories returns the result of the first sync of Serve. It returns nil if advisories are off.
func (s *Server) WaitForAdvisories(ctx context.Context) error {
	if s.feed == nil {
		return nil
	}
	return s.feed.WaitForFirstSync(ctx)
}

// acceptAdvisories removes the advisories that the rejected export of in.Ecosystem lacks. The audit event is durable
// before any advisory is removed.
func (s *Server) acceptAdvisories(ctx context.Context, caller *registry.Caller, in api.AdvisoryAcceptance) (api.AcceptedAdvisories, error) {
	var result api.AcceptedAdvisories
	i := slices.IndexFunc(s.protocols, func(p *registry.Descriptor) bool { return strings.EqualFold(p.ID, in.Ecosystem) })
	if i < 0 {
		return result, registry.NewInvalidInputError("this mirror does not serve %.100q; name the ecosystem as the alert does, such as npm", in.Ecosystem)
	}
	reason := strings.TrimSpace(in.Reason)
	if reason == "" || len(reason) > maxReasonLength {
		return result, registry.NewInvalidInputError("a reason of at most %d bytes is required; pass --reason", maxReasonLength)
	}
	id, osvName, source := s.protocols[i].ID, s.protocols[i].OSVEcosystem, s.backends[i].Advisories
	if source == nil && s.feed == nil {
		return result, registry.NewError(registry.ErrConflict, "advisories are off, so there is no export to accept")
	}
	if source == nil {
		source = &ecosystem.Advisories{
			GetShrunkError: func() *osv.ShrunkError { return s.feed.GetShrunkError(osvName) },
			AcceptExport: func(ctx context.Context, accepted *osv.ShrunkError) error {
				return s.feed.AcceptExport(ctx, osvName, accepted)
			},
		}
	}
	shrunk := source.GetShrunkError()
	if shrunk == nil {
		return result, registry.NewError(registry.ErrConflict, "the %s export has not been rejected, so there is nothing to accept", id)
	}
	event := api.NewCallerEvent(caller, api.EventRule)
	event.Time, event.Action, event.Subject = s.opts.Now().UTC(), "accept", fmt.Sprintf("%s advisories: %v", id, shrunk)
	event.Reason = sanitize.MaskSecrets(reason)
	if err := s.auditLog.CommitEvents(ctx, event); err != nil {
		return result, registry.NewError(registry.ErrUnavailable, "nothing was changed, because the audit log cannot be written: %v", err)
	}
	err := source.AcceptExport(ctx, shrunk)
	if current := source.GetShrunkError(); current != nil {
		event.Action, event.Reason = "failed", cmp.Or(err, error(current)).Error()
		s.auditLog.AddEvents(event)
		return result, registry.NewError(registry.ErrConflict, "no advisory was removed: %s; check the export, and try again", event.Reason)
	}
	index, err := s.backends[i].advisories.GetIndex()
	return api.AcceptedAdvisories{Ecosystem: id, PreviousCount: shrunk.KnownCount, Count: index.Len()}, err
}

// raiseConfusionAlert reports, once for each private package, that a public package of its name is malware.
func (s *Server) raiseConfusionAlert(pkg policy.Package, advisoryIDs []string) {
	s.alerts.RaiseAlert(alert.Alert{
		Key: "dependency_confusion/" + pkg.String(), Kind: "dependency_confusion", Package: pkg.String(), Advisories: advisoryIDs,
		Text: fmt.Sprintf("Possible dependency confusion: a public package with the name of the private %s is malware (%s). The private package is still served. "+
			"Check that no client installs this name from the public registry, and that the private upstream does not proxy it.", pkg, strings.Join(advisoryIDs, ", ")),
	})
}

// checkReadiness fails until the rules are readable and every ecosystem that the OSV source contains is loaded. A
// partial copy of the export may omit ecosystems: those are reported in warning, and their requests fail with 503.
// An optional ecosystem does not affect readiness. Nor does an unavailable store, because the mirror keeps serving
// cached content.
func (s *Server) checkReadiness() (warning, err error) {
	if _, err := s.changeLog.GetRuleSet(); err != nil {
		return nil, registry.NewError(registry.ErrUnavailable, "%v", err)
	}
	var missing []error
	isAnyLoaded := false
	for _, p := range s.protocols {
		if !s.usesFeed(p) || p.IsOptional {
			continue
		}
		switch _, _, err := s.feed.GetIndex(p.OSVEcosystem); {
		case err == nil:
			isAnyLoaded = true
		case errors.Is(err, fs.ErrNotExist):
			missing = append(missing, err)
		default:
			return nil, err
		}
	}
	if len(missing) > 0 && !isAnyLoaded {
		return nil, missing[0]
	}
	return errors.Join(missing...), nil
}
