package failure

import (
	"slices"
	"testing"
	"testing/synctest"
	"time"
)

func TestTracker_NotifiesOncePerActivation(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var tracker Tracker
		var notified []string
		tracker.Set("disk", "", "before the listener")
		tracker.SetListener(func(f Failure) { notified = append(notified, f.Text) })
		tracker.Set("disk", "", "repeated")
		tracker.Report("token", "ci", "first report")
		tracker.Report("token", "ci", "repeated")
		time.Sleep(transientDuration + time.Second)
		if active := tracker.ListActive(); len(active) != 1 || active[0].Text != "repeated" || active[0].Kind != "disk" {
			t.Errorf("active failures = %+v, expected only disk", active)
		}
		tracker.Report("token", "ci", "after expiry")
		tracker.Clear("disk", "")
		tracker.Set("disk", "", "after Clear")
		if expected := []string{"before the listener", "first report", "after expiry", "after Clear"}; !slices.Equal(notified, expected) {
			t.Errorf("notifications = %q, expected %q", notified, expected)
		}
	})
}
