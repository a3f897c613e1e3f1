package storage

// These tests need unexported fields. The others are in package storage_test, so that they can import storage/s3.

import (
	"context"
	"errors"
	"io"
	"os"
	"path"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"offing/storage/digest"
)

func openTempStore(t *testing.T) *Store {
	s, err := Open(t.Context(), Options{Location: t.TempDir()})
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _ = s.Close(context.Background()) })
	return s
}

func TestUpload_DiskFull(t *testing.T) {
	full, err := os.OpenFile("/dev/full", os.O_WRONLY, 0)
	if err != nil {
		t.Skip("this system has no /dev/full")
	}
	defer full.Close()
	s := openTempStore(t)
	upload, err := s.Blobs.CreateUpload("")
	if err == nil {
		_, err = io.WriteString(upload, "first half")
	}
	if err != nil {
		t.Fatal(err)
	}
	defer upload.Close()
	file := upload.temp.file
	upload.temp.file = full
	if _, err := io.WriteString(upload, "second half"); !errors.Is(err, ErrUnavailable) || !errors.Is(err, syscall.ENOSPC) {
		t.Errorf("Write returned %v, expected ErrUnavailable and ENOSPC", err)
	}
	upload.temp.file = file
	if _, err := upload.Commit(); !errors.Is(err, ErrUnavailable) {
		t.Errorf("Commit returned %v, expected ErrUnavailable", err)
	}
	if blobs, err := s.Objects.List(t.Context(), blobPrefix); err != nil || len(blobs) > 0 {
		t.Errorf("List returned %v, %v; expected no blobs", blobs, err)
	}
}

func TestFlushRecords_WritesEachDigestOncePerDay(t *testing.T) {
	s, d := openTempStore(t), digest.Digest("sha256:"+strings.Repeat("a", 64))
	midnight := time.Date(2030, 1, 2, 0, 0, 0, 0, time.UTC)
	for _, offset := range []time.Duration{-time.Hour, time.Hour, 2 * time.Hour} {
		s.Blobs.RecordUse(d)
		if err := s.Blobs.usage.flushRecords(t.Context(), s.Objects, midnight.Add(offset)); err != nil {
			t.Fatal(err)
		}
	}
	lastUse, records, err := readUsage(t.Context(), s.Objects)
	isInDirectory := func(record Object, dir string) bool { return path.Dir(record.Key) == dir }
	if err != nil || !lastUse[d].Equal(midnight) || !slices.EqualFunc(records, []string{"used/2030-01-01", "used/2030-01-02"}, isInDirectory) {
		t.Errorf("readUsage returned %v, %v, %v; expected one record for each day", lastUse, records, err)
	}
}
