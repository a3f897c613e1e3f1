package crates

import (
	"context"
	"encoding/json/v2"
	"errors"
	"fmt"
	"io"
	"net/http"
	"strings"
	"sync/atomic"
	"time"

	"golang.org/x/time/rate"

	"offing/internal/lib/flight"
	"offing/internal/lib/jsonscan"
	"offing/registry"
	"offing/registry/upstream"
)

const (
	// indexConfigTTL is how long upstream's config.json is cached before it is refreshed.
	indexConfigTTL = 10 * time.Minute
	// apiRequestInterval is the rate limit of the public registry's API.
	apiRequestInterval = time.Second
	// maxResponseSize limits config.json and each API response. maxAPIPages limits pagination.
	maxResponseSize = 64 << 20
	maxAPIPages     = 200
)

// indexConfig is the config.json of a sparse index.
type indexConfig struct {
	Download     string `json:"dl"`
	API          string `json:"api,omitempty"`
	AuthRequired bool   `json:"auth-required,omitzero"`
	fetchedAt    time.Time
}

// source reads one upstream sparse index.
type source struct {
	server       *upstream.Server
	cachedConfig atomic.Pointer[indexConfig]
	configFlight flight.Group
	apiLimiter   *rate.Limiter
}

var _ registry.PublishTimeSource = (*source)(nil)

func newSource(server *upstream.Server) registry.MetadataSource {
	return &source{server: server, apiLimiter: rate.NewLimiter(rate.Every(apiRequestInterval), 1)}
}

// FetchMetadata implements registry.MetadataSource.
func (s *source) FetchMetadata(ctx context.Context, name string, options registry.FetchOptions) (registry.Metadata, error) {
	return s.server.FetchIndex(ctx, formatIndexPrefix(name)+"/"+name, "text/plain, */*;q=0.1", options)
}

// ParseIndex implements registry.IndexParser.
func (*source) ParseIndex(name string, raw registry.RawIndex) (*registry.Index, error) {
	return parseIndex(name, raw.Body)
}

// ResolveFileURL builds the download URL as cargo does. file.Location is the crate name in its original case.
func (s *source) ResolveFileURL(ctx context.Context, name string, file registry.File) (string, error) {
	c, err := s.getIndexConfig(ctx)
	if err != nil {
		return "", err
	}
	url := strings.NewReplacer(
		"{crate}", file.Location, "{version}", file.Version, "{sha256-checksum}", file.Digest.GetHex(),
		"{prefix}", formatIndexPrefix(file.Location), "{lowerprefix}", formatIndexPrefix(name),
	).Replace(c.Download)
	if url == c.Download {
		url = strings.TrimSuffix(url, "/") + "/" + file.Location + "/" + file.Version + "/download"
	}
	return url, nil
}

// getIndexConfig returns upstream's config.json. Callers wait only for the first fetch. Afterwards, an expired copy is
// returned until a background refresh succeeds.
func (s *source) getIndexConfig(ctx context.Context) (*indexConfig, error) {
	cached := s.cachedConfig.Load()
	if cached != nil && time.Since(cached.fetchedAt) < indexConfigTTL {
		return cached, nil
	}
	refresh := s.configFlight.JoinOrStart(func() error {
		ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), time.Minute)
		defer cancel()
		return s.fetchIndexConfig(ctx)
	})
	if cached != nil {
		return cached, nil
	}
	if _, err := refresh.Wait(ctx); err != nil {
		return nil, err
	}
	return s.cachedConfig.Load(), nil
}

func (s *source) fetchIndexConfig(ctx context.Context) error {
	fetched := indexConfig{fetchedAt: time.Now()}
	err := s.getJSON(ctx, s.server.BuildURL("config.json"), &fetched)
	// Do not wrap a 404, which callers would interpret as a missing crate.
	if upstream.IsNotFound(err) || err == nil && fetched.Download == "" {
		return errors.New(`the upstream has no config.json with a "dl" key; set crates.upstream to the root of a sparse index`)
	}
	if err != nil {
		return fmt.Errorf("config.json: %w", err)
	}
	s.cachedConfig.Store(&fetched)
	return nil
}

func (s *source) getJSON(ctx context.Context, url string, target any) error {
	resp, err := s.server.Get(ctx, url, http.Header{"Accept": {"application/json"}})
	if err != nil {
		return err
	}
	defer func() { _ = resp.Body.Close() }()
	return json.UnmarshalRead(io.LimitReader(resp.Body, maxResponseSize), target)
}

// apiVersion is an element of the API's version list.
type apiVersion struct {
	Number  string `json:"num"`
	Created string `json:"created_at"`
}

// newVersionsPage returns a page whose decoding adds to publishTimes.
func newVersionsPage(publishTimes map[string]time.Time) *versionsPage {
	return &versionsPage{Versions: func(version *apiVersion) error {
		if publishTime := parseTime([]byte(version.Created)); !publishTime.IsZero() {
			publishTimes[version.Number] = publishTime
		}
		return nil
	}}
}

// versionsPage is one page of the API's version list.
type versionsPage struct {
	Versions jsonscan.ElementVisitor[apiVersion] `json:"versions"`
	Meta     struct {
		// NextPage is the query string of the next page.
		NextPage string `json:"next_page"`
	} `json:"meta"`
}

// FetchPublishTimes queries the API that upstream's config.json names. It returns an empty map if upstream has no API.
func (s *source) FetchPublishTimes(ctx context.Context, name string) (map[string]time.Time, error) {
	c, err := s.getIndexConfig(ctx)
	if err != nil {
		return nil, err
	}
	publishTimes := map[string]time.Time{}
	if c.API == "" {
		return publishTimes, nil
	}
	url, query := strings.TrimSuffix(c.API, "/")+"/api/v1/crates/"+name+"/versions", ""
	for range maxAPIPages {
		page := newVersionsPage(publishTimes)
		if err := s.fetchVersionsPage(ctx, url+query, page); err != nil && !upstream.IsNotFound(err) {
			return nil, fmt.Errorf("query the registry API for %s: %w", name, err)
		}
		if err := registry.CheckEntryCount(len(publishTimes), maxResponseSize); err != nil {
			return nil, fmt.Errorf("query the registry API for %s: %w", name, err)
		}
		if query = page.Meta.NextPage; !strings.HasPrefix(query, "?") {
			break
		}
	}
	return publishTimes, nil
}

// fetchVersionsPage fetches one page within the rate limit, and retries while upstream returns 429.
func (s *source) fetchVersionsPage(ctx context.Context, url string, page *versionsPage) error {
	return upstream.RetryWhileRateLimited(ctx, upstream.MaxRetryAfter, func() error {
		if err := s.apiLimiter.Wait(ctx); err != nil {
			return err
		}
		return s.getJSON(upstream.WithRequestKind(ctx, upstream.KindPublishTimes), url, page)
	})
}
