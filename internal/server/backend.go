package server

import (
	"context"
	"time"

	"offing/internal/ecosystem"
	"offing/internal/server/alert"
	"offing/internal/server/exposure"
	"offing/registry"
	"offing/registry/mirror"
	"offing/registry/osv"
	"offing/registry/policy"
	"offing/registry/upstream"
)

// backend is an ecosystem's Backend, connected to the mirror.
type backend struct {
	*ecosystem.Backend
	routes     *upstream.RouteTable
	handler    registry.Handler
	advisories exposure.Source
}

func (s *Server) listBackendStatuses(ring *policy.Ring) (statuses []ecosystem.ComponentStatus) {
	for _, b := range s.backends {
		if b.ListStatuses != nil {
			statuses = append(statuses, b.ListStatuses(ring)...)
		}
	}
	return statuses
}

func (s *Server) newBackendDeps(descriptor *registry.Descriptor) ecosystem.BackendDeps {
	cfg := s.opts.Config
	return ecosystem.BackendDeps{
		Client: s.client, Store: s.store, Log: s.opts.Log, Now: s.opts.Now, Failures: s.failures,
		Refresh:         time.Duration(cfg.Refresh),
		AdvisoryRefresh: time.Duration(cfg.OSV.Refresh),
		MaxIndexSize:    int64(cfg.Limits.Index),
		AdvisoriesOff:   s.feed == nil,
		ListRings:       s.listRings,
		RaiseAlert: func(key, text, version string) {
			s.alerts.RaiseAlert(alert.Alert{Key: key, Kind: descriptor.ID, Text: text, Version: version})
		},
		NotifyAdvisoriesChanged: func() { s.exposureQueue.AddChangedEcosystem(descriptor.ID) },
	}
}

func (s *Server) openBackend(ctx context.Context, descriptor *registry.Descriptor) (*backend, error) {
	cfg := s.opts.Config
	built, err := cfg.Backends[descriptor.ID].NewBackend(ctx, s.newBackendDeps(descriptor))
	if err != nil {
		return nil, err
	}
	routes := upstream.NewRouteTable(built.Routes)
	repository := mirror.Ecosystem{Descriptor: descriptor, Routes: routes, GetAdvisories: func() (*osv.Index, time.Time, error) {
		if !s.usesFeed(descriptor) {
			return nil, time.Time{}, nil
		}
		index, syncedAt, err := s.feed.GetIndex(descriptor.OSVEcosystem)
		return index, syncedAt.Add(time.Duration(cfg.OSV.Refresh)), err
	}}
	source := exposure.Source{Descriptor: descriptor, GetIndex: func() (*osv.Index, error) {
		index, _, err := repository.GetAdvisories()
		return index, err
	}}
	source.IsPrivate = func(name string) bool { return routes.SelectRoute(descriptor, name).IsPrivate() }
	repository.Threshold, source.Threshold = built.Threshold, built.Threshold
	repository.OnNameConflict, repository.PopularNames = s.raiseConfusionAlert, s.popularNames[descriptor.ID]
	if s.usesFeed(descriptor) {
		repository.GetExportExpiry = s.feed.GetExportExpiry
	}
	if s.usesFeed(descriptor) && descriptor.IsOptional {
		repository.ActivateAdvisories = func(ctx context.Context) { s.feed.ActivateEcosystem(ctx, descriptor.OSVEcosystem) }
	}
	if own := built.Advisories; own != nil {
		repository.GetAdvisories, source.GetIndex = own.GetAdvisories, own.GetIndex
	}
	return &backend{built, routes, built.NewHandler(s.mirror.AddRepository(repository), routes), source}, nil
}
