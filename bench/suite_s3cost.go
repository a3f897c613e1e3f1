package main

import (
	"fmt"
	"net/http"
	"net/http/httptest"
	"net/http/httputil"
	"net/url"
	"sync/atomic"
	"time"
)

func newS3CostSuite() suite {
	return suite{name: "s3-cost", title: "Requests to S3", wide: true, rows: []row{
		{"idle", "One replica at rest, with a webhook, per minute", func(b *benchmark) (result, error) {
			return countS3Requests(b, 2, func(*offingServer) (func() error, float64, error) {
				time.Sleep(time.Minute) // The replica becomes idle.
				return func() error { time.Sleep(3 * time.Minute); return nil }, 3, nil
			})
		}},
		{"revalidation", "For each package that upstream answers with 304", func(b *benchmark) (result, error) {
			return countS3Requests(b, 0.05, func(o *offingServer) (func() error, float64, error) {
				packages := b.publishBulkPackages(500)
				err := b.warmIndexes(o.server, packages, nil)
				time.Sleep(time.Minute)
				const passCount = 3
				return func() error {
					path := "/" + packages[0].name
					before := b.origin.getFetchCount(path)
					time.Sleep(passCount * 20 * time.Second)
					if count := b.origin.getFetchCount(path) - before; count < passCount-1 {
						return fmt.Errorf("%s was revalidated %d times, expected about %d", path, count, passCount)
					}
					return nil
				}, passCount * float64(len(packages)), err
			}, "OFFING_REFRESH=20s", "OFFING_LIMITS_MEMORY=4MiB")
		}},
		{"missing", "For each repeated request for a missing name", func(b *benchmark) (result, error) {
			return countS3Requests(b, 0.05, func(o *offingServer) (func() error, float64, error) {
				return b.repeatRequest(request{url: o.url + "/npm/absent", status: http.StatusNotFound}.withHeader("Authorization", "Bearer "+o.config.token))
			})
		}},
		{"refusal", "For each repeated refusal, including its audit event", func(b *benchmark) (result, error) {
			return countS3Requests(b, 0, func(o *offingServer) (func() error, float64, error) {
				p, err := b.getSharedPackage(npm1MB)
				if err != nil {
					return nil, 0, err
				}
				held := o.newTarballRequest(p, p.quarantined[0])
				held.status = http.StatusForbidden
				return b.repeatRequest(held)
			})
		}},
	}}
}

// repeatRequest sends r once, and returns a function that repeats it, with the number of repetitions.
func (b *benchmark) repeatRequest(r request) (repeat func() error, count float64, err error) {
	const repetitions = 500
	_, err = b.sendRequest(r)
	time.Sleep(3 * time.Second)
	return func() (err error) {
		for i := 0; i < repetitions && err == nil; i++ {
			_, err = b.sendRequest(r)
		}
		return err
	}, repetitions, err
}

// countS3Requests starts a mirror and calls prepare. It then counts the requests during work, divided by unitCount.
func countS3Requests(b *benchmark, limit float64, prepare func(*offingServer) (work func() error, unitCount float64, err error), env ...string) (result, error) {
	bucket, err := b.createBucket()
	if err != nil {
		return result{}, err
	}
	endpoint, err := url.Parse(bucket.Endpoint)
	if err != nil {
		return result{}, err
	}
	var lists, writes, reads atomic.Int64
	forwarder := httputil.NewSingleHostReverseProxy(endpoint) // It keeps the Host header, which the signature covers.
	proxy := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		switch {
		case r.URL.Path == "/webhook":
			return
		case r.URL.Query().Has("list-type"):
			lists.Add(1)
		case r.Method == http.MethodGet:
			reads.Add(1)
		default:
			writes.Add(1)
		}
		forwarder.ServeHTTP(w, r)
	}))
	defer proxy.Close()
	env = append(env, "OFFING_S3_ENDPOINT="+proxy.URL, "OFFING_WEBHOOK_URL="+proxy.URL+"/webhook")
	o, err := b.startOffing(serverConfig{storage: bucket.Location, env: append(bucket.GetEnv(), env...)})
	if err != nil {
		return result{}, err
	}
	defer o.Stop()
	work, unitCount, err := prepare(o)
	if err != nil {
		return result{}, err
	}
	for _, counter := range []*atomic.Int64{&lists, &writes, &reads} {
		counter.Store(0)
	}
	err = work()
	listRate, writeRate := float64(lists.Load())/unitCount, float64(writes.Load())/unitCount
	r := result{value: fmt.Sprintf("%.3g LIST, %.3g PUT or DELETE", listRate, writeRate), meetsTarget: listRate+writeRate <= limit, cost: listRate + writeRate}
	if limit > 0 {
		r.target = fmt.Sprint(limit)
	}
	r.addCell("GET", fmt.Sprintf("%.3g", float64(reads.Load())/unitCount))
	return r, err
}
