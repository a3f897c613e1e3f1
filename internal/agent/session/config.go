package session

import (
	"offing/internal/agent/egress"
	"offing/internal/config"
)

// Config holds the [run], [egress] and [senders] sections, so its config.Section has an empty Key. The zero value is the default.
type Config struct {
	Run     RunConfig               `toml:"run"`
	Egress  egress.Config           `toml:"egress"`
	Senders map[string]SenderConfig `toml:"senders"`
}

// RunConfig is the [run] section: what the sandbox can access in addition to the workspace and the toolchains.
type RunConfig struct {
	// Ring is the ring of the command. Empty means the caller's ring.
	Ring string `toml:"ring"`
	// Read and Write are additional host paths.
	Read  []config.Path         `toml:"read"`
	Write []config.Path         `toml:"write"`
	Env   []config.VariableName `toml:"env"`
	// UnixSockets allows Unix sockets on a kernel that cannot distinguish the sandbox's sockets from the host's.
	UnixSockets config.Bool      `toml:"unix_sockets"`
	Checkpoint  CheckpointConfig `toml:"checkpoint"`
	Transcripts TranscriptConfig `toml:"transcripts"`
	LimitConfig
	// Publish lists the ports in the sandbox that are reachable on the host's loopback.
	Publish []Port `toml:"publish"`
	// AlertAfter is the number of denials at which the mirror raises an alert.
	AlertAfter config.Count `toml:"alert_after"`
}
