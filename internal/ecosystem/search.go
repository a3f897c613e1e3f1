package ecosystem

import (
	"context"
	"slices"
	"time"

	"golang.org/x/sync/errgroup"

	"offing/internal/lib/flight"
	"offing/registry"
)

// Each search result requires an index, so its evaluation is limited in concurrency and duration.
const (
	searchConcurrency = 8
	searchTimeout     = 15 * time.Second
)

// FilterSearchResults calls rewriteResult for each of results, and drops those for which it returns nil or an error,
// or which it does not reach within searchTimeout. If transient errors leave no result, it returns one of them.
func FilterSearchResults[T any](r *registry.Request, results []T, rewriteResult func(*registry.Request, T) (*T, error)) ([]T, error) {
	ctx, cancel := context.WithTimeout(r.Context(), searchTimeout)
	defer cancel()
	requestWithTimeout := *r
	requestWithTimeout.Request = r.WithContext(ctx)

	var group errgroup.Group
	group.SetLimit(searchConcurrency)
	rewritten := make([]*T, len(results))
	for i, result := range results {
		group.Go(func() (err error) {
			defer flight.RecoverPanic(&err)
			if err = ctx.Err(); err == nil {
				rewritten[i], err = rewriteResult(&requestWithTimeout, result)
			}
			if !registry.IsTransient(err) {
				return nil
			}
			return err
		})
	}
	err := group.Wait()
	filtered := []T{}
	for _, result := range slices.DeleteFunc(rewritten, func(result *T) bool { return result == nil }) {
		filtered = append(filtered, *result)
	}
	if len(filtered) == 0 && err != nil {
		return nil, err
	}
	return filtered, nil
}
