package audit

import (
	"cmp"
	"context"
	"errors"
	"math"
	"slices"
	"strings"
	"sync"

	"offing/internal/api"
	"offing/registry"
	"offing/registry/policy"
)

// MaxFetches is the maximum number of rows that ListFetches returns to a caller.
const MaxFetches = 50_000

// ErrTooManyFetches is returned if a selection matches more than MaxFetches rows.
var ErrTooManyFetches = registry.NewInvalidInputError("the query matches more than %d pairs of version and identity; query fewer packages at a time", MaxFetches)

type fetchKey struct {
	pkg, version string
	fetcherKey
}

// ListFetches returns the downloads of the selected versions, sorted by package, version and identity, and the
// gaps of the log. It reads only segment summaries.
// If there are more than MaxFetches rows, for example with a child token for each CI job, child
// tokens are grouped as "HOLDER/*".
func (v View) ListFetches(ctx context.Context, selection Selection) ([]api.Fetch, []api.Gap, error) {
	matcher := newPackageMatcher(selection)
	fetches, gaps, err := v.collectFetches(ctx, matcher, MaxFetches, func(identity string) string { return identity })
	if !errors.Is(err, ErrTooManyFetches) {
		return fetches, gaps, err
	}
	maxRows := MaxFetches
	if v.viewer == nil {
		maxRows = math.MaxInt // An exposure alert must be raised regardless of the number of rows.
	}
	return v.collectFetches(ctx, matcher, maxRows, func(identity string) string {
		if holder := registry.GetRootTokenName(identity); holder != identity {
			return holder + "/*"
		}
		return identity
	})
}

func (v View) collectFetches(ctx context.Context, matcher *packageMatcher, maxRows int, mapIdentity func(identity string) string) ([]api.Fetch, []api.Gap, error) {
	var (
		mu   sync.Mutex
		rows map[fetchKey]*api.Fetch
	)
	addFile := func(file *fetchedFile) {
		mu.Lock()
		defer mu.Unlock()
		if selected := matcher.getVersionPredicate(file.Package); selected == nil || !selected(file.Version) || !v.canViewPackage(parsePackage(file.Package)) {
			return
		}
		for _, by := range file.By {
			if len(rows) > maxRows || !v.canViewOthers() && !v.isOwnIdentity(by.Identity, by.Host) {
				continue
			}
			by.Identity = mapIdentity(by.Identity)
			key := fetchKey{file.Package, file.Version, by.fetcherKey}
			if rows[key] == nil {
				rows[key] = &api.Fetch{Package: file.Package, Version: file.Version, Identity: by.Identity, Ring: by.Ring, Source: by.Host}
			}
			addDownloads(rows[key], file, &by)
		}
	}
	gaps, err := v.runQuery(ctx, func(q *segmentQuery) error {
		rows = map[fetchKey]*api.Fetch{}
		return q.readSegments(ctx, allTime.overlapsRange, func(_ *segment, r segmentReader) error {
			if err := r.skipPart(); err != nil {
				return err
			}
			selected, err := r.readDirectory(matcher.matchesPackage)
			for len(selected) > 0 && !selected[len(selected)-1] {
				selected = selected[:len(selected)-1]
			}
			if err == nil {
				err = r.readBlocks(selected, addFile)
			}
			mu.Lock()
			defer mu.Unlock()
			if len(rows) > maxRows {
				return ErrTooManyFetches
			}
			return err
		})
	})
	if err != nil {
		return nil, nil, err
	}
	fetches := make([]api.Fetch, 0, len(rows))
	for _, row := range rows {
		slices.Sort(row.Digests)
		fetches = append(fetches, *row)
	}
	slices.SortFunc(fetches, func(a, b api.Fetch) int {
		return cmp.Or(cmp.Compare(a.Package, b.Package), cmp.Compare(a.Version, b.Version),
			cmp.Compare(a.Identity, b.Identity), cmp.Compare(a.Source, b.Source), cmp.Compare(a.Ring, b.Ring))
	})
	return fetches, selectGaps(gaps, allTime), nil
}

func addDownloads(f *api.Fetch, file *fetchedFile, by *fetcher) {
	first, last := by.getBounds()
	var waived []policy.Cause
	for cause := range strings.FieldsSeq(file.WaivedAdvisories) {
		kind, id, _ := strings.Cut(cause, ":")
		waived = append(waived, policy.Cause{Kind: policy.Kind(kind), Ref: id})
	}
	if f.Downloads == 0 {
		f.First, f.Last, f.WaivedAdvisories = first, last, waived
	}
	f.Downloads += by.Count
	f.WaivedAdvisories = slices.DeleteFunc(f.WaivedAdvisories, func(cause policy.Cause) bool { return !slices.Contains(waived, cause) })
	if first.Before(f.First) {
		f.First = first
	}
	if last.After(f.Last) {
		f.Last = last
	}
	if file.Digest != "" && !slices.Contains(f.Digests, file.Digest) {
		f.Digests = append(f.Digests, file.Digest)
	}
}
