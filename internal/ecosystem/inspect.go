package ecosystem

import (
	"bytes"
	"cmp"
	"context"
	"fmt"
	"io/fs"
	"net/url"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"offing/internal/lib/sanitize"
	"offing/registry"
)

// Inspector queries an installed package manager for "offing doctor" and "offing setup".
type Inspector struct {
	// Executables are alternative names of the program. The first one that is installed is inspected.
	Executables []string
	// BuildRegistryURL returns the Inspection.DefaultRegistry of a manager that uses endpoint.
	BuildRegistryURL func(endpoint Endpoint) string
	// InspectClient runs the manager and returns its effective configuration. It must not use the network.
	InspectClient func(ctx context.Context, runner CommandRunner) (Inspection, error)
	// GetSkipReason returns a sentence that explains why the manager cannot be
	// inspected in project, or "" if it can. It may be nil.
	GetSkipReason func(project Project) string
	// Env has variables, as NAME=value, that stop the manager from downloading anything while it is inspected.
	Env []string
	// EnvVarPrefixes are the upper-case prefixes of the variables that the manager reads.
	EnvVarPrefixes []string
	// ConfigHint tells the user in which file to look for a registry setting.
	ConfigHint string
	// SetupHint replaces the default advice to run "offing setup". It may be empty.
	SetupHint string
}

// Inspection is the effective configuration of a package manager.
type Inspection struct {
	// DefaultRegistry is empty if the manager uses the public registry and does not print its URL.
	DefaultRegistry string
	// ExtraRegistries are the other sources of packages, such as scoped registries.
	ExtraRegistries []RegistrySetting
	// Problems are misconfigurations that are specific to the manager.
	Problems []ConfigProblem
	// IsUnused marks a manager that runs only if the user names it explicitly. Its bypass does not fail setup.
	IsUnused bool
	// ListCachedPackages returns the versions that the manager can install without a request. It may be nil.
	ListCachedPackages func(ctx context.Context) ([]CachedPackage, error)
	// CommitEvictions completes the preceding calls of CachedPackage.Evict. It may be nil.
	CommitEvictions func(ctx context.Context) error
}

// RegistrySetting is a setting that selects a registry.
type RegistrySetting struct {
	// Name identifies the setting for the user.
	Name string
	URL  string
}

// ConfigProblem is a misconfiguration and the advice for correcting it.
type ConfigProblem struct{ Description, Fix string }

// CachedPackage is a package version in a package manager's local cache.
type CachedPackage struct {
	registry.Spec
	// Evict removes the version from the cache.
	Evict func(ctx context.Context) error
}

// NewCachedPackage returns a CachedPackage of the ecosystem with ID ecosystemID, whose Evict calls RemoveCachePaths.
func NewCachedPackage(ecosystemID, name, version string, paths []string) CachedPackage {
	return CachedPackage{registry.Spec{Ecosystem: ecosystemID, Name: name, Version: version}, func(context.Context) error { return RemoveCachePaths(paths...) }}
}

// RemoveCachePaths removes the files and directories at paths, which must be absolute, even if they are read-only. It
// removes a symbolic link and not its target.
func RemoveCachePaths(paths ...string) error {
	for _, path := range paths {
		if !filepath.IsAbs(path) {
			return fmt.Errorf("the cache path %q is not absolute", path)
		}
		_ = filepath.WalkDir(path, func(dir string, entry fs.DirEntry, err error) error { // RemoveAll reports the failures that matter.
			if err == nil && entry.IsDir() {
				_ = os.Chmod(dir, 0o700)
			}
			return nil
		})
		if err := os.RemoveAll(path); err != nil {
			return err
		}
	}
	return nil
}

const (
	// CommandTimeout limits each command of an inspection.
	CommandTimeout = 30 * time.Second
	// ProbePackageName is the package name for inspection commands that require one.
	ProbePackageName = "offing-doctor-probe"
	// UnknownPathSuffix ends a registry URL of which only the origin is known.
	UnknownPathSuffix = "/..."
)

// CommandRunner runs one package manager with this process's environment.
type CommandRunner struct {
	Executable string
	// Dir is the working directory.
	Dir  string
	User User
	// Env has additional variables, as NAME=value.
	Env []string
}

// RunCommand runs the executable with args and the additional variables env,
// and returns its standard output. An error includes its standard error, which
// may contain secrets and must be masked before it is shown.
func (r CommandRunner) RunCommand(ctx context.Context, env []string, args ...string) ([]byte, error) {
	ctx, cancel := context.WithTimeout(ctx, CommandTimeout)
	defer cancel()
	cmd := exec.CommandContext(ctx, r.Executable, args...)
	var stderr bytes.Buffer
	cmd.Dir, cmd.Stderr, cmd.WaitDelay = r.Dir, &stderr, time.Second
	cmd.Env = slices.Concat(os.Environ(), []string{"NO_COLOR=1"}, r.Env, env)
	stdout, err := cmd.Output()
	if err != nil {
		message := strings.Join(strings.Fields(cmp.Or(stderr.String(), string(stdout))), " ")
		return stdout, fmt.Errorf("%w: %s", cmp.Or(ctx.Err(), err), message)
	}
	return stdout, nil
}

// RunForLine is RunCommand for a command that prints one line, which it returns trimmed.
func (r CommandRunner) RunForLine(ctx context.Context, args ...string) (string, error) {
	stdout, err := r.RunCommand(ctx, nil, args...)
	return strings.TrimSpace(string(stdout)), err
}

// NewCacheLister returns an Inspection.ListCachedPackages that runs the executable with args, which print the cache
// directory, and passes that to listCache.
func (r CommandRunner) NewCacheLister(listCache func(dir string) []CachedPackage, args ...string) func(context.Context) ([]CachedPackage, error) {
	return func(ctx context.Context) ([]CachedPackage, error) {
		dir, err := r.RunForLine(ctx, args...)
		if err != nil {
			return nil, err
		}
		if !filepath.IsAbs(dir) {
			dir = filepath.Join(r.Dir, dir)
		}
		return listCache(dir), nil
	}
}

// GlobCacheFiles returns the slash-separated paths, relative to cacheDir, that
// match any of patterns. It ignores errors, because the package manager cannot
// install from an unreadable cache either.
func GlobCacheFiles(cacheDir string, patterns ...string) (paths []string) {
	for _, pattern := range patterns {
		matches, _ := fs.Glob(os.DirFS(cacheDir), pattern)
		paths = append(paths, matches...)
	}
	return paths
}

// ReadCacheFile returns the content of name in cacheDir, or nil if it is unreadable.
func ReadCacheFile(cacheDir, name string) []byte {
	data, _ := os.ReadFile(filepath.Join(cacheDir, name))
	return data
}

// RedactURL returns rawURL without credentials, query, fragment or control characters.
func RedactURL(rawURL string) string {
	u, err := url.Parse(rawURL)
	if err != nil {
		return "an invalid URL"
	}
	u.User, u.RawQuery, u.Fragment = nil, "", ""
	return sanitize.ReplaceUnprintable(u.String())
}

// NormalizeURL returns a comparison key that is equal for equivalent spellings of a registry URL.
func NormalizeURL(rawURL string) string {
	u, err := url.Parse(RedactURL(rawURL))
	if err != nil {
		return rawURL
	}
	host := strings.ToLower(u.Hostname())
	if host == "localhost" {
		host = "127.0.0.1"
	}
	port := u.Port()
	// The scheme may have a prefix, as in "sparse+https".
	if port == "80" && strings.HasSuffix(u.Scheme, "http") || port == "443" && strings.HasSuffix(u.Scheme, "https") {
		port = ""
	}
	return u.Scheme + "://" + host + ":" + port + strings.TrimRight(u.Path, "/")
}
