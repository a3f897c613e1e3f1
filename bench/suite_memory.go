package main

func newMemorySuite() suite {
	return suite{name: "memory", title: "Peak resident memory of a new process, advisories included", rows: []row{
		{"npm-15mb", "16 clients on the 15 MB index, from their first request", measureMemory},
	}}
}

func measureMemory(b *benchmark) (result, error) {
	p, err := b.getSharedPackage(npm15MB)
	if err != nil {
		return result{}, err
	}
	o, err := b.startOffing(serverConfig{})
	if err != nil {
		return result{}, err
	}
	defer o.Stop()
	startupPeak, err := o.pid.getPeakRSS()
	if err != nil {
		return result{}, err
	}
	measurePeak := func(s *server) (uint64, error) {
		if _, err := b.getIndex(s, p, s.newIndexRequest(p)); err != nil {
			return 0, err
		}
		if _, err := b.runLoadRound(s, s.newIndexRequest(p)); err != nil {
			return 0, err
		}
		return s.pid.getPeakRSS()
	}
	offingPeak, err := measurePeak(o.server)
	if err != nil {
		return result{}, err
	}
	const limit = 150 << 20
	r := result{value: formatMiB(offingPeak), target: formatMiB(limit), meetsTarget: offingPeak <= limit, cost: float64(offingPeak)}
	r.addCell("Offing, while it first loaded advisories", formatMiB(startupPeak))
	if b.noVerdaccio {
		return r, nil
	}
	verdaccio, running, err := b.startVerdaccio()
	if err != nil {
		return result{}, err
	}
	defer running.Stop()
	samples, err := runInterleaved(1, []*server{verdaccio}, nil, measurePeak)
	addServerCells(&r, []*server{verdaccio}, samples, func(peaks []uint64) string { return formatMiB(peaks[0]) })
	return r, err
}
