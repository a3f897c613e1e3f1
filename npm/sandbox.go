package npm

import (
	"offing/internal/ecosystem"
)

const sandboxGlobalConfig = ".config/npm/npmrc"

var sandboxProfile = ecosystem.SandboxProfile{
	ToolchainMarkers: []string{"lib/node_modules"},
	ToolchainRoots:   []ecosystem.ToolchainRoot{{Variable: "VOLTA_HOME", HomeDir: ".volta"}},
	Variables: []string{
		// The default is below /tmp, which does not persist between sessions.
		"NODE_COMPILE_CACHE=$HOME/.cache/node-compile-cache",
		// Node's own prefix, where "npm install -g" writes by default, is read-only. The prefix is set in a file,
		// because nvm refuses to run with npm_config_prefix.
		"npm_config_globalconfig=$HOME/" + sandboxGlobalConfig,
		// HOME and the workspace are different mounts, so pnpm would create its store in the project.
		"pnpm_config_store_dir=$HOME/.local/share/pnpm/store",
	},
	HomeFiles:         map[string]string{sandboxGlobalConfig: "prefix=${HOME}/.local\n"},
	HomeBinDirs:       []string{".yarn/bin"}, // For "yarn global add".
	QueryPathPrefixes: []string{"-/npm/v1/security/"},
	IsRootPath:        isTarballPath,
}
