package session

import (
	"cmp"
	"crypto/sha256"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/adrg/xdg"

	"offing/internal/agent/integration"
	"offing/internal/agent/sandbox"
	"offing/internal/ecosystem"
)

// homeCredentialPaths are the credentials in the home directory that belong to no ecosystem or coding agent.
const homeCredentialPaths = `.ssh .gnupg .aws .azure .kube .docker .netrc .git-credentials .password-store
	.config/gh .config/gcloud .local/share/keyrings`

// hostPaths are the host paths that are relevant to a session, with symbolic links resolved.
type hostPaths struct {
	workspace, home string
	// stateDir is shared by all sessions. workspaceStateDir persists between the sessions of this workspace.
	stateDir, workspaceStateDir string
	// homeDir is the directory in workspaceStateDir that is the sandbox's home directory. Each sender has its own.
	homeDir string
	// private paths must be hidden from the command, and system paths must not be writable.
	private, system []sensitivePath
}

type sensitivePath struct{ path, description string }

func getStateDir() string { return resolveSymlinks(filepath.Join(xdg.StateHome, "offing", "run")) }

func findHostPaths(opts *Options) (*hostPaths, error) {
	workspace, err := os.Getwd()
	if err != nil {
		return nil, fmt.Errorf("get the current directory: %w", err)
	}
	home, err := os.UserHomeDir()
	if err != nil {
		return nil, fmt.Errorf("%w; set it to your home directory", err)
	}
	p := &hostPaths{workspace: resolveSymlinks(workspace), home: resolveSymlinks(home), stateDir: getStateDir()}
	sum := sha256.Sum256([]byte(p.workspace))
	p.workspaceStateDir = filepath.Join(p.stateDir, fmt.Sprintf("%.40s-%x", filepath.Base(p.workspace), sum[:6]))

	p.homeDir = filepath.Join(p.workspaceStateDir, opts.getHomeName())
	add := func(list *[]sensitivePath, description string, paths ...string) {
		for _, path := range paths {
			if filepath.IsAbs(path) { // The store may be an S3 URL, and the other paths may be unset.
				*list = append(*list, sensitivePath{resolveSymlinks(path), description})
			}
		}
	}
	add(&p.private, "the mirror's store", opts.StorePaths...)
	add(&p.private, "Offing's own files", filepath.Join(xdg.DataHome, "offing"), filepath.Join(xdg.StateHome, "offing"), filepath.Join(xdg.ConfigHome, "offing"))
	add(&p.private, "a key file", opts.KeyFiles...)
	credentials := slices.Concat(strings.Fields(homeCredentialPaths), opts.Ecosystems.ListFiles(ecosystem.HomeCredentials))
	for _, agent := range integration.CodingAgents {
		credentials = append(credentials, agent.CredentialFiles...)
	}
	for _, name := range credentials {
		add(&p.private, "your credentials", filepath.Join(p.home, name))
	}
	add(&p.system, "system files", "/usr/bin", "/usr/lib", "/etc/passwd", "/proc", "/sys", "/dev/null")
	return p, p.checkWritable(p.workspace, "the current directory", "start offing run in a project directory")
}

// checkWritable returns an error if write access to dir would defeat the sandbox. role and hint are used in the
// message.
func (p *hostPaths) checkWritable(dir, role, hint string) error {
	if sandbox.IsWithin(p.home, dir) {
		return fmt.Errorf("%s, %s, contains your home directory; %s", role, dir, hint)
	}
	for _, other := range slices.Concat(p.private, p.system) {
		if sandbox.IsWithin(other.path, dir) || sandbox.IsWithin(dir, other.path) {
			return fmt.Errorf("%s, %s, would expose %s (%s); %s, or move that path", role, dir, other.description, other.path, hint)
		}
	}
	return nil
}

// resolveSymlinks is like filepath.EvalSymlinks, but the trailing elements of path need not exist.
func resolveSymlinks(path string) string {
	resolved, err := filepath.EvalSymlinks(path)
	if parent := filepath.Dir(path); err != nil && parent != path {
		return filepath.Join(resolveSymlinks(parent), filepath.Base(path))
	}
	return cmp.Or(resolved, path)
}

func pathExists(path string) bool {
	_, err := os.Lstat(path)
	return err == nil
}

func isWithinAny(path string, dirs []string) bool {
	return slices.ContainsFunc(dirs, func(dir string) bool { return sandbox.IsWithin(path, dir) })
}
