package mirror

import (
	"time"

	"golang.org/x/time/rate"

	"offing/registry"
	"offing/registry/policy"
)

const (
	// The denials of one package reload the shared state reloadBurst times at once, and then once per second.
	reloadBurst = 10
	// recordReloadInterval limits how often they list the package's records, unless the minimum age has passed.
	recordReloadInterval = time.Minute
)

// reloadLimiters bound the requests to the store that repeated denials of one package cause.
type reloadLimiters struct{ state, record *rate.Limiter }

// reloadSharedState loads the record of the package of s, the advisories and the rules that other replicas have stored,
// so that this replica does not give verdict to a file that another one has already listed.
func (r *Repository) reloadSharedState(s Snapshot, verdict policy.Verdict) {
	p, derived := s.State, getDerivedState(s.State)
	if derived.reloads.Load() == nil {
		derived.reloads.CompareAndSwap(nil, &reloadLimiters{rate.NewLimiter(1, reloadBurst), rate.NewLimiter(rate.Every(recordReloadInterval), 1)})
	}
	limiters := derived.reloads.Load()
	if !limiters.state.AllowN(s.Now, 1) {
		return
	}
	reload := r.reloadJobs.StartAfterCurrent(func() error { return r.opts.ReloadSharedState(r.backgroundCtx) })
	// Another replica's confirmation can release only a file that has reached the minimum age.
	if heldUntil := verdict.GetHeldUntil(); limiters.record.AllowN(s.Now, 1) || verdict.Kind == policy.Held && !heldUntil.After(s.Now) {
		r.Metadata.WaitForStore(r.Metadata.StartSync(p), registry.RefreshTimeout)
	}
	r.Metadata.WaitForStore(reload, registry.RefreshTimeout)
	r.ReloadSources(r.backgroundCtx)
	_ = r.Metadata.RefreshIfChanged(r.backgroundCtx, p) // After a failure, the current record is still usable.
}
