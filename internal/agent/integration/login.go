package integration

import (
	"cmp"
	"os"
	"path"
)

// ReadLogin returns a replacement for os.Getenv that also has the API key and base URL that agent has stored on the
// host, under the variable names of its ModelRoute. The error explains why a stored login cannot be used; the
// function is valid even then.
func (m Machine) ReadLogin(agent *CodingAgent) (getenv func(string) string, err error) {
	var variables map[string]string
	if agent.readLogin != nil {
		variables, err = agent.readLogin(m.getConfigDir(UserScope, agent), os.Getenv)
	}
	return func(name string) string { return cmp.Or(variables[name], os.Getenv(name)) }, err
}

// PrepareState returns the content that agent's StateFile needs in sandbox, or nil if current needs no change. Invalid
// content is replaced.
func (m Machine) PrepareState(agent *CodingAgent, sandbox Sandbox, current []byte) []byte {
	f := &configDocument{agent: agent, Path: agent.StateFile}
	if f.loadText(current); f.Err != nil {
		f.Err = nil
		f.loadText(f.getEmptyText())
	}
	if agent.prepareState(f, sandbox, m.getConfigDir(UserScope, agent)); len(f.Problems) == 0 {
		return nil
	}
	return f.text
}

// IsProgram reports whether name, a shell.Command's Name, starts a.
func (a *CodingAgent) IsProgram(name string) bool {
	return name == string(a.Name) || name == path.Base(a.Package)
}
