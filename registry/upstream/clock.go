package upstream

import (
	"net/http"
	"time"
)

// MaxClockSkew is the largest difference between the local clock and a server's that is ignored.
const MaxClockSkew = 5 * time.Minute

// GetResponseTimeBounds returns the earliest and latest time at which resp may have been generated. Both equal now
// unless its Date header differs by more than MaxClockSkew. A step in either clock can therefore only delay a release
// from quarantine.
func GetResponseTimeBounds(resp *http.Response, now time.Time) (earliest, latest time.Time) {
	serverTime, err := http.ParseTime(resp.Header.Get("Date"))
	switch {
	case err == nil && now.Sub(serverTime) > MaxClockSkew:
		return serverTime.UTC(), now
	case err == nil && serverTime.Sub(now) > MaxClockSkew:
		return now, serverTime.UTC()
	}
	return now, now
}
