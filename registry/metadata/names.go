package metadata

import (
	"context"
	"iter"
	"sync/atomic"
	"time"

	"offing/internal/lib/flight"
	"offing/registry/policy"
)

// storedNamesLifetime is how long a listing of the store's packages is reused.
const storedNamesLifetime = 10 * time.Minute

// storedNames caches the packages that have a record in the object store.
type storedNames struct {
	listing atomic.Pointer[nameListing]
	jobs    flight.Group
}

type nameListing struct {
	packages map[policy.Package]bool
	listedAt time.Time
}

// ListKnownNames returns the names in ecosystem that have a stored record or were recently requested, without reading
// the records. Only the first call waits for the object store. Later calls renew the listing in the background.
func (s *Store) ListKnownNames(ctx context.Context, ecosystem string) (iter.Seq[string], error) {
	listing := s.storedNames.listing.Load()
	if listing == nil || time.Since(listing.listedAt) > storedNamesLifetime {
		if job := s.storedNames.jobs.JoinOrStart(s.listStoredNames); listing == nil {
			if _, err := job.Wait(ctx); err != nil {
				return nil, err
			}
			listing = s.storedNames.listing.Load()
		}
	}
	return func(yield func(string) bool) {
		for id := range listing.packages {
			if id.Ecosystem == ecosystem && !yield(id.Name) {
				return
			}
		}
		for _, id := range s.ListRecentPackages() {
			if id.Ecosystem == ecosystem && !listing.packages[id] && !yield(id.Name) {
				return
			}
		}
	}, nil
}

func (s *Store) listStoredNames() error {
	objects, err := s.opts.Storage.Immutable.List(s.backgroundCtx, packagesPrefix)
	if err != nil {
		return err
	}
	listing := &nameListing{map[policy.Package]bool{}, time.Now()}
	for _, object := range objects {
		if id, ok := parseRecordKey(object.Key); ok {
			listing.packages[id] = true
		}
	}
	s.storedNames.listing.Store(listing)
	return nil
}

// CountFirstDeliveries returns the number of packages that this process has been the first to deliver.
func (s *Store) CountFirstDeliveries() uint64 { return s.firstDeliveryCount.Load() }
