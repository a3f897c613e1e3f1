package content

import (
	"bufio"
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"hash/maphash"
	"io"
	"path"
	"slices"
	"strings"

	"offing/internal/lib/archive"
	"offing/registry"
	"offing/registry/policy"
)

// The limits on one call to DiffArchives. Sizes are in bytes.
const (
	// maxListingSize limits the memory for the paths of one archive, of which each counts listingEntrySize more.
	maxListingSize, listingEntrySize = 8 << 20, 64
	maxChangeCount                   = 5000
	// maxLoadedSize limits the text that is compared, from both archives together.
	maxLoadedSize = 12 << 20
	// maxOutputSize limits all patches together. One patch may use an equal share of it, or minPatchLimit.
	maxOutputSize, minPatchLimit = 1 << 20, 32 << 10
)

// The values of registry.FileChange.OmitReason.
const (
	reasonBinary      = "binary file"
	reasonTooLarge    = "too large to compare"
	reasonOutputLimit = "over the output limit; select the file by its path to see more"
)

// listedFile is what the first pass over an archive retains of a file.
type listedFile struct {
	size             int64
	hash             uint64
	isBinary, isCode bool
}

// pendingChange is a change with its unescaped path.
type pendingChange struct {
	registry.FileChange
	path     string
	priority int
	// isLoaded is true if the second pass reads the file.
	isLoaded bool
}

// DiffArchives sets result.Changes and result.Warnings to the differences from baseline to release, in the paths that
// match pathPattern unless that is empty. baseline may be nil. It reads each archive twice, and fails only with an
// error of ctx or of an archive's reader.
func DiffArchives(ctx context.Context, result *registry.ReleaseDiff, release, baseline *Archive, pathPattern string) error {
	seed := maphash.MakeSeed()
	var listings [2]map[string]listedFile
	for i, a := range []*Archive{baseline, release} {
		var err error
		if listings[i], err = a.listFiles(ctx, seed, pathPattern); isArchiveError(err) {
			name := []string{"the baseline", "the release"}[i]
			result.Warnings = append(result.Warnings, fmt.Sprintf("%s was read only in part: %s", name, formatText(err.Error(), maxNameLength)))
		} else if err != nil {
			return err
		}
	}
	changes := listChanges(listings[0], listings[1], release, result.Signals)
	if omittedCount := len(changes) - maxChangeCount; omittedCount > 0 {
		result.Warnings = append(result.Warnings, fmt.Sprintf("%d more changed files are not listed; select them by their path", omittedCount))
		changes = changes[:maxChangeCount]
	}
	loadedCount := selectLoadedChanges(changes)
	before, err := baseline.loadFiles(ctx, changes, func(c *pendingChange) int64 { return c.BaselineSize })
	if err != nil {
		return err
	}
	after, err := release.loadFiles(ctx, changes, func(c *pendingChange) int64 { return c.Size })
	if err != nil {
		return err
	}
	remainingSize := maxOutputSize
	for _, change := range changes {
		if change.isLoaded {
			sizeLimit := min(remainingSize, max(minPatchLimit, maxOutputSize/loadedCount))
			change.Patch, change.OmitReason = formatPatch(before[change.path], after[change.path], sizeLimit)
			remainingSize -= len(change.Patch)
		}
		change.Path = formatText(change.path, maxNameLength)
		result.Changes = append(result.Changes, change.FileChange)
	}
	return ctx.Err()
}

func isArchiveError(err error) bool {
	return errors.Is(err, archive.ErrLimit) || errors.Is(err, archive.ErrFormat)
}

func (a *Archive) getStablePath(filePath string) string {
	if a.Layout.GetStablePath == nil {
		return filePath
	}
	return a.Layout.GetStablePath(filePath)
}

// listFiles returns the files of a by stable path, including those that it has read before an error. a may be nil.
func (a *Archive) listFiles(ctx context.Context, seed maphash.Seed, pathPattern string) (map[string]listedFile, error) {
	if a == nil {
		return nil, nil
	}
	listing, listingSize, content := map[string]listedFile{}, 0, bufio.NewReaderSize(nil, windowSize)
	_, err := a.walkFiles(ctx, func(file archive.File) error {
		filePath := a.getStablePath(file.Path)
		if pathPattern != "" && !policy.MatchGlob(pathPattern, filePath) && !policy.MatchGlob(pathPattern, file.Path) {
			return nil
		}
		if listingSize += len(filePath) + listingEntrySize; listingSize > maxListingSize {
			return fmt.Errorf("%w: too many files to list; select some by their path", archive.ErrLimit)
		}
		content.Reset(file.Content)
		head, _ := content.Peek(contextSize) // WriteTo repeats a read error.
		isCode := classifyLanguage(filePath, head)&(javaScript|python) != 0 || path.Ext(filePath) == ".rs"
		listed := listedFile{size: file.Size, isCode: isCode, isBinary: !isCode && bytes.IndexByte(head, 0) >= 0}
		var hash maphash.Hash
		hash.SetSeed(seed)
		_, err := content.WriteTo(&hash)
		listed.hash = hash.Sum64()
		listing[strings.Clone(filePath)] = listed
		return err
	})
	return listing, err
}

// listChanges returns the paths that differ between two listings, in the order of registry.ReleaseDiff.Changes.
func listChanges(before, after map[string]listedFile, release *Archive, signals []policy.Signal) (changes []*pendingChange) {
	for filePath, file := range after {
		previous, isModified := before[filePath]
		if isModified && previous.hash == file.hash {
			continue
		}
		change := &pendingChange{Status: registry.FileAdded, Size: file.size, BaselineSize: previous.size, path: filePath}
		if isModified {
			change.Status = registry.FileModified
		}
		if file.isBinary {
			change.OmitReason = reasonBinary
		}
		hasSignal := slices.ContainsFunc(signals, func(s policy.Signal) bool { return release.getStablePath(s.File) == filePath })
		change.priority = slices.Index([]bool{filePath == release.Layout.ManifestPath, hasSignal, file.isCode, true}, true)
		changes = append(changes, change)
	}
	for filePath, file := range before {
		if _, ok := after[filePath]; !ok {
			changes = append(changes, &pendingChange{Status: registry.FileRemoved, BaselineSize: file.size, path: filePath, priority: 4})
		}
	}
	slices.SortFunc(changes, func(a, b *pendingChange) int { return cmp.Or(a.priority-b.priority, strings.Compare(a.path, b.path)) })
	return changes
}

// selectLoadedChanges sets isLoaded or OmitReason on each change of a text file, and returns the number that are loaded.
func selectLoadedChanges(changes []*pendingChange) (loadedCount int) {
	remainingSize := int64(maxLoadedSize)
	for _, change := range changes {
		switch size := change.Size + change.BaselineSize; {
		case change.Status == registry.FileRemoved || change.OmitReason != "":
		case size > maxLoadedSize:
			change.OmitReason = reasonTooLarge
		case size > remainingSize:
			change.OmitReason = reasonOutputLimit
		default:
			change.isLoaded, remainingSize, loadedCount = true, remainingSize-size, loadedCount+1
		}
	}
	return loadedCount
}

// loadFiles returns the content of the loaded changes by stable path. getSize returns a file's size in the listing of
// a, which may be nil.
func (a *Archive) loadFiles(ctx context.Context, changes []*pendingChange, getSize func(*pendingChange) int64) (map[string]string, error) {
	sizes, contents := map[string]int64{}, map[string]string{}
	for _, change := range changes {
		if size := getSize(change); change.isLoaded && size > 0 {
			sizes[change.path] = size
		}
	}
	if len(sizes) == 0 {
		return nil, nil
	}
	_, err := a.walkFiles(ctx, func(file archive.File) error {
		filePath := a.getStablePath(file.Path)
		if size, ok := sizes[filePath]; !ok || size != file.Size {
			return nil
		}
		var content strings.Builder
		content.Grow(int(file.Size))
		_, err := io.Copy(&content, file.Content)
		contents[filePath] = content.String()
		return err
	})
	if isArchiveError(err) {
		err = nil // The first pass has reported it.
	}
	return contents, err
}
