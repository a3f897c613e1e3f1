package storage_test

import (
	"context"
	"errors"
	"testing"
	"time"

	"offing/storage"
)

func TestPoller_LoadsOnlyAfterSignalOrFailure(t *testing.T) {
	ctx := t.Context()
	backing, err := storage.Open(ctx, storage.Options{Location: t.TempDir()})
	if err != nil {
		t.Fatal(err)
	}
	defer backing.Close(ctx)
	store, err := storage.OpenRemote(ctx, storage.Options{CacheDir: t.TempDir()}, func() (storage.Remote, error) {
		return storage.Remote{Bucket: backing.Objects, Identity: "test", Health: &storage.Health{}, ProbeOutage: func(context.Context) {}}, nil
	})
	if err != nil {
		t.Fatal(err)
	}
	defer store.Close(ctx)
	poller := &storage.Poller{Signal: store.NewSignal("changes/"), MaxInterval: time.Hour}
	assertLoad := func(description string, expected bool, loadErr error) {
		t.Helper()
		isLoaded := false
		err := poller.LoadIfChanged(ctx, func(context.Context) error { isLoaded = true; return loadErr })
		if isLoaded != expected || !errors.Is(err, loadErr) {
			t.Errorf("%s: loaded = %t, expected %t; error: %v", description, isLoaded, expected, err)
		}
	}
	writeObject := func(key string) {
		if err := storage.WriteAll(ctx, store.NewSignal("changes/").WrapBucket(store.Objects), key, nil); err != nil {
			t.Fatal(err)
		}
	}
	assertLoad("first poll", true, nil)
	writeObject("other/a")
	assertLoad("a write to another prefix", false, nil)
	writeObject("changes/a")
	assertLoad("a write", true, storage.ErrUnavailable)
	assertLoad("after a failed load", true, nil)
	assertLoad("no write", false, nil)
	poller.MaxInterval = 0
	assertLoad("after MaxInterval", true, nil)
	poller = &storage.Poller{Signal: backing.NewSignal("changes/"), MaxInterval: time.Hour}
	assertLoad("a directory", true, nil)
	assertLoad("a directory again", true, nil)
}
