package check

import (
	"cmp"
	"context"
	"slices"

	"offing/internal/api"
	"offing/internal/ecosystem/lockfile"
	"offing/registry"
)

// entryResults has the mirror's result for each distinct version of a set of lockfiles.
type entryResults struct {
	results     []registry.CheckResult
	specIndexes map[registry.Spec]int
}

// evaluateEntries checks the entries of files. It checks those that have a ThirdPartySource last, so that the mirror
// knows which of their names the other entries show to be public.
func evaluateEntries(ctx context.Context, client *api.Client, files []*lockfile.File) (*entryResults, error) {
	specs, specIndexes := collectSpecs(files, func(e *lockfile.Entry) bool { return e.ThirdPartySource == "" })
	results, err := client.CheckVersions(ctx, specs)
	if err != nil {
		return nil, err
	}
	specs, _ = collectSpecs(files, func(e *lockfile.Entry) bool {
		_, isChecked := specIndexes[cmp.Or(e.InferredVersion, e.Spec)]
		return !isChecked
	})
	for _, spec := range specs {
		specIndexes[spec] = len(specIndexes)
	}
	thirdPartyResults, err := client.CheckPrivateVersions(ctx, specs)
	return &entryResults{append(results, thirdPartyResults...), specIndexes}, err
}

func (r *entryResults) getResult(spec registry.Spec) registry.CheckResult {
	return r.results[r.specIndexes[spec]]
}

// isDisclosed reports whether result shows that the mirror has looked up the name, or that it would.
func isDisclosed(result registry.CheckResult) bool {
	return !result.Undisclosed && (result.Verdict != "" || result.Absent)
}

// listDisclosed returns the results that satisfy isDisclosed.
func (r *entryResults) listDisclosed() []registry.CheckResult {
	return slices.DeleteFunc(slices.Clone(r.results), func(result registry.CheckResult) bool { return !isDisclosed(result) })
}

// collectSpecs returns the distinct versions of the entries that include accepts, and each version's index in specs.
func collectSpecs(files []*lockfile.File, include func(*lockfile.Entry) bool) (specs []registry.Spec, specIndexes map[registry.Spec]int) {
	specIndexes = map[registry.Spec]int{}
	for _, f := range files {
		for i := range f.Entries {
			e := &f.Entries[i]
			spec := cmp.Or(e.InferredVersion, e.Spec)
			if _, isKnown := specIndexes[spec]; !isKnown && spec.Version != "" && include(e) {
				specIndexes[spec] = len(specs)
				specs = append(specs, spec)
			}
		}
	}
	return specs, specIndexes
}
