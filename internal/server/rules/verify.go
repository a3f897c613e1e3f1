package rules

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"
	"sync/atomic"

	"offing/registry"
)

// The kinds of failure that a ChangeLog records.
const (
	failureUnreadable = "rule_log_unreadable"
	failureIncomplete = "rule_log_incomplete"
	failureRepaired   = "rule_log_repaired"
	failureStateDir   = "state_dir_unwritable"
)

const (
	// verificationRounds is the number of polls between two listings of the receipts, while the log is consistent.
	verificationRounds = 10
	// confirmationCount is the number of consecutive listings that must lack a change before it counts as absent. One
	// listing can miss a change during a compaction.
	confirmationCount = 3
)

func (l *ChangeLog) listReceiptSets() []*recordSet[*Receipt] {
	if l.localReceipts == nil {
		return []*recordSet[*Receipt]{l.receipts}
	}
	return []*recordSet[*Receipt]{l.receipts, l.localReceipts}
}

// ListMissingChanges returns the receipts, in the store or on this machine, of the changes that this process has not
// read and that are not accepted as lost, oldest first. It does no I/O.
func (l *ChangeLog) ListMissingChanges() []*Receipt {
	missing, now := map[string]*Receipt{}, l.opts.Now()
	for _, set := range l.listReceiptSets() { // A local receipt, which has the change, replaces that of the store.
		for _, r := range set.listRecords() {
			// The revocation of child tokens is pruned with their creation, possibly by a replica whose clock is ahead.
			isPruned := isExpired(r, now) || !r.Expires.IsZero() && !slices.ContainsFunc(r.Cancels, l.children.hasToken)
			if !isPruned && !l.changes.hasKey(r.ID) && !l.receipts.hasKey(r.ID+lostSuffix) {
				missing[r.ID] = r
			}
		}
	}
	return slices.SortedFunc(maps.Values(missing), func(a, b *Receipt) int { return cmp.Or(a.Time.Compare(b.Time), strings.Compare(a.ID, b.ID)) })
}

// listChangesWithout returns the unexpired changes that need a receipt, and whose IDs are not in storedKeys.
func (l *ChangeLog) listChangesWithout(storedKeys map[string]bool) []*Change {
	now := l.opts.Now()
	return slices.DeleteFunc(l.changes.listRecords(), func(c *Change) bool { return storedKeys[c.ID] || !c.needsReceipt() || isExpired(c, now) })
}

// verifyChanges compares the receipts with the changes, and publishes an error if one is missing. It returns the
// changes that this process has read and that the store no longer has.
func (l *ChangeLog) verifyChanges(ctx context.Context) (deleted []*Change, err error) {
	// A receipt is written after its change, so the receipts are read first.
	if l.localReceipts != nil {
		_ = l.localReceipts.loadAllObjects(ctx) // writeReceipts reports a state directory that fails.
	}
	if err := l.receipts.loadAllObjects(ctx); err != nil {
		return nil, err
	}
	var missing []*Receipt
	deleted = l.listChangesWithout(nil)
	for range confirmationCount {
		if err := l.Reload(ctx); err != nil {
			return nil, err
		}
		storedKeys := l.changes.getStoredKeys()
		deleted = slices.DeleteFunc(deleted, func(c *Change) bool { return storedKeys[c.ID] })
		if missing = l.ListMissingChanges(); len(missing)+len(deleted) == 0 {
			break
		}
	}
	l.publishError(&l.missingErr, failureIncomplete, cmp.Or(describeMissing(missing), describeUnreadable(l.receipts.getUnreadable())))
	return deleted, nil
}

// maintainLog restores the changes that were deleted from the store, adds the receipts that are absent, and compacts.
// Unless mustVerify is true, it lists the receipts only if the state in memory shows a difference.
func (l *ChangeLog) maintainLog(ctx context.Context, mustVerify bool) {
	isInconsistent := l.missingErr.Load() != nil || len(l.listChangesWithout(l.changes.getStoredKeys())) > 0 ||
		len(l.listChangesWithout(l.receipts.getStoredKeys())) > 0
	if mustVerify || isInconsistent {
		var deleted []*Change
		verify := func(ctx context.Context) (err error) {
			deleted, err = l.verifyChanges(ctx)
			return err
		}
		var err error
		if isInconsistent {
			err = verify(ctx)
		} else {
			err = l.verifier.LoadIfChanged(ctx, verify)
		}
		if err != nil {
			return
		}
		if len(deleted) > 0 && l.changes.appendThrough(ctx, l.poller.Signal.WrapBucket(l.opts.Store.Reserved), deleted) == nil {
			l.opts.Failures.Report(failureRepaired, "", fmt.Sprintf("%d changes of rules or tokens, such as %s, were deleted from the store, "+
				"and a replica has written them again from memory. Find what deleted them. To restore a backup, stop every replica first.", len(deleted), deleted[0].ID))
		}
	}
	l.writeAbsentReceipts(ctx)
	err := l.changes.compactObjects(ctx)
	for _, set := range l.listReceiptSets() {
		err = errors.Join(err, set.compactObjects(ctx))
	}
	if err != nil && ctx.Err() == nil {
		l.opts.Log.Warn("cannot compact the change log", "error", err)
	}
}

// writeAbsentReceipts completes the receipts after a failed write or a crash, and for a store that an earlier version
// wrote. It also copies the changes of other replicas to this machine.
func (l *ChangeLog) writeAbsentReceipts(ctx context.Context) {
	for _, set := range l.listReceiptSets() {
		if changes := l.listChangesWithout(set.getStoredKeys()); len(changes) > 0 {
			l.writeReceipts(ctx, set, changes...)
		}
	}
}

// writeReceipts adds the receipts of changes to set. It returns no error, because writeAbsentReceipts retries.
func (l *ChangeLog) writeReceipts(ctx context.Context, set *recordSet[*Receipt], changes ...*Change) {
	receipts := make([]*Receipt, len(changes))
	for i, c := range changes {
		if receipts[i] = newReceipt(c); set == l.localReceipts {
			receipts[i].Change = c
		}
	}
	switch err := set.appendRecords(ctx, receipts...); {
	case set != l.localReceipts: // Store.Err reports a failure of the store.
	case err != nil:
		l.opts.Failures.Set(failureStateDir, "", fmt.Sprintf("state_dir cannot be written (%v), so this machine may not detect a missing store "+
			"or an older backup. Free space there, or set state_dir to a writable directory outside the store.", err))
	default:
		l.opts.Failures.Clear(failureStateDir, "")
	}
}

// describeUnreadable returns the cause of a failure for the first key of errs, or "" if errs is empty.
func describeUnreadable(errs map[string]error) string {
	if len(errs) == 0 {
		return ""
	}
	key := slices.Min(slices.Collect(maps.Keys(errs)))
	return fmt.Sprintf("the stored object %s is unreadable (%v)", key, errs[key])
}

// describeMissing omits the summaries, because callers without a token receive the text.
func describeMissing(missing []*Receipt) string {
	if len(missing) == 0 {
		return ""
	}
	return fmt.Sprintf("the change %s is missing from the store (%d in total; see: offing cache verify)", missing[0].ID, len(missing))
}

// publishError stores an error for cause in target, and records a failure of kind. An empty cause clears both.
func (l *ChangeLog) publishError(target *atomic.Pointer[registry.Error], kind, cause string) {
	if cause == "" {
		target.Store(nil)
		l.opts.Failures.Clear(kind, "")
		return
	}
	err := registry.NewError(registry.ErrUnavailable, "%s; %s", cause, RecoveryHint)
	target.Store(err)
	l.opts.Failures.Set(kind, "", err.Message)
}
