package evaluate

import (
	"slices"

	"offing/registry"
	"offing/registry/policy"
)

// ComputePinnedVisibility returns the registry.Visibility of each file, as one byte, in an index that lists only
// versions. A version whose files are all denied is listed too, so that a resolver can keep it in a lockfile, unless it
// is blocked, malware or removed. That does not allow its download.
func (r *Result) ComputePinnedVisibility(versions []string) string {
	visibility, evaluator := make([]byte, len(r.Files)), r.NewEvaluator()
	for _, version := range versions {
		files := r.FindVersionFiles(version)
		isServed := func(file int) bool { return r.GetVisibility(file) != registry.Denied }
		hasServedFile := slices.ContainsFunc(files, isServed)
		for _, file := range files {
			if isServed(file) || !hasServedFile && evaluator.DecideFile(file).Kind.Compare(policy.Removed) > 0 {
				visibility[file] = byte(registry.Visible)
			}
		}
	}
	return string(visibility)
}
