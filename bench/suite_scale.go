package main

import (
	"fmt"
	"time"
)

func newScaleSuite() suite {
	return suite{name: "scale", title: "CPU time per byte at ten times the size, relative to the base size", wide: true, rows: []row{
		{"npm-1mb", "npm index, 1 MB and 10 MB", newScaleMeasurement(npm1MB, false)},
		{"npm-15mb", "npm index, 15 MB and 150 MB", newScaleMeasurement(npm15MB, false)},
		{"pypi", "PyPI page, 4,000 and 40,000 files", newScaleMeasurement(pypi4000, false)},
		{"cargo", "cargo index, 300 and 3,000 versions", newScaleMeasurement(crates300, false)},
		{"file", "File, 20 MB and 200 MB", newScaleMeasurement(file20MB, true)},
	}}
}

// cpuPerMegabyte is Offing's CPU time per MB of upstream data.
type cpuPerMegabyte struct{ cold, warm time.Duration }

func newScaleMeasurement(base packageSpec, file bool) func(*benchmark) (result, error) {
	large := base
	if file {
		large.fileSize *= 10
	} else {
		large.versionCount, large.indexSize = 10*base.versionCount, 10*base.indexSize
	}
	return func(b *benchmark) (result, error) {
		o, err := b.getSharedOffing()
		if err != nil {
			return result{}, err
		}
		var cold, warm [2][]time.Duration
		for range b.rounds {
			for i, s := range []packageSpec{base, large} {
				sample, err := b.measureCPUPerMegabyte(o.server, s, file)
				if err != nil {
					return result{}, err
				}
				cold[i], warm[i] = append(cold[i], sample.cold), append(warm[i], sample.warm)
			}
		}
		growth := func(times [2][]time.Duration) float64 {
			return float64(computeMedian(times[1])) / float64(computeMedian(times[0]))
		}
		r := result{value: fmt.Sprintf("cold %.2f, warm %.2f", growth(cold), growth(warm)), target: "1, with 0.2 for noise", meetsTarget: max(growth(cold), growth(warm)) <= 1.2}
		r.cost = max(growth(cold), growth(warm))
		r.addCell("Cold, per MB", formatDuration(computeMedian(cold[0]))+", then "+formatDuration(computeMedian(cold[1])))
		r.addCell("Warm, per MB", formatDuration(computeMedian(warm[0]))+", then "+formatDuration(computeMedian(warm[1])))
		return r, nil
	}
}

func (b *benchmark) measureCPUPerMegabyte(mirror *server, s packageSpec, file bool) (cpuPerMegabyte, error) {
	p, err := b.publishNewPackage(s)
	if err != nil {
		return cpuPerMegabyte{}, err
	}
	r, bytes := mirror.newIndexRequest(p), s.fileSize
	fetch := func() (*httpResponse, error) { return b.getIndex(mirror, p, r) }
	if file {
		defer b.origin.documents.Delete(p.getUpstreamFilePath())
		r, err = b.resolveFileRequest(mirror, p)
		fetch = func() (*httpResponse, error) { return b.getFile(p, r) }
	} else {
		bytes, err = b.getUpstreamIndexSize(p)
	}
	if err != nil {
		return cpuPerMegabyte{}, err
	}
	cold, err := timeRequest(mirror, fetch)
	if err != nil {
		return cpuPerMegabyte{}, err
	}
	warm, err := b.runLoadRound(mirror, r)
	return cpuPerMegabyte{cold.cpu * 1e6 / time.Duration(bytes), warm.cpu * 1e6 / time.Duration(bytes)}, err
}

// asServer returns a server for sending requests directly to the upstream.
func (o *origin) asServer() *server {
	return &server{name: "upstream", roots: map[string]string{npm: o.url + "/", pypi: o.url + "/simple/", crates: o.url + "/index/"}}
}

func (b *benchmark) getUpstreamIndexSize(p *testPackage) (int, error) {
	response, err := b.sendRequest(b.origin.asServer().newIndexRequest(p))
	if err != nil {
		return 0, err
	}
	return len(response.body), nil
}
