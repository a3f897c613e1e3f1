package crates

import "offing/internal/ecosystem"

var sandboxProfile = ecosystem.SandboxProfile{
	ToolchainMarkers:   []string{"lib/rustlib"},
	ToolchainRoots:     []ecosystem.ToolchainRoot{{Variable: "RUSTUP_HOME", HomeDir: ".rustup"}},
	InheritedVariables: []string{"RUSTUP_TOOLCHAIN"},
	HomeBinDirs:        []string{".cargo/bin"},
}
