package alert

import (
	"fmt"
	"time"

	"github.com/prometheus/client_golang/prometheus"

	"offing/internal/lib/failure"
)

// WatchFailures raises an alert for each failure that is or becomes active in tracker, and exports the number of active
// failures. Call it once.
func (s *Sender) WatchFailures(tracker *failure.Tracker) {
	tracker.SetListener(func(f failure.Failure) {
		// The hour deduplicates the alerts of replicas that detect the same failure, and of a failure that flaps.
		hour := s.opts.Now().UTC().Truncate(time.Hour).Format(time.RFC3339)
		s.RaiseAlert(Alert{Key: fmt.Sprintf("%s/%s/%s", f.Kind, f.Subject, hour), Kind: f.Kind, Text: f.Text})
	})
	activeCount := prometheus.NewDesc("offing_failures", "Active failures, by kind. A kind with none has no series.", []string{"kind"}, nil)
	s.opts.Metrics.MustRegister(prometheus.CollectorFunc(func(out chan<- prometheus.Metric) {
		counts := map[string]float64{}
		for _, f := range tracker.ListActive() {
			counts[f.Kind]++
		}
		for kind, count := range counts {
			out <- prometheus.MustNewConstMetric(activeCount, prometheus.GaugeValue, count, kind)
		}
	}))
}
