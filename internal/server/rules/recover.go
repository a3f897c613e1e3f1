package rules

import (
	"context"
	"errors"
	"fmt"
	"slices"

	"offing/internal/api"
	"offing/registry/policy"
	"offing/storage"
)

// RestoreScope selects which changes a recovery restores, of those that only this machine has a receipt for. Such
// changes are newer than a restored backup, or belong to another store.
type RestoreScope string

// The values of RestoreScope.
const (
	// RestoreRestrictions omits tokens and exceptions, since the backup may have been restored to undo them.
	RestoreRestrictions RestoreScope = "restrictions"
	RestoreAll          RestoreScope = "all"
	RestoreNone         RestoreScope = "none"
)

// RecoveryOptions configure PlanRecovery.
type RecoveryOptions struct {
	Author, Reason string
	Scope          RestoreScope
	// RevokeTokens revokes every stored token.
	RevokeTokens bool
}

// Recovery is the set of writes that makes an incomplete log usable.
type Recovery struct {
	// Restored are the missing changes that are copied from this machine, and Lost those that are accepted as lost.
	Restored, Lost []*Receipt
	// DamagedKeys name the objects that fail their checksums. They are renamed with the suffix ".damaged".
	DamagedKeys []string
	// RevokedTokens are the tokens that RecoveryOptions.RevokeTokens revokes.
	RevokedTokens []*Token
	// revocation cancels RevokedTokens, and repeats the protective revocations of the lost changes.
	revocation *Change
}

// PlanRecovery returns the recovery of the log as it was opened, and writes nothing. It fails if an intact object cannot
// be decoded, because a newer version has then written it.
func (l *ChangeLog) PlanRecovery(opts RecoveryOptions) (*Recovery, error) {
	now, state := l.opts.Now().UTC(), l.GetState()
	r := &Recovery{revocation: &Change{ID: NewID(), Time: now, Author: opts.Author, Reason: opts.Reason}}
	for _, unreadable := range []map[string]error{l.changes.getUnreadable(), l.receipts.getUnreadable()} {
		for key, err := range unreadable {
			if !errors.Is(err, errChecksum) {
				return nil, fmt.Errorf("nothing was changed, because %s is intact and cannot be decoded; upgrade offing: %w", key, err)
			}
			r.DamagedKeys = append(r.DamagedKeys, key)
		}
	}
	slices.Sort(r.DamagedKeys)

	isStoredRestriction := func(id string) bool {
		return slices.ContainsFunc(state.Rules, func(rule *api.Rule) bool { return rule.ID == id && rule.Action != policy.Allow })
	}
	tokens := state.FindValidTokens(now, func(t *Token) bool { return t.CanCreateChild() && t != l.staticToken })
	for _, receipt := range l.ListMissingChanges() {
		c := receipt.Change
		if c != nil && (l.receipts.hasKey(c.ID) || opts.Scope == RestoreAll ||
			opts.Scope == RestoreRestrictions && !c.isGrant() && !slices.ContainsFunc(c.Cancels, isStoredRestriction)) {
			r.Restored = append(r.Restored, receipt)
			tokens = append(tokens, c.Tokens...)
			continue
		}
		r.Lost = append(r.Lost, receipt)
		if opts.Scope != RestoreNone || l.receipts.hasKey(receipt.ID) {
			r.revocation.Cancels = append(r.revocation.Cancels, slices.DeleteFunc(slices.Clone(receipt.Cancels), isStoredRestriction)...)
		}
	}
	if opts.RevokeTokens {
		r.RevokedTokens = slices.DeleteFunc(tokens, func(t *Token) bool { return !t.CanCreateChild() })
		for _, token := range r.RevokedTokens {
			r.revocation.Cancels = append(r.revocation.Cancels, token.ID)
		}
	}
	return r, nil
}

// ApplyRecovery performs the writes of r. The writes that let a mirror serve come last, so after an interruption the
// log still fails closed, and a new recovery completes it.
func (l *ChangeLog) ApplyRecovery(ctx context.Context, r *Recovery) error {
	var changes []*Change
	for _, receipt := range r.Restored {
		changes = append(changes, receipt.Change)
	}
	if len(r.revocation.Cancels) > 0 {
		changes = append(changes, r.revocation)
	}
	if err := l.changes.appendThrough(ctx, l.poller.Signal.WrapBucket(l.opts.Store.Reserved), changes); err != nil {
		return err
	}
	l.writeAbsentReceipts(ctx)
	var lost []*Receipt
	for _, receipt := range r.Lost {
		accepted := *receipt
		accepted.IsLost, accepted.Change = true, nil
		lost = append(lost, &accepted)
	}
	if err := l.receipts.appendThrough(ctx, l.opts.Store.Reserved, lost); err != nil {
		return err
	}
	for _, key := range r.DamagedKeys {
		if err := renameDamagedObject(ctx, l.changes.objects.Bucket, key); err != nil {
			return err
		}
	}
	return nil
}

// renameDamagedObject does nothing if the object has been repaired in the meantime.
func renameDamagedObject(ctx context.Context, bucket storage.Bucket, key string) error {
	data, err := storage.ReadAll(ctx, bucket, key)
	if err != nil || hasValidChecksum(key, data) {
		return err
	}
	if err := storage.WriteAll(ctx, bucket, key+".damaged", data); err != nil {
		return err
	}
	return bucket.Delete(ctx, key)
}
