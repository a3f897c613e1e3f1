// Package integration connects Offing's hook to the supported coding agents. It registers the hook in an agent's
// configuration, detects settings that would disable it, and decodes and encodes the agent's hook protocol.
//
// Each agent is one CodingAgent value in its own file. editPlan.enforceHook defines the required configuration once:
// InstallHook and the watchdog write the differences from it, and InspectHooks reports them.
package integration

import (
	"cmp"
	"path"
	"path/filepath"
	"runtime"
	"slices"
	"strings"
)

// CodingAgents lists every supported agent. The first is the default of `offing hook`.
var CodingAgents = []*CodingAgent{claudeCode, codex, cursor}

// Agent is the name of a CodingAgent, as spelled in the --agent flag and in the install record.
type Agent string

// The supported agents.
const (
	Claude Agent = "claude"
	Codex  Agent = "codex"
	Cursor Agent = "cursor"
)

// CodingAgent describes one agent to the hook, the watchdog, doctor and the sandbox. Function fields may be nil
// unless their comment says otherwise.
type CodingAgent struct {
	// Name is also the base name of the agent's executable. Title is the product name.
	Name  Agent
	Title string

	// ConfigDir is the configuration directory, relative to the home directory or to a project. ConfigDirVariable,
	// if not empty, is the environment variable that overrides the one in the home directory.
	ConfigDir, ConfigDirVariable string
	// UserHookFile is the file in ConfigDir that lists the user's hooks.
	UserHookFile string
	// DisablingVariables are the environment variables that make the agent skip the user's hooks.
	DisablingVariables []string
	// HasDisablingArgs reports whether the arguments of the agent's executable override its hook configuration.
	HasDisablingArgs func(args []string) bool

	// ModelRoute names the egress route that the agent needs in the sandbox, if there is one. LoginHint tells the user
	// how to provide that route's key.
	ModelRoute, LoginHint string
	// Package is the name by which a package runner such as npx starts the agent.
	Package string
	// StartMarker is a glob pattern, relative to the home directory, for a file that the agent modifies whenever it starts.
	StartMarker string
	// CredentialFiles are relative to the home directory. The sandbox hides them.
	CredentialFiles []string
	// StateFile, if not empty, is the file in the sandbox's home directory that PrepareState edits.
	StateFile string
	// ProjectPlaceholders are project files outside ConfigDir that can make the agent run commands, each with
	// content that has no effect. The sandbox mounts them read-only.
	ProjectPlaceholders map[string]string
	// ProjectInstructions are the files and directories outside ConfigDir from which the agent reads instructions, in
	// any directory of a project.
	ProjectInstructions []string
	// SandboxEnv holds NAME=value pairs to set in the sandbox.
	SandboxEnv []string

	// sharedPatterns match the instructions, skills and hook scripts in the user's ConfigDir; see matchNames.
	sharedPatterns []string
	// inheritedFiles are the instruction files that the agent also reads in the ancestors of its working directory.
	inheritedFiles []string
	// privateKeys are the settings, at any depth, that hold or obtain credentials. The sandbox omits them.
	privateKeys []string
	// exportSettings adapts the content of UserHookFile to the sandbox, and adds any other settings files to e.
	exportSettings func(e *configExport, settings table)
	// addSandboxPolicy edits the sandbox's managed hook file.
	addSandboxPolicy func(hookFile *configDocument)
	// prepareState edits StateFile with requireValue, given the user's configuration directory. It is required if there
	// is such a file.
	prepareState func(f *configDocument, sandbox Sandbox, dir string)
	// readLogin returns the variables of ModelRoute that override getenv, given the user's configuration directory.
	readLogin func(dir string, getenv func(string) string) (map[string]string, error)

	// minUserHookVersion, if not empty, is the first version that runs the handler that is installed in UserScope.
	minUserHookVersion string

	managedDirs managedDirs
	// managedHookFile lists the managed hooks. The JSON files in managedDropInDir, if that is set, override it. Both
	// are relative to the managed directory.
	managedHookFile, managedDropInDir string
	// managedInstructionFile, if not empty, is the file in the managed directory that every session loads as instructions.
	managedInstructionFile string
	// projectOverrideFiles are the files in a project's ConfigDir that can disable a user's hook.
	projectOverrideFiles []string
	// userHookBlockers are the managed settings that disable a user's hooks.
	userHookBlockers []setting

	// events are the hook events for which the hook is registered.
	events []string
	// handlerFormat is the JSON of a handler, with verbs for the quoted command line and the timeout in seconds. It
	// must make the agent deny the call if the hook crashes, times out or is missing.
	handlerFormat string
	// groupsHandlers is true if handlers are nested in groups that share a tool matcher.
	groupsHandlers bool
	// requiresVersion is true if the hook file must have a top-level version key.
	requiresVersion bool
	// readsAnyEncoding is true if the agent accepts UTF-16 and byte order marks. rejectsDuplicateKeys is true if it
	// refuses JSON with a duplicate key or invalid UTF-8.
	readsAnyEncoding, rejectsDuplicateKeys bool

	// matchConfigFile reports whether a file affects the agent's hooks. Its arguments are the last three elements of
	// the path, in lower case. It is required.
	matchConfigFile func(grandparent, parent, name string) bool
	// enableHooks edits the settings that would stop the agent from running the handlers of hookFile.
	enableHooks func(p *editPlan, hookFile *configDocument)
	// trustHandler and untrustHandler record and remove the user's approval of a handler in UserScope.
	trustHandler, untrustHandler func(p *editPlan, hookFile *configDocument, handler keyPath)
	// revertOverrides edits one of projectOverrideFiles so that it does not disable the user's hook, whose command is
	// line. It is required if there are such files.
	revertOverrides func(f *configDocument, line string)
	// listProjectRecords returns the files in which the agent records its projects, given its configuration directory.
	listProjectRecords func(dir string) []string

	// canAsk reports whether an Ask response to call would reach the user. Nil means never.
	canAsk func(call *Call, getenv func(string) string) bool
	// buildResponse returns the JSON value to write to standard output, or nil for no output.
	buildResponse func(level Level, message, hint string) any
}

// managedDirs holds an agent's machine-wide configuration directory on each operating system.
type managedDirs struct{ linux, darwin, windows string }

func (d managedDirs) getCurrent() string {
	return cmp.Or(map[string]string{"darwin": d.darwin, "windows": d.windows}[runtime.GOOS], d.linux)
}

// setting is a key with a value in JSON.
type setting struct {
	key   keyPath
	value string
}

// GetDescriptor returns the agent called a, or nil if there is none.
func (a Agent) GetDescriptor() *CodingAgent {
	for _, agent := range CodingAgents {
		if agent.Name == a {
			return agent
		}
	}
	return nil
}

// ListAgentNames returns the Name of every agent.
func ListAgentNames() (names []string) {
	for _, agent := range CodingAgents {
		names = append(names, string(agent.Name))
	}
	return names
}

// getHookFilePath returns the file that lists the hooks of scope, given that scope's configuration directory.
func (a *CodingAgent) getHookFilePath(scope Scope, dir string) string {
	if scope == ManagedScope {
		return filepath.Join(dir, a.managedHookFile)
	}
	return filepath.Join(dir, a.UserHookFile)
}

// ListConfigNames returns the base names of the agent's configuration files and of the directories that contain
// them. Directory names are in lower case, without a leading dot.
func (a *CodingAgent) ListConfigNames() (files, dirs []string) {
	for _, dir := range []string{a.ConfigDir, a.managedDirs.linux, a.managedDirs.darwin, a.managedDropInDir} {
		if dir != "" {
			dirs = append(dirs, strings.ToLower(strings.TrimPrefix(path.Base(dir), ".")))
		}
	}
	return append([]string{a.UserHookFile, a.managedHookFile}, a.projectOverrideFiles...), dirs
}

// IsManagedHookFile reports whether the file name in dir, which has forward slashes, is an agent's managed hook
// file. The macOS and Windows directories are recognised by their last element.
func IsManagedHookFile(dir, name string) bool {
	return slices.ContainsFunc(CodingAgents, func(a *CodingAgent) bool {
		return name == a.managedHookFile && (dir == a.managedDirs.linux || path.Base(dir) == path.Base(a.managedDirs.darwin))
	})
}
