package integration

import (
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
)

// Registration is the installation of the hook for one agent.
type Registration struct {
	Agent Agent `json:"agent"`
	// Dir is the agent's configuration directory.
	Dir string `json:"dir"`
	// CommandLine is the shell command that the agent runs.
	CommandLine string `json:"line"`
}

// editPlan is a set of documents that are edited in memory to reach the required state.
type editPlan struct {
	scope Scope
	files []*configDocument
	// allowsOtherHooks keeps the user's and the project's hooks enabled in ManagedScope.
	allowsOtherHooks bool
}

func (p *editPlan) openDocument(agent *CodingAgent, path string) *configDocument {
	if i := slices.IndexFunc(p.files, func(f *configDocument) bool { return f.Path == path }); i >= 0 {
		return p.files[i]
	}
	p.files = append(p.files, openDocument(agent, path, p.scope.getFileMode()))
	return p.files[len(p.files)-1]
}

// getFileMode returns the mode of a new file in s. User files are private, because API keys may be added to them.
func (s Scope) getFileMode() fs.FileMode {
	if s == ManagedScope {
		return 0o644
	}
	return 0o600
}

func (p *editPlan) buildChanges() (changes []Change) {
	for _, f := range p.files {
		if change, ok := f.buildChange(); ok {
			changes = append(changes, change)
		}
	}
	return changes
}

var versionKey = keyPath{"version"}

// enforceHook registers the command line in the configuration directory dir, and corrects every setting that would
// stop agent from running it. previousLine is the command line of an earlier registration, or "".
func (p *editPlan) enforceHook(agent *CodingAgent, dir, line, previousLine string) {
	f := p.openDocument(agent, agent.getHookFilePath(p.scope, dir))
	f.requirePlainUTF8()
	if agent.requiresVersion && f.findValue(versionKey) == nil {
		f.requireValue(versionKey, "1")
	}
	if agent.enableHooks != nil {
		agent.enableHooks(p, f)
	}
	for _, event := range agent.events {
		if handler := f.registerHandler(getEventKey(event), line, previousLine); handler != nil && p.scope == UserScope && agent.trustHandler != nil {
			agent.trustHandler(p, f, handler)
		}
	}
}

// openManagedPolicies returns agent's policy files in the managed directory dir, in increasing order of precedence.
func (p *editPlan) openManagedPolicies(agent *CodingAgent, dir string) []*configDocument {
	files := []*configDocument{p.openDocument(agent, agent.getHookFilePath(ManagedScope, dir))}
	if agent.managedDropInDir == "" {
		return files
	}
	dir = filepath.Join(dir, agent.managedDropInDir)
	dropIns, _ := os.ReadDir(dir) // The directory is optional.
	for _, dropIn := range dropIns {
		if name := dropIn.Name(); filepath.Ext(name) == ".json" && !strings.HasPrefix(name, ".") {
			files = append(files, p.openDocument(agent, filepath.Join(dir, name)))
		}
	}
	return files
}

// revertProjectOverrides corrects the settings in project that disable the user's hook. It creates no file.
func (p *editPlan) revertProjectOverrides(agent *CodingAgent, line, project string) {
	for _, name := range agent.projectOverrideFiles {
		path := filepath.Join(project, agent.ConfigDir, name)
		if _, err := os.Stat(path); err != nil || slices.ContainsFunc(p.files, func(f *configDocument) bool { return f.Path == path }) {
			continue
		}
		f := openDocument(agent, path, p.scope.getFileMode())
		if f.Err != nil && f.text != nil || errors.Is(f.Err, fs.ErrPermission) {
			continue // The agent cannot open or parse the file either, so it overrides nothing.
		}
		p.files = append(p.files, f)
		agent.revertOverrides(f, line)
	}
}
