package npm

import (
	"cmp"
	"context"
	"fmt"
	"regexp"
	"slices"
	"strings"

	"offing/internal/ecosystem"
)

// updateBunLock works around two properties of "bun update". It resolves an entry's dependencies before it replaces
// the entry, so those are first removed. It raises the ranges in package.json, so the original ones are then recorded
// again.
func updateBunLock(ctx context.Context, u *ecosystem.Update) error {
	runBun := func(args ...string) error {
		_, err := u.RunCommand(ctx, nil, "bun", append(args, "--lockfile-only", "--ignore-scripts", "--registry", u.RegistryURL, "--cache-dir", u.GetTempPath("cache"))...)
		return err
	}
	if _, err := emptyMovedManifests(u); err != nil {
		return err
	}
	if err := runBun("install"); err != nil { // This removes the entries that only moved ones needed.
		return err
	}
	names, err := emptyMovedManifests(u)
	if err != nil || len(names) == 0 {
		return err
	}
	if err := cmp.Or(runBun(append([]string{"update", "--recursive"}, names...)...), u.RestoreManifests()); err != nil {
		return err
	}
	if err := runBun("install"); err != nil {
		return err
	}
	if names, err = emptyMovedManifests(u); err == nil && len(names) > 0 {
		err = fmt.Errorf("bun kept the locked version of %s; update it with bun yourself", strings.Join(names, ", "))
	}
	return err
}

// emptyMovedManifests removes the dependencies of each moved entry that bun.lock has, and returns their distinct names.
func emptyMovedManifests(u *ecosystem.Update) (names []string, err error) {
	tuplePattern := regexp.MustCompile(`(?m)(\["([^"]+)", "[^"]*", )\{.*\}(, "[^"]*"\],?\r?)$`)
	err = ecosystem.EditFile(u.File.Path, func(content []byte) ([]byte, error) {
		return tuplePattern.ReplaceAllFunc(content, func(tuple []byte) []byte {
			match := tuplePattern.FindSubmatch(tuple)
			name, version := splitSpec(string(match[2]))
			if !u.IsMoved(name, version) {
				return tuple
			}
			names = append(names, name)
			return slices.Concat(match[1], []byte("{}"), match[3])
		}), nil
	})
	return slices.Compact(slices.Sorted(slices.Values(names))), err
}
