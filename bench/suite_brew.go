package main

import (
	"bytes"
	"errors"
	"fmt"
	"io/fs"
	"path/filepath"
	"strings"
	"time"

	"offing/internal/testutil/fake"
	"offing/internal/testutil/fakebrew"
)

func newBrewSuite() suite {
	return suite{name: "brew", title: "Homebrew, warm, as a percentage of nginx's requests per second", wide: true, rows: []row{
		{"index", "The 16 MB index", newBrewThroughputMeasurement("index", 0.70)},
		{"bottle-20kb", "20 KB bottle", newBrewThroughputMeasurement("small", 0.40)},
		{"bottle-20mb", "20 MB bottle", newBrewThroughputMeasurement("large", 0.90)},
		{"memory", "Increase in peak memory from archiving and serving one platform's index", measureBrewMemory},
		{"archive", "Size of a month's archive for four platforms, extrapolated from one", measureBrewArchive},
	}}
}

// A brewUpstream is a fake Homebrew: the variables that point a mirror at it, and its resources by name.
type brewUpstream struct {
	env       []string
	resources map[string]brewResource
}

type brewResource struct {
	path string
	body []byte
}

func (b *benchmark) getBrewUpstream() (*brewUpstream, error) {
	return memoize(b, "tap", func() (*brewUpstream, error) {
		g, registry, t := b.newGenerator("tap"), fakebrew.New(time.Now), &brewUpstream{resources: map[string]brewResource{}}
		registry.SetPadding(8000)
		for _, f := range []fakebrew.Formula{{Name: "small", Payload: g.randomBytes(20e3)}, {Name: "large", Payload: g.randomBytes(20e6)}} {
			f.Version, f.Created = "1.0", b.now.AddDate(0, -1, 0)
			bottle := registry.PublishFormula(f)
			t.resources[f.Name] = brewResource{bottle.Blob, bottle.Body}
		}
		t.resources["index"] = brewResource{fakebrew.IndexPath(fakebrew.Platform), registry.SignIndex()}
		var err error
		t.env, err = b.serveBrew(registry)
		return t, err
	})
}

// serveBrew serves registry and returns the variables that point a mirror at it.
func (b *benchmark) serveBrew(registry *fakebrew.Registry) ([]string, error) {
	upstream, key := fake.StartServer(registry, time.Now), filepath.Join(b.tempDir, "brew.pem")
	b.addCleanup(upstream.Close)
	return []string{
		"OFFING_BREW_API=" + upstream.URL + "/api/", "OFFING_BREW_BOTTLES=" + upstream.URL,
		"OFFING_BREW_KEY=" + key, "OFFING_BREW_PLATFORMS=" + fakebrew.Platform,
	}, writeFile(key, fakebrew.PublicKey())
}

// fetchAndVerify verifies that the mirror returns the upstream's bytes unchanged.
func (a brewResource) fetchAndVerify(b *benchmark, s *server, _ *testPackage) (request, *httpResponse, error) {
	r := s.newRequest(brew, strings.TrimPrefix(a.path, "/")).withHeader("Accept-Encoding", "gzip")
	response, err := b.sendRequest(r)
	if err == nil && !bytes.Equal(response.body, a.body) {
		err = fmt.Errorf("%s differs from the upstream's response: %.200q", r.url, response.body)
	}
	return r, response, err
}

// waitForBrewIndex waits until the mirror serves the index, and returns the request for it.
func (b *benchmark) waitForBrewIndex(t *brewUpstream, s *server) (r request, err error) {
	err = b.retryUntilSuccess(100*time.Millisecond, func() (err error) {
		r, _, err = t.resources["index"].fetchAndVerify(b, s, nil)
		return err
	})
	return r, err
}

func newBrewThroughputMeasurement(name string, target float64) func(*benchmark) (result, error) {
	return func(b *benchmark) (result, error) {
		t, err := b.getBrewUpstream()
		if err != nil {
			return result{}, err
		}
		o, err := memoize(b, "brew", func() (*offingServer, error) { return b.startOffing(serverConfig{env: t.env}) })
		if err != nil {
			return result{}, err
		}
		if _, err := b.waitForBrewIndex(t, o.server); err != nil {
			return result{}, err
		}
		return b.measureThroughput([]*server{o.server}, nil, route{fetchAndVerify: t.resources[name].fetchAndVerify, fromDisk: name != "index"}, target)
	}
}

// measureBrewMemory compares two restarts, because the initial advisory load has a higher peak than either.
func measureBrewMemory(b *benchmark) (result, error) {
	t, err := b.getBrewUpstream()
	if err != nil {
		return result{}, err
	}
	first, err := b.startAndVerify(serverConfig{})
	if err != nil {
		return result{}, err
	}
	measurePeak := func(env []string) (uint64, error) {
		s := first.config
		s.env = env
		o, err := b.startOffing(s)
		if err != nil {
			return 0, err
		}
		defer o.Stop()
		r := o.newRequest(npm, "-/ping")
		if env != nil {
			if r, err = b.waitForBrewIndex(t, o.server); err != nil {
				return 0, err
			}
		}
		if _, err := b.runLoadRound(o.server, r); err != nil {
			return 0, err
		}
		return o.pid.getPeakRSS()
	}
	peakWithoutBrew, err := measurePeak(nil)
	if err != nil {
		return result{}, err
	}
	peakWithBrew, err := measurePeak(t.env)
	const limit = 50 << 20
	increase := peakWithBrew - min(peakWithBrew, peakWithoutBrew)
	r := result{value: formatMiB(increase), target: formatMiB(limit), meetsTarget: increase < limit, cost: float64(peakWithBrew)}
	r.addCell("Peaks", formatMiB(peakWithoutBrew)+", then "+formatMiB(peakWithBrew))
	return r, err
}

// measureBrewArchive replays a month of signed indexes: one per day, and one every eight hours for the last nine days,
// which is the most that the archive retains.
func measureBrewArchive(b *benchmark) (result, error) {
	const day, platforms, limit = 24 * time.Hour, 4, 1e9
	registry := fakebrew.New(time.Now)
	registry.SetPadding(8000)
	env, err := b.serveBrew(registry)
	if err != nil {
		return result{}, err
	}
	o, err := b.startOffing(serverConfig{env: append(env, "OFFING_REFRESH=1s")})
	if err != nil {
		return result{}, err
	}
	defer o.Stop()
	index := strings.TrimPrefix(fakebrew.IndexPath(fakebrew.Platform), "/api/")
	now, publishedCount := time.Now(), 0
	for age := 30 * day; age >= 0; age -= 8 * time.Hour {
		if age > 9*day && age%day != 0 {
			continue
		}
		live := brewResource{"/api/live/" + index, registry.SignIndexAt(now.Add(-age))}
		if _, err := b.waitForBrewIndex(&brewUpstream{resources: map[string]brewResource{"index": live}}, o.server); err != nil {
			return result{}, err
		}
		publishedCount++
	}
	// The indexes being served are also stored uncompressed.
	for _, root := range []string{"api/", "api/live/"} {
		for _, encoding := range []string{"gzip", "identity"} {
			if _, err := b.sendRequest(o.newRequest(brew, root+index).withHeader("Accept-Encoding", encoding)); err != nil {
				return result{}, err
			}
		}
	}
	o.Stop()
	total, retainedCount := 0, 0
	for _, prefix := range []string{"brew", "blobs"} {
		err = errors.Join(err, filepath.Walk(filepath.Join(o.config.storage, prefix), func(_ string, info fs.FileInfo, err error) error {
			if err == nil && !info.IsDir() {
				if total += int(info.Size()); strings.HasPrefix(info.Name(), "index.") {
					retainedCount++
				}
			}
			return err
		}))
	}
	r := result{value: formatSize(platforms * total), target: formatSize(limit), meetsTarget: platforms*total < limit, cost: float64(total)}
	r.addCell("Indexes", fmt.Sprintf("%d kept of %d", retainedCount, publishedCount))
	return r, err
}
