package mirrortest

import (
	"offing/internal/api"
	"offing/internal/server"
)

// AdminToken is the root token of every Mirror.
const AdminToken = "offing_adminadminadminadminadmin0"

// NewAPIClient returns an API client for the mirror. An empty token makes it anonymous.
func (m *Mirror) NewAPIClient(token string) *api.Client {
	return &api.Client{Server: m.URL, Token: token}
}

// CreateToken creates a named token in ring, and returns its secret.
func (m *Mirror) CreateToken(name, ring string) string {
	m.t.Helper()
	issued, err := m.NewAPIClient(AdminToken).CreateTokens(m.t.Context(), []api.NewToken{{Name: name, Ring: ring}})
	m.requireNoError(err)
	return issued[0].Secret
}

// ReloadConfig merges configText into the configuration as Start does, and reloads the running mirror.
func (m *Mirror) ReloadConfig(configText string) error {
	return m.server.ReloadConfig(m.t.Context(), func() (*server.Config, error) { return m.loadConfig(configText), nil })
}
