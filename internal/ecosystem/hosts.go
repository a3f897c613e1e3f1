package ecosystem

import (
	"io"
	"net/netip"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"sync"
	"syscall"

	"github.com/adrg/xdg"
	"github.com/google/renameio/v2/maybe"
)

// maxDiscoveryFileSize limits the bytes that are read from one file of a HostDiscovery.
const maxDiscoveryFileSize = 32 << 20

// HostResolver identifies the hosts of the public registries, including those that must be discovered. It reads the
// package managers' files but never executes them. It is safe for concurrent use. Its exported fields must not change
// after its first use.
type HostResolver struct {
	Ecosystems *Set
	// UntrustedDirs have no symbolic links. An agent may have written to them, so their files are not read.
	UntrustedDirs []string
	// ExtraHosts maps the hosts that the user has declared as public to their ecosystem IDs.
	ExtraHosts map[string]string
	// FetchHost returns the host that the mirror's copy of a HostDiscovery.Package names, or "". It may be nil.
	FetchHost func(e *Ecosystem) string

	user User
	mu   sync.Mutex
	// discoveredHosts has "" for a discovery that has failed.
	discoveredHosts map[*Ecosystem]string
}

// NewHostResolver returns a resolver that searches user's PATH. It distrusts projectDir and the work
// trees that contain it, but not the home directory or its ancestors, which no sandbox can write to.
func (s *Set) NewHostResolver(user User, projectDir string) *HostResolver {
	r := &HostResolver{Ecosystems: s, user: user, discoveredHosts: map[*Ecosystem]string{}}
	projectDir, _ = filepath.EvalSymlinks(projectDir)
	home, _ := filepath.EvalSymlinks(user.Home)
	for dir := projectDir; dir != filepath.Dir(dir) && !isWithinDir(home, dir); dir = filepath.Dir(dir) {
		if dir == projectDir || PathExists(filepath.Join(dir, ".git")) {
			r.UntrustedDirs = append(r.UntrustedDirs, dir)
		}
	}
	return r
}

func isWithinDir(path, dir string) bool {
	return strings.HasPrefix(path+string(filepath.Separator), dir+string(filepath.Separator))
}

// FindEcosystem returns the ecosystem whose public registry has exactly host, which is in lower case. It returns nil
// for any other host, and for an ecosystem without a Redirect.
func (r *HostResolver) FindEcosystem(host string) *Ecosystem {
	for _, e := range r.Ecosystems.ecosystems {
		if e.Redirect != nil && (r.ExtraHosts[host] == e.Descriptor.ID || slices.Contains(e.Redirect.ListHosts(), host)) {
			return e
		}
	}
	if _, err := netip.ParseAddr(host); err == nil || host == "" {
		return nil
	}
	for _, e := range r.Ecosystems.ecosystems {
		if r.GetDiscoveredHost(e) == host {
			return e
		}
	}
	return nil
}

// GetDiscoveredHost returns the host that the HostDiscovery of e finds, or "".
func (r *HostResolver) GetDiscoveredHost(e *Ecosystem) string {
	r.mu.Lock()
	defer r.mu.Unlock()
	if _, isDone := r.discoveredHosts[e]; !isDone && e.Redirect != nil && e.Redirect.Discovery != nil {
		r.discoveredHosts[e] = r.discoverHost(e, e.Redirect.Discovery)
	}
	return r.discoveredHosts[e]
}

func (r *HostResolver) discoverHost(e *Ecosystem, d *HostDiscovery) string {
	if host := r.searchFiles(d, r.listProgramDirs(d.Executables), d.ProgramFiles); host != "" {
		return host
	}
	savedPath := filepath.Join(xdg.StateHome, "offing", "hosts", e.Descriptor.ID)
	host := string(ReadRegularFile(savedPath))
	if host == "" && r.FetchHost != nil {
		if host = r.FetchHost(e); host != "" && os.MkdirAll(filepath.Dir(savedPath), 0o700) == nil {
			_ = maybe.WriteFile(savedPath, []byte(host), 0o600) // After a failure, the next session fetches it again.
		}
	}
	return host
}

// isTrusted reports whether path is outside r.UntrustedDirs, both before and after its symbolic links are resolved.
func (r *HostResolver) isTrusted(path string) bool {
	target, err := filepath.EvalSymlinks(path)
	return err == nil && filepath.IsAbs(path) && !slices.ContainsFunc(r.UntrustedDirs, func(dir string) bool { return isWithinDir(path, dir) || isWithinDir(target, dir) })
}

// listProgramDirs returns each directory on PATH that contains one of executables, and the directory of that link's target.
func (r *HostResolver) listProgramDirs(executables []string) (dirs []string) {
	for _, dir := range filepath.SplitList(r.user.Getenv("PATH")) {
		for _, name := range executables {
			path := filepath.Join(dir, name)
			if !PathExists(path) || !r.isTrusted(path) {
				continue
			}
			target, _ := filepath.EvalSymlinks(path)
			for _, found := range []string{filepath.Dir(target), dir} {
				if !slices.Contains(dirs, found) {
					dirs = append(dirs, found)
				}
			}
		}
	}
	return dirs
}

// searchFiles returns the first host in a file that matches one of globs in one of dirs, or "".
func (r *HostResolver) searchFiles(d *HostDiscovery, dirs, globs []string) string {
	for _, dir := range dirs {
		for _, glob := range globs {
			root := dir
			for strings.HasPrefix(glob, "../") {
				root, glob = filepath.Dir(root), glob[len("../"):]
			}
			if !filepath.IsAbs(root) {
				continue
			}
			for _, name := range GlobCacheFiles(root, glob) {
				if path := filepath.Join(root, name); r.isTrusted(path) {
					if host := d.FindHost(ReadRegularFile(path)); host != "" {
						return host
					}
				}
			}
		}
	}
	return ""
}

// FindHost returns the host that content, one of a package manager's files, names, or "".
func (d *HostDiscovery) FindHost(content []byte) string {
	for _, pattern := range d.Patterns {
		if match := regexp.MustCompile(pattern).FindSubmatch(content); match != nil {
			return strings.ToLower(string(match[1]))
		}
	}
	return ""
}

// ReadRegularFile returns the first maxDiscoveryFileSize bytes of path. It returns nil, without blocking, if path is
// unreadable or is not a regular file.
func ReadRegularFile(path string) []byte {
	file, err := os.OpenFile(path, os.O_RDONLY|syscall.O_NONBLOCK, 0)
	if err != nil {
		return nil
	}
	defer file.Close()
	info, err := file.Stat()
	if err != nil || !info.Mode().IsRegular() {
		return nil
	}
	content := make([]byte, min(info.Size(), maxDiscoveryFileSize))
	size, _ := io.ReadFull(file, content)
	return content[:size]
}
