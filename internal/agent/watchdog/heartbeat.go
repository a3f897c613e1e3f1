package watchdog

import (
	"os"
	"path/filepath"
	"time"

	"offing/internal/agent/integration"
)

// heartbeatInterval is how often a watchdog updates the modification time of its heartbeat file. Unlike a lock or a
// process ID, a heartbeat also reveals a suspended or hung process.
const heartbeatInterval = 2 * time.Second

func getHeartbeatPath(m integration.Machine, scope integration.Scope) string {
	return filepath.Join(m.GetStateDir(scope), "watch.pulse")
}

// IsRunning reports whether a watchdog is running for the user whose home directory is home.
func IsRunning(home string) bool {
	info, err := os.Stat(getHeartbeatPath(integration.Machine{Home: home}, integration.UserScope))
	return err == nil && time.Since(info.ModTime()).Abs() < 3*heartbeatInterval
}

func writeHeartbeat(path string) error {
	if now := time.Now(); os.Chtimes(path, now, now) == nil {
		return nil
	}
	if err := os.MkdirAll(filepath.Dir(path), 0o700); err != nil {
		return err
	}
	return os.WriteFile(path, nil, 0o600)
}
