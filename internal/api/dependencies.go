package api

import (
	"context"
	"fmt"
	"slices"

	"offing/registry"
	"offing/registry/policy"
)

// dependencyBatchSize is the number of versions in one call to DependenciesPath.
const dependencyBatchSize = 200

// ListAllowedVersions returns the versions of pkg that a fresh resolution may select, in ascending order.
func (c *Client) ListAllowedVersions(ctx context.Context, pkg policy.Package) ([]string, error) {
	return getJSON[[]string](ctx, c, VersionsPath+formatPackageQuery(registry.Spec{Package: pkg}))
}

// ListDependencies returns the dependencies of exact versions, parallel to specs.
func (c *Client) ListDependencies(ctx context.Context, specs []registry.Spec) (results []registry.VersionDependencies, err error) {
	for batch := range slices.Chunk(specs, dependencyBatchSize) {
		listed, err := postJSON[[]registry.VersionDependencies](ctx, c, DependenciesPath, VersionList{batch})
		if err != nil {
			return nil, err
		}
		if len(listed) != len(batch) {
			return nil, fmt.Errorf("%w: the dependencies do not match the requested versions", ErrNotOffing)
		}
		results = append(results, listed...)
	}
	return results, nil
}
