package session

import (
	"context"
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"

	"offing/internal/agent/sandbox"
	"offing/internal/ecosystem"
	"offing/internal/lib/sanitize"
)

// mountPlan collects the mounts that make up the command's file system.
type mountPlan struct {
	*hostPaths
	ecosystems *ecosystem.Set
	// runtimeDir is the sandbox directory for Offing's executable and generated files. sandboxHome is HOME in the
	// sandbox.
	runtimeDir, sandboxHome string
	// agentContext is the text of $OFFING_CONTEXT.
	agentContext string

	// readOnly and writable are the exposed host paths; writable[0] is the workspace. symlinks maps each link that
	// leads to one of them to its target.
	readOnly, writable []string
	symlinks           map[string]string
	// scanned contains the directories that exposeBinDir has processed.
	scanned map[string]bool
	// overlays are mounted on top of readOnly and writable paths.
	overlays []sandbox.Entry
	// homeLinks maps a path that is relative to sandboxHome to the exposed host path to which it links.
	homeLinks map[string]string
	// env contains the variables that locate toolchains.
	env []string

	// waitForPlan returns the result of addHostPaths. Until then, only that may use the fields from readOnly on.
	waitForPlan  func() error
	placeholders *placeholderSet
	// guard is nil until the session has a state directory.
	guard *workspaceGuard
	// cancelRecovery is nil until the guard's journal is written.
	cancelRecovery func()
	git            gitState
	errs           []error
}

func newMountPlan(p *hostPaths, ecosystems *ecosystem.Set) *mountPlan {
	m := &mountPlan{hostPaths: p, ecosystems: ecosystems, runtimeDir: "/offing", sandboxHome: "/home/sandbox", writable: []string{p.workspace}, symlinks: map[string]string{}, scanned: map[string]bool{}, homeLinks: map[string]string{}}
	if !sandbox.CanRemapPaths {
		m.runtimeDir, m.sandboxHome = filepath.Join(p.workspaceStateDir, fmt.Sprint("own-", os.Getpid())), p.homeDir
	}
	m.placeholders = newPlaceholderSet(p.stateDir)
	return m
}

// startPlanning calls addHostPaths in the background. The caller must call cleanUp.
func (m *mountPlan) startPlanning(ctx context.Context, opts *Options, sessionID string) {
	result := make(chan error, 1)
	m.waitForPlan = sync.OnceValue(func() error { return <-result })
	go func() { result <- m.addHostPaths(ctx, opts, sessionID) }()
}

// addHostPaths adds every host path to the plan.
func (m *mountPlan) addHostPaths(ctx context.Context, opts *Options, sessionID string) error {
	if err := os.MkdirAll(m.homeDir, 0o700); err != nil {
		return fmt.Errorf("create the sandbox's home directory: %w; set XDG_STATE_HOME to a writable directory", err)
	}
	runConfig := opts.Config.Run
	for _, path := range runConfig.Write {
		dir, err := m.resolvePath(string(path))
		if err == nil {
			err = m.checkWritable(dir, "--write or run.write", "use a more specific path")
		}
		if err != nil {
			return err
		}
		m.writable = append(m.writable, dir)
	}
	for _, path := range runConfig.Read {
		resolved, err := m.resolvePath(string(path))
		if err != nil {
			return fmt.Errorf("--read or run.read: %w", err)
		}
		if sandbox.IsWithin(m.home, resolved) || slices.ContainsFunc(m.private, func(p sensitivePath) bool { return sandbox.IsWithin(resolved, p.path) }) {
			return fmt.Errorf("--read or run.read: %s would expose your home directory, credentials or Offing's own files; use a more specific path", resolved)
		}
		m.readOnly = append(m.readOnly, resolved)
		m.protectPath(resolved, nil)
	}

	return m.protectWorkspace(ctx, opts, sessionID)
}

// protectOffing write-protects the executable, configuration, advisories and CA certificates that later sessions
// use. It hides the senders' notes, and the configuration file if that contains a secret.
func (m *mountPlan) protectOffing(opts *Options) {
	if program, err := os.Executable(); err == nil {
		m.protectPath(program, nil)
	}
	for _, path := range opts.ProtectedPaths {
		if filepath.IsAbs(path) {
			m.protectPath(path, nil)
		}
	}
	for _, sender := range opts.Config.Senders {
		if notes := string(sender.Notes); notes != "" {
			m.protectPath(notes, nil)
			m.private = append(m.private, sensitivePath{path: resolveSymlinks(notes)})
		}
	}
	for _, file := range opts.ConfigFiles {
		m.protectPath(file, nil)
		// A webhook URL is itself a secret.
		if text, _ := os.ReadFile(file); sanitize.MaskSecrets(string(text)) != string(text) || strings.Contains(string(text), "webhook") {
			m.private = append(m.private, sensitivePath{path: resolveSymlinks(file)})
		}
	}
}

// followSymlinks resolves path as the kernel does, and also returns each traversed link with its target. The
// trailing elements of path need not exist.
func followSymlinks(path string) (target string, links map[string]string, err error) {
	const maxSymlinks = 40
	target, links = "/", map[string]string{}
	components := strings.Split(path, "/")
	for hops := 0; len(components) > 0; {
		next := filepath.Join(target, components[0])
		components = components[1:]
		content, err := os.Readlink(next)
		if err != nil {
			target = next
			continue
		}
		if hops++; hops > maxSymlinks {
			return next, links, fmt.Errorf("too many levels of symbolic links in %s", path)
		}
		if links[next], components = content, append(strings.Split(content, "/"), components...); filepath.IsAbs(content) {
			target = "/"
		}
	}
	return target, links, nil
}

// resolvePath resolves path on the host and records the traversed links, so that path resolves identically in the
// sandbox. It rejects a link in a writable directory.
func (m *mountPlan) resolvePath(path string) (string, error) {
	target, links, err := followSymlinks(path)
	if err == nil {
		_, err = os.Stat(target)
	}
	for link := range links {
		if isWithinAny(link, m.writable) {
			return "", fmt.Errorf("%s is a symbolic link that an earlier session could have created; use its target instead", link)
		}
	}
	if err == nil {
		maps.Copy(m.symlinks, links)
	}
	return target, err
}

// buildHostEntries returns the sandbox entries for the host paths in the plan.
func (m *mountPlan) buildHostEntries() []sandbox.Entry {
	var entries []sandbox.Entry
	var outermost []string
	slices.Sort(m.readOnly)
	for _, path := range m.readOnly {
		if !isWithinAny(path, outermost) && !isWithinAny(path, m.writable) {
			outermost = append(outermost, path)
			entries = append(entries, sandbox.Entry{Path: path, Source: path})
		}
	}
	for _, path := range m.writable {
		entries = append(entries, sandbox.Entry{Path: path, Source: path, Kind: sandbox.Writable})
	}
	visible := slices.Concat(outermost, m.writable)
	for link, content := range m.symlinks {
		if !isWithinAny(link, visible) {
			entries = append(entries, sandbox.Entry{Path: link, Source: content, Kind: sandbox.Link})
		}
	}
	entries = append(entries, m.overlays...)
	var hidden []string
	slices.SortFunc(m.private, func(a, b sensitivePath) int { return strings.Compare(a.path, b.path) })
	for _, p := range m.private {
		if isWithinAny(p.path, visible) && !isWithinAny(p.path, hidden) && pathExists(p.path) {
			hidden = append(hidden, p.path)
			entries = append(entries, sandbox.Entry{Path: p.path, Kind: sandbox.Hidden})
		}
	}
	return entries
}
