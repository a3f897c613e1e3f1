package alert

import (
	"cmp"
	"context"
	"crypto/sha256"
	"encoding/hex"
	"encoding/json/v2"
	"errors"
	"io/fs"
	"slices"
	"time"

	"offing/storage"
)

// Object keys, where HASH is hashKey(Alert.Key):
//
//	alerts/told/HASH     marks an alert as raised
//	alerts/due/HASH      holds an alert until the webhook accepts it
//	alerts/turn/REPLICA  is a replica's lease on the two prefixes above
const (
	raisedPrefix  = "alerts/told/"
	pendingPrefix = "alerts/due/"
	leasePrefix   = "alerts/turn/"

	// A lease holder starts no new operation after leaseDuration. After leaseExpiry, other replicas assume that it has
	// crashed.
	leaseDuration = 3 * time.Second
	leaseExpiry   = leaseDuration + postTimeout + 2*time.Second
	storeTimeout  = 30 * time.Second
)

var (
	errLeaseHeld    = errors.New("another replica holds the alert lease")
	errLeaseElapsed = errors.New("the alert lease elapsed before all alerts were processed")
)

func hashKey(key string) string {
	sum := sha256.Sum256([]byte(key))
	return hex.EncodeToString(sum[:16])
}

// processUnderLease acquires the lease, persists the queued alerts and delivers the pending ones.
func (s *Sender) processUnderLease(ctx context.Context) error {
	ctx, cancel := context.WithTimeout(ctx, storeTimeout)
	defer cancel()
	queue := s.listQueued()
	if len(queue) == 0 {
		if pending, err := s.listPending(ctx); len(pending) == 0 {
			return err
		}
	}
	// Release the lease even during shutdown, so that the next replica does not have to wait for leaseExpiry.
	defer func() {
		ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), leaseDuration)
		defer cancel()
		_ = s.opts.Store.Delete(ctx, leasePrefix+s.replicaID) // If this fails, the lease expires.
	}()
	if err := s.acquireLease(ctx); err != nil {
		return err
	}
	deadline := time.Now().Add(leaseDuration)
	for _, q := range queue {
		if err := s.persistAlert(ctx, q); err != nil {
			return err
		}
		if time.Now().After(deadline) {
			return errLeaseElapsed
		}
	}
	return s.deliverPending(ctx, deadline)
}

// acquireLease returns errLeaseHeld if another replica has an unexpired lease. It needs no conditional write: if two
// replicas each write and then list, at least one finds the other's lease and backs off.
func (s *Sender) acquireLease(ctx context.Context) error {
	key := leasePrefix + s.replicaID
	if err := storage.WriteAll(ctx, s.opts.Store, key, []byte(s.replicaID)); err != nil {
		return err
	}
	leases, err := s.opts.Store.List(ctx, leasePrefix)
	if err != nil {
		return err
	}
	ownIndex := slices.IndexFunc(leases, func(o storage.Object) bool { return o.Key == key })
	if ownIndex < 0 {
		return errLeaseHeld
	}
	for i, other := range leases {
		switch {
		case i == ownIndex:
		case leases[ownIndex].Modified.Sub(other.Modified).Abs() <= leaseExpiry:
			return errLeaseHeld
		default:
			_ = s.opts.Store.Delete(ctx, other.Key) // The lease has expired, so a failed deletion is harmless.
		}
	}
	return nil
}

// persistAlert records and stores q, unless its key is already marked as raised. It writes the marker last, so a crash
// can duplicate an alert but cannot lose it.
func (s *Sender) persistAlert(ctx context.Context, q *queuedAlert) error {
	name := hashKey(q.Key)
	_, err := storage.ReadAll(ctx, s.opts.Store, raisedPrefix+name)
	if errors.Is(err, fs.ErrNotExist) {
		s.recordAlert(q)
		var body []byte
		if body, err = marshalJSON(q.message); err == nil && s.opts.Webhook.URL != "" && !q.isPosted {
			err = storage.WriteAll(ctx, s.opts.Store, pendingPrefix+name, body)
		}
		if err == nil {
			err = storage.WriteAll(ctx, s.opts.Store, raisedPrefix+name, body)
		}
	}
	if err == nil {
		s.markPersisted(q)
	}
	return err
}

// listPending returns the objects of undelivered alerts, oldest first.
func (s *Sender) listPending(ctx context.Context) ([]storage.Object, error) {
	if s.opts.Webhook.URL == "" {
		return nil, nil
	}
	pending, err := s.opts.Store.List(ctx, pendingPrefix)
	slices.SortStableFunc(pending, func(a, b storage.Object) int { return a.Modified.Compare(b.Modified) })
	return pending, err
}

func (s *Sender) deliverPending(ctx context.Context, deadline time.Time) error {
	pending, err := s.listPending(ctx)
	if err != nil {
		return err
	}
	var rejectionErr error
	for _, o := range pending {
		if time.Now().After(deadline) {
			return cmp.Or(rejectionErr, errLeaseElapsed)
		}
		body, err := storage.ReadAll(ctx, s.opts.Store, o.Key)
		if err != nil {
			return err
		}
		var m message
		if json.Unmarshal(body, &m) != nil {
			m = message{Alert{Key: o.Key, Kind: "store", Text: "An alert in Offing's store is corrupt. To list all alerts: offing log --kind alert"}, o.Modified}
		}
		switch err = s.postAlert(ctx, m); {
		case err == nil:
			// The deletion ignores cancellation, because an alert that stays pending is delivered again.
			deleteCtx, cancel := context.WithTimeout(context.WithoutCancel(ctx), leaseDuration)
			err = s.opts.Store.Delete(deleteCtx, o.Key)
			cancel()
		case errors.Is(err, errRejected):
			// Rewriting the object moves it to the end of the queue, so that it does not block other alerts.
			rejectionErr, err = err, storage.WriteAll(ctx, s.opts.Store, o.Key, body)
		}
		if err != nil {
			return err
		}
	}
	return rejectionErr
}

// pruneRaised deletes the markers of alerts whose audit events have passed the retention period.
func (s *Sender) pruneRaised(ctx context.Context) error {
	if s.opts.Retention == 0 {
		return nil
	}
	markers, err := s.opts.Store.List(ctx, raisedPrefix)
	for _, o := range markers {
		// The 30-day margin prevents a short retention from repeating alerts that do not derive from audit events.
		if err == nil && s.opts.GetRetentionTime().Sub(o.Modified) > s.opts.Retention+30*24*time.Hour {
			err = s.opts.Store.Delete(ctx, o.Key)
		}
	}
	return err
}
