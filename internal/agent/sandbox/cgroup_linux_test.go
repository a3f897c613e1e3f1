package sandbox

import (
	"os"
	"strconv"
	"testing"
)

// A directory stands in for the kernel's hierarchy, so this checks only which files are written, and when.
func TestConfineProcess_OnlyInDelegatedCgroup(t *testing.T) {
	ownPIDs := strconv.Itoa(os.Getpid()) + "\n7\n"
	for _, c := range []struct{ controllers, pids, expectedLimit string }{
		{"cpu memory pids", ownPIDs, "1024"}, {"cpu pids", ownPIDs, ""}, {"memory pids", ownPIDs + "8\n", ""},
	} {
		parent := cgroup(t.TempDir())
		for name, text := range map[string]string{"cgroup.controllers": c.controllers, "cgroup.procs": c.pids, "cgroup.subtree_control": ""} {
			if err := parent.writeFile(name, text); err != nil {
				t.Fatal(err)
			}
		}
		child := parent.confineProcess(7, Limits{Memory: 1024, Processes: 10})
		if actual := string(parent.readFile("offing-sandbox/memory.max")); actual != c.expectedLimit || (child == "") != (actual == "") || child.hasReachedMemoryLimit() {
			t.Errorf("%+v: memory.max = %q in %q", c, actual, child)
		}
		if child != "" && (child.writeFile("memory.events", "max 4\noom 1\noom_kill 2\n") != nil || !child.hasReachedMemoryLimit()) {
			t.Error("the kernel's kill was not detected")
		}
	}
}
