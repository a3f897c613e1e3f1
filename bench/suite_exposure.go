package main

import (
	"encoding/json/v2"
	"errors"
	"fmt"
	"log"
	"math/rand/v2"
	"time"

	"offing/internal/api"
	"offing/internal/server/audit"
	"offing/storage"
	"offing/storage/s3"
)

const (
	loggedEvents   = 10_000_000
	exposedPackage = "npm:" + bulkPrefix + "40"
)

func newExposureSuite() suite {
	return suite{name: "exposure", title: "`exposure` over 10 million downloads, as a mirror's first query", wide: true, rows: []row{
		{"version", "Who fetched one version: the whole command, and the mirror's peak memory", measureExposure},
	}}
}

// importDownloadEvents writes 90 days of downloads and refusals by 500 callers, with Zipf-distributed package popularity. It returns
// the number of downloads of exposedPackage@1.0.0.
func (b *benchmark) importDownloadEvents(location string) (exposed int, err error) {
	log.Printf("writing %d events", loggedEvents)
	store, err := s3.OpenStore(b.ctx, storage.Options{Location: location})
	if err != nil {
		return 0, err
	}
	const versions, callers, period = 5, 500, 90 * 24 * time.Hour
	g := b.newGenerator("downloads")
	files := make([]api.Event, workingSetSize*versions)
	for i := range files {
		version := fmt.Sprint("1.0.", i%versions)
		files[i] = api.Event{
			Kind: api.EventDownload, Ring: benchRing, Client: "npm/12.2.3 node/v26.10.0 linux x64", Verdict: "allowed",
			Package: fmt.Sprint("npm:", bulkPrefix, i/versions), Version: version, File: version, Digest: fmt.Sprintf("sha512:%x", g.randomBytes(64)),
		}
	}
	popular := rand.NewZipf(g.Rand, 1.1, 20, workingSetSize-1)
	err = audit.ImportEvents(b.ctx, store.Objects, func(yield func(api.Event) bool) {
		var identity, source string
		for i := range loggedEvents {
			if i%treeSize == 0 { // The downloads of one install have the same caller.
				caller := g.IntN(callers)
				identity, source = fmt.Sprint("user-", caller), fmt.Sprintf("10.0.%d.%d", caller/250, 1+caller%250)
			}
			event := files[int(popular.Uint64())*versions+g.IntN(versions)]
			event.Time, event.Identity, event.Source = b.now.Add(-period+period/loggedEvents*time.Duration(i)), identity, source
			if i%200 == 0 { // Every segment has refusals.
				event.Kind, event.Verdict = api.EventRefusal, "held"
			} else if event.Package == exposedPackage && event.Version == "1.0.0" {
				exposed++
			}
			if !yield(event) {
				return
			}
		}
	})
	return exposed, errors.Join(err, store.Close(b.ctx))
}

func measureExposure(b *benchmark) (result, error) {
	first, err := b.startAndVerify(serverConfig{})
	if err != nil {
		return result{}, err
	}
	expected, err := b.importDownloadEvents(first.config.storage)
	if err != nil {
		return result{}, err
	}
	var peak uint64
	var cpu []time.Duration
	duration, err := measureMedian(b.rounds, func() (time.Duration, error) {
		o, err := b.startOffing(first.config)
		if err != nil {
			return 0, err
		}
		defer o.Stop()
		before := o.pid.getCPUTime()
		text, duration, err := runTimedCommand(b.newAdminCommand(o, "exposure", "--json", exposedPackage+"@1.0.0"), 0)
		if err != nil {
			return 0, err
		}
		cpu = append(cpu, o.pid.getCPUTime()-before)
		var found struct {
			Fetches []struct {
				Downloads int `json:"downloads"`
			} `json:"fetches"`
		}
		if err := json.Unmarshal([]byte(text), &found); err != nil {
			return 0, err
		}
		downloadCount := 0
		for _, fetch := range found.Fetches {
			downloadCount += fetch.Downloads
		}
		if downloadCount != expected {
			return 0, fmt.Errorf("exposure found %d downloads, expected %d", downloadCount, expected)
		}
		resident, err := o.pid.getPeakRSS()
		peak = max(peak, resident)
		return duration, err
	})
	r := newDurationResult(duration, 2*time.Second)
	const limit = 200 << 20
	r.value, r.target, r.meetsTarget = r.value+", "+formatMiB(peak), r.target+", "+formatMiB(limit), r.meetsTarget && peak <= limit
	r.addCell("The mirror's CPU", formatDuration(computeMedian(cpu)))
	return r, err
}
