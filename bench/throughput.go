package main

import (
	"errors"
	"fmt"
	"net/http"
	"strings"
	"time"

	"github.com/dustin/go-humanize"
)

// A route is a request to send repeatedly. fetchAndVerify warms a mirror, and returns the request and its verified
// response.
type route struct {
	fetchAndVerify func(b *benchmark, s *server, p *testPackage) (request, *httpResponse, error)
	// fromDisk makes the bare Go server read the response from disk. revalidate sends conditional requests.
	fromDisk, revalidate bool
	// offingOnly excludes the peers, which need not implement the route.
	offingOnly bool
}

// newIndexRoute returns a route for a package's index. headers are name and value pairs that override the defaults.
func newIndexRoute(headers ...string) route {
	return route{fetchAndVerify: func(b *benchmark, s *server, p *testPackage) (request, *httpResponse, error) {
		r := s.newIndexRequest(p)
		for i := 0; i < len(headers); i += 2 {
			r = r.withHeader(headers[i], headers[i+1])
		}
		response, err := b.getIndex(s, p, r)
		return r, response, err
	}}
}

var fileRoute = route{fromDisk: true, fetchAndVerify: func(b *benchmark, s *server, p *testPackage) (request, *httpResponse, error) {
	r, err := b.resolveFileRequest(s, p)
	if err != nil {
		return r, nil, err
	}
	response, err := b.getFile(p, r)
	return r, response, err
}}

// newThroughputMeasurement measures a route on every mirror. target is a fraction of nginx's request rate, or 0 for no
// target.
func newThroughputMeasurement(s packageSpec, measuredRoute route, target float64) func(*benchmark) (result, error) {
	return func(b *benchmark) (result, error) {
		mirrors, err := b.getMirrors(s.ecosystem)
		if err != nil {
			return result{}, err
		}
		if measuredRoute.offingOnly {
			mirrors = mirrors[:1]
		}
		p, err := b.getSharedPackage(s)
		if err != nil {
			return result{}, err
		}
		return b.measureThroughput(mirrors, p, measuredRoute, target)
	}
}

// measureThroughput measures a route on mirrors and on the reference servers. mirrors[0] must be Offing.
func (b *benchmark) measureThroughput(mirrors []*server, p *testPackage, measuredRoute route, target float64) (result, error) {
	references, err := b.getReferenceServers()
	if err != nil {
		return result{}, err
	}
	requests := map[*server]request{}
	var offingResponse *httpResponse
	for _, mirror := range mirrors {
		r, response, err := measuredRoute.fetchAndVerify(b, mirror, p)
		if err := mirror.ignorePeerError(err); err != nil {
			return result{}, err
		}
		if err == nil {
			requests[mirror] = r
		}
		if mirror == mirrors[0] {
			offingResponse = response
		}
	}
	path := fmt.Sprintf("/%s/%d", map[bool]string{true: "file", false: "index"}[measuredRoute.fromDisk], b.nextCount("response"))
	if err := references.saveResponse(path, offingResponse); err != nil {
		return result{}, err
	}
	for _, reference := range []*server{references.nginx, references.bare} {
		if requests[reference], err = b.buildReferenceRequest(references, reference, path, requests[mirrors[0]], offingResponse); err != nil {
			return result{}, err
		}
	}
	bodySize := len(offingResponse.raw)
	if measuredRoute.revalidate {
		bodySize = 0
		for s, r := range requests {
			if requests[s], err = b.buildConditionalRequest(r); err != nil {
				delete(requests, s)
			}
			if err := s.ignorePeerError(err); err != nil {
				return result{}, err
			}
		}
	}
	r, err := b.compareThroughput(append([]*server{mirrors[0], references.nginx, references.bare}, mirrors[1:]...), requests, target)
	r.addCell("Body", formatSize(bodySize))
	return r, err
}

// buildConditionalRequest returns r with If-None-Match set to its response's ETag, after verifying that it returns 304.
func (b *benchmark) buildConditionalRequest(r request) (request, error) {
	response, err := b.sendRequest(r)
	if err != nil {
		return r, err
	}
	r = r.withHeader("If-None-Match", response.header.Get("ETag"))
	r.status = http.StatusNotModified
	_, err = b.sendRequest(r)
	return r, err
}

// A loadSample is the result of one round of load on one server.
type loadSample struct {
	requests   int
	perSecond  float64
	cpu        time.Duration // per request
	isExtended bool
}

// runLoadRound runs wrk for one round. If too few requests complete to compute a rate, it repeats the round with a
// longer duration.
func (b *benchmark) runLoadRound(s *server, r request) (loadSample, error) {
	for _, duration := range []time.Duration{b.duration, b.duration + 12*time.Second} {
		before := s.pid.waitUntilIdle()
		stats, err := b.runWrk(r, duration)
		cpuTime := s.pid.getCPUTime() - before
		s.pid.waitUntilIdle()
		if err != nil {
			return loadSample{}, err
		}
		if isExtended := duration != b.duration; stats.requests >= 2*connectionCount || isExtended && stats.requests > 0 {
			return loadSample{stats.requests, stats.perSecond, cpuTime / time.Duration(stats.requests), isExtended}, nil
		}
	}
	return loadSample{}, errors.New("no request completed while wrk ran")
}

func computeMedianLoad(samples []loadSample) loadSample {
	var rates []float64
	var times []time.Duration
	for _, sample := range samples {
		rates, times = append(rates, sample.perSecond), append(times, sample.cpu)
	}
	return loadSample{perSecond: computeMedian(rates), cpu: computeMedian(times)}
}

// compareThroughput runs load on each server with its entry of requests. servers[0] must be Offing and servers[1]
// nginx.
func (b *benchmark) compareThroughput(servers []*server, requests map[*server]request, target float64) (result, error) {
	if b.isComparison() {
		sample, err := b.runLoadRound(servers[0], requests[servers[0]])
		return result{value: humanize.Comma(int64(sample.perSecond)) + " requests/s", cost: 1 / sample.perSecond}, err
	}
	last := map[*server]loadSample{}
	samples, err := runInterleaved(b.rounds, servers, nil, func(s *server) (sample loadSample, err error) {
		if _, ok := requests[s]; !ok {
			return loadSample{}, errors.New("not measured, because its response failed verification")
		}
		if !s.isPeer || !last[s].isExtended { // A slow peer gets only one extended round.
			last[s], err = b.runLoadRound(s, requests[s])
		}
		return last[s], err
	})
	if err != nil {
		return result{}, err
	}
	offingLoad, nginx := computeMedianLoad(samples[servers[0]]), computeMedianLoad(samples[servers[1]])
	r := result{value: formatPercent(offingLoad.perSecond / nginx.perSecond), meetsTarget: offingLoad.perSecond >= target*nginx.perSecond}
	if target > 0 {
		r.target = formatPercent(target)
	}
	r.addCell("nginx, requests/s", humanize.Comma(int64(nginx.perSecond)))
	var cpu []string
	for _, s := range servers {
		if cpuTime := computeMedianLoad(samples[s]).cpu; cpuTime > 0 {
			cpu = append(cpu, s.name+" "+formatDuration(cpuTime))
		}
	}
	r.addCell("CPU per request", strings.Join(cpu, ", "))
	addServerCells(&r, servers[2:], samples, func(samples []loadSample) string {
		return formatPercent(computeMedianLoad(samples).perSecond / nginx.perSecond)
	})
	return r, nil
}
