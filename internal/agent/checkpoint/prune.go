package checkpoint

import (
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"
)

const (
	pruneInterval = time.Hour
	// minAge exempts recent checkpoints from the size limit. Otherwise the runs that follow a destructive one could
	// evict the only copy of the lost files.
	minAge = 24 * time.Hour
)

// PruneStores removes from each store below parentDir the checkpoints that are older than maxAge, and then the oldest ones
// until the store is at most maxSize bytes. The size limit spares the newest checkpoint and those of the last day.
// PruneStores does nothing if it ran within the hour before now.
func PruneStores(parentDir string, maxAge time.Duration, maxSize int64, now time.Time) error {
	stamp := filepath.Join(parentDir, "pruned")
	if info, err := os.Stat(stamp); err == nil && now.Sub(info.ModTime()).Abs() < pruneInterval {
		return nil
	}
	stores, err := os.ReadDir(parentDir)
	if err != nil {
		return err
	}
	err = errors.Join(os.WriteFile(stamp, nil, 0o600), os.Chtimes(stamp, now, now))
	for _, store := range stores {
		if store.IsDir() {
			err = errors.Join(err, pruneStore(filepath.Join(parentDir, store.Name()), maxAge, maxSize, now))
		}
	}
	return err
}

func pruneStore(dir string, maxAge time.Duration, maxSize int64, now time.Time) error {
	unlock, err := lockStore(dir)
	if err != nil {
		return err
	}
	defer unlock()
	entries, err := os.ReadDir(dir)
	if err != nil {
		return err
	}
	sizes := map[string]int64{}
	var checkpoints []fs.FileInfo
	for _, entry := range entries {
		info, err := entry.Info()
		if err != nil {
			return err
		}
		if sizes[info.Name()] = info.Size(); strings.HasSuffix(info.Name(), checkpointSuffix) {
			checkpoints = append(checkpoints, info)
		}
	}
	slices.SortFunc(checkpoints, func(a, b fs.FileInfo) int { return b.ModTime().Compare(a.ModTime()) })
	isKept := map[string]bool{}
	var keptSize int64
	for i, checkpoint := range checkpoints {
		age := now.Sub(checkpoint.ModTime())
		if age > maxAge {
			break
		}
		needed := map[string]bool{checkpoint.Name(): true}
		if name, _ := os.ReadFile(filepath.Join(dir, checkpoint.Name())); !isKept[string(name)] {
			m, name, err := readManifest(dir, checkpoint.Name())
			if errors.Is(err, fs.ErrNotExist) || len(name) == 0 && checkpoint.Size() == 0 {
				continue
			} else if err != nil {
				return err
			}
			needed[name] = true
			for _, f := range m.Files {
				needed[f.Segment] = true
			}
		}
		for name := range needed {
			if !isKept[name] {
				keptSize += sizes[name]
			}
		}
		if keptSize > maxSize && i > 0 && age > minAge {
			break
		}
		for name := range needed {
			isKept[name] = true
		}
	}
	isKept[latestName] = len(isKept) > 0
	for name := range sizes {
		if !isKept[name] {
			err = errors.Join(err, os.Remove(filepath.Join(dir, name)))
		}
	}
	return err
}
