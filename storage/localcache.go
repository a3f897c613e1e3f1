package storage

import (
	"bytes"
	"cmp"
	"container/list"
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
)

const recencyKey = "#recency"

// localCache keeps a directory of copies from S3 within limit bytes by LRU eviction. A directory store has no cache, so
// addEntry, pinKey, unpinKey and saveRecency accept a nil receiver.
type localCache struct {
	directory *dirBucket
	limit     int64

	mu      sync.Mutex
	used    int64
	order   list.List // of cacheEntry, least recently used first
	entries map[string]*list.Element
	pins    map[string]int
}

type cacheEntry struct {
	key  string
	size int64
}

// openLocalCache opens the cache for the remote store with the given identity. It does not evict.
func openLocalCache(ctx context.Context, opts Options, identity string) (*localCache, error) {
	if opts.CacheSize < 0 {
		return nil, fmt.Errorf("invalid size %d; expected a positive number of bytes", opts.CacheSize)
	}
	dir := opts.CacheDir
	if dir == "" {
		base, err := os.UserCacheDir()
		if err != nil {
			return nil, fmt.Errorf("no default directory; set s3.cache_dir: %w", err)
		}
		dir = filepath.Join(base, "offing")
	}
	directory := &dirBucket{root: filepath.Join(dir, "s3-"+hashLocation(identity))}
	directory.removeAbandonedFiles()
	// After a failed write, Store.Err reports the cause, and the cached files are still served.
	if err := probeBucket(ctx, directory); err != nil && !errors.Is(err, errCannotWrite) {
		return nil, err
	}
	objects, err := directory.walkPrefix(ctx, "", nil)
	if err != nil {
		return nil, err
	}
	c := &localCache{
		directory: directory,
		limit:     cmp.Or(opts.CacheSize, DefaultCacheSize),
		entries:   make(map[string]*list.Element, len(objects)),
		pins:      map[string]int{},
	}
	c.restoreOrder(objects)
	return c, nil
}

// restoreOrder inserts objects in the order that saveRecency last wrote, followed by newer objects in order of
// modification time.
func (c *localCache) restoreOrder(objects []Object) {
	saved, _ := os.ReadFile(c.directory.getPath(recencyKey)) // If the file is missing, modification time determines the order.
	keys := strings.Fields(string(saved))
	rank := make(map[string]int, len(keys))
	for i, key := range keys {
		rank[key] = i - len(keys) // Negative, so it sorts before an unsaved key.
	}
	slices.SortFunc(objects, func(a, b Object) int {
		return cmp.Or(cmp.Compare(rank[a.Key], rank[b.Key]), a.Modified.Compare(b.Modified))
	})
	for _, object := range objects {
		c.insertLocked(cacheEntry{object.Key, object.Size})
	}
}

func (c *localCache) saveRecency() error {
	if c == nil {
		return nil
	}
	var keys bytes.Buffer
	c.mu.Lock()
	for e := c.order.Front(); e != nil; e = e.Next() {
		keys.WriteString(getEntry(e).key)
		keys.WriteByte('\n')
	}
	c.mu.Unlock()
	_, err := c.directory.writeFile(recencyKey, &keys)
	return err
}

func getEntry(e *list.Element) cacheEntry {
	entry, _ := e.Value.(cacheEntry)
	return entry
}

// writeFile stores a copy of the object named key.
func (c *localCache) writeFile(key string, body io.Reader) error {
	size, err := c.directory.writeFile(key, body)
	if err == nil {
		c.addEntry(key, size)
	}
	return err
}

// addEntry accounts for a file that is in the directory, and evicts others if necessary.
func (c *localCache) addEntry(key string, size int64) {
	if c == nil {
		return
	}
	c.mu.Lock()
	c.removeEntryLocked(key)
	c.insertLocked(cacheEntry{key, size})
	c.mu.Unlock()
	c.evictToLimit()
}

func (c *localCache) removeFile(key string) error {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.removeEntryLocked(key)
	return c.directory.removeFile(key)
}

// recordUse marks key as most recently used. key is a byte slice so that callers need not allocate.
func (c *localCache) recordUse(key []byte) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if e := c.entries[string(key)]; e != nil && getEntry(e).size <= c.limit {
		c.order.MoveToBack(e)
	}
}

// pinKey protects key from eviction until unpinKey. The file need not exist yet.
func (c *localCache) pinKey(key string) {
	if c == nil {
		return
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	c.pins[key]++
}

func (c *localCache) unpinKey(key string) {
	if c == nil {
		return
	}
	c.mu.Lock()
	if c.pins[key]--; c.pins[key] == 0 {
		delete(c.pins, key)
	}
	c.mu.Unlock()
	c.evictToLimit()
}

// evictToLimit evicts files until the cache is within limit or only pinned files remain. Open file handles stay
// readable.
func (c *localCache) evictToLimit() {
	c.mu.Lock()
	defer c.mu.Unlock()
	allowed := c.limit
	for e := c.order.Front(); e != nil && c.used > allowed; {
		entry := getEntry(e)
		e = e.Next()
		if c.pins[entry.key] == 0 && c.evictFile(entry.key) {
			c.removeEntryLocked(entry.key)
		} else if entry.size > c.limit {
			allowed += entry.size // An oversized file is evicted once it is unpinned, so do not evict others for it.
		}
	}
}

// evictFile deletes the file of key and reports success. It keeps a blob that another process has yet to upload.
func (c *localCache) evictFile(key string) bool {
	if d, ok := parseBlobKey(key); ok {
		if _, err := os.Lstat(c.directory.getPath(getMarkerKey(d))); err == nil {
			return false
		}
	}
	err := os.Remove(c.directory.getPath(key))
	return err == nil || errors.Is(err, fs.ErrNotExist)
}

// insertLocked adds entry as most recently used, or as first to be evicted if it exceeds limit.
func (c *localCache) insertLocked(entry cacheEntry) {
	e := c.order.PushBack(entry)
	if entry.size > c.limit {
		c.order.MoveToFront(e)
	}
	c.entries[entry.key] = e
	c.used += entry.size
}

func (c *localCache) removeEntryLocked(key string) {
	if e := c.entries[key]; e != nil {
		c.used -= getEntry(e).size
		c.order.Remove(e)
		delete(c.entries, key)
	}
}
