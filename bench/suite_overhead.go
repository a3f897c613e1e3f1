package main

import (
	"crypto/sha256"
	"fmt"
	"strings"
	"time"

	"offing/internal/testutil/archivetest"
	"offing/internal/testutil/fakenpm"
)

func newOverheadSuite() suite {
	return suite{name: "overhead", title: `Release inspection, relative to inspect.mode = "off"`, wide: true, rows: []row{
		{"cold-install", "Time of `npm install` of 320 packages from an empty mirror, if every release is inspected", measureInspectedInstall},
		{"warm-index", "Time per warm request for an index with recent releases", newWarmOverheadMeasurement(newIndexRoute())},
		{"warm-file", "Time per warm request for a recent file", newWarmOverheadMeasurement(fileRoute)},
	}}
}

// getRecentTree returns a tree in which the newest allowed version of every package is ten days old, and has between
// 1 and about 50 JavaScript files of 10 kB.
func (b *benchmark) getRecentTree() (packageTree, error) {
	const prefix = "recent-"
	return memoize(b, prefix, func() (packageTree, error) {
		g, t := b.newGenerator(prefix), make(packageTree, treeSize)
		for i := range t {
			p := &testPackage{ecosystem: npm, name: fmt.Sprint(prefix, i)}
			dependencies := getTreeDependencies(prefix, i)
			for minor := range 20 {
				version := fmt.Sprintf("1.%d.0", minor)
				release := fakenpm.Release{Name: p.name, Version: version, Published: b.now.AddDate(0, 0, -10-30*(19-minor)), Dependencies: dependencies}
				if p.allowed = append(p.allowed, version); minor == 19 {
					release.Files = g.generateSourceFiles(1 + int(8*g.ExpFloat64()))
				}
				b.origin.npm.PublishReleases(release)
			}
			p.digest, t[i] = sha256.Sum256(b.origin.npm.GetTarball(p.name, p.getNewestAllowed())), p
		}
		return t, nil
	})
}

func (g generator) generateSourceFiles(count int) archivetest.Files {
	files := archivetest.Files{}
	for i := range count {
		var source strings.Builder
		for source.Len() < 10e3 {
			fmt.Fprintf(&source, "// %s\nexports.%s = function (%s) { return %[3]s + %d; };\n", g.randomWords(5), g.randomWord(), g.randomWord(), g.IntN(1000))
		}
		files[fmt.Sprintf("lib/%d.js", i)] = source.String()
	}
	return files
}

// startInspectionPair starts an empty mirror with the default configuration, and one with inspection off.
func (b *benchmark) startInspectionPair() (mirrors [2]*offingServer, stop func(), err error) {
	if mirrors[0], err = b.startOffing(serverConfig{}); err != nil {
		return mirrors, nil, err
	}
	if mirrors[1], err = b.startOffing(serverConfig{env: []string{"OFFING_INSPECT_MODE=off"}}); err != nil {
		mirrors[0].Stop()
		return mirrors, nil, err
	}
	return mirrors, func() { mirrors[0].Stop(); mirrors[1].Stop() }, nil
}

func measureInspectedInstall(b *benchmark) (result, error) {
	t, _ := b.getRecentTree()
	var samples [2][]timing
	for round := range b.rounds {
		mirrors, stop, err := b.startInspectionPair()
		if err != nil {
			return result{}, err
		}
		for step := 0; step < len(mirrors) && err == nil; step++ {
			i := (step + round) % len(mirrors)
			sample, cpuBefore := timing{}, mirrors[i].pid.waitUntilIdle()
			sample.latency, err = b.timeInstall(t, mirrors[i].server)
			sample.cpu = mirrors[i].pid.waitUntilIdle() - cpuBefore
			samples[i] = append(samples[i], sample)
		}
		if stop(); err != nil {
			return result{}, err
		}
	}
	inspected, uninspected := computeMedianTiming(samples[0]), computeMedianTiming(samples[1])
	r := newOverheadResult(inspected.latency, uninspected.latency, 1.25)
	r.addCell("With inspection", inspected.String())
	r.addCell("Without", uninspected.String())
	return r, nil
}

func newOverheadResult(inspected, uninspected time.Duration, target float64) result {
	ratio := float64(inspected) / float64(uninspected)
	return result{value: fmt.Sprintf("%.2f", ratio), target: fmt.Sprint(target), meetsTarget: ratio <= target, cost: float64(inspected)}
}

// newWarmOverheadMeasurement compares the mirror's CPU time per request, which other load on the machine affects less
// than the request rate.
func newWarmOverheadMeasurement(measuredRoute route) func(*benchmark) (result, error) {
	return func(b *benchmark) (result, error) {
		t, _ := b.getRecentTree()
		mirrors, stop, err := b.startInspectionPair()
		if err != nil {
			return result{}, err
		}
		defer stop()
		servers, requests := []*server{mirrors[0].server, mirrors[1].server}, map[*server]request{}
		for _, s := range servers {
			if requests[s], _, err = measuredRoute.fetchAndVerify(b, s, t[0]); err != nil {
				return result{}, err
			}
		}
		samples, err := runInterleaved(b.rounds, servers, nil, func(s *server) (loadSample, error) { return b.runLoadRound(s, requests[s]) })
		if err != nil {
			return result{}, err
		}
		inspected, uninspected := computeMedianLoad(samples[servers[0]]).cpu, computeMedianLoad(samples[servers[1]]).cpu
		r := newOverheadResult(inspected, uninspected, 1.05)
		r.addCell("With inspection", "CPU "+formatDuration(inspected))
		r.addCell("Without", "CPU "+formatDuration(uninspected))
		return r, nil
	}
}
