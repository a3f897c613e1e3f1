package pypi

import "offing/internal/ecosystem"

var sandboxProfile = ecosystem.SandboxProfile{
	ToolchainMarkers: []string{"pyvenv.cfg", "conda-meta"},
	ToolchainRoots: []ecosystem.ToolchainRoot{
		{Variable: "PYENV_ROOT", HomeDir: ".pyenv"},
		{Variable: "UV_PYTHON_INSTALL_DIR", DataDir: "uv/python"},
	},
	InheritedVariables: []string{"PYENV_VERSION", "VIRTUAL_ENV", "CONDA_PREFIX"},
	// HOME and the workspace are different mounts, so uv cannot hard-link from its cache and would print a warning.
	Variables: []string{"UV_LINK_MODE=copy"},
}
