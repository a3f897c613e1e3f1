// Package replicated lets replicas share mergeable state through write-once
// objects, with no locks and no conditional writes.
//
// A writer merges every object under a prefix into its state, writes the result
// under a new key, and only then deletes the objects that it merged. No update
// is lost however replicas interleave, provided that merging is commutative and
// idempotent. An object that disappears between List and Get has a successor,
// so a reader lists again.
package replicated

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"slices"
	"sync"

	"golang.org/x/sync/errgroup"

	"offing/storage"
)

const (
	maxReadAttempts = 10
	readConcurrency = 8
)

// Object is the key and content of a stored object.
type Object struct {
	Key  string
	Data []byte
}

// ReadObjects lists prefix and reads the objects whose keys shouldRead accepts.
// Both results are sorted by key and come from the same listing. The error never
// matches fs.ErrNotExist: if objects keep disappearing, it wraps storage.ErrUnavailable.
func ReadObjects(ctx context.Context, bucket storage.Bucket, prefix string, shouldRead func(key string) bool) (listing []storage.Object, objects []Object, err error) {
	// Contents are kept between attempts. Otherwise every attempt would fail for as long as a
	// compaction is deleting its inputs.
	contents := map[string][]byte{}
	for range maxReadAttempts {
		if listing, err = bucket.List(ctx, prefix); err != nil {
			return nil, nil, err
		}
		objects = nil
		for _, listed := range listing {
			if shouldRead(listed.Key) {
				objects = append(objects, Object{listed.Key, contents[listed.Key]})
			}
		}
		if err = readContents(ctx, bucket, objects); err == nil {
			return listing, objects, nil
		} else if !errors.Is(err, fs.ErrNotExist) {
			return nil, nil, err
		}
		for _, object := range objects {
			contents[object.Key] = object.Data
		}
	}
	return nil, nil, fmt.Errorf("%w: objects under %s were replaced during each of %d read attempts", storage.ErrUnavailable, prefix, maxReadAttempts)
}

// readContents sets each Data that is nil, and continues after an error.
func readContents(ctx context.Context, bucket storage.Bucket, objects []Object) error {
	readObject := func(object *Object) error {
		if object.Data != nil {
			return nil
		}
		data, err := storage.ReadAll(ctx, bucket, object.Key)
		if err == nil {
			object.Data = data
		}
		return err
	}
	if len(objects) == 1 { // The common case needs no goroutine.
		return readObject(&objects[0])
	}
	var group errgroup.Group
	group.SetLimit(readConcurrency)
	for i := range objects {
		group.Go(func() error { return readObject(&objects[i]) })
	}
	return group.Wait()
}

// Set tracks which objects under a prefix the caller has merged into its state.
// T is a small value that the caller attaches to each merged key, such as the key
// of a dependent object; use struct{} for none.
//
// A Set is safe for concurrent use, and holds no lock during callbacks or I/O.
type Set[T any] struct {
	Bucket storage.Bucket
	Prefix string
	// IsMember reports whether a key under Prefix belongs to the set.
	IsMember func(key string) bool

	mu     sync.Mutex
	merged map[string]T
}

// Load reads the members that are not merged yet, and calls merge once with them
// and the whole listing of Prefix. It calls merge even if unmerged is empty.
//
// merge updates the caller's state and returns the keys that it merged. The next
// Replace deletes those objects, so return the key of a corrupt object only if it
// may be discarded. Load reads an omitted key again on each call.
func (s *Set[T]) Load(ctx context.Context, merge func(listing []storage.Object, unmerged []Object) map[string]T) error {
	known := s.cloneMerged()
	listing, unmerged, err := ReadObjects(ctx, s.Bucket, s.Prefix, func(key string) bool {
		_, isMerged := known[key]
		return !isMerged && s.IsMember(key)
	})
	if err != nil {
		return err
	}
	added := merge(listing, unmerged)
	for _, listed := range listing {
		delete(known, listed.Key)
	}
	s.updateMerged(known, added) // known now has the keys that another replica deleted.
	return nil
}

// MarkMerged records an object that the caller has written and applied to its state.
func (s *Set[T]) MarkMerged(key string, value T) { s.updateMerged(nil, map[string]T{key: value}) }

// Replace calls write, which must store the caller's whole state under a new key,
// and then deletes the objects that were merged before the call. write must read
// the state itself, so that it includes everything that Replace deletes.
//
// Replace returns the objects that it deleted. It ignores a failed deletion,
// because the next Load merges that object again.
func (s *Set[T]) Replace(ctx context.Context, write func() (key string, value T, err error)) (deleted map[string]T, err error) {
	superseded := s.cloneMerged()
	key, value, err := write()
	if err != nil {
		return nil, err
	}
	delete(superseded, key) // A content-addressed key can repeat.
	s.updateMerged(superseded, map[string]T{key: value})
	maps.DeleteFunc(superseded, func(key string, _ T) bool { return s.Bucket.Delete(ctx, key) != nil })
	return superseded, nil
}

// ListMergedKeys returns the merged keys in sorted order.
func (s *Set[T]) ListMergedKeys() []string { return slices.Sorted(maps.Keys(s.cloneMerged())) }

// ListMergedValues returns the values of the merged keys, in no particular order.
func (s *Set[T]) ListMergedValues() []T { return slices.Collect(maps.Values(s.cloneMerged())) }

func (s *Set[T]) cloneMerged() map[string]T {
	s.mu.Lock()
	defer s.mu.Unlock()
	return maps.Clone(s.merged)
}

func (s *Set[T]) updateMerged(removed, added map[string]T) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for key := range removed {
		delete(s.merged, key)
	}
	if s.merged == nil && len(added) > 0 {
		s.merged = make(map[string]T, len(added))
	}
	maps.Copy(s.merged, added)
}
