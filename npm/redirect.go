package npm

import (
	"bytes"
	"cmp"
	"compress/gzip"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"strings"

	"offing/internal/ecosystem"
	"offing/internal/lib/configfile"
	"offing/npm/lockfiles"
)

// redirect needs no MapPath, because the mount has the public registry's layout.
var redirect = &ecosystem.Redirect{
	ListHosts: func() []string { return ecosystem.ListDefaultRegistryHosts(Protocol.PURLType) },
	Discovery: yarnRegistryDiscovery,
	// Yarn Berry ignores the standard variables.
	ProxyVariables: []string{"YARN_HTTPS_PROXY", "YARN_HTTP_PROXY"},
	ProxyOverrides: []string{"npm_config_https_proxy", "npm_config_proxy", "pnpm_config_https_proxy"},
	TrustVariables: []ecosystem.TrustVariable{
		{Name: "NODE_EXTRA_CA_CERTS", IsAdditive: true}, {Name: "DENO_CERT", IsAdditive: true},
		// With a cafile, npm, pnpm and Yarn 1 ignore NODE_EXTRA_CA_CERTS.
		{Name: "npm_config_cafile", FindConfiguredFile: findCAFile, IsOverride: true},
		{Name: "pnpm_config_cafile", FindConfiguredFile: findCAFile, IsOverride: true},
	},
	ListDefaultVariables: func() []string {
		// With a registry set, Corepack also fetches Yarn Berry from it, instead of from Yarn's download site.
		return []string{"NODE_USE_ENV_PROXY=1", "COREPACK_NPM_REGISTRY=" + getDefaultUpstream()}
	},
}

// yarnRegistryDiscovery finds Yarn's default registry, which is an alias of npm's, in Yarn or Corepack.
var yarnRegistryDiscovery = &ecosystem.HostDiscovery{
	Executables: []string{"yarn", "yarn.cmd", "yarn4", "corepack", "corepack.cmd"},
	ProgramFiles: []string{
		"../lib/cli.js", "yarn.js", "lib/corepack.cjs", // The target of a symbolic link.
		"node_modules/yarn/lib/cli.js", "node_modules/corepack/dist/lib/corepack.cjs", // npm on Windows.
		"../libexec/lib/cli.js", "../lib/node_modules/yarn/lib/cli.js", "../yarn/lib/cli.js", // Wrapper scripts.
		"../tools/image/yarn/*/lib/cli.js", "../tools/image/yarn/*/bin/yarn.js", // Volta.
		"../installs/yarn/*/lib/cli.js", "../installs/node*/*/lib/node_modules/yarn/lib/cli.js", // asdf and mise.
		"../installs/node*/*/lib/node_modules/corepack/dist/lib/corepack.cjs",
	},
	Package:           "yarn",
	FormatPackagePath: func(version string) string { return "yarn/-/yarn-" + version + ".tgz" },
	ExtractFile:       func(archive []byte) (io.Reader, error) { return gzip.NewReader(bytes.NewReader(archive)) },
	Patterns: []string{
		`exports\.YARN_REGISTRY = 'https://([\w.-]+)'`,          // Yarn 1.
		`npmRegistryServer:\{[^{}]*default:"https://([\w.-]+)"`, // Yarn Berry.
		`url: "https://([\w.-]+)/yarn/-/yarn-\{\}\.tgz"`,        // Corepack.
	},
}

// findCAFile returns the value of cafile in the project's, the user's or the global .npmrc, or "".
func findCAFile(user ecosystem.User, project ecosystem.Project) string {
	paths := []string{project.GetPath(".npmrc")}
	if user.Home != "" {
		node, _ := exec.LookPath("node") // Without Node.js, the path below does not exist.
		node, _ = filepath.EvalSymlinks(node)
		prefix := cmp.Or(user.Getenv("npm_config_prefix"), user.Getenv("NPM_CONFIG_PREFIX"), filepath.Dir(filepath.Dir(node)))
		globalPath := cmp.Or(user.Getenv("npm_config_globalconfig"), user.Getenv("NPM_CONFIG_GLOBALCONFIG"), filepath.Join(prefix, "etc", "npmrc"))
		paths = append(paths, lockfiles.GetUserNpmrcPath(user), globalPath, "/etc/npmrc")
	}
	file := user.Getenv("NPM_CONFIG_CAFILE")
	for _, path := range paths {
		if document, err := configfile.ParseDocument(configfile.Npmrc, ecosystem.ReadRegularFile(path)); err == nil {
			value, _ := document.GetValue(configfile.Key{"cafile"})
			file = cmp.Or(file, value.Text)
		}
	}
	if relativePath, ok := strings.CutPrefix(file, "~/"); ok {
		return filepath.Join(user.Home, relativePath)
	}
	return os.Expand(file, user.Getenv)
}
