package hook

import (
	"crypto/sha256"
	"encoding/hex"
	"io"
	"os"
	"path/filepath"
	"strings"
	"time"
)

const (
	maxRecentActions    = 8
	maxRecentLineLength = 500
	// maxRecentFileSize is the size above which a session's file is truncated to its last maxRecentActions lines.
	maxRecentFileSize   = 32 << 10
	recentFileRetention = 7 * 24 * time.Hour
)

// recordRecentAction appends action to the history of session in dir, and returns up to maxRecentActions earlier
// actions. The history is only context for a review, so errors are ignored.
func recordRecentAction(dir, session, action string) (earlier []string) {
	key := sha256.Sum256([]byte(session))
	if session == "" || os.MkdirAll(dir, 0o700) != nil {
		return nil
	}
	file, err := os.OpenFile(filepath.Join(dir, hex.EncodeToString(key[:16])), os.O_RDWR|os.O_APPEND|os.O_CREATE, 0o600)
	if err != nil {
		return nil
	}
	defer file.Close()
	data, _ := io.ReadAll(file)
	if len(data) == 0 {
		deleteExpiredSessions(dir)
	} else {
		earlier = strings.Split(strings.TrimSuffix(string(data), "\n"), "\n")
		earlier = earlier[max(0, len(earlier)-maxRecentActions):]
	}
	text := strings.ToValidUTF8(action[:min(len(action), maxRecentLineLength)], "") + "\n"
	if len(data) > maxRecentFileSize && file.Truncate(0) == nil {
		text = strings.Join(earlier, "\n") + "\n" + text
	}
	_, _ = file.WriteString(text)
	return earlier
}

func deleteExpiredSessions(dir string) {
	entries, _ := os.ReadDir(dir)
	for _, entry := range entries {
		if info, err := entry.Info(); err == nil && time.Since(info.ModTime()) > recentFileRetention {
			os.Remove(filepath.Join(dir, entry.Name()))
		}
	}
}
