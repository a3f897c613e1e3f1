package doctor

import (
	"context"
	"errors"
	"fmt"
	"slices"

	"offing/internal/client/setup"
	"offing/internal/ecosystem"
)

// repairRun is the state of one call of RepairFindings.
type repairRun struct {
	// diagnosticRun is the latest diagnosis.
	*diagnosticRun
	changes, notes []string
}

// RepairFindings evicts the denied versions from the package managers' caches, and repairs first the user's
// configuration and then the project's. It returns the findings that remain. It changes nothing if the mirror is
// unreachable, and never removes a registry that a scope or an additional index selects, which may be private.
func RepairFindings(ctx context.Context, opts Options) *Report {
	r := &repairRun{diagnosticRun: runDiagnostics(ctx, opts)}
	if r.identity == nil {
		r.addNote("Nothing was repaired, because the mirror is unreachable or rejects your token.")
		return &r.report
	}
	for _, steps := range [][]func(context.Context){{r.evictDeniedPackages, r.repairUserConfig}, {r.repairProjectConfig}} {
		changeCount := len(r.changes)
		for _, step := range steps {
			step(ctx)
		}
		if len(r.changes) > changeCount {
			r.diagnosticRun = runDiagnostics(ctx, opts)
		}
	}
	r.report.Changes, r.report.Notes = r.changes, append(r.report.Notes, r.notes...)
	return &r.report
}

func (r *repairRun) evictDeniedPackages(ctx context.Context) {
	evictedCount := len(r.changes)
	for _, client := range r.clients {
		var changes []string
		var err error
		for _, cached := range client.deniedPackages {
			changes, err = append(changes, fmt.Sprintf("evicted %s from the cache of %s", cached.Spec, client.executable)), errors.Join(err, cached.Evict(ctx))
		}
		if commit := client.inspection.CommitEvictions; commit != nil {
			err = errors.Join(err, commit(ctx))
		}
		if slices.Sort(changes); err != nil {
			r.notes = append(r.notes, fmt.Sprintf("Evicting from the cache of %s failed: %v", client.executable, err))
		} else {
			r.changes = append(r.changes, slices.Compact(changes)...)
		}
	}
	if len(r.changes) > evictedCount {
		r.notes = append(r.notes, `Projects keep the versions that they have installed. Run "offing check" in each, and reinstall those that fail.`)
	}
}

// repairUserConfig repeats the user-level setup. A project's mirror does not replace the one that the user has set up.
func (r *repairRun) repairUserConfig(ctx context.Context) {
	if !slices.ContainsFunc(r.report.Findings, func(f Finding) bool { return f.Kind == "registry" || f.Kind == "setting" || f.Kind == "drift" }) {
		return
	}
	endpoint, _ := setup.LoadSavedEndpoint(r.User.Home, "") // PlanSetup reports a corrupt journal.
	if endpoint.Server == "" {
		endpoint = r.getEndpoint()
	}
	r.applyPlan(ctx, endpoint, func() (*setup.Plan, error) { return setup.PlanSetup(r.Ecosystems, r.User, "", endpoint) })
}

// repairProjectConfig sets up the project for the package managers whose default registry is still not the mirror.
func (r *repairRun) repairProjectConfig(ctx context.Context) {
	var managers []string
	for _, client := range r.clients {
		if client.isUnconfigured {
			managers = append(managers, client.name)
		}
	}
	if endpoint := r.getEndpoint(); len(managers) > 0 {
		r.applyPlan(ctx, endpoint, func() (*setup.Plan, error) {
			return setup.PlanProjectRepair(r.Ecosystems, r.User, r.Dir, endpoint, managers)
		})
	}
}

// getEndpoint returns the mirror with the token that setup saved for it. It never has the token of r.API, which may
// be one that install scripts must not read.
func (r *repairRun) getEndpoint() ecosystem.Endpoint {
	if saved, _ := setup.LoadSavedEndpoint(r.User.Home, r.Dir); saved.Server == r.API.Server {
		return saved
	}
	return ecosystem.Endpoint{Server: r.API.Server}
}

func (r *repairRun) applyPlan(ctx context.Context, endpoint ecosystem.Endpoint, buildPlan func() (*setup.Plan, error)) {
	plan, err := buildPlan()
	if errors.Is(err, setup.ErrNotProject) || err == nil && len(plan.Edits) == 0 {
		return
	}
	if err == nil {
		err = setup.VerifyEndpoint(ctx, endpoint)
	}
	if err == nil {
		err = plan.ApplyEdits()
	}
	if err != nil {
		r.notes = append(r.notes, fmt.Sprintf(`The configuration was not repaired, because "offing setup" would fail: %v`, err))
		return
	}
	for _, edit := range plan.Edits {
		r.changes = append(r.changes, edit.GetAction()+"d "+edit.Path)
	}
	r.notes = append(r.notes, plan.Notes...)
}
