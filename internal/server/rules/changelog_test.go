package rules

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"offing/internal/lib/failure"
	"offing/registry"
	"offing/registry/policy"
	"offing/storage"
	"offing/storage/retention"
)

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

// replica is a ChangeLog on the store in dir.
type replica struct {
	*ChangeLog
	t        *testing.T
	failures failure.Tracker
}

// openReplica opens the log in dir. An empty stateDir represents a machine that has never used the store.
func openReplica(t *testing.T, dir, stateDir string) *replica {
	store := must(storage.Open(t.Context(), storage.Options{Location: dir, StateDir: stateDir}))
	t.Cleanup(func() { _ = store.Close(context.Background()) })
	r := &replica{t: t}
	r.ChangeLog = must(OpenChangeLog(t.Context(), Options{Store: store, Now: time.Now, Failures: &r.failures}))
	return r
}

func (r *replica) addChange(c *Change) {
	c.Time = time.Now()
	must(0, r.AppendChange(r.t.Context(), c, Normal))
}

func (r *replica) addRule(id string, action policy.Action) {
	r.addChange(&Change{ID: id, Rule: &Rule{ID: id, Action: action}})
}

// addToken adds a token whose ID and secret are name.
func (r *replica) addToken(name, parent string) *Token {
	token := &Token{ID: name, Name: name, Ring: policy.DefaultRing, Hash: HashSecret(name), Parent: parent}
	if parent != "" {
		token.Expires = time.Now().Add(time.Minute)
	}
	r.addChange(&Change{ID: "create-" + name, Tokens: []*Token{token}})
	return token
}

func (r *replica) revokeToken(token *Token) {
	change := &Change{ID: "revoke-" + token.ID}
	change.RevokeTokens([]*Token{token})
	r.addChange(change)
}

var testRings = map[string]*policy.Ring{policy.DefaultRing: {Name: policy.DefaultRing}}

// assertState checks the IDs of the rules and valid tokens, in sorted order.
func (r *replica) assertState(expected string) {
	r.t.Helper()
	ruleSet, err := r.GetRuleSet()
	var ids []string
	for _, rule := range ruleSet.Rules {
		ids = append(ids, rule.ID)
	}
	for _, token := range r.GetState().FindValidTokens(time.Now(), func(*Token) bool { return true }) {
		ids = append(ids, token.ID)
	}
	if slices.Sort(ids); err != nil || strings.Join(ids, " ") != expected {
		r.t.Fatalf("the state is %q, %v; expected %q", ids, err, expected)
	}
}

func (r *replica) assertFailsClosed(kind string) {
	r.t.Helper()
	_, ruleErr := r.GetRuleSet()
	_, changeErr := r.LoadLatestState(r.t.Context())
	if !errors.Is(ruleErr, registry.ErrUnavailable) || !errors.Is(changeErr, registry.ErrUnavailable) || !r.hasFailure(kind) {
		r.t.Fatalf("got %v, %v and the failures %v; expected ErrUnavailable and %s", ruleErr, changeErr, r.failures.ListActive(), kind)
	}
}

func (r *replica) hasFailure(kind string) bool {
	return slices.ContainsFunc(r.failures.ListActive(), func(f failure.Failure) bool { return f.Kind == kind })
}

func (r *replica) recoverLog(opts RecoveryOptions) error {
	return r.ApplyRecovery(r.t.Context(), must(r.PlanRecovery(opts)))
}

// findObject returns the path of the object under prefix that contains the record id.
func findObject(dir, prefix, id string) string {
	paths := must(filepath.Glob(filepath.Join(dir, prefix, "*.json")))
	return paths[slices.IndexFunc(paths, func(path string) bool { return strings.Contains(string(must(os.ReadFile(path))), `{"id":"`+id+`"`) })]
}

// failingBucket fails every write after the first remaining ones, as if the process had been killed.
type failingBucket struct {
	storage.Bucket
	remaining *int
}

func (b failingBucket) Put(ctx context.Context, key string, body io.ReadSeeker) error {
	if *b.remaining--; *b.remaining < 0 {
		return storage.ErrUnavailable
	}
	return b.Bucket.Put(ctx, key, body)
}

// limitWrites makes r fail after writeCount writes, and returns a function that reports whether one has failed.
func (r *replica) limitWrites(writeCount int) (wasInterrupted func() bool) {
	for _, bucket := range []*storage.Bucket{&r.changes.objects.Bucket, &r.receipts.objects.Bucket, &r.localReceipts.objects.Bucket, &r.opts.Store.Reserved} {
		*bucket = failingBucket{*bucket, &writeCount}
	}
	return func() bool { return writeCount < 0 }
}

func TestOpenChangeLog_MissingChangeFailsClosedUntilRestored(t *testing.T) {
	dir := t.TempDir()
	first := openReplica(t, dir, "")
	first.addToken("agent", "")
	first.revokeToken(first.addToken("job", "agent"))
	first.addRule("block", policy.Block)
	for _, id := range []string{"block", "revoke-job"} {
		path := findObject(dir, changePrefix, id)
		must(0, os.Rename(path, path+".moved"))
		second := openReplica(t, dir, "")
		second.assertFailsClosed(failureIncomplete)
		if _, err := second.AuthenticateToken([]byte("agent"), &Scope{Rings: testRings}, &registry.Caller{}); err == nil {
			t.Error("a token was accepted while a change is missing")
		}
		must(0, os.Rename(path+".moved", path))
		second.maintainLog(t.Context(), false)
		if second.assertState("agent block"); second.hasFailure(failureIncomplete) {
			t.Error("the failure is still active")
		}
	}
}

func TestMaintainLog_RewritesDeletedChangesAndReceipts(t *testing.T) {
	dir := t.TempDir()
	running := openReplica(t, dir, "")
	running.addRule("block", policy.Block)
	must(0, errors.Join(os.RemoveAll(filepath.Join(dir, changePrefix)), os.RemoveAll(filepath.Join(dir, receiptPrefix))))
	must(0, running.Reload(t.Context()))
	running.maintainLog(t.Context(), false)
	if openReplica(t, dir, "").assertState("block"); !running.hasFailure(failureRepaired) {
		t.Error("the repair raised no failure")
	}
	must(0, os.RemoveAll(filepath.Join(dir, changePrefix)))
	openReplica(t, dir, "").assertFailsClosed(failureIncomplete)
}

func TestMaintainLog_ConcurrentReplicasReportNoLoss(t *testing.T) {
	dir := t.TempDir()
	replicas := []*replica{openReplica(t, dir, ""), openReplica(t, dir, "")}
	const changeCount = compactionThreshold/2 + 20
	var writers sync.WaitGroup
	for i, r := range replicas {
		writers.Go(func() {
			for j := range changeCount {
				if r.addRule(fmt.Sprint(i, "-", j), policy.Block); j > changeCount-30 {
					must(0, r.Reload(t.Context()))
					r.maintainLog(t.Context(), true)
				}
				if failures := r.failures.ListActive(); len(failures) > 0 {
					t.Errorf("unexpected failures: %v", failures)
				}
			}
		})
	}
	writers.Wait()
	if count := len(must(openReplica(t, dir, "").GetRuleSet()).Rules); count != 2*changeCount {
		t.Errorf("a new replica has %d rules, expected %d", count, 2*changeCount)
	}
	for _, snapshot := range must(filepath.Glob(filepath.Join(dir, changePrefix, "snapshot-*"))) {
		must(0, os.Remove(snapshot))
	}
	openReplica(t, dir, "").assertFailsClosed(failureIncomplete)
}

func TestMaintainLog_AddsReceiptsAfterInterruptionAtEachWrite(t *testing.T) {
	for writeCount, isInterrupted := 0, true; isInterrupted; writeCount++ {
		dir, stateDir := t.TempDir(), t.TempDir()
		must(0, os.CopyFS(filepath.Join(dir, changePrefix), os.DirFS("../maintenance/testdata/format1/store/changes")))
		killed := openReplica(t, dir, stateDir)
		expectedCount := len(must(killed.GetRuleSet()).Rules)
		wasInterrupted := killed.limitWrites(writeCount)
		killed.maintainLog(t.Context(), false)
		isInterrupted = wasInterrupted()

		next := openReplica(t, dir, stateDir)
		if count := len(must(next.GetRuleSet()).Rules); count != expectedCount || count == 0 {
			t.Fatalf("after %d writes there are %d rules, expected %d", writeCount, count, expectedCount)
		}
		next.maintainLog(t.Context(), false)
		must(0, os.RemoveAll(filepath.Join(dir, changePrefix)))
		openReplica(t, dir, "").assertFailsClosed(failureIncomplete)
		must(0, os.RemoveAll(filepath.Join(dir, receiptPrefix)))
		openReplica(t, dir, stateDir).assertFailsClosed(failureIncomplete)
	}
}

// newRolledBackStore returns a store that was restored from a backup, and the state directory of a machine that has
// recorded later changes. In the backup, the object of one token is corrupt.
func newRolledBackStore(t *testing.T) (dir, stateDir string) {
	dir, stateDir = t.TempDir(), t.TempDir()
	r := openReplica(t, dir, stateDir)
	leaked := r.addToken("leaked", "")
	r.addToken("old-token", "")
	r.addRule("old-block", policy.Block)
	r.addRule("old-allow", policy.Allow)
	backup := t.TempDir()
	for _, prefix := range []string{changePrefix, receiptPrefix} {
		must(0, os.CopyFS(filepath.Join(backup, prefix), os.DirFS(filepath.Join(dir, prefix))))
	}
	r.revokeToken(leaked)
	r.addToken("new-token", "")
	r.addRule("new-block", policy.Block)
	r.addChange(&Change{ID: "unblock", Cancels: []string{"old-block"}})
	r.addChange(&Change{ID: "renew", Cancels: []string{"old-allow"}, Rule: &Rule{ID: "new-allow", Action: policy.Allow}})
	must(0, errors.Join(os.RemoveAll(filepath.Join(dir, changePrefix)), os.RemoveAll(filepath.Join(dir, receiptPrefix)), os.CopyFS(dir, os.DirFS(backup))))
	must(0, os.WriteFile(findObject(dir, changePrefix, "create-old-token"), []byte("["), 0o600))
	return dir, stateDir
}

func TestRecovery_RestoresChangesInScope(t *testing.T) {
	for opts, expected := range map[RecoveryOptions]string{
		{Scope: RestoreRestrictions}:                     "new-block old-block old-token",
		{Scope: RestoreRestrictions, RevokeTokens: true}: "new-block old-block",
		{Scope: RestoreAll}:                              "new-allow new-block new-token old-token",
		{Scope: RestoreNone}:                             "leaked old-allow old-block old-token",
	} {
		dir, stateDir := newRolledBackStore(t)
		r := openReplica(t, dir, stateDir)
		r.assertFailsClosed(failureUnreadable)
		must(0, r.recoverLog(opts))
		openReplica(t, dir, stateDir).assertState(expected)
	}
}

func TestRecovery_FailsClosedAfterInterruptionAtEachWrite(t *testing.T) {
	for writeCount := 0; ; writeCount++ {
		dir, stateDir := newRolledBackStore(t)
		killed := openReplica(t, dir, stateDir)
		killed.limitWrites(writeCount)
		if killed.recoverLog(RecoveryOptions{Scope: RestoreRestrictions}) == nil {
			return
		}
		next := openReplica(t, dir, stateDir)
		next.assertFailsClosed(failureUnreadable)
		must(0, next.recoverLog(RecoveryOptions{Scope: RestoreRestrictions}))
		openReplica(t, dir, stateDir).assertState("new-block old-block old-token")
	}
}

func TestRecovery_RepeatsRevocationFromReceipt(t *testing.T) {
	dir := t.TempDir()
	first := openReplica(t, dir, "")
	first.revokeToken(first.addToken("leaked", ""))
	must(0, os.Remove(findObject(dir, changePrefix, "revoke-leaked")))
	must(0, openReplica(t, dir, "").recoverLog(RecoveryOptions{Scope: RestoreNone}))
	openReplica(t, dir, "").assertState("")
}

func TestPlanRecovery_KeepsObjectOfNewerVersion(t *testing.T) {
	dir, data := t.TempDir(), []byte(`[{"id":"a","restriction":true}]`)
	must(0, storage.WriteAll(t.Context(), openReplica(t, dir, "").opts.Store.Objects, changePrefix+"x"+formatChecksumSuffix(data), data))
	if _, err := openReplica(t, dir, "").PlanRecovery(RecoveryOptions{}); err == nil || !strings.Contains(err.Error(), "upgrade") {
		t.Errorf("PlanRecovery returned %v, expected an error that asks for an upgrade", err)
	}
}

func TestAppendChange_ReportsUnwritableStateDir(t *testing.T) {
	file := filepath.Join(t.TempDir(), "file")
	must(0, os.WriteFile(file, nil, 0o600))
	r := openReplica(t, t.TempDir(), file)
	if r.addRule("block", policy.Block); !r.hasFailure(failureStateDir) {
		t.Errorf("the failures are %v", r.failures.ListActive())
	}
}

func TestChildTokens_DoNotRebuildStateOrAllocate(t *testing.T) {
	r := openReplica(t, t.TempDir(), "")
	parent := r.addToken("parent", "")
	state := r.GetState()
	r.revokeToken(r.addToken("revoked", "parent"))
	if r.addToken("child", "parent"); r.GetState() != state {
		t.Error("a change to a child token rebuilt the state")
	}
	var caller registry.Caller
	isValid := func(secret string) bool {
		return must(r.AuthenticateToken([]byte(secret), &Scope{Rings: testRings}, &caller))
	}
	if !isValid("child") || isValid("revoked") || r.IdentifyToken([]byte("revoked")).Name != "revoked" {
		t.Error("the revocation applied to the wrong token")
	}
	if count := testing.AllocsPerRun(10, func() { isValid("child") }); count > 0 {
		t.Errorf("AuthenticateToken made %v allocations", count)
	}
	if r.revokeToken(parent); isValid("child") || r.IdentifyToken([]byte("parent")) == nil {
		t.Error("the child is valid after its parent was revoked, or the parent is unknown")
	}
}

func TestRun_ExpiryIgnoresClockSteps(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := openReplica(t, t.TempDir(), "")
		r.addToken("parent", "")
		r.addToken("child", "parent")
		r.revokeToken(r.addToken("revoked", "parent"))
		r.addChange(&Change{ID: "allow", Rule: &Rule{ID: "allow", Action: policy.Allow, Expires: time.Now().Add(time.Minute)}})
		var offset atomic.Int64
		r.opts.Now = func() time.Time { return time.Now().Add(time.Duration(offset.Load())) }
		r.opts.Clock = must(retention.OpenClock(t.Context(), r.opts.Store.Objects, r.opts.Now))
		go r.Run(t.Context())
		const year = 365 * 24 * time.Hour
		for _, step := range []struct {
			offset, duration      time.Duration
			isValid               bool
			ruleCount, childCount int
		}{
			{2 * year, 2 * time.Second, false, 1, 2},
			{0, time.Millisecond, true, 1, 2},
			{0, 5 * time.Minute, false, 1, 2},
			{-year, 2 * time.Second, false, 0, 2},
			{0, expiredRetention, false, 0, 0},
		} {
			offset.Store(int64(step.offset))
			time.Sleep(step.duration)
			synctest.Wait()
			isValid := must(r.AuthenticateToken([]byte("child"), &Scope{Rings: testRings}, &registry.Caller{}))
			_, childCount := r.GetState().CountChildTokens("parent", "", time.Now())
			if ruleCount := len(must(r.GetRuleSet()).Rules); isValid != step.isValid || ruleCount != step.ruleCount || childCount != step.childCount {
				t.Errorf("%+v: isValid is %t, with %d rules and %d child tokens", step, isValid, ruleCount, childCount)
			}
		}
		if failures := r.failures.ListActive(); len(failures) > 0 || r.changes.hasKey("revoke-revoked") {
			t.Errorf("the revocation was not pruned, or there are failures: %v", failures)
		}
	})
}
