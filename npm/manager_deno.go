package npm

import (
	"cmp"
	"context"
	"os"
	"path/filepath"

	"offing/internal/ecosystem"
	"offing/internal/lib/configfile"
)

// newDeno describes Deno as a client of the npm registry. It reads the .npmrc that npm's Configurer writes.
func newDeno() *ecosystem.PackageManager {
	return &ecosystem.PackageManager{
		Name:       "deno",
		Configurer: &ecosystem.Configurer{BuildProjectEdits: buildNpmrcProjectEdits},
		Inspector:  newInspector("deno", inspectDeno, ".npmrc", "NPM_CONFIG_"),
	}
}

// inspectDeno reads the nearest .npmrc that sets a registry, or else the user's, because no command prints the configuration.
func inspectDeno(_ context.Context, deno ecosystem.CommandRunner) (ecosystem.Inspection, error) {
	readRegistry := func(dir string) string {
		value, _ := deno.User.ReadConfig(filepath.Join(dir, ".npmrc"), configfile.Npmrc).GetValue(configfile.Key{"registry"})
		return value.Text
	}
	registryURL := deno.User.Getenv("NPM_CONFIG_REGISTRY")
	for dir := deno.Dir; registryURL == "" && dir != filepath.Dir(dir); dir = filepath.Dir(dir) {
		registryURL = readRegistry(dir)
	}
	return ecosystem.Inspection{
		DefaultRegistry: cmp.Or(registryURL, readRegistry(deno.User.Home)),
		ListCachedPackages: func(context.Context) ([]ecosystem.CachedPackage, error) {
			cacheDir, _ := os.UserCacheDir() // Without it, Deno has no cache either.
			dir, err := filepath.Abs(cmp.Or(deno.User.Getenv("DENO_DIR"), filepath.Join(cacheDir, "deno")))
			return listDenoCache(filepath.Join(dir, "npm")), err
		},
	}, nil
}

// listDenoCache lists the directories REGISTRY/NAME/VERSION, where REGISTRY has one level for each segment of the
// registry's URL.
func listDenoCache(dir string) (packages []ecosystem.CachedPackage) {
	for _, child := range ecosystem.GlobCacheFiles(dir, "*") {
		if childDir := filepath.Join(dir, child); ecosystem.PathExists(filepath.Join(childDir, "package.json")) {
			packages = appendUnpackedPackage(packages, childDir, childDir)
		} else if info, err := os.Lstat(childDir); err == nil && info.IsDir() {
			packages = append(packages, listDenoCache(childDir)...)
		}
	}
	return packages
}
