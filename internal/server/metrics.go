package server

import (
	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/collectors"
)

// registerMetrics registers the metrics of the process, the store and the OSV feed.
func (s *Server) registerMetrics() {
	var (
		buildInfo     = prometheus.NewDesc("offing_build_info", "Always 1, labelled with the version.", []string{"version"}, nil)
		storeUp       = prometheus.NewDesc("offing_store_up", "Whether the store is available.", nil, nil)
		advisoryCount = prometheus.NewDesc("offing_advisories", "Number of loaded advisories.", []string{"ecosystem"}, nil)
		syncTime      = prometheus.NewDesc("offing_advisories_synced_timestamp_seconds", "Time of the last advisory sync; 0 if none are loaded.", []string{"ecosystem"}, nil)
	)
	collect := func(out chan<- prometheus.Metric) {
		emitGauge := func(desc *prometheus.Desc, value float64, labels ...string) {
			out <- prometheus.MustNewConstMetric(desc, prometheus.GaugeValue, value, labels...)
		}
		emitGauge(buildInfo, 1, s.opts.Version)
		if s.store.Err() == nil {
			emitGauge(storeUp, 1)
		} else {
			emitGauge(storeUp, 0)
		}
		for _, p := range s.protocols {
			if !s.usesFeed(p) || !s.feed.IsActive(p.OSVEcosystem) {
				continue
			}
			var count, timestamp float64
			if index, syncedAt, err := s.feed.GetIndex(p.OSVEcosystem); err == nil {
				count, timestamp = float64(index.Len()), float64(syncedAt.Unix())
			}
			emitGauge(advisoryCount, count, p.ID)
			emitGauge(syncTime, timestamp, p.ID)
		}
	}
	s.metrics.MustRegister(
		prometheus.CollectorFunc(collect),
		collectors.NewGoCollector(),
		collectors.NewProcessCollector(collectors.ProcessCollectorOpts{}),
	)
}
