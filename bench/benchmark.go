package main

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"time"
)

// A benchmark holds the state that rows share. Servers and inputs are created on first use. Its methods are not safe
// for concurrent use unless they say so.
type benchmark struct {
	options
	ctx               context.Context
	now               time.Time
	tempDir, cacheDir string // removed after the run; kept between runs
	origin            *origin

	memoized map[string]memoizedResult
	counters map[string]int
	cleanups []func()
}

type memoizedResult struct {
	value any
	err   error
}

func newBenchmark(ctx context.Context, o options) (*benchmark, error) {
	cache, err := os.UserCacheDir()
	if err != nil {
		return nil, err
	}
	b := &benchmark{options: o, ctx: ctx, now: time.Now().UTC(), cacheDir: filepath.Join(cache, "offing-bench"), memoized: map[string]memoizedResult{}, counters: map[string]int{}}
	if b.tempDir, err = os.MkdirTemp("", "offing-bench"); err != nil {
		return nil, err
	}
	b.addCleanup(func() { os.RemoveAll(b.tempDir) })
	// When root starts nginx, its workers read files as another user.
	if err = errors.Join(os.Chmod(b.tempDir, 0o711), os.MkdirAll(b.cacheDir, 0o755)); err == nil {
		err = b.startOrigin()
	}
	if err != nil {
		b.Close()
		return nil, err
	}
	return b, nil
}

func (b *benchmark) addCleanup(cleanup func()) { b.cleanups = append(b.cleanups, cleanup) }

// Close stops every process that the benchmark started and removes tempDir.
func (b *benchmark) Close() {
	for _, cleanup := range slices.Backward(b.cleanups) {
		cleanup()
	}
}

// memoize calls build on the first call for key, and returns that result on every call.
func memoize[T any](b *benchmark, key string, build func() (T, error)) (T, error) {
	m, ok := b.memoized[key]
	if !ok {
		m.value, m.err = build()
		b.memoized[key] = m
	}
	value, _ := m.value.(T)
	return value, m.err
}

// nextCount returns the number of earlier calls with the same key.
func (b *benchmark) nextCount(key string) int {
	b.counters[key]++
	return b.counters[key] - 1
}

// createDirectory creates a new directory below tempDir.
func (b *benchmark) createDirectory(purpose string) (string, error) {
	dir := filepath.Join(b.tempDir, fmt.Sprint(purpose, "-", b.nextCount("folder")))
	return dir, os.Mkdir(dir, 0o755)
}

// getCachedDirectory returns the directory name below cacheDir. If it does not exist, populate creates its content.
func (b *benchmark) getCachedDirectory(name string, populate func(dir string) error) (string, error) {
	dir := filepath.Join(b.cacheDir, name)
	if _, err := os.Stat(dir); err == nil {
		return dir, nil
	}
	partialDir, err := os.MkdirTemp(b.cacheDir, "partial")
	if err != nil {
		return "", err
	}
	defer os.RemoveAll(partialDir)
	if err := populate(partialDir); err != nil {
		return "", err
	}
	return dir, os.Rename(partialDir, dir)
}

// retryUntilSuccess calls attempt every interval until it returns nil or errServerExited, for at most two minutes.
func (b *benchmark) retryUntilSuccess(interval time.Duration, attempt func() error) error {
	deadline := time.Now().Add(2 * time.Minute)
	for {
		err := attempt()
		if err == nil || errors.Is(err, errServerExited) || b.ctx.Err() != nil || time.Now().After(deadline) {
			return err
		}
		time.Sleep(interval)
	}
}

func writeFile(path string, content []byte) error {
	return errors.Join(os.MkdirAll(filepath.Dir(path), 0o755), os.WriteFile(path, content, 0o644))
}
