package doctor

import (
	"context"
	"fmt"
	"slices"

	"offing/internal/api"
	"offing/internal/ecosystem"
	"offing/registry"
	"offing/registry/policy"
)

// checkBatchSize is the number of versions in one request to the mirror.
const checkBatchSize = 1000

// checkCaches reports the denied versions that a package manager can install from its own cache, and sets each client's
// deniedPackages. It ignores versions that are only held. A cache may have private packages, so no new name goes upstream.
func (d *diagnosticRun) checkCaches(ctx context.Context) {
	var specs []registry.Spec
	isListed := map[registry.Spec]bool{}
	for _, client := range d.clients {
		for _, cached := range client.cachedPackages {
			if !isListed[cached.Spec] && cached.Name != "" && cached.Version != "" {
				isListed[cached.Spec], specs = true, append(specs, cached.Spec)
			}
		}
	}
	denied := d.findDeniedVersions(ctx, specs)
	for _, client := range d.clients {
		var details []string
		for _, cached := range client.cachedPackages {
			if result, isDenied := denied[cached.Spec]; isDenied {
				if !slices.ContainsFunc(client.deniedPackages, func(other ecosystem.CachedPackage) bool { return other.Spec == cached.Spec }) {
					d.report.cacheEvents = append(d.report.cacheEvents, api.Event{
						Kind: api.EventDoctor, Action: api.DoctorCached, Package: cached.Package.String(), Version: cached.Version,
						Verdict: string(result.Verdict), Reason: "in the cache of " + client.executable,
					})
				}
				client.deniedPackages, details = append(client.deniedPackages, cached), append(details, fmt.Sprintf("%s is %s", cached.Spec, result.Reason))
			}
		}
		if slices.Sort(details); len(details) > 0 {
			d.addFinding(Finding{
				Kind: "cache", Subject: client.executable, Problem: "its cache has versions that the mirror denies",
				Details: slices.Compact(details), Fix: `Run "offing doctor --fix".`,
			})
		}
	}
}

// findDeniedVersions returns the result for each of specs that the mirror denies, unless it is only held.
func (d *diagnosticRun) findDeniedVersions(ctx context.Context, specs []registry.Spec) map[registry.Spec]registry.CheckResult {
	ctx, cancel := context.WithTimeout(ctx, mirrorTimeout)
	defer cancel()
	denied, uncheckedCount := map[registry.Spec]registry.CheckResult{}, len(specs)
	for batch := range slices.Chunk(specs, checkBatchSize) {
		if d.identity == nil {
			break
		}
		results, err := d.API.CheckPrivateVersions(ctx, batch)
		if err != nil {
			d.addNote("The request for the cached versions failed: %v", err)
			break
		}
		for _, result := range results {
			if result.Verdict != "" || result.Absent || result.Undisclosed {
				uncheckedCount--
			}
			if result.Verdict != "" && result.Verdict != policy.Allowed && result.Verdict != policy.Held {
				denied[result.Spec] = result
			}
		}
	}
	if uncheckedCount > 0 {
		d.addNote("The mirror did not evaluate %d of the %d cached versions; run this command again.", uncheckedCount, len(specs))
	}
	return denied
}
