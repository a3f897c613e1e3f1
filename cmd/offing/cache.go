package main

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"maps"
	"os"
	"os/user"
	"slices"
	"strconv"
	"strings"
	"time"

	"offing/internal/client/check"

	"github.com/dustin/go-humanize"
	"github.com/dustin/go-humanize/english"
	"github.com/schollz/progressbar/v3"

	"offing/internal/config"
	"offing/internal/lib/sanitize"
	"offing/internal/server/maintenance"
	"offing/internal/server/rules"
	"offing/storage"
)

type cacheCommand struct {
	Warm    cacheWarmCommand    `cmd:"" help:"Download the packages in lockfiles into the mirror's store."`
	Verify  cacheVerifyCommand  `cmd:"" help:"Verify the checksums of stored objects, and repair corrupt ones."`
	Recover cacheRecoverCommand `cmd:"" help:"Make the store usable after it was restored from a backup, replaced or lost."`
	GC      cacheGCCommand      `cmd:"" name:"gc" help:"Delete package files by size or last use."`
}

type cacheWarmCommand struct {
	clientFlags
	lockfileFlags
	Paths  []string `arg:"" optional:"" name:"path" help:"Lockfiles, or directories to search (default: the current directory)."`
	Wheels []string `placeholder:"TEXT" help:"Download only the platform wheels whose name contains TEXT, such as x86_64 (default: all)."`
}

func (c *cacheWarmCommand) Run(ctx context.Context, term *console) error {
	client, err := c.newClient()
	if err != nil {
		return err
	}
	opts := check.WarmOptions{Ecosystems: ecosystems, Paths: c.Paths, MaxFileSize: int64(c.MaxSize), PublicHosts: c.PublicHost, Wheels: c.Wheels}
	status := newProgress(term.err, "Warming")
	if status.isTerminal {
		opts.Progress = func(done, total int) {
			if status.bar == nil { // The bar counts versions, because sizes are not known in advance.
				status.bar = progressbar.NewOptions(total, progressbar.OptionSetWriter(term.err), progressbar.OptionSetDescription(status.label),
					progressbar.OptionSetWidth(15), progressbar.OptionShowCount(), progressbar.OptionThrottle(100*time.Millisecond))
			}
			_ = status.bar.Set(done) // A rendering error does not affect the result.
		}
	}
	report, err := check.WarmCache(ctx, client, opts)
	status.clearBar()
	if err != nil {
		return err
	}
	err = c.printResult(term.out, report, func(t *table) {
		printSkippedItems(t, "Not allowed, so not fetched", report.NotAllowed)
		printSkippedItems(t, "Failed", report.Failed)
		printSkippedItems(t, "Skipped", report.Skipped)
		t.writeRow(fmt.Sprintf("Stored %d of %s: %s fetched, %d there already.",
			report.Stored, english.Plural(report.Versions, "version", ""), english.Plural(report.Fetched, "file", ""), report.Present))
		if len(report.NotAllowed) > 0 {
			t.writeRow("To find allowed versions or request an exception, run: offing check")
		}
	})
	if err = errors.Join(err, report.Err()); err == nil && len(report.NotAllowed) > 0 {
		return errNotAllowed
	}
	return err
}

func printSkippedItems(t *table, title string, list []check.SkippedItem) {
	if len(list) == 0 {
		return
	}
	t.writeRow(title)
	for _, o := range list {
		t.writeRow("  "+strings.TrimSpace(strings.TrimSuffix(o.Package+"@"+o.Version, "@")+" "+o.File), o.Reason)
	}
	t.writeRow()
}

// cacheStoreFlags are the flags of a command that opens the store directly.
type cacheStoreFlags struct {
	Config  string `placeholder:"FILE" help:"The mirror's TOML configuration file. OFFING_* variables also apply."`
	Storage string `placeholder:"LOCATION" help:"Directory or s3://bucket/prefix (default: in the user data directory)."`
	JSON    bool   `name:"json" help:"Print JSON."`
}

// runStoreCommand opens the store, calls operation and prints its result.
func runStoreCommand[T any](ctx context.Context, f *cacheStoreFlags, mode storage.Mode, term *console, operation func(*storage.Store) (T, error), printText func(*table, T)) (result T, err error) {
	cfg, err := loadConfig(config.Sources{File: f.Config, Env: os.Getenv, Flags: serverFlags{Storage: f.Storage}.listOverrides()})
	if err != nil {
		return result, err
	}
	if result, err = maintenance.WithStore(ctx, cfg.Server, mode, slog.New(slog.NewTextHandler(term.err, nil)), operation); err != nil {
		return result, err
	}
	return result, (&clientFlags{JSON: f.JSON}).printResult(term.out, result, func(t *table) { printText(t, result) })
}

type cacheVerifyCommand struct{ cacheStoreFlags }

func (c *cacheVerifyCommand) Run(ctx context.Context, term *console) error {
	status := newProgress(term.err, "Verifying")
	report, err := runStoreCommand(ctx, &c.cacheStoreFlags, storage.Maintain, &console{out: term.out, err: status}, func(store *storage.Store) (*maintenance.VerifyResult, error) {
		defer status.clearBar()
		return maintenance.VerifyStore(ctx, store, maintenance.ListObjectFormats(ecosystems), func(done, total int64) { status.updateTask("", done, total) })
	}, printVerifyResult)
	if err == nil && !report.OK {
		return exitStatus(1)
	}
	return err
}

func printVerifyResult(t *table, report *maintenance.VerifyResult) {
	results, objectCount := map[maintenance.RepairResult]int{}, 0
	for _, object := range report.CorruptObjects {
		results[object.Result]++
		t.writeRow(fmt.Sprintf("%s %s %s: %s", object.Result, object.Kind, object.Object, object.Note))
	}
	if count := results[maintenance.Missing]; count > 0 {
		t.writeRow(fmt.Sprintf("The store lacks %s. For each, %s", english.Plural(count, "change", ""), rules.RecoveryHint))
	}
	t.writeField("store ID", report.StoreID)
	for _, kind := range slices.Sorted(maps.Keys(report.Checked)) {
		objectCount += report.Checked[kind]
		t.writeField(kind, fmt.Sprint(report.Checked[kind]))
	}
	t.writeRow(fmt.Sprintf("Checked %s, %s: %d repaired, %d dropped, %d left damaged.", english.Plural(objectCount, "object", ""),
		formatByteSize(report.Bytes), results[maintenance.Repaired], results[maintenance.Dropped], results[maintenance.Damaged]))
}

type cacheRecoverCommand struct {
	cacheStoreFlags
	Reason       string             `required:"" help:"Reason, recorded in the audit log with your user name."`
	Restore      rules.RestoreScope `enum:"restrictions,all,none" default:"restrictions" help:"Which of the later changes that this machine has recorded to apply again: restrictions (blocks, freezes and revocations), all or none."`
	RevokeTokens bool               `help:"Revoke every stored token. Use it if no machine has recorded the revocations since the backup."`
}

func (c *cacheRecoverCommand) Run(ctx context.Context, term *console) error {
	opts := rules.RecoveryOptions{Author: "local:" + strconv.Itoa(os.Getuid()), Reason: sanitize.MaskSecrets(c.Reason), Scope: c.Restore, RevokeTokens: c.RevokeTokens}
	if current, err := user.Current(); err == nil { // A container may have no user database.
		opts.Author = "local:" + current.Username
	}
	_, err := runStoreCommand(ctx, &c.cacheStoreFlags, storage.Recover, term, func(store *storage.Store) (*maintenance.RecoverResult, error) {
		return maintenance.RecoverStore(ctx, store, opts)
	}, printRecoverResult)
	return err
}

func printRecoverResult(t *table, report *maintenance.RecoverResult) {
	printLines := func(label string, lines []string) {
		for _, line := range lines {
			t.writeRow(label + ": " + line)
		}
	}
	printLines("restored", report.Restored)
	printLines("lost", report.Lost)
	printLines("renamed to *.damaged", report.DamagedKeys)
	printLines("revoked", report.RevokedTokens)
	t.writeRow(fmt.Sprintf("The store %s is usable: %s restored, %d lost.", report.StoreID, english.Plural(len(report.Restored), "change", ""), len(report.Lost)))
	if len(report.Lost)+len(report.DamagedKeys) > 0 {
		t.writeRow("Make the lost changes again if you still need them.")
	}
}

type cacheGCCommand struct {
	cacheStoreFlags
	MaxSize   config.Size     `placeholder:"SIZE" help:"Delete the least recently used files until the store is at most SIZE, such as 200GiB."`
	UnusedFor config.Interval `placeholder:"AGE" help:"Delete the files that were not used for AGE, such as 90d."`
	DryRun    bool            `help:"Report what would be deleted, without deleting it."`
}

func (c *cacheGCCommand) Run(ctx context.Context, term *console) error {
	if c.MaxSize == 0 && c.UnusedFor == 0 {
		return errors.New("specify what to delete: --max-size 200GiB, --unused-for 90d, or both")
	}
	opts := maintenance.GCOptions{MaxSize: int64(c.MaxSize), UnusedFor: time.Duration(c.UnusedFor), DryRun: c.DryRun, Now: time.Now()}
	_, err := runStoreCommand(ctx, &c.cacheStoreFlags, storage.Maintain, term, func(store *storage.Store) (*maintenance.GCResult, error) {
		return maintenance.CollectGarbage(ctx, store, maintenance.ListObjectFormats(ecosystems), opts)
	}, printGCResult)
	return err
}

func printGCResult(t *table, report *maintenance.GCResult) {
	if !report.AsOf.IsZero() {
		t.writeRow("Ages are measured at " + formatLogTime(report.AsOf) + ", the time of the store's clock, because this machine's clock is over 7 days ahead of it.")
	}
	verb := "Deleted"
	if report.DryRun {
		verb = "Would delete"
	}
	t.writeRow(fmt.Sprintf("%s %s, %s. That leaves %s, of which %s is indexes and records.", verb,
		english.Plural(len(report.Deleted), "file", ""), formatByteSize(report.FreedBytes), formatByteSize(report.SizeBytes), formatByteSize(report.RecordBytes)))
	if report.KeptForExceptions > 0 {
		t.writeRow(fmt.Sprintf("Kept for exceptions: %s.", english.Plural(report.KeptForExceptions, "file", "")))
	}
	if !report.Fits {
		t.writeRow("The store still exceeds --max-size, and no other object may be deleted.")
	}
}

func formatByteSize(bytes int64) string { return humanize.IBytes(uint64(bytes)) }
