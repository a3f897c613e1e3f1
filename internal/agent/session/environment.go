package session

import (
	"cmp"
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"offing/internal/agent/egress"
	"offing/internal/agent/integration"
	"offing/internal/agent/sandbox"
	"offing/internal/ecosystem"
)

// inheritedVariables are the host variables that every sandbox inherits, in addition to LC_* and to those that the
// ecosystems list.
const inheritedVariables = `TERM COLORTERM TERM_PROGRAM TERM_PROGRAM_VERSION COLUMNS LINES NO_COLOR FORCE_COLOR CLICOLOR LANG LANGUAGE TZ CI
	USER LOGNAME SHELL EDITOR VISUAL PAGER GIT_AUTHOR_NAME GIT_AUTHOR_EMAIL GIT_COMMITTER_NAME GIT_COMMITTER_EMAIL`

// buildDefaultEnv returns the variables of the coding agents and ecosystems, and the inherited host variables.
func (m *mountPlan) buildDefaultEnv() (env []string) {
	for _, agent := range integration.CodingAgents {
		env = append(env, agent.SandboxEnv...)
	}
	inherited := strings.Fields(inheritedVariables)
	for _, e := range m.ecosystems.ListEcosystems() {
		inherited = append(inherited, e.Sandbox.InheritedVariables...)
		for _, variable := range e.Sandbox.Variables {
			env = append(env, strings.ReplaceAll(variable, "$HOME", m.sandboxHome))
		}
	}
	for _, variable := range os.Environ() {
		if name, _, _ := strings.Cut(variable, "="); slices.Contains(inherited, name) || strings.HasPrefix(name, "LC_") {
			env = append(env, variable)
		}
	}
	return env
}

// buildSearchPath returns the sandbox's PATH. program is the path of the offing executable in the sandbox.
func (m *mountPlan) buildSearchPath(program string) string {
	dirs := []string{filepath.Dir(program), cmp.Or(os.Getenv("PATH"), "/usr/bin:/bin"), m.sandboxHome + "/.local/bin"}
	for _, e := range m.ecosystems.ListEcosystems() {
		for _, dir := range e.Sandbox.HomeBinDirs {
			dirs = append(dirs, m.sandboxHome+"/"+dir)
		}
	}
	return strings.Join(dirs, ":")
}

// buildProxyEnv returns the variables that send all traffic, except that for loopback, to proxyURL.
func buildProxyEnv(ecosystems *ecosystem.Set, proxyURL string) []string {
	const noProxy = "localhost,127.0.0.1,::1"
	names := []string{"HTTP_PROXY", "HTTPS_PROXY", "http_proxy", "https_proxy"}
	for _, redirect := range ecosystems.ListRedirects() {
		names = append(names, redirect.ProxyVariables...)
	}
	return append(assignVariables(names, proxyURL), "NO_PROXY="+noProxy, "no_proxy="+noProxy)
}

// buildProxyOverrides sets the ecosystems' Redirect.ProxyOverrides to proxyURL.
func buildProxyOverrides(ecosystems *ecosystem.Set, proxyURL string) (env []string) {
	for _, redirect := range ecosystems.ListRedirects() {
		env = append(env, assignVariables(redirect.ProxyOverrides, proxyURL)...)
	}
	return env
}

func assignVariables(names []string, value string) (env []string) {
	for _, name := range names {
		env = append(env, name+"="+value)
	}
	return env
}

// listRedirectDefaults returns the default variables of the ecosystems' redirects.
func listRedirectDefaults(ecosystems *ecosystem.Set) (env []string) {
	for _, redirect := range ecosystems.ListRedirects() {
		if redirect.ListDefaultVariables != nil {
			env = append(env, redirect.ListDefaultVariables()...)
		}
	}
	return env
}

// addNetworkConfig returns env followed by the variables that select the proxy, the trust store and, for an ecosystem
// without a redirect, the gateway. It adds the files that they need to files. The configuration files of the other
// ecosystems are empty, so their package managers keep the default URLs, unless Redirect.KeepsConfigFiles is set.
func (m *mountPlan) addNetworkConfig(files map[string][]byte, env []string, authority *egress.Authority, mirrorURL, proxyURL string) ([]string, error) {
	getenv := func(name string) string {
		for _, variable := range slices.Backward(env) {
			if value, ok := strings.CutPrefix(variable, name+"="); ok {
				return value
			}
		}
		return ""
	}
	store, err := authority.BuildTrustStore(m.ecosystems, m.runtimeDir+"/", ecosystem.User{Getenv: getenv}, ecosystem.Project{Dir: m.workspace})
	if err != nil {
		return nil, err
	}
	maps.Copy(files, store.Files)
	if systemPath, err := filepath.EvalSymlinks(store.SystemPath); err == nil && store.SystemPath != "" && sandbox.CanRemapPaths {
		files[systemPath] = store.Bundle // For programs that read no variable.
	}
	javaStorePath := m.runtimeDir + "/ca.jks"
	files[javaStorePath] = store.EncodeJavaKeyStore()
	javaOptions := "JAVA_TOOL_OPTIONS=" + formatJavaOptions(m.ecosystems, javaStorePath, strings.TrimPrefix(proxyURL, "http://")) + " " + getenv("JAVA_TOOL_OPTIONS")
	env = slices.Concat(listRedirectDefaults(m.ecosystems), env, store.Env, buildProxyEnv(m.ecosystems, proxyURL), []string{strings.TrimSpace(javaOptions)})
	for _, e := range m.ecosystems.ListEcosystems() {
		single := ecosystem.NewSet(e)
		for name, content := range single.BuildConfigFiles(mirrorURL) {
			if e.Redirect != nil && !e.Redirect.KeepsConfigFiles {
				content = nil
			}
			files[m.sandboxHome+"/"+name] = content
		}
		if e.Redirect == nil {
			env = append(env, single.BuildEnvVars(mirrorURL)...)
		}
	}
	return env, nil
}

// buildRequestedEnv returns the variables of --env and run.env. It fails if a value equals a mirror token or a
// route's API key.
func buildRequestedEnv(opts *Options, routes []*egress.Route) (env []string, err error) {
	for _, name := range opts.Config.Run.Env {
		if value, ok := os.LookupEnv(string(name)); ok {
			env = append(env, string(name)+"="+value)
		}
	}
	env = append(env, opts.ExtraEnv...)
	secrets := []string{os.Getenv("OFFING_TOKEN"), os.Getenv("OFFING_ADMIN_TOKEN")}
	for _, route := range routes {
		secrets = append(secrets, route.Key)
	}
	for _, variable := range env {
		if name, value, _ := strings.Cut(variable, "="); value != "" && slices.Contains(secrets, value) {
			return nil, fmt.Errorf("%s contains a token or a route's API key, which must not enter the sandbox; remove it from --env and run.env", name)
		}
	}
	return env, nil
}

// deduplicateEnv keeps the last value of each variable and sorts the result.
func deduplicateEnv(env []string) []string {
	byName := map[string]string{}
	for _, variable := range env {
		name, _, _ := strings.Cut(variable, "=")
		byName[name] = variable
	}
	return slices.Sorted(maps.Values(byName))
}
