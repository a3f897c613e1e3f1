package brew

import (
	"fmt"
	"strings"

	"offing/internal/ecosystem"
	"offing/registry/policy"
)

// listStatuses returns the archive's status for ring, one row for each platform. The result is empty while
// Homebrew is not in use.
func (b *backend) listStatuses(ring *policy.Ring) (rows []ecosystem.ComponentStatus) {
	for _, status := range b.archive.GetStatus(ring) {
		level, text := ecosystem.StatusOK, "Serving the index signed at "+policy.FormatTime(status.Serving)
		if !status.ColdStartUntil.IsZero() {
			level = ecosystem.StatusNotice
			text = fmt.Sprintf("Cold start: no index reaches the minimum age until %s, so casks are not fully delayed.", policy.FormatTime(status.ColdStartUntil))
		}
		if status.Serving.IsZero() {
			level, text = ecosystem.StatusError, "No index is served: "+status.Problem
		} else if status.Problem != "" {
			level, text = ecosystem.StatusWarning, strings.TrimSuffix(text, ".")+". The last poll failed: "+status.Problem
		}
		rows = append(rows, ecosystem.ComponentStatus{Name: "Homebrew, " + status.Platform, Level: level, Text: text})
	}
	return rows
}
