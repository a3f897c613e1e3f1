package storage_test

import (
	"bytes"
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"offing/storage"
	"offing/storage/digest"
	"offing/storage/s3"
)

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

func assertNoError(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func assertError(t testing.TB, err, target error, texts ...string) {
	t.Helper()
	if err == nil || target != nil && !errors.Is(err, target) {
		t.Fatalf("actual error %v, expected %v", err, target)
	}
	if errors.Is(err, storage.ErrUnavailable) && errors.Is(err, fs.ErrNotExist) {
		t.Fatalf("the error matches both ErrUnavailable and ErrNotExist: %v", err)
	}
	for _, text := range texts {
		if !strings.Contains(err.Error(), text) {
			t.Fatalf("error %q does not contain %q", err, text)
		}
	}
}

// testStore is a store and the directory of its local files: the store itself, or its cache.
type testStore struct {
	*storage.Store
	localDir string
}

func (s *testStore) getLocalPath(key string) string { return filepath.Join(s.localDir, key) }

func getBlobKey(d digest.Digest) string {
	return "blobs/" + d.GetAlgorithm() + "/" + d.GetHex()[:2] + "/" + d.GetHex()
}

func openStore(t testing.TB, opts storage.Options) *testStore {
	t.Helper()
	if opts.CacheDir == "" {
		opts.CacheDir = t.TempDir()
	}
	s, err := s3.OpenStore(t.Context(), opts)
	assertNoError(t, err)
	t.Cleanup(func() {
		ctx, cancel := context.WithTimeout(context.Background(), time.Minute)
		defer cancel()
		assertNoError(t, s.Close(ctx))
	})
	if cacheDirs := must(filepath.Glob(filepath.Join(opts.CacheDir, "s3-*"))); len(cacheDirs) > 0 {
		return &testStore{s, cacheDirs[0]}
	}
	return &testStore{s, opts.Location}
}

func computeDigest(content string) digest.Digest {
	sum := sha256.Sum256([]byte(content))
	return must(digest.New("sha256", sum[:]))
}

func commitBlob(t testing.TB, s *testStore, content string) digest.Digest {
	t.Helper()
	upload := must(s.Blobs.CreateUpload(computeDigest(content)))
	defer upload.Close()
	must(io.WriteString(upload, content))
	return must(upload.Commit())
}

// storeBlob commits a blob and waits until it is visible to other replicas.
func storeBlob(t testing.TB, s *testStore, content string) digest.Digest {
	t.Helper()
	d := commitBlob(t, s, content)
	assertNoError(t, s.WaitForUploads(t.Context()))
	return d
}

func assertBlob(t testing.TB, s *testStore, content string) {
	t.Helper()
	file, size, err := s.Blobs.Open(t.Context(), computeDigest(content))
	if err != nil {
		t.Errorf("open %.20q: %v", content, err)
		return
	}
	defer file.Close()
	if actual := string(must(io.ReadAll(file))); actual != content || size != int64(len(content)) {
		t.Errorf("read %.20q of size %d, expected %.20q", actual, size, content)
	}
}

func getOpenError(t testing.TB, s *testStore, d digest.Digest) error {
	file, _, err := s.Blobs.Open(t.Context(), d)
	if err == nil {
		file.Close()
	}
	return err
}

func assertKeys(t testing.TB, b storage.Bucket, prefix string, expected ...string) {
	t.Helper()
	var actual []string
	for _, object := range must(b.List(t.Context(), prefix)) {
		actual = append(actual, object.Key)
	}
	if !slices.Equal(actual, expected) {
		t.Fatalf("%s lists %q, expected %q", prefix, actual, expected)
	}
}

func assertCondition(t testing.TB, s *testStore, d digest.Digest, expected storage.BlobCondition) {
	t.Helper()
	if actual, err := s.Blobs.Verify(t.Context(), d); actual != expected || err != nil {
		t.Fatalf("Verify returned %q, %v; expected %q", actual, err, expected)
	}
}

// runConformance tests the behavior that every backend must have. newOptions returns the options of an empty store.
func runConformance(t *testing.T, newOptions func(*testing.T) storage.Options) {
	t.Run("Objects", func(t *testing.T) { runBucketConformance(t, openStore(t, newOptions(t)).Objects) })
	t.Run("Immutable", func(t *testing.T) { runBucketConformance(t, openStore(t, newOptions(t)).Immutable) })
	t.Run("Blobs", func(t *testing.T) { runBlobConformance(t, newOptions) })

	t.Run("UnknownFormat", func(t *testing.T) {
		opts := newOptions(t)
		s := openStore(t, opts)
		opts.CacheDir = t.TempDir()
		assertKeys(t, s.Objects, "probe/")
		if actual := string(must(storage.ReadAll(t.Context(), s.Objects, storage.FormatKey))); actual != "1\n" {
			t.Fatalf("format is %q", actual)
		}
		assertNoError(t, storage.WriteAll(t.Context(), s.Objects, storage.FormatKey, []byte("2\n")))
		_, err := s3.OpenStore(t.Context(), opts)
		assertError(t, err, storage.ErrNewerFormat, "format 2", "upgrade")
		assertNoError(t, storage.WriteAll(t.Context(), s.Objects, storage.FormatKey, []byte("junk")))
		_, err = s3.OpenStore(t.Context(), opts)
		assertError(t, err, nil, "not a format version")
	})
}

func runBucketConformance(t *testing.T, b storage.Bucket) {
	ctx := t.Context()
	t.Run("PutGetListDelete", func(t *testing.T) {
		keys := []string{"p/@scope%2Fa+b=c~d_E", "p/a-b", "p/a.b", "p/a/deep/er", "p/a0"}
		for _, key := range append([]string{"p2/other"}, keys...) {
			assertNoError(t, storage.WriteAll(ctx, b, key, []byte(key)))
			if actual := string(must(storage.ReadAll(ctx, b, key))); actual != key {
				t.Fatalf("%s contains %q", key, actual)
			}
		}
		assertKeys(t, b, "p/", keys...)
		if object := must(b.List(ctx, "p/a/"))[0]; object.Size != 11 || object.Modified.IsZero() {
			t.Fatalf("List returned %+v, expected size 11 and a modification time", object)
		}
		assertNoError(t, b.Delete(ctx, "p/a/deep/er"))
		assertKeys(t, b, "p/a/")
		for _, key := range []string{"p/a/deep/er", "nothing/here", "p/a0/below"} {
			_, err := b.Get(ctx, key)
			assertError(t, err, fs.ErrNotExist)
			assertNoError(t, b.Delete(ctx, key))
			assertKeys(t, b, key+"/")
		}
	})
	t.Run("PutRewindsBody", func(t *testing.T) {
		for key, content := range map[string]string{"empty": "", "read": "already read"} {
			body := strings.NewReader(content)
			must(io.Copy(io.Discard, body))
			assertNoError(t, b.Put(ctx, key, body))
			if actual := string(must(storage.ReadAll(ctx, b, key))); actual != content {
				t.Fatalf("read %q, expected %q", actual, content)
			}
		}
	})
	t.Run("InvalidKeys", func(t *testing.T) {
		for _, key := range []string{"", "/a", "a//b", "../a", "a/../../b", "a/.", `a\b`, "c:a", "a b", "é", "a\x00", "#tmp/a", strings.Repeat("a", 256)} {
			_, err := b.Get(ctx, key)
			assertError(t, err, storage.ErrInvalidKey)
			_, err = b.List(ctx, key+"/")
			assertError(t, err, storage.ErrInvalidKey)
			assertError(t, storage.WriteAll(ctx, b, key, nil), storage.ErrInvalidKey)
			assertError(t, b.Delete(ctx, key), storage.ErrInvalidKey)
		}
		_, err := b.List(ctx, "p")
		assertError(t, err, storage.ErrInvalidKey)
	})
	t.Run("PutIsAtomic", func(t *testing.T) {
		const size = 64 << 10
		put := func(fill byte) error { return storage.WriteAll(ctx, b, "race/key", bytes.Repeat([]byte{fill}, size)) }
		assertNoError(t, put(0))
		var wg sync.WaitGroup
		// Use one writer, because SeaweedFS delays a second writer of the same key by two seconds.
		wg.Go(func() {
			for fill := range byte(20) {
				if err := put(fill); err != nil {
					t.Error(err)
				}
			}
		})
		for range 2 {
			wg.Go(func() {
				for range 20 {
					if actual, err := storage.ReadAll(ctx, b, "race/key"); err != nil || len(actual) != size || bytes.Count(actual, actual[:1]) != size {
						t.Errorf("read %d bytes that are not one complete write: %v", len(actual), err)
					}
				}
			})
		}
		wg.Wait()
		assertKeys(t, b, "race/", "race/key")
	})
}

func runBlobConformance(t *testing.T, newOptions func(*testing.T) storage.Options) {
	ctx := t.Context()
	t.Run("ReadDuringUploadAndFromReplica", func(t *testing.T) {
		opts := newOptions(t)
		s := openStore(t, opts)
		content := strings.Repeat("0123456789", 100)
		upload := must(s.Blobs.CreateUpload(""))
		var wg sync.WaitGroup
		for offset := 0; offset < len(content); offset += 10 {
			must(io.WriteString(upload, content[offset:offset+10]))
			wg.Go(func() {
				if actual := must(io.ReadAll(io.NewSectionReader(upload, int64(offset), 10))); string(actual) != content[:10] {
					t.Errorf("read %q at %d", actual, offset)
				}
			})
		}
		assertError(t, getOpenError(t, s, computeDigest(content)), fs.ErrNotExist)
		if d := must(upload.Commit()); d != computeDigest(content) {
			t.Fatalf("Commit returned the wrong digest %s", d)
		}
		wg.Wait()
		must(upload.ReadAt(make([]byte, len(content)), 0))
		_, err := upload.Write([]byte("more"))
		assertError(t, err, fs.ErrClosed)
		assertNoError(t, upload.Close())
		assertBlob(t, s, content)
		assertNoError(t, s.Close(ctx))
		assertBlob(t, openStore(t, opts), content)
	})
	t.Run("MismatchedAndAbandonedUploads", func(t *testing.T) {
		s := openStore(t, newOptions(t))
		wrong, abandoned := must(s.Blobs.CreateUpload(computeDigest("right"))), must(s.Blobs.CreateUpload(""))
		must(io.WriteString(wrong, "wrong"))
		must(io.WriteString(abandoned, "half"))
		_, err := wrong.Commit()
		if mismatch, ok := errors.AsType[*digest.MismatchError](err); !ok || *mismatch != (digest.MismatchError{Actual: computeDigest("wrong"), Expected: computeDigest("right")}) {
			t.Fatalf("Commit returned %v, expected a MismatchError", err)
		}
		assertNoError(t, errors.Join(wrong.Close(), abandoned.Close()))
		assertError(t, getOpenError(t, s, computeDigest("right")), fs.ErrNotExist)
		assertKeys(t, s.Objects, "blobs/")
		if remaining := must(os.ReadDir(s.getLocalPath("#tmp"))); len(remaining) > 0 {
			t.Fatalf("temporary files remain: %v", remaining)
		}
		_, err = s.Blobs.CreateUpload("sha256:../../format")
		assertError(t, err, digest.ErrInvalid)
		assertError(t, getOpenError(t, s, "sha256:../../format"), digest.ErrInvalid)
		assertError(t, s.Blobs.Delete(ctx, "sha256:../../format"), digest.ErrInvalid)
	})
	t.Run("CorruptBlobIsReplaceable", func(t *testing.T) {
		opts := newOptions(t)
		s := openStore(t, opts)
		d := storeBlob(t, s, "good")
		assertCondition(t, s, d, storage.Intact)
		assertNoError(t, storage.WriteAll(ctx, s.Objects, getBlobKey(d), []byte("evil")))
		other := openStore(t, opts)
		assertError(t, getOpenError(t, other, d), fs.ErrNotExist)
		assertKeys(t, s.Objects, "blobs/")
		storeBlob(t, s, "good")
		assertBlob(t, other, "good")

		assertNoError(t, storage.WriteAll(ctx, s.Objects, getBlobKey(d), []byte("evil")))
		assertNoError(t, os.WriteFile(s.getLocalPath(getBlobKey(d)), []byte("evil"), 0o600))
		assertCondition(t, s, d, storage.Lost)
		_, err := s.Blobs.Verify(ctx, d)
		assertError(t, err, fs.ErrNotExist)
	})
	t.Run("LastUseIsShared", func(t *testing.T) {
		opts := newOptions(t)
		s, other := openStore(t, opts), openStore(t, opts)
		used, unused, deleted := storeBlob(t, s, "used"), storeBlob(t, s, "unused"), storeBlob(t, s, "deleted")
		day := time.Now().UTC().AddDate(0, 0, 9).Truncate(24 * time.Hour)
		for _, usedOn := range []time.Time{day.AddDate(0, 0, -1), day} {
			assertNoError(t, storage.WriteAll(ctx, s.Objects, "used/"+usedOn.Format(time.DateOnly)+"/A", []byte(used+"\n"+deleted+"\n")))
		}
		file, _, err := other.Blobs.Open(ctx, deleted)
		assertNoError(t, err)
		defer file.Close()
		assertNoError(t, other.Blobs.Delete(ctx, deleted))
		assertError(t, getOpenError(t, other, deleted), fs.ErrNotExist)
		if actual := string(must(io.ReadAll(file))); actual != "deleted" {
			t.Fatalf("an open handle of a deleted blob read %q", actual)
		}
		for _, expectedCount := range []int{2, 1} {
			if records := must(s.Objects.List(ctx, "used/")); len(records) != expectedCount {
				t.Fatalf("usage records are %v, expected %d", records, expectedCount)
			}
			actual := map[digest.Digest]string{}
			for _, blob := range must(other.Blobs.List(ctx)) {
				actual[blob.Digest] = fmt.Sprint(blob.Size, blob.LastUse.Compare(day))
			}
			if len(actual) != 2 || actual[used] != "4 0" || actual[unused] != "6 -1" {
				t.Fatalf("unexpected sizes or last-use times: %v", actual)
			}
			assertNoError(t, other.Blobs.CompactUsage(ctx))
		}
	})
	t.Run("RecordUseDoesNotAllocate", func(t *testing.T) {
		s := openStore(t, newOptions(t))
		d := storeBlob(t, s, "warm")
		if n := testing.AllocsPerRun(1000, func() { s.Blobs.RecordUse(d) }); n != 0 {
			t.Fatalf("RecordUse made %v allocations, expected 0", n)
		}
		assertNoError(t, s.Close(ctx))
		if records := must(s.Objects.List(ctx, "used/")); len(records) != 1 {
			t.Fatalf("usage records after Close are %v, expected one", records)
		}
	})
}
