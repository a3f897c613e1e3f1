package main

import (
	"fmt"
	"path/filepath"

	"golang.org/x/sync/errgroup"
)

const workingSetSize = 20_000

func newWorkingSetSuite() suite {
	return suite{name: "working-set", title: "Working set larger than the memory cache, as a percentage of nginx's requests per second", wide: true, rows: []row{
		{"npm", "20,000 indexes of 30 KB at random, with `limits.memory` at 64 MiB", measureWorkingSet},
	}}
}

// warmIndexes fetches and verifies the index of every package, and passes each response to onResponse if it is not nil.
func (b *benchmark) warmIndexes(s *server, packages []*testPackage, onResponse func(*testPackage, *httpResponse) error) error {
	clients, failed := errgroup.WithContext(b.ctx)
	clients.SetLimit(connectionCount)
	for _, p := range packages {
		clients.Go(func() error {
			if err := failed.Err(); err != nil {
				return err
			}
			response, err := b.getIndex(s, p, s.newIndexRequest(p))
			if err != nil || onResponse == nil {
				return err
			}
			return onResponse(p, response)
		})
	}
	return clients.Wait()
}

// randomPathScript makes wrk append a random number below a limit to its path. Each run and thread has its own seed.
const randomPathScript = `local threads = 0
function setup(thread) threads = threads + 1; thread:set("seed", os.time() + 1e6 * threads) end
function init() math.randomseed(seed) end
function request() return wrk.format(nil, wrk.path .. math.random(0, %d - 1)) end
`

func measureWorkingSet(b *benchmark) (result, error) {
	references, err := b.getReferenceServers()
	if err != nil {
		return result{}, err
	}
	o, err := b.startOffing(serverConfig{env: []string{"OFFING_LIMITS_MEMORY=64MiB"}})
	if err != nil {
		return result{}, err
	}
	defer o.Stop()
	packages := b.publishBulkPackages(workingSetSize)
	if err := b.warmIndexes(o.server, packages, func(p *testPackage, response *httpResponse) error {
		return references.saveResponse("/index/"+p.name, response)
	}); err != nil {
		return result{}, err
	}
	offingRequest := o.newIndexRequest(&testPackage{packageSpec: packages[0].packageSpec, name: bulkPrefix})
	offingRequest.script = filepath.Join(b.tempDir, "any.lua")
	if err := writeFile(offingRequest.script, fmt.Appendf(nil, randomPathScript, len(packages))); err != nil {
		return result{}, err
	}
	nginxRequest := offingRequest
	nginxRequest.url = references.urls[references.nginx] + "/index/" + bulkPrefix
	before, err := b.getRenderCount(o)
	if err != nil {
		return result{}, err
	}
	r, err := b.compareThroughput([]*server{o.server, references.nginx}, map[*server]request{o.server: offingRequest, references.nginx: nginxRequest}, 0)
	if err != nil {
		return result{}, err
	}
	after, err := b.getRenderCount(o)
	if err != nil {
		return result{}, err
	}
	peak, err := o.pid.getPeakRSS()
	r.addCell("Rerendered", fmt.Sprint(after-before))
	r.addCell("Peak memory", formatMiB(peak))
	return r, err
}
