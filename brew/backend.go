package brew

import (
	"cmp"
	"context"
	"crypto/rsa"
	"errors"
	"fmt"
	"os"
	"slices"
	"strings"
	"sync"
	"time"

	"offing/brew/archive"
	"offing/internal/ecosystem"
	"offing/internal/lib/textfile"
	"offing/registry"
	"offing/registry/osv"
	"offing/registry/policy"
	"offing/registry/upstream"
	"offing/storage"
)

// Besides the archive, the store holds these objects:
//
//	brew/created/<sha256>                  a bottle's creation time, for the cold start
//	brew/manifests/<formula>@<reference>   the last copy of an OCI manifest, for outages
//	brew/ruby/<sha256>                     empty: the digest is a verified portable Ruby
//	brew/advisories                        Homebrew's advisory feed, gzipped
//	brew/advisories.sha256                 its digest, which changes when a replica stores another feed
const (
	createdPrefix    = "brew/created/"
	manifestsPrefix  = "brew/manifests/"
	rubyPrefix       = "brew/ruby/"
	advisoriesKey    = "brew/advisories"
	advisoriesSumKey = advisoriesKey + ".sha256"
)

// objectFormats describes Homebrew's stored objects for `cache verify`.
var objectFormats = append(slices.Clone(archive.ObjectFormats), storage.ObjectFormat{
	Kind: "brew advisories", Pattern: advisoriesKey, Verify: storage.VerifyGzip, IsRebuildable: true,
	RecoveryHint: "it is stored again when Homebrew's feed is next fetched",
})

// backend serves Homebrew's routes, and is the metadata source of its formulae. It is safe for concurrent use.
type backend struct {
	deps       ecosystem.BackendDeps
	isStrict   bool
	bottles    *upstream.Server
	archive    *archive.Archive
	advisories *advisorySource
	// repo is set by Backend.NewHandler, before any request or poll.
	repo registry.Repository
}

// NewBackend implements ecosystem.BackendConfig.
func (c *backendConfig) NewBackend(ctx context.Context, deps ecosystem.BackendDeps) (*ecosystem.Backend, error) {
	b := &backend{deps: deps, isStrict: c.ColdStart == coldStartStrict}
	api, err := deps.Client.NewServer(cmp.Or(string(c.API), Protocol.GetDefaultUpstream()), "")
	if err != nil {
		return nil, fmt.Errorf("brew.api: %w", err)
	}
	switch bottlesURL := string(c.Bottles); {
	case bottlesURL == "":
		b.bottles = discoverBottleRegistry(api)
	case strings.Contains(bottlesURL, "@"): // The URL contains credentials.
		b.bottles, err = deps.Client.NewServer(bottlesURL, "")
	default:
		b.bottles, err = deps.Client.NewServer(bottlesURL, anonymousToken)
	}
	if err != nil {
		return nil, fmt.Errorf("brew.bottles: %w", err)
	}
	if err := b.openArchive(ctx, c, api); err != nil {
		return nil, err
	}
	b.advisories = newAdvisorySource(deps, api, policy.Threshold(c.Block), b.archive.IsActive)
	return &ecosystem.Backend{
		Routes: upstream.Routes{{Server: b.bottles, Source: b}},
		NewHandler: func(repo registry.Repository, _ *upstream.RouteTable) registry.Handler {
			b.repo = repo
			return b
		},
		Advisories: &ecosystem.Advisories{
			GetAdvisories:  b.advisories.GetAdvisories,
			GetIndex:       func() (*osv.Index, error) { return b.advisories.feed.Load().index, nil },
			GetShrunkError: func() *osv.ShrunkError { return b.advisories.feed.Load().shrunk },
			AcceptExport:   b.advisories.acceptFeed,
		},
		Threshold:    &b.advisories.threshold,
		Run:          b.runPolling,
		ListStatuses: b.listStatuses,
	}, nil
}

// openArchive sets b.archive, and adds the indexes of c.Import to it.
// CheckFiles implements ecosystem.BackendConfig.
func (c *backendConfig) CheckFiles(ecosystem.BackendDeps) error {
	_, err := c.readKey()
	for _, path := range c.Import {
		if _, statErr := os.Stat(string(path)); statErr != nil {
			err = errors.Join(err, fmt.Errorf("brew.import: %w", statErr))
		}
	}
	return err
}

func (c *backendConfig) readKey() (key *rsa.PublicKey, err error) {
	keyPEM := archive.HomebrewKey
	if c.Key != "" {
		keyPEM, err = textfile.ReadText(string(c.Key))
	}
	if err == nil {
		key, err = archive.ParseKey(keyPEM)
	}
	if err != nil {
		return nil, fmt.Errorf("brew.key = %q: %w", c.Key, err)
	}
	return key, nil
}

func (b *backend) openArchive(ctx context.Context, c *backendConfig, api *upstream.Server) (err error) {
	deps := b.deps
	opts := archive.Options{
		API:                  api,
		UsesDefaultPlatforms: slices.Equal(c.Platforms, defaultPlatforms),
		Strict:               b.isStrict,
		Pin:                  archive.FromUnixSeconds(int64(c.Pin)),
		NewAgeChecker: func(ring *policy.Ring, confirmedAt time.Time) (func(time.Time) policy.Verdict, error) {
			return b.repo.NewAgeChecker(ring, confirmedAt)
		},
		Refresh: deps.Refresh, MaxIndexSize: deps.MaxIndexSize, ListRings: deps.ListRings, RaiseAlert: deps.RaiseAlert,
		Store: deps.Store, Now: deps.Now, Log: deps.Log,
	}
	for _, name := range c.Platforms {
		opts.Platforms = append(opts.Platforms, string(name))
	}
	if opts.Key, err = c.readKey(); err != nil {
		return err
	}
	if b.archive, err = archive.New(ctx, opts); err != nil {
		return err
	}
	for _, path := range c.Import {
		index, err := textfile.ReadText(string(path))
		if err == nil {
			err = b.archive.ImportIndex(ctx, index)
		}
		if err != nil {
			return fmt.Errorf("brew.import = %q: %w; use a packages.PLATFORM.jws.json from brew's cache or another mirror, or remove the key", path, err)
		}
	}
	return nil
}

// runPolling polls the indexes and the advisory feed until ctx is canceled.
func (b *backend) runPolling(ctx context.Context) {
	var wg sync.WaitGroup
	defer wg.Wait()
	defer b.advisories.stopSyncing()
	wg.Go(func() { b.advisories.followStoredFeed(ctx) })
	b.archive.Run(ctx, func() { b.advisories.syncIfDue() })
}
