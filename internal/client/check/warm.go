package check

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"sync"

	"golang.org/x/sync/errgroup"

	"offing/internal/api"
	"offing/internal/ecosystem"
	"offing/internal/ecosystem/lockfile"
	"offing/registry"
	"offing/registry/policy"
)

// warmConcurrency is the number of concurrent requests to the mirror.
const warmConcurrency = 16

// WarmOptions configure WarmCache.
type WarmOptions struct {
	Ecosystems *ecosystem.Set
	// Paths are lockfiles or directories to search. Empty means the working directory.
	Paths []string
	// MaxFileSize limits the size of each lockfile in bytes; zero means lockfile.DefaultMaxSize.
	MaxFileSize int64
	// PublicHosts is as in Options.
	PublicHosts []string
	// Wheels filters platform-specific files; see api.WarmInput.
	Wheels []string
	// Progress, if not nil, is called after each version. Calls do not overlap.
	Progress func(doneCount, total int)
}

// WarmResult is the result of WarmCache.
type WarmResult struct {
	// Versions counts the distinct pinned versions, and Stored those that are now in the store.
	Versions int `json:"versions"`
	Stored   int `json:"stored"`
	// Fetched and Present count files.
	Fetched int `json:"fetched"`
	Present int `json:"present"`
	// NotAllowed versions were not fetched. Failed versions could not be evaluated or stored.
	NotAllowed []SkippedItem `json:"not_allowed"`
	Failed     []SkippedItem `json:"failed"`
	// Skipped has the entries that no mirror serves, and the denied files of stored versions.
	Skipped []SkippedItem `json:"skipped"`
}

// SkippedItem is a package, version or file that was not stored, and the reason.
type SkippedItem struct {
	Package string      `json:"package"`
	Version string      `json:"version,omitempty"`
	File    string      `json:"file,omitempty"`
	Verdict policy.Kind `json:"verdict,omitempty"`
	Reason  string      `json:"reason"`
}

// WarmCache makes the mirror store every allowed version that the lockfiles in opts.Paths pin. It
// parses all files before the first request.
func WarmCache(ctx context.Context, client *api.Client, opts WarmOptions) (*WarmResult, error) {
	result := &WarmResult{}
	inputs, err := result.selectVersions(ctx, client, opts)
	if err != nil {
		return nil, err
	}
	results := make([]registry.WarmResult, len(inputs))
	var progressMu sync.Mutex
	doneCount := 0
	group, ctx := errgroup.WithContext(ctx)
	group.SetLimit(warmConcurrency)
	for i, input := range inputs {
		group.Go(func() (err error) {
			if results[i], err = client.WarmVersion(ctx, input); err == nil && opts.Progress != nil {
				progressMu.Lock()
				defer progressMu.Unlock()
				doneCount++
				opts.Progress(doneCount, len(inputs))
			}
			return err
		})
	}
	if err := group.Wait(); err != nil {
		return nil, err
	}
	for i := range results {
		result.addVersion(&results[i], inputs[i].GraphOnly)
	}
	return result, nil
}

// selectVersions returns the distinct pinned versions whose names upstream may receive, and adds the other entries to r.Skipped.
func (r *WarmResult) selectVersions(ctx context.Context, client *api.Client, opts WarmOptions) (inputs []api.WarmInput, err error) {
	files, errs := readLockfiles(Options{Ecosystems: opts.Ecosystems, Paths: opts.Paths, MaxFileSize: opts.MaxFileSize})
	if len(errs) > 0 {
		return nil, errors.Join(errs...)
	}
	if _, err := classifyEntries(ctx, client, opts.Ecosystems, opts.PublicHosts, files); err != nil {
		return nil, err
	}
	thirdPartySpecs, specIndexes := collectSpecs(files, func(e *lockfile.Entry) bool { return e.SkipReason == "" && e.ThirdPartySource != "" })
	results, err := client.CheckPrivateVersions(ctx, thirdPartySpecs)
	if err != nil {
		return nil, err
	}
	type entryKey struct {
		spec       registry.Spec
		skipReason string
	}
	seen := map[entryKey]bool{}
	for _, file := range files {
		for _, e := range file.Entries {
			if e.SkipReason == "" && e.ThirdPartySource != "" {
				if result := results[specIndexes[e.Spec]]; result.Undisclosed {
					e.SkipReason = describeUndisclosed(&e)
				} else if !isDisclosed(result) {
					return nil, fmt.Errorf("the mirror returned no verdict for %s: %s", e.Spec, result.Reason)
				}
			}
			key := entryKey{e.Spec, e.SkipReason}
			if e.IsWorkspaceMember || e.IsBundled || seen[key] {
				continue
			}
			if seen[key] = true; e.SkipReason == "" {
				inputs = append(inputs, api.WarmInput{Spec: e.Spec, Wheels: opts.Wheels})
			} else {
				r.Skipped = append(r.Skipped, SkippedItem{Package: e.Spec.Package.String(), Version: e.Spec.Version, Reason: e.SkipReason})
			}
		}
	}
	for _, file := range files {
		for _, e := range file.GraphEntries {
			if key := (entryKey{spec: e.Spec}); e.SkipReason == "" && !seen[key] {
				seen[key], inputs = true, append(inputs, api.WarmInput{Spec: e.Spec, GraphOnly: true})
			}
		}
	}
	return inputs, nil
}

// addVersion adds the result of one version. One that is needed only for the graph counts only if its files are not stored.
func (r *WarmResult) addVersion(w *registry.WarmResult, isGraphOnly bool) {
	r.Fetched += w.FetchedCount
	r.Present += w.PresentCount
	if isGraphOnly && w.Failure == "" && w.FetchedCount+w.PresentCount > 0 {
		return
	}
	r.Versions++
	item := SkippedItem{Package: w.Package.String(), Version: w.Version, Verdict: w.Verdict, Reason: w.Reason}
	switch {
	case w.Failure != "" || w.Verdict == "" && !w.Absent:
		item.Verdict, item.Reason = "", cmp.Or(w.Failure, w.Reason)
		r.Failed = append(r.Failed, item)
	case w.Verdict != policy.Allowed:
		r.NotAllowed = append(r.NotAllowed, item)
	default:
		r.Stored++
		for _, file := range w.DeniedFiles {
			item.File, item.Verdict, item.Reason = file.Name, file.Verdict, file.Reason
			r.Skipped = append(r.Skipped, item)
		}
	}
}

// Err returns an error if r.Failed is not empty.
func (r *WarmResult) Err() error {
	if len(r.Failed) == 0 {
		return nil
	}
	return errors.New("some versions could not be stored; correct the cause and run this command again, which fetches only those versions")
}
