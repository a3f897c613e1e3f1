package session

import (
	"crypto/rand"
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"offing/internal/agent/egress"
	"offing/internal/agent/integration"
	"offing/internal/agent/sandbox"
)

// sharedCredentialPatterns match the files that are hidden in a shared directory, such as a skill.
const sharedCredentialPatterns = ".env .env.* *.env .netrc .npmrc .git credentials.json .credentials.json token.json secrets.json *.pem *.key"

// maxCredentialDepth limits the search for sharedCredentialPatterns, which runs at every start.
const maxCredentialDepth = 4

// addUserConfig makes the user's hooks, permissions, instructions and skills apply to the agents in the sandbox. It
// adds their settings to files. routeURLs has the sandbox URL of each route, by name.
func (m *mountPlan) addUserConfig(opts *Options, files map[string][]byte, routeURLs map[string]string) error {
	machine := getMachine()
	for _, agent := range integration.CodingAgents {
		target := integration.Sandbox{Home: m.sandboxHome, Workspace: m.workspace, ModelURL: routeURLs[agent.ModelRoute], DummyKey: egress.DummyKey, Instructions: m.agentContext}
		userConfig := machine.ExportUserConfig(agent, target)
		for _, warning := range userConfig.Warnings {
			if target.ModelURL != "" || slices.ContainsFunc(listPrograms(opts.Command), agent.IsProgram) {
				printNotice(opts.Messages, "%s", warning)
			}
		}
		for name, content := range userConfig.Files {
			files[filepath.Join(m.sandboxHome, name)] = content
		}
		for _, path := range userConfig.ReferencedPaths {
			m.exposeUserPath(path)
		}
		for _, name := range slices.Sorted(maps.Keys(userConfig.SharedPaths)) {
			if path := userConfig.SharedPaths[name]; m.exposeUserPath(path) && !m.isBelowHomeLink(name) {
				m.homeLinks[name] = path
				// Without a mount on the link, the command could replace it.
				m.overlays = append(m.overlays, sandbox.Entry{Path: filepath.Join(m.sandboxHome, name)})
			}
		}
		if err := m.prepareAgentState(machine, agent, target); err != nil {
			return err
		}
	}
	return m.createHomeLinks()
}

// exposeUserPath exposes path read-only, without the credential files in it. It returns false if path is private.
func (m *mountPlan) exposeUserPath(path string) bool {
	target, isExposed := m.exposePath(path)
	if !isExposed {
		m.protectPath(path, nil)
		return isWithinAny(resolveSymlinks(path), m.writable)
	}
	m.exposeExecutable(path)
	m.scanUserDirectory(target, 1)
	return true
}

// scanUserDirectory hides the credential files in dir, which is depth levels below a shared path. At the first level
// it also exposes linked skills, instructions and scripts. Other links are not followed, because a third-party skill
// could link to any file.
func (m *mountPlan) scanUserDirectory(dir string, depth int) {
	entries, _ := os.ReadDir(dir) // dir may be a file.
	for _, entry := range entries {
		path := filepath.Join(dir, entry.Name())
		switch {
		case entry.Type() == fs.ModeSymlink:
			if depth > 1 || !isLinkedExtension(path) {
				continue
			}
			if target, ok := m.exposePath(path); ok {
				m.scanUserDirectory(target, depth+1)
			}
		case slices.ContainsFunc(strings.Fields(sharedCredentialPatterns), func(pattern string) bool {
			matches, _ := filepath.Match(pattern, entry.Name()) // The patterns are valid.
			return matches
		}):
			m.private = append(m.private, sensitivePath{path: path})
		case entry.IsDir() && depth < maxCredentialDepth && entry.Name() != "node_modules":
			m.scanUserDirectory(path, depth+1)
		}
	}
}

// isLinkedExtension reports whether link leads to a Markdown file, an executable, or a directory with Markdown files.
func isLinkedExtension(link string) bool {
	info, err := os.Stat(link)
	if err == nil && info.IsDir() {
		entries, _ := os.ReadDir(link) // An unreadable directory is not exposed.
		return slices.ContainsFunc(entries, func(entry fs.DirEntry) bool { return filepath.Ext(entry.Name()) == ".md" })
	}
	return err == nil && (filepath.Ext(resolveSymlinks(link)) == ".md" || info.Mode()&0o111 != 0)
}

// isBelowHomeLink reports whether name, or one of its ancestors, is already in m.homeLinks.
func (m *mountPlan) isBelowHomeLink(name string) bool {
	return isWithinAny(name, slices.Collect(maps.Keys(m.homeLinks)))
}

// createHomeLinks creates m.homeLinks in the sandbox's home directory. A file that an earlier session created at the
// same path is renamed.
func (m *mountPlan) createHomeLinks() error {
	home, err := os.OpenRoot(m.homeDir)
	if err != nil {
		return err
	}
	defer home.Close()
	for name, target := range m.homeLinks {
		// The errors of Remove and Rename are ignored, because Symlink fails if name still exists.
		if current, err := home.Readlink(name); current == target {
			continue
		} else if err == nil {
			_ = home.Remove(name)
		}
		_ = home.Rename(name, name+".replaced-"+rand.Text()[:6])
		err := errors.Join(home.MkdirAll(filepath.Dir(name), 0o700), home.Symlink(target, name))
		if current, _ := home.Readlink(name); current != target { // A concurrent session may have created it.
			return fmt.Errorf("link %s into the sandbox's home directory: %w; delete %s to reset it", target, err, home.Name())
		}
	}
	return nil
}

// prepareAgentState answers the prompts with which agent would otherwise start.
func (m *mountPlan) prepareAgentState(machine integration.Machine, agent *integration.CodingAgent, target integration.Sandbox) error {
	if agent.StateFile == "" {
		return nil
	}
	// An earlier session may have replaced the file with a link to a file of the host.
	home, err := os.OpenRoot(m.homeDir)
	if err != nil {
		return err
	}
	defer home.Close()
	var current []byte
	if info, err := home.Lstat(agent.StateFile); err == nil && info.Mode().IsRegular() && info.Size() <= maxStateSize {
		current, _ = home.ReadFile(agent.StateFile) // An unreadable file is replaced.
	}
	next := machine.PrepareState(agent, target, current)
	if next == nil {
		return nil
	}
	temporaryName := agent.StateFile + "." + rand.Text()
	return errors.Join(home.WriteFile(temporaryName, next, 0o600), home.Rename(temporaryName, agent.StateFile))
}

const maxStateSize = 16 << 20
