package metadata

import (
	"context"
	"fmt"
	"maps"
	"slices"
	"sync"
	"time"

	"golang.org/x/sync/errgroup"

	"offing/internal/lib/clock"
	"offing/internal/lib/flight"
	"offing/registry/policy"
	"offing/storage/digest"
)

const (
	// saveInterval is how often deferred changes and failed writes are saved.
	saveInterval    = time.Second
	saveConcurrency = 8
)

// unsavedSet holds the packages with changes that are not in the object store, and keeps them in memory after their
// eviction from the cache.
type unsavedSet struct {
	mu       sync.Mutex
	packages map[policy.Package]*Package
	// changeCounts lets a save clear only the changes that it has written.
	changeCounts map[*Package]int
}

// addChange schedules p to be saved within saveInterval.
func (u *unsavedSet) addChange(p *Package) {
	u.mu.Lock()
	defer u.mu.Unlock()
	if u.packages == nil {
		u.packages, u.changeCounts = map[policy.Package]*Package{}, map[*Package]int{}
	}
	u.packages[p.ID] = p
	u.changeCounts[p]++
}

func (u *unsavedSet) findPackage(id policy.Package) *Package {
	u.mu.Lock()
	defer u.mu.Unlock()
	return u.packages[id]
}

func (u *unsavedSet) getChangeCount(p *Package) int {
	u.mu.Lock()
	defer u.mu.Unlock()
	return u.changeCounts[p]
}

// markSaved removes p, unless it has changed since getChangeCount returned savedCount.
func (u *unsavedSet) markSaved(p *Package, savedCount int) {
	u.mu.Lock()
	defer u.mu.Unlock()
	if u.changeCounts[p] == savedCount {
		delete(u.changeCounts, p)
		if u.packages[p.ID] == p {
			delete(u.packages, p.ID)
		}
	}
}

func (u *unsavedSet) listPackages() []*Package {
	u.mu.Lock()
	defer u.mu.Unlock()
	return slices.Collect(maps.Keys(u.changeCounts))
}

// startSave starts saving p immediately. After a failure, the save loop retries it.
func (s *Store) startSave(p *Package) *flight.Job {
	s.unsaved.addChange(p)
	return s.StartSync(p)
}

// StartSync starts a job that merges the records that other replicas have stored, and then saves any local changes.
func (s *Store) StartSync(p *Package) *flight.Job {
	return p.syncJobs.StartAfterCurrent(func() error {
		changeCount := s.unsaved.getChangeCount(p)
		if err := s.loadFromStore(s.backgroundCtx, p); err != nil {
			return fmt.Errorf("load the record of %s: %w", p.ID, err)
		}
		if changeCount == 0 {
			return nil
		}
		if err := s.saveToStore(s.backgroundCtx, p); err != nil {
			return fmt.Errorf("store the record of %s: %w", p.ID, err)
		}
		s.unsaved.markSaved(p, changeCount)
		return nil
	})
}

// GetUnsavedStart returns the time of the last confirmation of p that has been saved. isUnsaved is true if record has a
// later one.
func (p *Package) GetUnsavedStart(record *PackageRecord) (savedConfirmedAt time.Time, isUnsaved bool) {
	saved := p.unsavedAfter.Load()
	return fromUnixNanos(saved), saved != 0 && record.ConfirmedAt.UnixNano() > saved
}

// SaveConfirmation saves p, whose record has a confirmation on which a verdict depends. Other replicas, and this one
// after a crash, need it in order to keep serving that version while upstream is unavailable.
func (s *Store) SaveConfirmation(p *Package, record *PackageRecord) {
	if p.unsavedAfter.Swap(record.ConfirmedAt.UnixNano()) != record.ConfirmedAt.UnixNano() {
		s.WaitForStore(s.startSave(p), storeWriteTimeout)
	}
}

// PinDigest records actual as the digest of the file called name, or of its sidecar, for which upstream publishes
// none. It returns a digest.MismatchError if another digest has been recorded in the meantime.
func (s *Store) PinDigest(p *Package, name string, isSidecar bool, actual digest.Digest) (err error) {
	s.updateRecord(p, func(record *PackageRecord) *PackageRecord {
		return record.withEditedFiles(func(f *FileRecord) {
			if pinned := f.getDigestField(isSidecar); f.Name == name && (*pinned == "" || f.IsReencodable) {
				*pinned = actual
			} else if f.Name == name && *pinned != actual {
				err = &digest.MismatchError{Actual: actual, Expected: *pinned}
			}
		})
	})
	s.WaitForStore(s.startSave(p), storeWriteTimeout)
	return err
}

// SaveAll saves every package with unsaved changes. It stops at the first failure.
func (s *Store) SaveAll(ctx context.Context) error {
	group, ctx := errgroup.WithContext(ctx)
	group.SetLimit(saveConcurrency)
	for _, p := range s.unsaved.listPackages() {
		group.Go(func() error {
			if err := ctx.Err(); err != nil {
				return err
			}
			_, err := s.StartSync(p).Wait(ctx)
			return err
		})
	}
	return group.Wait()
}

func (s *Store) runSaveLoop(ctx context.Context) {
	isFailing := false
	for clock.SleepFor(ctx, saveInterval) {
		err := s.SaveAll(ctx)
		if err != nil && !isFailing && ctx.Err() == nil {
			s.opts.Log.Error("cannot write to the store; changes are kept in memory and retried", "error", err)
		}
		isFailing = err != nil
	}
}
