package replicated

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"slices"
	"strings"
	"testing"

	"offing/storage"
)

// replica holds a grow-only set of words. It rejects an object that contains "corrupt".
type replica struct {
	t     *testing.T
	set   Set[int]
	words []string
}

func newReplica(t *testing.T, bucket storage.Bucket, words ...string) *replica {
	isMember := func(key string) bool { return strings.HasSuffix(key, ".words") }
	return &replica{t: t, set: Set[int]{Bucket: bucket, Prefix: "state/", IsMember: isMember}, words: words}
}

func (r *replica) loadWords() error {
	return r.set.Load(r.t.Context(), func(_ []storage.Object, unmerged []Object) map[string]int {
		merged := map[string]int{}
		for _, object := range unmerged {
			if string(object.Data) != "corrupt" {
				r.words = slices.Compact(slices.Sorted(slices.Values(append(r.words, strings.Fields(string(object.Data))...))))
				merged[object.Key] = len(object.Data)
			}
		}
		return merged
	})
}

func (r *replica) saveWords() map[string]int {
	deleted, err := r.set.Replace(r.t.Context(), func() (string, int, error) {
		key, data := "state/"+rand.Text()+".words", strings.Join(r.words, " ")
		return key, len(data), storage.WriteAll(r.t.Context(), r.set.Bucket, key, []byte(data))
	})
	assertNoError(r.t, err)
	return deleted
}

// hookedBucket calls beforeGet before each Get, and fails the Get if it returns an error.
type hookedBucket struct {
	storage.Bucket
	beforeGet func() error
}

func (b hookedBucket) Get(ctx context.Context, key string) (io.ReadCloser, error) {
	if err := b.beforeGet(); err != nil {
		return nil, err
	}
	return b.Bucket.Get(ctx, key)
}

func assertNoError(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func openBucket(t *testing.T) storage.Bucket {
	store, err := storage.Open(t.Context(), storage.Options{Location: t.TempDir()})
	assertNoError(t, err)
	t.Cleanup(func() { _ = store.Close(context.Background()) })
	return store.Objects
}

func TestSet_ReplaceDeletesOnlyMergedObjects(t *testing.T) {
	bucket := openBucket(t)
	assertNoError(t, storage.WriteAll(t.Context(), bucket, "state/other.index", []byte("other")))
	assertNoError(t, storage.WriteAll(t.Context(), bucket, "state/rejected.words", []byte("corrupt")))
	first, second := newReplica(t, bucket, "a"), newReplica(t, bucket, "b")
	first.saveWords()
	firstKey := first.set.ListMergedKeys()[0]
	assertNoError(t, second.loadWords())
	newReplica(t, bucket, "c").saveWords() // Written between second's Load and Replace.
	if deleted := second.saveWords(); len(deleted) != 1 || deleted[firstKey] != len("a") {
		t.Errorf("Replace deleted %v, expected only %s", deleted, firstKey)
	}
	assertNoError(t, first.loadWords())
	if keys := first.set.ListMergedKeys(); strings.Join(first.words, "") != "abc" || len(keys) != 2 || slices.Contains(keys, firstKey) {
		t.Errorf("loaded %q from %q, expected a, b and c from two new objects", first.words, keys)
	}
	first.saveWords()
	if listing, err := bucket.List(t.Context(), "state/"); err != nil || len(listing) != 3 {
		t.Errorf("List returned %v, %v; expected the merged, rejected and unrelated objects", listing, err)
	}
}

func TestSet_FailedWriteDeletesNothing(t *testing.T) {
	bucket := openBucket(t)
	writer, reader := newReplica(t, bucket, "a"), newReplica(t, bucket)
	writer.saveWords()
	_, err := writer.set.Replace(t.Context(), func() (string, int, error) { return "", 0, storage.ErrUnavailable })
	if assertNoError(t, reader.loadWords()); !errors.Is(err, storage.ErrUnavailable) || len(reader.words) != 1 {
		t.Errorf("Replace returned %v, and the store has %q", err, reader.words)
	}
}

func TestSet_LoadRetriesAfterConcurrentReplace(t *testing.T) {
	bucket := openBucket(t)
	writer, getCount := newReplica(t, bucket, "a"), 0
	writer.saveWords()
	reader := newReplica(t, hookedBucket{bucket, func() error {
		if getCount++; getCount == 1 {
			writer.words = append(writer.words, "b")
			writer.saveWords()
		}
		return nil
	}})
	assertNoError(t, errors.Join(reader.loadWords(), reader.loadWords()))
	if strings.Join(reader.words, "") != "ab" || getCount != 2 {
		t.Errorf("loaded %q with %d reads, expected a and b with 2", reader.words, getCount)
	}
}

// One object disappears after each listing, as when a compaction deletes its inputs slowly.
func TestSet_LoadFinishesDuringSlowDeletion(t *testing.T) {
	bucket := openBucket(t)
	var keys []string
	for i := range 2 * maxReadAttempts {
		keys = append(keys, fmt.Sprintf("state/%d.words", i))
		assertNoError(t, storage.WriteAll(t.Context(), bucket, keys[i], []byte("word")))
	}
	reader := newReplica(t, shrinkingBucket{bucket, &keys})
	if assertNoError(t, reader.loadWords()); !slices.Equal(reader.words, []string{"word"}) {
		t.Errorf("words = %q, expected one word", reader.words)
	}
}

// shrinkingBucket deletes the first of keys after each List.
type shrinkingBucket struct {
	storage.Bucket
	keys *[]string
}

func (b shrinkingBucket) List(ctx context.Context, prefix string) ([]storage.Object, error) {
	listing, err := b.Bucket.List(ctx, prefix)
	key := (*b.keys)[0]
	*b.keys = (*b.keys)[1:]
	return listing, errors.Join(err, b.Delete(ctx, key))
}

func TestSet_LoadStopsAfterMaxAttempts(t *testing.T) {
	bucket := openBucket(t)
	newReplica(t, bucket, "a").saveWords()
	err := newReplica(t, hookedBucket{bucket, func() error { return fs.ErrNotExist }}).loadWords()
	if !errors.Is(err, storage.ErrUnavailable) || errors.Is(err, fs.ErrNotExist) {
		t.Errorf("Load returned %v, expected ErrUnavailable and not ErrNotExist", err)
	}
}
