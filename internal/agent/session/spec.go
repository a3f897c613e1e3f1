package session

import (
	"cmp"
	"errors"
	"fmt"
	"maps"
	"os"
	"slices"
	"strings"

	"offing/internal/agent/hook"

	"offing/internal/agent/egress"
	"offing/internal/agent/integration"
	"offing/internal/agent/sandbox"
)

// buildSpec adds the generated files and the environment to the plan. getURL returns the sandbox URL for an index of
// listPorts. What does not depend on the host paths comes first, because those are added concurrently.
func (m *mountPlan) buildSpec(opts *Options, sessionID string, hookSection hook.EvaluationConfig, routes []*egress.Route, authority *egress.Authority, getURL func(int) string) (sandbox.Spec, error) {
	mirrorURL := getURL(mirrorIndex)
	env, err := buildRequestedEnv(opts, routes)
	if err != nil {
		return sandbox.Spec{}, err
	}
	reviewerURL, routeURLs := "", map[string]string{}
	for i, route := range routes {
		if route.URLEnv == "" {
			reviewerURL = getURL(firstRouteIndex + i)
		} else {
			routeURLs[route.Name] = getURL(firstRouteIndex + i)
			env = append(env, string(route.URLEnv)+"="+getURL(firstRouteIndex+i), string(route.KeyEnv)+"="+egress.DummyKey)
		}
	}
	hookFile, gitFile, ignoreFile := m.runtimeDir+"/hook.toml", m.runtimeDir+"/gitconfig", m.runtimeDir+"/gitignore"
	hookConfig, err := buildHookConfig(opts, hookSection, reviewerURL)
	if err != nil {
		return sandbox.Spec{}, err
	}
	program, err := os.Executable()
	if err != nil {
		return sandbox.Spec{}, err
	}

	contextFile := m.runtimeDir + "/context.md"
	files := map[string][]byte{hookFile: hookConfig, contextFile: []byte(m.agentContext)}
	for _, e := range m.ecosystems.ListEcosystems() {
		for name, content := range e.Sandbox.HomeFiles {
			files[m.sandboxHome+"/"+name] = []byte(content)
		}
	}
	if env, err = m.addNetworkConfig(files, env, authority, mirrorURL, getURL(proxyIndex)); err != nil {
		return sandbox.Spec{}, err
	}
	entries := []sandbox.Entry{{Path: m.sandboxHome, Source: m.homeDir, Kind: sandbox.Writable}}
	// The hook queues its audit events here. The directory is private to this session.
	hookState := m.sandboxHome + "/.local/state/offing"
	if sandbox.CanRemapPaths {
		entries = append(entries, sandbox.Entry{Path: m.runtimeDir + "/bin/offing", Source: program}, sandbox.Entry{Path: hookState, Kind: sandbox.Scratch})
		program = m.runtimeDir + "/bin/offing"
		maps.Copy(files, m.generateSystemFiles())
		maps.Copy(files, integration.BuildManagedFiles(program, "hook", "--config", hookFile, "--server", mirrorURL))
		integration.AddManagedInstructions(files, m.agentContext)
	} else {
		files[m.sandboxHome+"/tmp/.keep"] = nil
		entries = append(entries, sandbox.Entry{Path: program, Source: program}, sandbox.Entry{Path: m.runtimeDir, Source: m.runtimeDir})
		env = append(env, "TMPDIR="+m.sandboxHome+"/tmp")
	}

	if err := m.waitForPlan(); err != nil {
		return sandbox.Spec{}, err
	}
	files[gitFile] = formatGitConfig(append(m.git.preferences, gitConfigEntry{key: "core.excludesfile", value: ignoreFile}))
	files[ignoreFile] = append(m.placeholders.formatGitignore(m.workspace), m.git.userExcludes...)
	if err := m.addUserConfig(opts, files, routeURLs); err != nil {
		return sandbox.Spec{}, err
	}
	entries = append(m.buildHostEntries(), entries...)
	for path, content := range files {
		entries = append(entries, sandbox.Entry{Path: path, Kind: sandbox.Generated, Content: content})
		if !sandbox.CanRemapPaths {
			err = errors.Join(err, writeFileInRoot(m.workspaceStateDir, strings.TrimPrefix(path, m.workspaceStateDir+"/"), content))
		}
	}

	env = slices.Concat(m.buildDefaultEnv(), m.env, env, []string{
		"HOME=" + m.sandboxHome, "PWD=" + m.workspace, "GIT_CONFIG_SYSTEM=" + gitFile,
		"PATH=" + m.buildSearchPath(program),
		"OFFING_RUN=" + sessionID, "OFFING_SESSION=" + sessionID, "OFFING_SERVER=" + mirrorURL, "OFFING_CONFIG=" + hookFile, "OFFING_CONTEXT=" + contextFile,
	})
	return sandbox.Spec{
		Command: opts.Command, Env: deduplicateEnv(env), Dir: m.workspace, Entries: entries,
		UnixSockets: bool(opts.Config.Run.UnixSockets), PendingFiles: hookState + "/spool/*/*.jsonl", Guard: m.guard.buildSandboxGuard(),
	}, err
}

// generateSystemFiles returns minimal /etc files that define one user and the local host name.
func (m *mountPlan) generateSystemFiles() map[string][]byte {
	name := cmp.Or(os.Getenv("USER"), map[bool]string{true: "root", false: "sandbox"}[os.Geteuid() == 0])
	host, _ := os.Hostname() // On failure, only localhost resolves.
	return map[string][]byte{
		"/etc/passwd":        fmt.Appendf(nil, "%s:x:%d:%d::%s:/bin/sh\n", name, os.Geteuid(), os.Getegid(), m.sandboxHome),
		"/etc/group":         fmt.Appendf(nil, "%s:x:%d:\n", name, os.Getegid()),
		"/etc/hosts":         fmt.Appendf(nil, "127.0.0.1 localhost %s\n::1 localhost\n", host),
		"/etc/nsswitch.conf": []byte("passwd: files\ngroup: files\nhosts: files\n"),
	}
}
