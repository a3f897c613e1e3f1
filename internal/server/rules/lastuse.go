package rules

import (
	"context"
	"crypto/rand"
	"encoding/json/v2"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"offing/storage"
	"offing/storage/replicated"
)

const (
	// lastUsePrefix contains JSON objects that map a token's ID to the Unix time of its last use.
	lastUsePrefix       = "token-use/"
	lastUseSaveInterval = 5 * time.Minute
)

// lastUseSet holds the time at which each token, or one of its children, was last used on any replica.
type lastUseSet struct {
	// times maps a token's ID to an *atomic.Int64.
	times      sync.Map
	hasUnsaved atomic.Bool
	objects    replicated.Set[struct{}]
}

func (u *lastUseSet) recordUse(id string, unixTime int64) {
	if u.raiseTime(id, unixTime) {
		u.hasUnsaved.Store(true)
	}
}

// raiseTime reports whether unixTime is later than the known time of id, which it then replaces.
func (u *lastUseSet) raiseTime(id string, unixTime int64) bool {
	value, ok := u.times.Load(id)
	if !ok {
		value, _ = u.times.LoadOrStore(strings.Clone(id), &atomic.Int64{})
	}
	last := value.(*atomic.Int64)
	previous := last.Load()
	return previous < unixTime && last.CompareAndSwap(previous, unixTime)
}

// loadTimes merges the stored times. It discards a damaged object, since the next use of a token restores its time.
func (u *lastUseSet) loadTimes(ctx context.Context) error {
	return u.objects.Load(ctx, func(_ []storage.Object, unmerged []replicated.Object) map[string]struct{} {
		merged := map[string]struct{}{}
		for _, object := range unmerged {
			var times map[string]int64
			_ = json.Unmarshal(object.Data, &times)
			for id, unixTime := range times {
				u.raiseTime(id, unixTime)
			}
			merged[object.Key] = struct{}{}
		}
		return merged
	})
}

// LoadLastUses returns the time of the last use of each token that has been used, by ID. The uses on other replicas are
// up to five minutes old, or older while the store is unavailable.
func (l *ChangeLog) LoadLastUses(ctx context.Context) map[string]time.Time {
	ctx, cancel := context.WithTimeout(ctx, time.Second)
	defer cancel()
	_ = l.lastUses.loadTimes(ctx)
	times := map[string]time.Time{}
	for id, last := range l.lastUses.times.Range {
		times[id.(string)] = time.Unix(last.(*atomic.Int64).Load(), 0).UTC()
	}
	return times
}

// SaveLastUses stores the times of the tokens that are not revoked, if one has been used since the last call.
func (l *ChangeLog) SaveLastUses(ctx context.Context) (err error) {
	u := &l.lastUses
	if !u.hasUnsaved.Swap(false) {
		return nil
	}
	if err = u.loadTimes(ctx); err == nil {
		_, err = u.objects.Replace(ctx, func() (string, struct{}, error) {
			times, state := map[string]int64{}, l.LoadRecentState(ctx)
			for id, last := range u.times.Range {
				if state.GetParentToken(id.(string)) == nil {
					u.times.Delete(id)
				} else {
					times[id.(string)] = last.(*atomic.Int64).Load()
				}
			}
			key := lastUsePrefix + strings.ToLower(rand.Text()) + ".json"
			data, _ := json.Marshal(times, json.Deterministic(true)) // A map of integers always encodes.
			return key, struct{}{}, storage.WriteAll(ctx, u.objects.Bucket, key, data)
		})
	}
	if err != nil {
		u.hasUnsaved.Store(true)
	}
	return err
}
