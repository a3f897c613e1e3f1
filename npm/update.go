package npm

import (
	"bytes"
	"context"
	"fmt"
	"path/filepath"
	"slices"

	"offing/internal/ecosystem"
	"offing/internal/ecosystem/lockfile"
)

// findUpdater implements ecosystem.Ecosystem.FindUpdater.
func findUpdater(file *lockfile.File) *ecosystem.Updater {
	newUpdater := func(name, overrideField string, update func(context.Context, *ecosystem.Update) error) *ecosystem.Updater {
		return &ecosystem.Updater{
			Name: name, ReadRequirements: readRequirements, UpdateLockfile: update,
			FormatOverride: func(name, version string) (string, string) {
				if overrideField == "" {
					return pnpmWorkspaceFile, fmt.Sprintf("overrides: { %q: %q }", name, version)
				}
				return manifestFile, fmt.Sprintf("%q: { %q: %q }", overrideField, name, version)
			},
		}
	}
	switch filepath.Base(file.Path) {
	case "package-lock.json", "npm-shrinkwrap.json":
		return newUpdater("npm", "overrides", updatePackageLock)
	case "pnpm-lock.yaml":
		return newUpdater("pnpm", "", updatePnpmLock)
	case "bun.lock":
		return newUpdater("bun", "overrides", updateBunLock)
	case "yarn.lock":
		if bytes.Contains(ecosystem.ReadRegularFile(file.Path), []byte("__metadata:")) {
			return newUpdater("yarn", "resolutions", updateYarnBerryLock)
		}
		return newUpdater("yarn", "resolutions", updateYarnClassicLock)
	}
	return nil
}

// hasRecordedURL reports whether file has the URL of a package from the default registry.
func hasRecordedURL(file *lockfile.File) bool {
	return slices.ContainsFunc(file.Entries, func(e lockfile.Entry) bool { return e.URL != "" && e.ThirdPartySource == "" })
}

// updatePnpmLock names the packages to update. pnpm keeps the locked versions of all others.
func updatePnpmLock(ctx context.Context, u *ecosystem.Update) error {
	env := []string{
		"pnpm_config_registry=" + u.RegistryURL, "npm_config_registry=" + u.RegistryURL,
		"pnpm_config_cache_dir=" + u.GetTempPath("cache"), "npm_config_cache_dir=" + u.GetTempPath("cache"),
	}
	args := []string{"update", "--recursive", "--depth=1000", "--no-save", "--lockfile-only", "--ignore-scripts"}
	_, err := u.RunCommand(ctx, env, "pnpm", append(args, u.ListMovedNames()...)...)
	return err
}
