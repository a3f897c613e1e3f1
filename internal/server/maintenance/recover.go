package maintenance

import (
	"context"
	"fmt"
	"time"

	"offing/internal/api"
	"offing/internal/server/audit"
	"offing/internal/server/rules"
	"offing/registry/policy"
	"offing/storage"
)

// RecoverResult is the result of RecoverStore.
type RecoverResult struct {
	StoreID string `json:"store_id"`
	// Restored and Lost describe the missing changes, oldest first.
	Restored []string `json:"restored"`
	Lost     []string `json:"lost"`
	// DamagedKeys name the corrupt objects, which now have the suffix ".damaged".
	DamagedKeys   []string `json:"damaged"`
	RevokedTokens []string `json:"revoked_tokens"`
}

// RecoverStore makes an incomplete change log usable: it restores the missing changes that this machine has a copy of,
// and accepts the loss of the others. It writes the audit events first.
func RecoverStore(ctx context.Context, store *storage.Store, opts rules.RecoveryOptions) (*RecoverResult, error) {
	changeLog, err := rules.OpenChangeLog(ctx, rules.Options{Store: store, Now: time.Now})
	if err != nil {
		return nil, err
	}
	recovery, err := changeLog.PlanRecovery(opts)
	if err != nil {
		return nil, err
	}
	var events []api.Event
	addEvent := func(kind api.EventKind, action, id, subject string) string {
		events = append(events, api.Event{Time: time.Now().UTC(), Kind: kind, Identity: opts.Author, Action: action, ID: id, Subject: subject, Reason: opts.Reason})
		return subject
	}
	result := &RecoverResult{StoreID: store.ID, DamagedKeys: recovery.DamagedKeys}
	addEvent(api.EventRule, "recover", "", "store "+store.ID)
	for _, receipt := range recovery.Restored {
		result.Restored = append(result.Restored, addEvent(api.EventRule, "restore", receipt.ID, formatReceipt(receipt)))
	}
	for _, receipt := range recovery.Lost {
		result.Lost = append(result.Lost, addEvent(api.EventRule, "lost", receipt.ID, formatReceipt(receipt)))
	}
	for _, key := range recovery.DamagedKeys {
		addEvent(api.EventRule, "damaged", "", key)
	}
	for _, token := range recovery.RevokedTokens {
		result.RevokedTokens = append(result.RevokedTokens, addEvent(api.EventToken, "revoke", token.ID, token.Name))
	}
	auditLog := audit.Open(audit.Options{Store: store.Reserved})
	auditLog.AddEvents(events...)
	if err := auditLog.Flush(ctx); err != nil {
		return nil, fmt.Errorf("no change was restored, because the audit log cannot be written: %w", err)
	}
	if err := changeLog.ApplyRecovery(ctx, recovery); err != nil {
		return nil, fmt.Errorf("the recovery is incomplete; run it again: %w", err)
	}
	return result, nil
}

func formatReceipt(r *rules.Receipt) string {
	return fmt.Sprintf("%s (change %s by %s at %s)", r.Summary, r.ID, r.Author, policy.FormatTime(r.Time))
}

// listMissingChanges returns the changes that have a receipt and are not in the store.
func listMissingChanges(ctx context.Context, store *storage.Store) (missing []CorruptObject, err error) {
	changeLog, err := rules.OpenChangeLog(ctx, rules.Options{Store: store, Now: time.Now})
	if err != nil {
		return nil, err
	}
	for _, receipt := range changeLog.ListMissingChanges() {
		missing = append(missing, CorruptObject{Object: receipt.ID, Kind: "change", Result: Missing, Note: formatReceipt(receipt)})
	}
	return missing, nil
}
