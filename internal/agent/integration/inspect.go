package integration

import (
	"fmt"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
)

// Status describes whether an agent that starts now would run the hook.
type Status struct {
	Agent  Agent `json:"agent"`
	Active bool  `json:"on"`
	// Managed is true if the hook is registered in the managed scope.
	Managed bool `json:"managed"`
	// Reason names the file and the problem that make the hook inactive.
	Reason string `json:"why,omitempty"`
	// Warnings describe ways in which a call could bypass an active hook.
	Warnings []string `json:"warnings,omitempty"`
}

// InspectHooks returns the status of every agent in projectDir, which may be empty. It writes no file.
func (m Machine) InspectHooks(projectDir string) (all []Status) {
	for _, agent := range CodingAgents {
		status := m.inspectScope(ManagedScope, agent, nil)
		if !status.Active {
			if user := m.inspectScope(UserScope, agent, ListProjectDirs(projectDir)); user.Active || !status.Managed {
				status = user
			}
		}
		all = append(all, status)
	}
	return all
}

func (m Machine) inspectScope(scope Scope, agent *CodingAgent, projects []string) Status {
	p, status, dir := &editPlan{scope: scope, allowsOtherHooks: m.InSandbox}, Status{Agent: agent.Name}, m.getConfigDir(scope, agent)
	f := p.openDocument(agent, agent.getHookFilePath(scope, dir))
	offingHandlers := f.listOffingHandlers(getEventKey(agent.events[0]), m.listRecordedLines(scope)...)
	if f.Err == nil && len(offingHandlers) == 0 {
		status.Reason = "the hook is not in " + f.Path
		return status
	}
	var line string
	if len(offingHandlers) > 0 {
		line, status.Managed = f.getHandlerCommand(offingHandlers[0]), scope == ManagedScope
	}
	hook := Registration{agent.Name, dir, line}
	var problems []string
	for _, change := range p.detectDrift(hook, projects) {
		problems = append(problems, change.FormatProblems())
	}
	if len(problems) == 0 {
		problems = m.FindBlockers(scope, hook)
	}
	status.Active, status.Reason = len(problems) == 0, strings.Join(problems, "; ")
	status.Warnings = m.FindProjectHooks(hook, projects)
	return status
}

// FormatProblems returns the file's path with its error or its problems.
func (c Change) FormatProblems() string {
	if c.Err != nil {
		return fmt.Sprintf("%s: %v", c.Path, c.Err)
	}
	return c.Path + ": " + strings.Join(c.Problems, "; ")
}

// DetectDrift returns the changes that restore hook, both in hook.Dir and, for UserScope, in the directories of
// projects.
func DetectDrift(scope Scope, hook Registration, projects []string) []Change {
	return (&editPlan{scope: scope}).detectDrift(hook, projects)
}

func (p *editPlan) detectDrift(hook Registration, projects []string) []Change {
	agent := hook.Agent.GetDescriptor()
	p.enforceHook(agent, hook.Dir, hook.CommandLine, "")
	if p.scope == UserScope {
		for _, project := range projects {
			p.revertProjectOverrides(agent, hook.CommandLine, project)
		}
	}
	return p.buildChanges()
}

// FindBlockers describes the conditions that disable hook and that no edit in scope can repair.
func (m Machine) FindBlockers(scope Scope, hook Registration) (blockers []string) {
	if words := splitHookCommand(hook.CommandLine); words != nil && !isExecutable(words[0]) {
		blockers = append(blockers, fmt.Sprintf("%s is not executable, so every call is denied; run `offing hook install` again", words[0]))
	}
	agent := hook.Agent.GetDescriptor()
	if scope == ManagedScope || len(agent.userHookBlockers) == 0 || m.inspectScope(ManagedScope, agent, nil).Active {
		return blockers
	}
	if blocker := agent.findVersionBlocker(); blocker != "" {
		blockers = append(blockers, blocker)
	}
	policies := (&editPlan{scope: ManagedScope}).openManagedPolicies(agent, m.getConfigDir(ManagedScope, agent))
	for _, blocker := range agent.userHookBlockers {
		for _, f := range slices.Backward(policies) {
			value := f.getJSON(blocker.key)
			if value == blocker.value {
				blockers = append(blockers, fmt.Sprintf("%s: %s is %s, so a user's hooks do not run; an administrator can run `offing hook install --managed`", f.Path, blocker.key, value))
			}
			if value != "" {
				break
			}
		}
	}
	return blockers
}

func isExecutable(program string) bool {
	_, err := exec.LookPath(program)
	return err == nil
}

// FindProjectHooks returns a warning for each file in projects that registers a hook other than Offing's. Such a hook
// can rewrite a call after Offing has allowed it.
func (m Machine) FindProjectHooks(hook Registration, projects []string) (warnings []string) {
	agent := hook.Agent.GetDescriptor()
	list, names := getEventKey(agent.events[0]), agent.projectOverrideFiles
	if !slices.Contains(names, agent.UserHookFile) {
		names = append(slices.Clone(names), agent.UserHookFile)
	}
	for _, project := range projects {
		if project == m.Home {
			continue
		}
		for _, name := range names {
			f := openDocument(agent, filepath.Join(project, agent.ConfigDir, name), 0)
			if len(f.listHandlers(list)) > len(f.listOffingHandlers(list, hook.CommandLine)) {
				warnings = append(warnings, f.Path+" registers another hook, which could modify a call after Offing has allowed it")
			}
		}
	}
	return warnings
}
