package metadata

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"slices"

	"offing/internal/lib/memcache"
	"offing/registry"
	"offing/registry/policy"
	"offing/storage"
)

// ErrIndexLost is wrapped by the error for a stored index that is missing or corrupt. RecoverIndex replaces it.
var ErrIndexLost = errors.New("the stored copy of the index is missing or corrupt")

type documentKey struct {
	id        policy.Package
	indexHash string
}

// estimateDocumentSize returns the approximate memory use of index, which was parsed from rawSize bytes.
func estimateDocumentSize(index *registry.Index, rawSize int64) int64 {
	return rawSize + 1200*int64(len(index.Files)+1)
}

// parseIndex returns the parsed index and its decompressed size.
func (s *Store) parseIndex(p *Package, encoded *registry.EncodedIndex) (*registry.Index, int64, error) {
	memory := memcache.Reservation{Limiter: s.parseLimiter}
	defer memory.ReleaseMemory()
	body, err := decompressIndex(s.backgroundCtx, encoded, &memory, s.opts.MaxIndexSize)
	if err != nil {
		return nil, 0, err
	}
	s.parseCounts.WithLabelValues(p.ID.Ecosystem).Inc()
	raw := registry.RawIndex{Body: body, ContentType: encoded.ContentType, URL: encoded.URL}
	index, err := p.Route.Source.(registry.IndexParser).ParseIndex(p.ID.Name, raw)
	return index, int64(len(body)), err
}

// GetIndex returns the parsed index that record describes, from memory or from the object store.
func (s *Store) GetIndex(ctx context.Context, p *Package, record *PackageRecord) (*registry.Index, error) {
	return s.documents.GetOrBuild(ctx, documentKey{p.ID, record.Index.Hash}, func() (*registry.Index, int64, error) {
		encoded, err := s.readStoredIndex(p, record.Index)
		if err != nil {
			return nil, 0, err
		}
		index, size, err := s.parseIndex(p, encoded)
		if err != nil {
			return nil, 0, fmt.Errorf("%w: %w", ErrIndexLost, err)
		}
		return index, estimateDocumentSize(index, size), nil
	})
}

// GetManifest returns the manifest of the file at fileIndex in record. isListed is false if upstream has removed the file.
func (s *Store) GetManifest(ctx context.Context, p *Package, record *PackageRecord, fileIndex int) (manifest registry.Manifest, isListed bool, err error) {
	if history := record.FileList.history; history != nil {
		return history.GetManifest(fileIndex), true, nil
	}
	if record.IsPartial {
		return manifest, true, nil
	}
	index, err := s.GetIndex(ctx, p, record)
	if err != nil {
		return manifest, false, err
	}
	name := record.FileList.Files[fileIndex].Name
	if i := slices.IndexFunc(index.Files, func(f registry.File) bool { return f.Name == name }); i >= 0 {
		return index.Document.GetManifest(i), true, nil
	}
	return manifest, false, nil
}

func (s *Store) readStoredIndex(p *Package, info registry.IndexInfo) (*registry.EncodedIndex, error) {
	p.mu.Lock()
	unsaved := p.unsavedIndex
	p.mu.Unlock()
	if unsaved != nil && unsaved.Hash == info.Hash {
		return unsaved, nil
	}
	data, err := storage.ReadAll(s.backgroundCtx, s.opts.Storage.Immutable, p.formatIndexKey(info.Hash))
	if errors.Is(err, fs.ErrNotExist) || errors.Is(err, storage.ErrUnavailable) {
		return nil, fmt.Errorf("%w: %w", ErrIndexLost, err)
	}
	if err != nil {
		return nil, err
	}
	encoded, err := decodeStoredIndex(info, data)
	if err != nil {
		s.opts.Log.Error("a stored index is corrupt and will be fetched again", "package", p.ID.String(), "error", err)
		return nil, fmt.Errorf("%w: %w", ErrIndexLost, err)
	}
	return encoded, nil
}

// RecoverIndex replaces the lost index of p: with the newer one for which another replica deleted it, or else from upstream.
func (s *Store) RecoverIndex(ctx context.Context, p *Package) error {
	s.WaitForStore(s.StartSync(p), registry.RefreshTimeout)
	_, err := p.refreshJobs.StartAfterCurrent(func() error {
		if _, err := s.GetIndex(s.backgroundCtx, p, p.GetRecord()); err == nil {
			return nil
		}
		return s.refreshRecord(p, nil, unconditional)
	}).Wait(ctx)
	if err == nil && p.GetRecord().IsMissing {
		return registry.NewNotFoundError("%s no longer exists upstream", p.ID)
	}
	return err
}

// EnsureStored returns once the record of p, and a valid copy of its index if it has one, are in the object store.
func (s *Store) EnsureStored(ctx context.Context, p *Package) error {
	if info := p.GetRecord().Index; info.Hash != "" {
		if _, err := s.readStoredIndex(p, info); err != nil {
			job := p.refreshJobs.StartAfterCurrent(func() error { return s.refreshRecord(p, nil, unconditional) })
			if _, err := job.Wait(ctx); err != nil {
				return err
			}
		}
	}
	_, err := s.StartSync(p).Wait(ctx)
	return err
}
