package approval_test

import (
	"context"
	"testing"
	"testing/synctest"
	"time"

	"offing/internal/api"
	"offing/internal/server/alert"
	"offing/internal/server/approval"
	"offing/internal/server/rules"
	"offing/registry"
	"offing/registry/policy"
	"offing/storage"
)

// The audit log never confirms an event, so the agent's changes stay in progress. synctest fails on a deadlock.
func TestCommitChange_UrgentChangeWaitsForNoOtherCaller(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		ctx, unblock := t.Context(), make(chan struct{})
		defer close(unblock)
		store := requireValue(storage.Open(ctx, storage.Options{Location: t.TempDir()}))(t)
		defer store.Close(ctx)
		ring := &policy.Ring{Name: policy.DefaultRing}
		service := &approval.Service{
			ChangeLog:    requireValue(rules.OpenChangeLog(ctx, rules.Options{Store: store, Now: time.Now}))(t),
			GetRings:     func() map[string]*policy.Ring { return map[string]*policy.Ring{ring.Name: ring} },
			CommitEvents: func(context.Context, ...api.Event) error { return nil },
			RaiseAlert:   func(alert.Alert) {}, Now: time.Now,
		}
		admin := &registry.Caller{Name: "admin", Ring: ring, Rights: policy.AllRights}
		requireValue(service.CreateTokens(ctx, admin, []api.NewToken{{Name: "agent", Ring: ring.Name}}))(t)
		service.CommitEvents = func(ctx context.Context, _ ...api.Event) error {
			select {
			case <-ctx.Done():
			case <-unblock:
			}
			return storage.ErrUnavailable
		}
		for _, name := range []string{"agent", "approver/run", "admin/run"} {
			go func() {
				_, _ = service.SubmitCall(ctx, &registry.Caller{Name: name, Ring: ring, Rights: policy.Request}, api.NewCall{Digest: "d"})
			}()
		}
		synctest.Wait()
		ctx, cancel := context.WithTimeout(ctx, time.Second)
		defer cancel()
		requireValue(service.CreateFreeze(ctx, &registry.Caller{Name: "approver", Ring: ring, Rights: policy.Approve}, api.NewFreeze{}))(t)
		requireValue(service.RevokeToken(ctx, admin, api.Revocation{ID: "agent"}))(t)
	})
}
