package api

import (
	"context"
	"fmt"
	"net/url"
	"slices"
	"strings"

	"offing/registry"
	"offing/registry/policy"
)

const (
	// MaxBatchSize limits each array in a request body, such as the versions of one call to CheckPath.
	MaxBatchSize = 50_000
	// locateBatchSize is the number of versions in one call to LocatePath, whose response lists every file of each.
	locateBatchSize = 200
	// maxWarmAttempts allows about one hour for the download of one version's files.
	maxWarmAttempts = 40
)

// VersionList is the request body of LocatePath.
type VersionList struct {
	Versions []registry.Spec `json:"versions"`
}

// CheckInput is the request body of CheckPath.
type CheckInput struct {
	VersionList
	// MayBePrivate stops the mirror from sending a name to a public upstream that has not received it before.
	MayBePrivate bool `json:"may_be_private,omitzero"`
}

// CheckResponse is the response body of CheckPath.
type CheckResponse struct {
	Results []registry.CheckResult `json:"results"`
}

// Locations has the URLs that a lockfile can contain.
type Locations struct {
	// Mirror is the mirror's public root URL, with a trailing slash.
	Mirror string `json:"mirror"`
	// Upstreams maps an ecosystem ID to the root URL of its public upstream.
	Upstreams map[string]string `json:"upstreams"`
	// Versions is parallel to the requested versions.
	Versions []registry.VersionLocation `json:"versions"`
}

// WarmInput selects the files of one version that the mirror should store.
type WarmInput struct {
	registry.Spec
	// Wheels, if not empty, excludes each platform-specific wheel whose file name contains none of these substrings.
	Wheels []string `json:"wheels,omitempty"`
	// GraphOnly selects only the files that clients read to build the dependency graph.
	GraphOnly bool `json:"graph_only,omitzero"`
}

// IncludesFile reports whether the file name passes the Wheels filter.
func (w *WarmInput) IncludesFile(file string) bool {
	return len(w.Wheels) == 0 || !strings.HasSuffix(file, ".whl") || strings.HasSuffix(file, "-any.whl") ||
		slices.ContainsFunc(w.Wheels, func(text string) bool { return strings.Contains(file, text) })
}

func formatPackageQuery(spec registry.Spec) string {
	return "?" + url.Values{"package": {spec.String()}}.Encode()
}

// ExplainPackage returns the verdict on spec. If spec has no version, the package's newest version is used.
func (c *Client) ExplainPackage(ctx context.Context, spec registry.Spec) (*registry.Explanation, error) {
	explanation, err := getJSON[registry.Explanation](ctx, c, ExplainPath+formatPackageQuery(spec))
	if err != nil {
		return nil, err
	}
	if explanation.Verdict == "" {
		return nil, fmt.Errorf("%w: the response has no verdict", ErrNotOffing)
	}
	return &explanation, nil
}

// FindNewestVersion returns the highest allowed version in target.Range.
func (c *Client) FindNewestVersion(ctx context.Context, target policy.Target) (*registry.NewestVersion, error) {
	newest, err := getJSON[registry.NewestVersion](ctx, c, NewestPath+formatPackageQuery(registry.Spec{Package: target.Package, Version: target.Range}))
	if err != nil {
		return nil, err
	}
	return &newest, nil
}

// CheckVersions evaluates exact versions, and returns results parallel to specs. It resubmits the versions that a
// mirror with a cold cache reports as pending, as long as each call makes progress.
func (c *Client) CheckVersions(ctx context.Context, specs []registry.Spec) ([]registry.CheckResult, error) {
	return c.checkVersions(ctx, specs, false)
}

// CheckPrivateVersions is CheckVersions for names that may be private. See registry.CheckResult.Undisclosed.
func (c *Client) CheckPrivateVersions(ctx context.Context, specs []registry.Spec) ([]registry.CheckResult, error) {
	return c.checkVersions(ctx, specs, true)
}

func (c *Client) checkVersions(ctx context.Context, specs []registry.Spec, mayBePrivate bool) ([]registry.CheckResult, error) {
	results := make([]registry.CheckResult, len(specs))
	queue := make([]int, len(specs))
	for n := range queue {
		queue[n] = n
	}
	for len(queue) > 0 {
		batch := queue[:min(len(queue), MaxBatchSize)]
		input := CheckInput{MayBePrivate: mayBePrivate}
		for _, n := range batch {
			input.Versions = append(input.Versions, specs[n])
		}
		response, err := postJSON[CheckResponse](ctx, c, CheckPath, input)
		if err != nil {
			return nil, err
		}
		if !slices.EqualFunc(response.Results, input.Versions, func(c registry.CheckResult, s registry.Spec) bool { return c.Spec == s }) {
			return nil, fmt.Errorf("%w: the verdicts do not match the requested versions", ErrNotOffing)
		}
		var pending []int
		for i, n := range batch {
			if results[n] = response.Results[i]; results[n].Pending {
				pending = append(pending, n)
			}
		}
		if queue = queue[len(batch):]; len(pending) < len(batch) {
			queue = append(pending, queue...)
		}
	}
	return results, nil
}

// LocateVersions returns the mirror's root URL and the upstream URLs of the files of specs.
func (c *Client) LocateVersions(ctx context.Context, specs []registry.Spec) (Locations, error) {
	var versions []registry.VersionLocation
	for {
		batch := specs[len(versions):min(len(versions)+locateBatchSize, len(specs))]
		locations, err := postJSON[Locations](ctx, c, LocatePath, VersionList{batch})
		if err == nil && (locations.Mirror == "" || len(locations.Versions) != len(batch)) {
			err = fmt.Errorf("%w: URLs are missing from the response", ErrNotOffing)
		}
		if versions = append(versions, locations.Versions...); err != nil || len(versions) == len(specs) {
			locations.Versions = versions
			return locations, err
		}
	}
}

// WarmVersion makes the mirror store the files of a version that is allowed for the caller. It repeats the call while
// the mirror reports pending downloads.
func (c *Client) WarmVersion(ctx context.Context, in WarmInput) (result registry.WarmResult, err error) {
	fetchedCount := 0
	for range maxWarmAttempts {
		if result, err = postJSON[registry.WarmResult](ctx, c, WarmPath, in); err != nil {
			return result, err
		}
		if result.Spec != in.Spec {
			return result, fmt.Errorf("%w: the response does not match the requested version", ErrNotOffing)
		}
		// The mirror counts the files that earlier attempts fetched as present.
		result.FetchedCount, result.PresentCount = result.FetchedCount+fetchedCount, max(result.PresentCount-fetchedCount, 0)
		if fetchedCount = result.FetchedCount; !result.Pending {
			break
		}
	}
	return result, nil
}
