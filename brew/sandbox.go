package brew

import "offing/internal/ecosystem"

var sandboxProfile = ecosystem.SandboxProfile{ToolchainMarkers: []string{"Cellar"}}
