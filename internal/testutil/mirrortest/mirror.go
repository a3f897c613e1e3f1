// Package mirrortest runs a complete mirror for tests, either in process with a fake clock or as the offing binary, and
// runs real package managers against it.
package mirrortest

import (
	"context"
	"log/slog"
	"net"
	"net/http"
	"os"
	"path/filepath"
	"testing"
	"time"

	"offing/internal/ecosystem"

	"github.com/pelletier/go-toml/v2"

	"offing/internal/agent/hook"
	"offing/internal/config"
	"offing/internal/server"
	"offing/internal/testutil/builtin"
	"offing/internal/testutil/fake"
	"offing/internal/testutil/osvtest"
	"offing/internal/testutil/s3test"
)

// Mirror is an in-process mirror with a directory store and a minimum age of seven days. Its URL does not change across
// restarts.
type Mirror struct {
	*Client
	Clock   *fake.Clock
	OSV     *osvtest.Export
	Storage string // the store's directory, or its bucket URL after UseS3

	dir         string
	listener    *net.TCPListener
	log         *logBuffer
	configTable tomlTable
	ecosystems  *ecosystem.Set
	fakes       []*fake.Server

	server *server.Server
	stop   context.CancelFunc // nil while the mirror is stopped
	done   chan struct{}
}

// tomlTable is a TOML table. The configuration is kept untyped so that only config.Load validates it.
type tomlTable = map[string]any

// New returns a mirror that has not been started. Its clock starts at the current time.
func New(t testing.TB) *Mirror {
	t.Helper()
	m := &Mirror{
		Clock:      fake.NewClock(time.Now().UTC().Truncate(time.Second)),
		OSV:        osvtest.NewExport(),
		dir:        t.TempDir(),
		ecosystems: builtin.Ecosystems,
		listener:   listenOnLoopback(t),
		log:        newLogBuffer(t),
	}
	m.OSV.SetClock(m.Clock.Now)
	m.Client = NewClient(t, m.listener.Addr().String())
	m.Storage = filepath.Join(m.dir, "store")
	t.Cleanup(func() {
		_ = m.listener.Close()
		for _, f := range m.fakes {
			f.Close()
		}
	})
	unset := m.startFake(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
		http.Error(w, "the test did not configure this upstream", http.StatusInternalServerError)
	})).URL
	m.configTable = tomlTable{
		"listen":    m.listener.Addr().String(),
		"min_age":   "7d",
		"state_dir": filepath.Join(m.dir, "state"),
		"limits":    tomlTable{"stop_delay": "0s"},
		"osv":       tomlTable{"source": m.startFake(m.OSV).URL},
		"npm":       tomlTable{"upstream": unset + "/npm/"},
		"pypi":      tomlTable{"upstream": unset + "/simple/"},
		"go":        tomlTable{"upstream": unset + "/go/", "index": unset},
		"crates":    tomlTable{"upstream": unset + "/crates/"},
		"maven":     tomlTable{"upstream": unset + "/maven/"},
	}
	return m
}

func (m *Mirror) startFake(h http.Handler) *fake.Server {
	f := fake.StartServer(h, m.Clock.Now)
	m.fakes = append(m.fakes, f)
	return f
}

// AddUpstream starts a server for h, and sets the upstream key of section, such as "npm", to its URL followed by path.
// The change applies from the next start.
func (m *Mirror) AddUpstream(section string, h http.Handler, path string) *fake.Server {
	f := m.startFake(h)
	mergeTables(m.configTable, tomlTable{section: tomlTable{"upstream": f.URL + path}})
	return f
}

// UseEcosystems replaces the built-in ecosystems by set. Call it before AddUpstream and Start.
func (m *Mirror) UseEcosystems(set *ecosystem.Set) {
	for _, descriptor := range m.ecosystems.ListDescriptors() {
		if set.FindEcosystem(descriptor.ID) == nil {
			delete(m.configTable, descriptor.ID)
		}
	}
	m.ecosystems = set
}

// UseS3 moves the store to a new S3 bucket. Call it before Start. It sets environment variables, so the test cannot be
// parallel.
func (m *Mirror) UseS3() {
	m.t.Helper()
	bucket := s3test.New(m.t)
	bucket.Setenv(m.t)
	m.Storage = bucket.Location
	mergeTables(m.configTable, tomlTable{"s3": tomlTable{"endpoint": bucket.Endpoint, "cache_dir": filepath.Join(m.dir, "cache")}})
}

// Start starts the mirror, and waits until it is ready. configText is TOML, and is merged key by key into the defaults
// and the configuration of earlier starts.
func (m *Mirror) Start(configText string) {
	m.t.Helper()
	m.StartWithoutWait(configText)
	m.waitForOK("/readyz", m.done)
}

// StartWithoutWait starts the mirror as Start does, but does not wait for readiness.
func (m *Mirror) StartWithoutWait(configText string) {
	m.t.Helper()
	m.Stop()
	cfg := m.loadConfig(configText)
	ctx, stop := context.WithCancel(context.Background())
	m.t.Cleanup(func() { m.Stop(); stop() })
	running, err := server.New(ctx, server.Options{
		Config:     cfg,
		Now:        m.Clock.Now,
		Log:        slog.New(slog.NewTextHandler(m.log, &slog.HandlerOptions{Level: slog.LevelDebug})),
		Version:    "test",
		AdminToken: AdminToken,
	})
	m.requireNoError(err)
	// The server closes a duplicate of the socket, so that another test can never bind the port.
	socket, err := m.listener.File()
	m.requireNoError(err)
	defer socket.Close()
	listener, err := net.FileListener(socket)
	m.requireNoError(err)
	done := make(chan struct{})
	m.server, m.stop, m.done = running, stop, done
	go func() {
		defer close(done)
		if err := running.Serve(ctx, listener); err != nil {
			m.t.Errorf("Serve failed: %v", err)
		}
	}()
}

func (m *Mirror) loadConfig(configText string) *server.Config {
	m.t.Helper()
	var extra tomlTable
	m.requireNoError(toml.Unmarshal([]byte(configText), &extra))
	m.configTable["storage"] = m.Storage
	mergeTables(m.configTable, extra)
	m.Storage, _ = m.configTable["storage"].(string)
	text, err := toml.Marshal(m.configTable)
	m.requireNoError(err)
	file := filepath.Join(m.dir, "offing.toml")
	m.requireNoError(os.WriteFile(file, text, 0o600))
	cfg := server.NewConfig(m.ecosystems)
	hookConfig := hook.NewConfig(&cfg.Config)
	cfg.HookSection = &hookConfig.Hook
	cfg.GetHookSection = func(ring string) (any, error) { return hookConfig.FilterByRing(ring) }
	err = config.Load(config.Sources{File: file, Env: func(string) string { return "" }}, append(cfg.ListSections(), config.Section{Value: hookConfig})...)
	m.requireNoError(err)
	return cfg
}

func mergeTables(base, extra tomlTable) {
	for key, value := range extra {
		inner, isTable := value.(tomlTable)
		if outer, wasTable := base[key].(tomlTable); isTable && wasTable {
			mergeTables(outer, inner)
		} else {
			base[key] = value
		}
	}
}

// Stop shuts the mirror down gracefully. It does nothing if the mirror is not running.
func (m *Mirror) Stop() {
	if m.stop == nil {
		return
	}
	m.http.CloseIdleConnections()
	m.stop()
	<-m.done
	m.stop = nil
}

// Restart stops the mirror, and starts a new one with the same store and configuration.
func (m *Mirror) Restart() {
	m.t.Helper()
	m.Start("")
}

// SyncOSV makes the mirror load the current contents of m.OSV.
func (m *Mirror) SyncOSV() {
	m.t.Helper()
	m.requireNoError(m.server.SyncAdvisories(m.t.Context()))
}

// AdvanceClock advances the clock by d and syncs the advisories, as a running mirror would have done in that time.
func (m *Mirror) AdvanceClock(d time.Duration) {
	m.t.Helper()
	m.Clock.Advance(d)
	m.SyncOSV()
}

// GetLog returns the mirror's log output so far.
func (m *Mirror) GetLog() string { return m.log.String() }

func (m *Mirror) requireNoError(err error) {
	m.t.Helper()
	if err != nil {
		m.t.Fatal(err)
	}
}
