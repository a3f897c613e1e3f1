// Package storage holds all of the mirror's persistent state: named objects and
// content-addressed blobs, in a directory or in a remote bucket with a bounded
// local cache. Package storage/s3 provides the remote bucket.
//
// A directory and a bucket have the same layout:
//
//	format                            the format version, as a decimal number
//	identity/<id>                     empty; the key identifies the store
//	blobs/<algorithm>/<2 hex>/<hex>   package files, named by their digest
//	used/<yyyy-mm-dd>/<id>            digests served on that UTC day, one per line
//	probe/<id>                        exists only during a health probe
//	signals/<name>                    S3 only: random content that changes with a prefix; see Signal
//	<other prefixes>                  defined by the packages that write them; see ObjectFormat
//	#tmp/                             directory only: files that are being written
//	#reserve/                         directory only: disk space for Store.Reserved and Store.AdminReserved
//
// The local cache has one directory per endpoint, bucket and prefix. It contains
// copies of blobs and write-once objects under their keys, #tmp/, and:
//
//	#pending/<algorithm>-<hex>        marks a blob that is not yet uploaded
//	#recency                          cached keys, least recently used first
package storage

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"log/slog"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"time"

	"offing/internal/lib/breaker"
)

const (
	// FormatKey names the object that contains the format version.
	FormatKey = "format"

	blobPrefix     = "blobs/"
	identityPrefix = "identity/"
	usedPrefix     = "used/"
	probePrefix    = "probe/"

	// FormatVersion is the version of the store format that this program reads and writes.
	FormatVersion = 1
	// DefaultCacheSize limits the local cache when Options.CacheSize is zero.
	DefaultCacheSize = 20 << 30

	maintenanceInterval = 5 * time.Minute
)

// Options configures a Store. Only Location is required.
type Options struct {
	Location  string // a directory, or s3://bucket/prefix
	Endpoint  string // the URL of an S3 server; default: resolved by the AWS SDK
	CacheDir  string // the parent of the local cache for S3; default: in os.UserCacheDir
	CacheSize int64  // the limit of the local cache, in bytes
	// HTTPClient provides the transport for S3 requests. Its timeout and redirect policy are ignored. AWS_CA_BUNDLE is
	// added to an *http.Transport.
	HTTPClient *http.Client
	Log        *slog.Logger
	Mode       Mode
	// ID, unless empty, is the required Store.ID.
	ID string
	// StateDir, unless empty, is a directory outside the store in which this machine records the stores that it has used.
	StateDir string
}

// Store is an open directory or S3 bucket.
type Store struct {
	// Objects accesses the directory or S3 without a cache.
	Objects Bucket
	// Immutable is the same key space, for keys that are written once. For S3 it keeps local copies: Get reads those
	// first, and List falls back to them when S3 is unavailable or stalled. For a directory it equals Objects.
	Immutable Bucket
	// Reserved and AdminReserved are Objects for small writes that must succeed on a full disk. Each has its own space,
	// so that writes to one cannot exhaust the other.
	Reserved, AdminReserved Bucket
	Blobs                   *Blobs
	// ID identifies the store. It is empty if the store has none and could not be written.
	ID string
	// StateDir is the directory below Options.StateDir for this location, and Local accesses its files. The directory
	// may not exist yet. Both are zero if Options.StateDir is empty.
	StateDir string
	Local    Bucket

	activity activityTracker
	healths  []*Health
	stall    *breaker.Breaker // never fails for a directory
	stop     context.CancelFunc
	workers  sync.WaitGroup
}

// Remote is a bucket on another host, with the hooks that a Store needs to monitor it.
type Remote struct {
	Bucket Bucket
	// Identity distinguishes this bucket from every other. It selects the local cache directory.
	Identity string
	// Health is where Bucket records its failures.
	Health *Health
	// Stall is failing while requests are outstanding and none gets a response.
	Stall *breaker.Breaker
	// ProbeOutage is called several times per second, so that Bucket can detect the end of an outage.
	ProbeOutage func(context.Context)
}

// Open opens or creates the store in the directory opts.Location, checks its format and identity, and probes it.
// ctx limits only this call. Use s3.OpenStore for a location that may be in S3.
func Open(ctx context.Context, opts Options) (*Store, error) {
	return openStore(ctx, opts, (*Store).openDirectory)
}

// OpenRemote is Open for the bucket that connect returns. It adds a local cache and background uploads.
func OpenRemote(ctx context.Context, opts Options, connect func() (Remote, error)) (*Store, error) {
	return openStore(ctx, opts, func(s *Store, ctx context.Context, opts Options) error {
		remote, err := connect()
		if err != nil {
			return err
		}
		return s.openRemote(ctx, opts, remote)
	})
}

func openStore(ctx context.Context, opts Options, openBackend func(*Store, context.Context, Options) error) (*Store, error) {
	if opts.Log == nil {
		opts.Log = slog.New(slog.DiscardHandler)
	}
	backgroundCtx, stop := context.WithCancel(context.WithoutCancel(ctx))
	s := &Store{stop: stop, Blobs: newBlobs(backgroundCtx, opts.Log)}
	if err := openBackend(s, ctx, opts); err != nil {
		stop()
		s.workers.Wait()
		return nil, fmt.Errorf("storage %q: %w", opts.Location, err)
	}
	s.Blobs.objects = s.Objects
	s.workers.Go(func() {
		runPeriodically(backgroundCtx, maintenanceInterval, func() {
			s.Blobs.local.removeAbandonedFiles()
			s.saveUsage(backgroundCtx)
		})
	})
	return s, nil
}

func (s *Store) openDirectory(ctx context.Context, opts Options) error {
	if opts.Location == "" || strings.Contains(opts.Location, "://") {
		return errors.New("expected a directory or s3://bucket/prefix")
	}
	root, err := filepath.Abs(opts.Location)
	if err != nil {
		return err
	}
	check := s.openStateDir(ctx, opts, root)
	// Creating the directory of an unmounted store would obstruct its restoration.
	if _, err := os.Stat(root); errors.Is(err, fs.ErrNotExist) {
		if err := check.allowCreation(); err != nil {
			return err
		}
	}
	dir, err := openDirBucket(root)
	if err != nil {
		return newProbeError(errCannotWrite, err)
	}
	if s.ID, err = check.initializeBucket(ctx, dir); err != nil {
		return err
	}
	s.AdminReserved, s.Reserved = s.openReserve(dir, "admin-", opts.Mode), s.openReserve(dir, "shared-", opts.Mode)
	s.Objects, s.Immutable, s.Blobs.local, s.stall = dir, dir, dir, breaker.New()
	s.startProbes(&dir.health, dir)
	return nil
}

func (s *Store) openRemote(ctx context.Context, opts Options, remote Remote) (err error) {
	if s.ID, err = s.openStateDir(ctx, opts, remote.Identity).initializeBucket(ctx, remote.Bucket); err != nil {
		return err
	}
	cache, err := openLocalCache(ctx, opts, remote.Identity)
	if err != nil {
		return fmt.Errorf("local cache: %w", err)
	}
	uploads, err := newUploader(cache, remote.Bucket, opts.Log)
	if err != nil {
		return fmt.Errorf("local cache: %w", err)
	}
	cache.evictToLimit() // Evict only after newUploader has pinned the pending blobs.

	s.Objects, s.Immutable, s.stall = remote.Bucket, &cachedBucket{remote.Bucket, cache, remote.Stall}, remote.Stall
	s.Reserved, s.AdminReserved = remote.Bucket, remote.Bucket
	s.Blobs.local, s.Blobs.cache, s.Blobs.uploads = cache.directory, cache, uploads
	s.startProbes(remote.Health, remote.Bucket)
	s.startProbes(&cache.directory.health, cache.directory)
	backgroundCtx := s.Blobs.backgroundCtx
	s.workers.Go(func() { runPeriodically(backgroundCtx, probeInterval/2, func() { remote.ProbeOutage(backgroundCtx) }) })
	for range uploadWorkers {
		s.workers.Go(func() { uploads.runWorker(backgroundCtx) })
	}
	return nil
}

func (s *Store) startProbes(h *Health, b Bucket) {
	s.healths = append(s.healths, h)
	s.workers.Go(func() { h.runProbes(s.Blobs.backgroundCtx, b, s.Blobs.log) })
}

// Err returns nil while the store is healthy. After a failure it returns the cause until a background probe succeeds.
func (s *Store) Err() error {
	for _, h := range s.healths {
		if err := h.breaker.Err(); err != nil {
			return err
		}
	}
	return nil
}

// WatchUnavailable returns a channel for callers that can proceed without the store. It is closed
// if the store is failing, or once S3 has not responded to any request for one second.
func (s *Store) WatchUnavailable() <-chan struct{} {
	if s.Err() == nil {
		return s.stall.GetFailureChannel()
	}
	closed := make(chan struct{})
	close(closed)
	return closed
}

// WaitForUploads blocks until S3 has every committed blob. It returns an error if ctx is canceled first.
func (s *Store) WaitForUploads(ctx context.Context) error {
	if s.Blobs.uploads == nil {
		return nil
	}
	return s.Blobs.uploads.waitUntilIdle(ctx)
}

// Close waits for pending uploads until ctx is canceled, and stops all background work. Remaining uploads resume when
// the store is next opened.
func (s *Store) Close(ctx context.Context) error {
	if s.Blobs.backgroundCtx.Err() != nil {
		return nil
	}
	err := s.WaitForUploads(ctx)
	s.saveUsage(ctx)
	s.stop()
	s.workers.Wait()
	return err
}

// saveUsage writes the usage records and the cache order. It only logs a failure, because they affect only eviction.
func (s *Store) saveUsage(ctx context.Context) {
	if err := errors.Join(s.Blobs.usage.flushRecords(ctx, s.Objects, time.Now()), s.Blobs.cache.saveRecency()); err != nil {
		s.Blobs.log.Warn("cannot record which files were used", "error", err)
	}
}
