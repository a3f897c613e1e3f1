package outbox

import (
	"context"
	"errors"
	"io/fs"
	"time"
)

// maxRetryInterval limits the backoff of WatchBundles while the remote is unavailable.
const maxRetryInterval = time.Minute

// PushBundles verifies and pushes the bundles, oldest first, and calls done with each result. confirm decides whether
// to push a Ready or Held bundle. If confirm is nil, only Ready bundles are pushed.
func (o *Outbox) PushBundles(ctx context.Context, confirm func(*Bundle) bool, done func(*Bundle)) error {
	if o.remote.address == "" {
		return ErrNoRemote
	}
	return o.visitBundles(ctx, nil, func(v *verification) {
		v.pushBundle(ctx, confirm)
		done(v.bundle)
	})
}

// WatchBundles polls the outbox and pushes Ready bundles until ctx is canceled. It calls done once with each bundle's
// final state, and once before that if the bundle is Waiting. An error that prevents reading the outbox is passed to
// onError; consecutive identical errors are reported once.
func (o *Outbox) WatchBundles(ctx context.Context, done func(*Bundle), onError func(error)) error {
	if o.remote.address == "" {
		return ErrNoRemote
	}
	o.git.disablePrompts()
	interval := time.Duration(o.opts.Config.Interval)
	finished, waiting, lastError := map[fileFingerprint]bool{}, map[fileFingerprint]bool{}, ""
	for delay := interval; ; {
		previouslyWaiting := waiting
		waiting = map[fileFingerprint]bool{}
		err := o.visitBundles(ctx, finished, func(v *verification) {
			v.pushBundle(ctx, nil)
			if v.bundle.State == Waiting {
				if waiting[v.fingerprint] = true; previouslyWaiting[v.fingerprint] {
					return
				}
			} else {
				finished[v.fingerprint] = true
			}
			done(v.bundle)
		})
		if err == nil {
			lastError = ""
		} else if ctx.Err() == nil && err.Error() != lastError {
			lastError = err.Error()
			onError(err)
		}
		if delay = max(interval, min(2*delay, maxRetryInterval)); len(waiting) == 0 {
			delay = interval
		}
		select {
		case <-ctx.Done():
			return nil
		case <-time.After(delay):
		}
	}
}

// pushBundle pushes from the temporary repository, so changes to the workspace after verification have no effect.
func (v *verification) pushBundle(ctx context.Context, confirm func(*Bundle) bool) {
	bundle := v.bundle
	defer v.directory.writeStatus(bundle)
	if v.opts.Reviewer != nil && (bundle.State == Ready || bundle.State == Held) {
		if reason := v.reviewPatch(ctx); reason != "" {
			bundle.addHoldReason(reason)
		}
	}
	if confirm != nil && (bundle.State == Ready || bundle.State == Held) {
		if !confirm(bundle) {
			bundle.setState(Declined, "the user did not confirm the push")
			return
		}
		bundle.setState(Ready, "")
	}
	if bundle.State == Ready {
		moved, err := v.remote.pushBranch(ctx, v.dir, v.header)
		if bundle.State = Present; moved {
			bundle.State = Pushed
		}
		v.setError(err)
	}
	if !bundle.IsDelivered() {
		return
	}
	if err := v.remote.recordPush(v.header); err != nil {
		bundle.setState(bundle.State, "cannot record the push: "+err.Error())
	}
	if err := v.directory.removeBundle(v.fingerprint.name); err != nil && !errors.Is(err, fs.ErrNotExist) {
		bundle.setState(bundle.State, "cannot remove the bundle from the outbox: "+err.Error())
	}
}
