package rules

import (
	"cmp"
	"context"
	"fmt"
	"log/slog"
	"slices"
	"strings"
	"sync/atomic"
	"time"

	"offing/internal/lib/failure"
	"offing/registry"
	"offing/registry/policy"
	"offing/storage"
	"offing/storage/replicated"
	"offing/storage/retention"
)

const (
	changePrefix  = "changes/"
	receiptPrefix = "receipts/"
	// PollInterval bounds the delay until a change takes effect on another replica.
	PollInterval = 1500 * time.Millisecond
	// Without a signal, the changes in S3 are listed after maxListInterval, and the receipts after maxVerifyInterval.
	maxListInterval, maxVerifyInterval = 5 * time.Minute, 15 * time.Minute
)

// ObjectFormats describes the objects that a ChangeLog stores.
var ObjectFormats = []storage.ObjectFormat{
	{Kind: "change", Pattern: changePrefix + "*.json", Verify: hasValidChecksum, RecoveryHint: RecoveryHint},
	{Kind: "receipt", Pattern: receiptPrefix + "*.json", Verify: hasValidChecksum, RecoveryHint: RecoveryHint},
}

// RecoveryHint tells the operator how to resolve a change that is unreadable or missing.
const RecoveryHint = "it may be a block or a revocation, so a mirror that has not read it serves nothing; restore it from a backup, or run: offing cache recover --reason TEXT"

// Options configure a ChangeLog. Store and Now are required.
type Options struct {
	Store *storage.Store
	// AdminSecret, unless empty, is accepted as a root token.
	AdminSecret string
	Now         func() time.Time
	// Clock protects expiry from steps of Now. Only Run uses it.
	Clock    *retention.Clock
	Log      *slog.Logger
	Failures *failure.Tracker
}

// ChangeLog reads and appends changes, and holds the current State. It is safe for concurrent use.
type ChangeLog struct {
	opts Options
	// staticToken is the root token from OFFING_ADMIN_TOKEN, which is not stored, or nil.
	staticToken *Token
	changes     *recordSet[*Change]
	// poller guards the listing of the changes, and verifier that of the receipts.
	poller, verifier storage.Poller
	// receipts is in the store. localReceipts is in its state directory, or nil if it has none.
	receipts, localReceipts *recordSet[*Receipt]

	// permanent has the changes that never expire, oldest first. changes.mu guards it.
	permanent []*Change
	children  *childIndex
	lastUses  lastUseSet
	state     atomic.Pointer[State]
	// clockLimits is the last reading of opts.Clock.
	clockLimits atomic.Pointer[clockLimits]
	// unreadableErr and missingErr are non-nil while the state may lack a change.
	unreadableErr, missingErr atomic.Pointer[registry.Error]

	// reloadLock serialises reloads, and guards lastReloadStart, the start time of the last successful one. It is a
	// channel so that a cancelled caller can stop waiting.
	reloadLock      chan struct{}
	lastReloadStart time.Time
}

// OpenChangeLog reads and verifies the changes in opts.Store, and writes nothing. If a change is unreadable or missing,
// it succeeds, and GetRuleSet fails.
func OpenChangeLog(ctx context.Context, opts Options) (*ChangeLog, error) {
	opts.Log = cmp.Or(opts.Log, slog.New(slog.DiscardHandler))
	signal := opts.Store.NewSignal(changePrefix)
	l := &ChangeLog{
		poller: storage.Poller{Signal: signal, MaxInterval: maxListInterval}, verifier: storage.Poller{Signal: signal, MaxInterval: maxVerifyInterval},
		opts: opts, children: newChildIndex(), reloadLock: make(chan struct{}, 1),
		changes:  newRecordSet[*Change](signal.WrapBucket(opts.Store.Objects), changePrefix, opts.Now),
		receipts: newRecordSet[*Receipt](opts.Store.Objects, receiptPrefix, opts.Now),
	}
	l.changes.onAdd = l.applyChanges
	l.lastUses.objects = replicated.Set[struct{}]{Bucket: opts.Store.Objects, Prefix: lastUsePrefix, IsMember: l.changes.objects.IsMember}
	if opts.Store.Local != nil {
		l.localReceipts = newRecordSet[*Receipt](opts.Store.Local, receiptPrefix, opts.Now)
	}
	if opts.AdminSecret != "" {
		l.staticToken = NewRootToken(opts.AdminSecret)
	}
	l.clockLimits.Store(&clockLimits{})
	l.publishState(buildState(nil, l.staticToken))
	err := l.changes.loadAllObjects(ctx)
	if err == nil {
		_, err = l.verifyChanges(ctx)
	}
	if err != nil {
		return nil, fmt.Errorf("read the rules and tokens: %w", err)
	}
	return l, nil
}

// Run reloads, verifies and compacts the log every PollInterval, until ctx is done. While the store is unavailable the
// state in memory stays in effect; the alert sender reports the outage.
func (l *ChangeLog) Run(ctx context.Context) {
	_ = l.poller.Signal.Notify(ctx) // Idle replicas then renew their audit heartbeats, which this one has not seen yet.
	for round, ticks := 1, time.Tick(PollInterval); ; round++ {
		l.applyClock()
		if l.ReloadIfChanged(ctx) == nil {
			l.maintainLog(ctx, round%verificationRounds == 0)
		}
		if round%int(lastUseSaveInterval/PollInterval) == 0 {
			saveCtx, cancel := context.WithTimeout(ctx, PollInterval)
			_ = l.SaveLastUses(saveCtx) // The next call retries, and the store reports its own failures.
			cancel()
		}
		select {
		case <-ticks:
		case <-ctx.Done():
			return
		}
	}
}

// GetState returns the state in memory, which may be incomplete. It does no I/O.
func (l *ChangeLog) GetState() *State { return l.state.Load() }

// checkComplete returns an error of kind registry.ErrUnavailable while a change is unreadable or missing.
func (l *ChangeLog) checkComplete() error {
	if err := cmp.Or(l.unreadableErr.Load(), l.missingErr.Load()); err != nil {
		return err
	}
	return nil
}

// GetRuleSet returns the current rules. It fails while a change is unreadable or missing, because that change may be a
// block or a revocation.
func (l *ChangeLog) GetRuleSet() (*policy.RuleSet, error) {
	err := l.checkComplete() // The state is updated before an error is cleared, so it is read second.
	return l.state.Load().ruleSet, err
}

// LoadLatestState returns a state that includes every change stored before the call, or an error of kind
// registry.ErrUnavailable.
func (l *ChangeLog) LoadLatestState(ctx context.Context) (*State, error) {
	if err := l.Reload(ctx); err != nil {
		return nil, registry.NewError(registry.ErrUnavailable, "nothing was changed, because the store cannot be read: %v", err)
	}
	if err := l.checkComplete(); err != nil {
		return nil, err
	}
	return l.state.Load(), nil
}

// LoadRecentState tries to reload for up to one second, and returns the state in memory even if that fails.
func (l *ChangeLog) LoadRecentState(ctx context.Context) *State {
	ctx, cancel := context.WithTimeout(ctx, time.Second)
	defer cancel()
	_ = l.Reload(ctx)
	return l.state.Load()
}

// ReloadIfChanged calls Reload if the store's signal shows a change, or if the state is incomplete.
func (l *ChangeLog) ReloadIfChanged(ctx context.Context) error {
	if l.checkComplete() != nil {
		return l.Reload(ctx)
	}
	return l.poller.LoadIfChanged(ctx, l.Reload)
}

// Reload applies every change that was stored before the call. Concurrent callers share one listing, so each waits for
// at most two.
func (l *ChangeLog) Reload(ctx context.Context) error {
	calledAt := time.Now()
	select {
	case l.reloadLock <- struct{}{}:
		defer func() { <-l.reloadLock }()
	case <-ctx.Done():
		return ctx.Err()
	}
	if l.lastReloadStart.After(calledAt) {
		return nil
	}
	startedAt := time.Now()
	if err := l.changes.loadObjects(ctx); err != nil {
		return err
	}
	l.lastReloadStart = startedAt
	l.publishError(&l.unreadableErr, failureUnreadable, describeUnreadable(l.changes.getUnreadable()))
	return nil
}

// applyChanges adds changes to the state. The cost of a change to child tokens does not depend on the size of the log.
func (l *ChangeLog) applyChanges(changes []*Change) {
	count := len(l.permanent)
	for _, c := range changes {
		if l.children.applyChange(c); c.getExpiry().IsZero() {
			l.permanent = append(l.permanent, c)
		}
	}
	if len(l.permanent) > count {
		slices.SortFunc(l.permanent, func(a, b *Change) int { return cmp.Or(a.Time.Compare(b.Time), strings.Compare(a.ID, b.ID)) })
		l.publishState(buildState(l.permanent, l.staticToken))
	}
}

// publishState makes a copy of state current, with the rules that have not expired. The caller must hold changes.mu.
func (l *ChangeLog) publishState(state *State) {
	next, limits := *state, l.clockLimits.Load()
	next.children, next.ruleSet = l.children, &policy.RuleSet{}
	for _, rule := range next.Rules {
		if !rule.IsExpired(limits.pruneCutoff) && !rule.IsExpired(limits.minTime) {
			next.ruleSet.Rules = append(next.ruleSet.Rules, &rule.Rule)
		}
	}
	if old := l.state.Load(); old != nil && slices.Equal(old.ruleSet.Rules, next.ruleSet.Rules) {
		next.ruleSet = old.ruleSet // Cached evaluations are keyed by this pointer.
	}
	l.state.Store(&next)
}

// Priority selects the disk space that a change may use when the disk is full.
type Priority int

// The priorities, which use no reserve, storage.Store.Reserved and storage.Store.AdminReserved.
const (
	Normal Priority = iota
	Urgent
	AdminUrgent
)

// AppendChange returns once change is durable and in effect on this replica.
func (l *ChangeLog) AppendChange(ctx context.Context, change *Change, priority Priority) error {
	store := l.opts.Store
	bucket := [...]storage.Bucket{Normal: store.Objects, Urgent: store.Reserved, AdminUrgent: store.AdminReserved}[priority]
	if err := l.changes.appendThrough(ctx, l.poller.Signal.WrapBucket(bucket), []*Change{change}); err != nil {
		return err
	}
	if change.needsReceipt() {
		for _, set := range l.listReceiptSets() {
			l.writeReceipts(ctx, set, change)
		}
	}
	return nil
}
