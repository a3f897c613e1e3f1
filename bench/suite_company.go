package main

import (
	"errors"
	"fmt"
	"net/http"
	"net/http/httptest"
	"time"

	"offing/internal/testutil/fakeoidc"
)

func newCompanySuite() suite {
	return suite{name: "company", title: "A company's size, with the default limits", wide: true, rows: []row{
		{"overview", "The dashboard's overview with 20,000 packages in use, after its first load", measureOverview},
		{"oidc", "npm index of 10 KB with an OIDC token, as a percentage of nginx's rate", measureOIDCThroughput},
		{"log-package", "`log --package` of a rare package, over 10 million events", newLogMeasurement("--package", "npm:"+bulkPrefix+"19000")},
		{"log-verdict", "`log --verdict malware` over the same events", newLogMeasurement("--verdict", "malware")},
	}}
}

func measureOverview(b *benchmark) (result, error) {
	o, err := b.startOffing(serverConfig{})
	if err != nil {
		return result{}, err
	}
	defer o.Stop()
	if err := b.warmIndexes(o.server, b.publishBulkPackages(workingSetSize), nil); err != nil {
		return result{}, err
	}
	loadOverview := func() (time.Duration, error) {
		o.pid.waitUntilIdle()
		start := time.Now()
		_, err := b.sendRequest(request{url: o.url + "/", status: http.StatusOK}.withHeader("Authorization", "Bearer "+o.config.adminToken))
		return time.Since(start), err
	}
	first, firstErr := loadOverview()
	duration, err := measureMedian(b.rounds, loadOverview)
	peak, peakErr := o.pid.getPeakRSS()
	r := newDurationResult(duration, 200*time.Millisecond)
	r.addCell("First load", formatDuration(first))
	r.addCell("Peak memory", formatMiB(peak))
	return r, errors.Join(firstErr, err, peakErr)
}

func newLogMeasurement(args ...string) func(*benchmark) (result, error) {
	return func(b *benchmark) (result, error) {
		o, err := memoize(b, "large log", func() (*offingServer, error) {
			o, err := b.startOffing(serverConfig{})
			if err == nil {
				_, err = b.importDownloadEvents(o.config.storage)
			}
			return o, err
		})
		if err != nil {
			return result{}, err
		}
		return measureCommand(o, b.rounds, time.Second, func() (timing, error) {
			return timeProcess(b.newAdminCommand(o, append([]string{"log"}, args...)...), 0, "")
		})
	}
}

// measureOIDCThroughput sends a CI platform's token, instead of an Offing token, with every request.
func measureOIDCThroughput(b *benchmark) (result, error) {
	issuer := fakeoidc.New(time.Now)
	issuerServer := httptest.NewServer(issuer)
	defer issuerServer.Close()
	issuer.URL = issuerServer.URL
	o, err := b.startOffing(serverConfig{
		token: issuer.SignToken(fakeoidc.Claims{"repository": "acme/web"}),
		extraText: fmt.Sprintf("[[oidc]]\nissuer = %q\naudience = 'offing'\n[[oidc.rules]]\nclaims = {repository = 'acme/*'}\nring = %q\nname = '{repository}'\n",
			issuer.URL, benchRing),
	})
	if err != nil {
		return result{}, err
	}
	defer o.Stop()
	p, err := b.getSharedPackage(npm10KB)
	if err != nil {
		return result{}, err
	}
	return b.measureThroughput([]*server{o.server}, p, newIndexRoute(), 0.55)
}
