package integration

import (
	"io/fs"
	"path/filepath"
	"slices"

	"github.com/pelletier/go-toml/v2"
	"golang.org/x/text/encoding"
)

// BuildManagedFiles is Machine.BuildManagedFiles for the real root directory.
func BuildManagedFiles(hookCommand ...string) map[string][]byte {
	return Machine{}.BuildManagedFiles(hookCommand...)
}

// BuildManagedFiles returns, by absolute path, every file that the agents' managed directories contain in a
// sandbox: the administrator's files with the hook merged into them. Unlike InstallHook, it does not disable the user's
// and the project's hooks. It writes no file.
//
// hookCommand is the absolute path of the executable, "hook", and any flags except --agent. The result is nil if
// hookCommand is invalid or cannot be quoted for a shell.
func (m Machine) BuildManagedFiles(hookCommand ...string) map[string][]byte {
	files := map[string][]byte{}
	for _, agent := range CodingAgents {
		line, err := buildCommandLine(agent.Name, hookCommand)
		if err != nil {
			return nil
		}
		dir, p := m.getConfigDir(ManagedScope, agent), &editPlan{scope: ManagedScope, allowsOtherHooks: true}
		// The trailing separator makes WalkDir follow dir if it is a symlink.
		_ = filepath.WalkDir(dir+string(filepath.Separator), func(path string, _ fs.DirEntry, _ error) error {
			if data, _ := readFile(path); data != nil { // A file that this user cannot read is also unreadable for the user's agent.
				files[path] = data
			}
			return nil
		})
		f := p.openDocument(agent, agent.getHookFilePath(ManagedScope, dir))
		f.normalizeTOML()
		p.enforceHook(agent, dir, line, "")
		if f.Err != nil {
			// The agent cannot use the administrator's file either. Replace it, so that the hook is still registered.
			*f = configDocument{agent: agent, Path: f.Path, encoding: encoding.Nop}
			f.loadText(f.getEmptyText())
			p.enforceHook(agent, dir, line, "")
		}
		if agent.addSandboxPolicy != nil {
			agent.addSandboxPolicy(f)
		}
		for _, change := range p.buildChanges() {
			if change.Err == nil {
				files[change.Path] = change.after
			}
		}
	}
	return files
}

// AddManagedInstructions appends text to each agent's managed instruction file in files, the result of BuildManagedFiles.
func AddManagedInstructions(files map[string][]byte, text string) {
	for _, agent := range CodingAgents {
		if agent.managedInstructionFile != "" {
			path := filepath.Join(Machine{}.getConfigDir(ManagedScope, agent), agent.managedInstructionFile)
			files[path] = append(files[path], "\n"+text...)
		}
	}
}

// normalizeTOML re-encodes a TOML document without comments, inline tables or Offing's handlers, so that appendBlock
// succeeds on any valid policy.
func (f *configDocument) normalizeTOML() {
	if !f.isTOML() {
		return
	}
	f.removeBlock()
	var policy map[string]any
	if f.Err != nil || toml.Unmarshal(f.text, &policy) != nil {
		return
	}
	if hooks, ok := policy["hooks"].(map[string]any); ok {
		groups, _ := hooks["PreToolUse"].([]any)
		for _, group := range groups {
			removeOffingHandlers(group)
		}
		if len(groups) == 0 {
			delete(hooks, "PreToolUse")
		}
	}
	if text, err := toml.Marshal(policy); err == nil {
		f.loadText(text)
	}
}

func removeOffingHandlers(group any) {
	table, _ := group.(map[string]any)
	if handlers, ok := table["hooks"].([]any); ok {
		table["hooks"] = slices.DeleteFunc(handlers, func(handler any) bool {
			fields, _ := handler.(map[string]any)
			line, _ := fields["command"].(string)
			return isOffingHook(line)
		})
	}
}
