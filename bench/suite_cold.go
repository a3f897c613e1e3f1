package main

import (
	"fmt"
	"slices"
	"time"

	"golang.org/x/sync/errgroup"

	"offing/internal/testutil/fakenpm"
)

func newColdSuite() suite {
	return suite{name: "cold", title: "Cold requests", rows: []row{
		{"npm-1mb", "1 MB packument", newColdIndexMeasurement(npm1MB)},
		{"npm-15mb", "15 MB packument", newColdIndexMeasurement(npm15MB)},
		{"first-byte", "First byte of a 20 MB file from a slow upstream, relative to a direct request", measureFirstByte},
		{"herd-index", "Upstream fetches for 100 clients of one index", newCoalescingMeasurement(false)},
		{"herd-file", "Upstream fetches for 100 clients of one 2 MB file", newCoalescingMeasurement(true)},
	}}
}

// runColdRounds publishes a new package in each round and calls measure with it for every mirror.
func runColdRounds[T any](b *benchmark, s packageSpec, measure func(*server, *testPackage) (T, error)) ([]*server, map[*server][]T, error) {
	mirrors, err := b.getMirrors(s.ecosystem)
	if err != nil {
		return nil, nil, err
	}
	var p *testPackage
	samples, err := runInterleaved(b.rounds, mirrors,
		func() (err error) { p, err = b.publishNewPackage(s); return err },
		func(mirror *server) (T, error) {
			defer mirror.pid.waitUntilIdle()
			return measure(mirror, p)
		})
	return mirrors, samples, err
}

// A timing is the client's latency for one request, and the server's CPU time until it was idle again.
type timing struct{ latency, cpu time.Duration }

func timeRequest(s *server, fetch func() (*httpResponse, error)) (timing, error) {
	before := s.pid.waitUntilIdle()
	response, err := fetch()
	if err != nil {
		return timing{}, err
	}
	return timing{response.duration, s.pid.waitUntilIdle() - before}, nil
}

func computeMedianTiming(samples []timing) timing {
	var latencies, times []time.Duration
	for _, sample := range samples {
		latencies, times = append(latencies, sample.latency), append(times, sample.cpu)
	}
	return timing{computeMedian(latencies), computeMedian(times)}
}

func (c timing) String() string {
	if c.cpu == 0 {
		return formatDuration(c.latency)
	}
	return fmt.Sprintf("%s (CPU %s)", formatDuration(c.latency), formatDuration(c.cpu))
}

func newColdIndexMeasurement(s packageSpec) func(*benchmark) (result, error) {
	return func(b *benchmark) (result, error) {
		mirrors, samples, err := runColdRounds(b, s, func(mirror *server, p *testPackage) (timing, error) {
			return timeRequest(mirror, func() (*httpResponse, error) { return b.getIndex(mirror, p, mirror.newIndexRequest(p)) })
		})
		if err != nil {
			return result{}, err
		}
		offingTiming := computeMedianTiming(samples[mirrors[0]])
		r := result{value: offingTiming.String(), cost: float64(offingTiming.latency)}
		if !b.noVerdaccio && samples[mirrors[1]] != nil {
			fraction := float64(offingTiming.latency) / float64(computeMedianTiming(samples[mirrors[1]]).latency)
			r = result{value: formatPercent(fraction) + ": " + r.value, target: "25% of Verdaccio's time", meetsTarget: fraction <= 0.25}
		}
		addServerCells(&r, mirrors[1:], samples, func(timings []timing) string { return computeMedianTiming(timings).String() })
		return r, nil
	}
}

func (p *testPackage) getUpstreamFilePath() string {
	return "/" + fakenpm.TarballPath(p.name, p.getNewestAllowed())
}

func measureFirstByte(b *benchmark) (result, error) {
	b.origin.isThrottled.Store(true)
	defer b.origin.isThrottled.Store(false)
	mirrors, samples, err := runColdRounds(b, file20MB, func(mirror *server, p *testPackage) (time.Duration, error) {
		r, err := b.resolveFileRequest(mirror, p)
		if err != nil {
			return 0, err
		}
		direct, err := b.getFile(p, b.origin.asServer().newTarballRequest(p, p.getNewestAllowed()))
		if err != nil {
			return 0, err
		}
		mirrored, err := b.getFile(p, r)
		if err != nil {
			return 0, err
		}
		return mirrored.timeToFirstByte - direct.timeToFirstByte, nil
	})
	if err != nil {
		return result{}, err
	}
	r := newDurationResult(computeMedian(samples[mirrors[0]]), 20*time.Millisecond)
	r.cost += float64(throttleDelay) // The difference alone can be zero or negative, so it has no meaningful ratio.
	addServerCells(&r, mirrors[1:], samples, func(delays []time.Duration) string { return formatDuration(computeMedian(delays)) })
	return r, nil
}

// newCoalescingMeasurement reports the highest upstream fetch count of any round. The upstream is throttled, so that
// all clients send their requests before the first response.
func newCoalescingMeasurement(file bool) func(*benchmark) (result, error) {
	return func(b *benchmark) (result, error) {
		b.origin.isThrottled.Store(true)
		defer b.origin.isThrottled.Store(false)
		mirrors, samples, err := runColdRounds(b, packageSpec{npm, 40, 100e3, 2e6}, func(mirror *server, p *testPackage) (int64, error) {
			path, fetch := "/"+p.name, func() (*httpResponse, error) { return b.getIndex(mirror, p, mirror.newIndexRequest(p)) }
			if file {
				path, fetch = p.getUpstreamFilePath(), func() (*httpResponse, error) { return b.getFile(p, mirror.newTarballRequest(p, p.getNewestAllowed())) }
			}
			before := b.origin.getFetchCount(path)
			var clients errgroup.Group
			for range 100 {
				clients.Go(func() error { _, err := fetch(); return err })
			}
			err := clients.Wait()
			return b.origin.getFetchCount(path) - before, err
		})
		if err != nil {
			return result{}, err
		}
		formatMax := func(counts []int64) string { return fmt.Sprint(slices.Max(counts)) }
		r := result{value: formatMax(samples[mirrors[0]]), target: "1", cost: float64(slices.Max(samples[mirrors[0]]))}
		r.meetsTarget = r.value == r.target
		addServerCells(&r, mirrors[1:], samples, formatMax)
		return r, nil
	}
}
