package main

import (
	"context"
	"errors"
	"fmt"
	"log"
	"os"
	"testing"

	"offing/internal/testutil/s3test"
)

func newS3Suite() suite {
	return suite{name: "s3", title: "A store on S3 (SeaweedFS)", wide: true, rows: []row{
		{"warm-npm-1mb", "npm index, 1 MB, as a percentage of nginx's rate", newS3WarmMeasurement(npm1MB, newIndexRoute(), 0.50)},
		{"warm-file-20kb", "20 KB file in the local cache, likewise", newS3WarmMeasurement(npm1MB, fileRoute, 0.40)},
		{"warm-file-20mb", "20 MB file in the local cache, likewise", newS3WarmMeasurement(file20MB, fileRoute, 0.90)},
		{"cold-npm-1mb", "npm index, 1 MB, from a new replica", newS3ColdMeasurement(npm1MB, false)},
		{"cold-file-20kb", "20 KB file, from a new replica", newS3ColdMeasurement(npm1MB, true)},
		{"cold-file-20mb", "20 MB file, from a new replica", newS3ColdMeasurement(file20MB, true)},
	}}
}

// getS3Config returns the configuration of a mirror whose bucket contains the suite's packages.
func (b *benchmark) getS3Config() (serverConfig, error) {
	return memoize(b, "s3", func() (serverConfig, error) {
		bucket, err := b.createBucket()
		if err != nil {
			return serverConfig{}, err
		}
		o, err := b.startOffing(serverConfig{storage: bucket.Location, env: append(bucket.GetEnv(), "OFFING_S3_ENDPOINT="+bucket.Endpoint)})
		if err != nil {
			return serverConfig{}, err
		}
		defer o.Stop() // Stopping uploads the local cache to the bucket.
		for _, s := range []packageSpec{npm1MB, file20MB} {
			p, err := b.getSharedPackage(s)
			if err != nil {
				return serverConfig{}, err
			}
			if _, _, err := fileRoute.fetchAndVerify(b, o.server, p); err != nil {
				return serverConfig{}, err
			}
		}
		return o.config, nil
	})
}

func (b *benchmark) startS3Replica() (*offingServer, error) {
	s, err := b.getS3Config()
	if err != nil {
		return nil, err
	}
	return b.startOffing(s)
}

func newS3WarmMeasurement(s packageSpec, measuredRoute route, target float64) func(*benchmark) (result, error) {
	return func(b *benchmark) (result, error) {
		o, err := b.startS3Replica()
		if err != nil {
			return result{}, err
		}
		defer o.Stop()
		p, err := b.getSharedPackage(s)
		if err != nil {
			return result{}, err
		}
		return b.measureThroughput([]*server{o.server}, p, measuredRoute, target)
	}
}

// newS3ColdMeasurement times the first request to a replica whose local cache is empty.
func newS3ColdMeasurement(s packageSpec, file bool) func(*benchmark) (result, error) {
	return func(b *benchmark) (result, error) {
		p, err := b.getSharedPackage(s)
		if err != nil {
			return result{}, err
		}
		var timings []timing
		for range b.rounds {
			o, err := b.startS3Replica()
			if err != nil {
				return result{}, err
			}
			before := b.origin.getFetchCount(p.getUpstreamFilePath())
			sample, err := timeRequest(o.server, func() (*httpResponse, error) {
				if file {
					return b.getFile(p, o.newTarballRequest(p, p.getNewestAllowed()))
				}
				return b.getIndex(o.server, p, o.newIndexRequest(p))
			})
			if o.Stop(); err != nil {
				return result{}, err
			}
			if b.origin.getFetchCount(p.getUpstreamFilePath()) != before {
				return result{}, errors.New("the file was fetched from the upstream instead of the bucket")
			}
			timings = append(timings, sample)
		}
		median := computeMedianTiming(timings)
		return result{value: median.String(), cost: float64(median.latency)}, nil
	}
}

// createBucket starts the test S3 server, or uses the one in OFFING_TEST_S3.
func (b *benchmark) createBucket() (bucket s3test.Bucket, err error) {
	log.Print("starting the S3 server")
	defer func() {
		if recovered := recover(); recovered != nil {
			err = fmt.Errorf("start the S3 server: %v", recovered)
		}
	}()
	return s3test.New(testAdapter{benchmark: b}), nil
}

// testAdapter implements the part of testing.TB that s3test uses. Cleanups run when the benchmark is closed, and
// failures panic.
type testAdapter struct {
	testing.TB
	benchmark *benchmark
}

func (testAdapter) Helper()                            {}
func (testAdapter) Failed() bool                       { return false }
func (testAdapter) Logf(format string, args ...any)    { log.Printf(format, args...) }
func (testAdapter) Fatal(args ...any)                  { panic(fmt.Sprint(args...)) }
func (testAdapter) Fatalf(format string, args ...any)  { panic(fmt.Sprintf(format, args...)) }
func (t testAdapter) Skipf(format string, args ...any) { t.Fatalf(format, args...) }
func (t testAdapter) Context() context.Context         { return t.benchmark.ctx }
func (t testAdapter) Cleanup(cleanup func())           { t.benchmark.addCleanup(cleanup) }

func (t testAdapter) TempDir() string {
	dir, err := os.MkdirTemp(t.benchmark.tempDir, "s3")
	if err != nil {
		t.Fatal(err)
	}
	return dir
}
