package session

import (
	"bytes"
	"cmp"
	"fmt"
	"io"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"mvdan.cc/sh/v3/syntax"

	"offing/internal/agent/egress"
	"offing/internal/agent/integration"
	"offing/internal/lib/sanitize"
	"offing/internal/lib/shell"
)

func printNotice(out io.Writer, format string, args ...any) {
	fmt.Fprintln(out, "offing:", sanitize.ReplaceUnprintable(fmt.Sprintf(format, args...)))
}

// getMachine returns the Machine of the current user. findHostPaths reports a missing home directory.
func getMachine() integration.Machine {
	home, _ := os.UserHomeDir()
	return integration.NewMachine(home)
}

// listModelRoutes returns the names of the model routes for the coding agents that the command starts and that have a
// login on the host. No other command gets a model route by default, because any install script could use it.
func listModelRoutes(opts *Options) (names []string) {
	programs := listPrograms(opts.Command)
	for _, agent := range integration.CodingAgents {
		if agent.ModelRoute == "" || !slices.ContainsFunc(programs, agent.IsProgram) {
			continue
		}
		if getenv, err := getMachine().ReadLogin(agent); egress.HasKey(agent.ModelRoute, getenv) {
			names = append(names, agent.ModelRoute)
		} else if !hasSandboxLogin(opts, agent) {
			printNotice(opts.Messages, "%s has no login in the sandbox: %v", agent.Title, describeMissingLogin(agent, err))
		}
	}
	return names
}

func describeMissingLogin(agent *integration.CodingAgent, readErr error) string {
	if readErr != nil {
		return readErr.Error() + ", or " + agent.LoginHint
	}
	return "on the host, " + agent.LoginHint
}

// hasSandboxLogin reports whether --env or run.env passes a key for agent into the sandbox.
func hasSandboxLogin(opts *Options, agent *integration.CodingAgent) bool {
	env, _ := buildRequestedEnv(opts, nil) // buildSpec reports the error.
	return egress.HasKey(agent.ModelRoute, func(name string) string {
		if slices.ContainsFunc(env, func(variable string) bool { return strings.HasPrefix(variable, name+"=") }) {
			return name
		}
		return ""
	})
}

// newRoute is egress.NewRoute, except that a model route also uses the login that its agent has stored on the host.
func newRoute(name string, routeConfig egress.RouteConfig) (*egress.Route, error) {
	i := slices.IndexFunc(integration.CodingAgents, func(agent *integration.CodingAgent) bool { return agent.ModelRoute == name })
	if i < 0 {
		return egress.NewRoute(name, routeConfig, os.Getenv)
	}
	agent, machine := integration.CodingAgents[i], getMachine()
	getenv, loginErr := machine.ReadLogin(agent)
	route, err := egress.NewRoute(name, routeConfig, getenv)
	if err != nil {
		return nil, cmp.Or(loginErr, err)
	}
	// The agent on the host replaces a subscription token every few hours.
	route.ReadKey = func() (string, error) {
		getenv, err := machine.ReadLogin(agent)
		if key := strings.TrimSpace(getenv(string(route.KeyEnv))); key != "" {
			return key, nil
		}
		return "", egress.NewDeniedError("route %s has no key: %s", name, describeMissingLogin(agent, err))
	}
	return route, nil
}

// listPrograms returns the names of the programs that command starts: directly, through wrappers such as env and
// `sh -c`, or from shell scripts.
func listPrograms(command []string) (programs []string) {
	const maxScripts = 8
	var line strings.Builder
	for _, word := range command {
		quoted, _ := syntax.Quote(word, syntax.LangBash) // An argument cannot contain NUL.
		line.WriteString(quoted + " ")
	}
	scripts := []string{line.String()}
	addScript := func(path string) {
		if text := readShellScript(path); text != "" && len(scripts) <= maxScripts && !slices.Contains(scripts, text) {
			scripts = append(scripts, text)
		}
	}
	for i := 0; i < len(scripts); i++ {
		effects, _ := shell.TraceCommand(scripts[i], shell.TraceOptions{Dir: "/"}) // After an error, effects is partial.
		for _, traced := range effects.Commands {
			programs = append(programs, traced.Name)
		}
		// Command.Name has no directory, so scripts are found among the words.
		for word := range strings.FieldsFuncSeq(scripts[i], func(r rune) bool { return strings.ContainsRune(" \t\n;&|'\"", r) }) {
			if i == 0 && slices.ContainsFunc(effects.Commands, func(c *shell.Command) bool {
				return c.Name == shell.NormalizeProgramName(word) || shell.IsOneOf(c.Name, shellNames) && slices.Contains(c.Args, word)
			}) {
				addScript(word)
			}
		}
	}
	return programs
}

const shellNames = "sh bash dash zsh ksh"

// readShellScript returns the content of name, a path or a program on PATH, if it is a shell script. Otherwise it
// returns "".
func readShellScript(name string) string {
	const maxScriptSize = 64 << 10
	path, _ := exec.LookPath(name)
	path = cmp.Or(path, name)
	if info, err := os.Stat(path); err != nil || info.Size() > maxScriptSize {
		return ""
	}
	text := readSmallFile(path)
	firstLine, _, _ := bytes.Cut(text, []byte("\n"))
	interpreter, hasInterpreter := strings.CutPrefix(string(firstLine), "#!")
	if hasInterpreter && shell.HasAnyOf(strings.Fields(strings.ReplaceAll(interpreter, "/", " ")), shellNames) || !hasInterpreter && filepath.Ext(path) == ".sh" {
		return string(text)
	}
	return ""
}

// reportMissingRoutes names the flag for each agent that started after startTime without its model route, which
// happens if listPrograms cannot detect how the command starts it.
func (m *mountPlan) reportMissingRoutes(opts *Options, routes []*egress.Route, startTime time.Time) {
	home := os.DirFS(m.homeDir)
	for _, agent := range integration.CodingAgents {
		if agent.ModelRoute == "" || slices.ContainsFunc(routes, func(r *egress.Route) bool { return r.Name == agent.ModelRoute }) {
			continue
		}
		markers, _ := fs.Glob(home, agent.StartMarker) // The pattern is valid.
		hasStarted := slices.ContainsFunc(markers, func(name string) bool {
			info, err := fs.Lstat(home, name)
			return err == nil && info.ModTime().After(startTime)
		})
		if hasStarted && !hasSandboxLogin(opts, agent) && !slices.ContainsFunc(listPrograms(opts.Command), agent.IsProgram) {
			printNotice(opts.Messages, "%s ran without a login; to give it yours, start offing run with --route %s", agent.Title, agent.ModelRoute)
		}
	}
}
