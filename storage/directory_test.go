package storage_test

import (
	"bufio"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"strings"
	"testing"

	"pgregory.net/rapid"

	"offing/internal/testutil/wait"
	"offing/storage"
	"offing/storage/digest"
	"offing/storage/s3"
)

func newDirectoryOptions(t *testing.T) storage.Options {
	return storage.Options{Location: filepath.Join(t.TempDir(), "new", "store")}
}

func TestDirectory_Conformance(t *testing.T) { runConformance(t, newDirectoryOptions) }

func TestOpen_BlobCorruptedAfterVerification(t *testing.T) {
	s := openStore(t, newDirectoryOptions(t))
	for _, corruption := range []string{"evil", "go", "good and more"} {
		d := commitBlob(t, s, "good")
		assertBlob(t, s, "good")
		assertNoError(t, os.WriteFile(s.getLocalPath(getBlobKey(d)), []byte(corruption), 0o600))
		assertError(t, getOpenError(t, s, d), fs.ErrNotExist)
		assertKeys(t, s.Objects, "blobs/")
	}
}

func TestDirectory_MissingRootIsUnavailable(t *testing.T) {
	opts := newDirectoryOptions(t)
	s := openStore(t, opts)
	assertNoError(t, storage.WriteAll(t.Context(), s.Objects, "changes/a", nil))
	assertNoError(t, os.Rename(opts.Location, opts.Location+".moved"))
	_, err := s.Objects.List(t.Context(), "changes/")
	assertError(t, err, storage.ErrUnavailable, "unmounted")
	_, err = s.Objects.Get(t.Context(), "changes/a")
	assertError(t, err, storage.ErrUnavailable)
	assertError(t, storage.WriteAll(t.Context(), s.Objects, "changes/b", nil), storage.ErrUnavailable)
	assertError(t, s.Err(), storage.ErrUnavailable)

	assertNoError(t, os.Rename(opts.Location+".moved", opts.Location))
	assertKeys(t, s.Objects, "changes/", "changes/a")
	wait.UntilTrue(t, "the store is healthy", func() bool { return s.Err() == nil })
}

func TestOpenStore_InvalidLocation(t *testing.T) {
	file := filepath.Join(t.TempDir(), "file")
	assertNoError(t, os.WriteFile(file, nil, 0o600))
	for location, expected := range map[string]string{
		"": "expected a directory", "gs://bucket": "expected a directory", "s3://": "s3://bucket/prefix", "s3://b/../c": "s3://bucket/prefix", file: "cannot write",
	} {
		_, err := s3.OpenStore(t.Context(), storage.Options{Location: location})
		assertError(t, err, nil, expected)
	}
}

func TestDirectory_OwnerOnlyPermissions(t *testing.T) {
	if runtime.GOOS == "windows" {
		t.Skip("Windows has no permission bits")
	}
	opts := newDirectoryOptions(t)
	commitBlob(t, openStore(t, opts), "private")
	assertNoError(t, filepath.Walk(opts.Location, func(path string, info fs.FileInfo, err error) error {
		if err == nil && info.Mode().Perm()&0o077 != 0 {
			t.Errorf("%s has mode %v", path, info.Mode())
		}
		return err
	}))
}

func TestDirectory_RemovesOnlyAbandonedTempFiles(t *testing.T) {
	if runtime.GOOS == "windows" {
		t.Skip("Windows detects abandoned files by age")
	}
	if location := os.Getenv("OFFING_TEST_WRITER"); location != "" {
		upload := must(openStore(t, storage.Options{Location: location}).Blobs.CreateUpload(""))
		defer upload.Close()
		fmt.Println("writing")
		must(io.ReadAll(os.Stdin))
		return
	}
	opts := newDirectoryOptions(t)
	writer := exec.Command(os.Args[0], "-test.run=^"+t.Name()+"$")
	writer.Env = append(os.Environ(), "OFFING_TEST_WRITER="+opts.Location, "TMPDIR="+t.TempDir())
	defer must(writer.StdinPipe()).Close()
	output := bufio.NewReader(must(writer.StdoutPipe()))
	assertNoError(t, writer.Start())
	must(output.ReadString('\n'))
	countTempFiles := func() int { return len(must(os.ReadDir(openStore(t, opts).getLocalPath("#tmp")))) }
	if n := countTempFiles(); n != 1 {
		t.Errorf("%d temporary files while the writer runs, expected 1", n)
	}
	assertNoError(t, writer.Process.Kill())
	_ = writer.Wait()
	if n := countTempFiles(); n != 0 {
		t.Errorf("%d temporary files after the writer exited, expected 0", n)
	}
}

func TestValidateKey_AcceptsExactlyLocalPaths(t *testing.T) {
	segment := rapid.SampledFrom([]string{"a", ".", "..", "/", "/", `\`, "%2e", ":", "#", "~"})
	rapid.Check(t, func(t *rapid.T) {
		key := strings.Join(rapid.SliceOfN(segment, 0, 6).Draw(t, "parts"), "")
		isAccepted := storage.ValidateKey(key) == nil
		if expected := fs.ValidPath(key) && key != "." && !strings.ContainsAny(key, `\:#`); isAccepted != expected {
			t.Fatalf("ValidateKey accepts %q: %t, expected %t", key, isAccepted, expected)
		}
		if isAccepted && !filepath.IsLocal(key) {
			t.Fatalf("ValidateKey accepted %q, which is not a local path", key)
		}
	})
}

func TestUpload_EveryDigestAlgorithm(t *testing.T) {
	s := openStore(t, newDirectoryOptions(t))
	for _, abc := range []string{ // the published test vectors for "abc"
		"md5:900150983cd24fb0d6963f7d28e17f72",
		"sha1:a9993e364706816aba3e25717850c26c9cd0d89d",
		"sha224:23097d223405d8228642a477bda255b32aadbce4bda0b3f7e36c9da7",
		"sha256:ba7816bf8f01cfea414140de5dae2223b00361a396177a9cb410ff61f20015ad",
		"sha384:cb00753f45a35e8bb5a03d699ac65007272c32ab0eded1631a8b605a43ff5bed8086072ba1e7cc2358baeca134c825a7",
		"sha512:ddaf35a193617abacc417349ae20413112e6fa4e89a97ea20a9eeee64b55d39a2192992a274fc1a836ba3c23a3feebbd454d4423643ce80e2a9ac94fa54ca49f",
	} {
		d := must(digest.Parse(strings.ToUpper(abc)))
		upload := must(s.Blobs.CreateUpload(d))
		must(io.WriteString(upload, "abc"))
		if actual := must(upload.Commit()); string(actual) != abc {
			t.Errorf("Commit returned %s, expected %s", actual, abc)
		}
		assertNoError(t, upload.Close())
		must(os.Stat(s.getLocalPath(getBlobKey(d))))
		for _, bad := range []string{"", abc + "0", abc[:len(abc)-1], abc[:len(abc)-1] + "g", "x" + abc, d.GetHex()} {
			if _, err := digest.Parse(bad); !errors.Is(err, digest.ErrInvalid) {
				t.Errorf("Parse(%q) returned %v, expected ErrInvalid", bad, err)
			}
		}
	}
}
