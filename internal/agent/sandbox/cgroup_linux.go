package sandbox

import (
	"errors"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"
)

// cgroup is the directory of a control group in the version 2 hierarchy.
type cgroup string

// findOwnCgroup returns the control group of this process, or "" if the system has no unified hierarchy.
func findOwnCgroup() cgroup {
	text, _ := os.ReadFile("/proc/self/cgroup")
	if path, isUnified := strings.CutPrefix(strings.TrimSpace(string(text)), "0::"); isUnified {
		return cgroup(filepath.Join("/sys/fs/cgroup", path))
	}
	return ""
}

func (c cgroup) readFile(name string) []byte {
	text, _ := os.ReadFile(filepath.Join(string(c), name)) // The file exists only if its controller is enabled.
	return text
}

func (c cgroup) writeFile(name, value string) error {
	return os.WriteFile(filepath.Join(string(c), name), []byte(value), 0o644)
}

// isDelegatedTo reports whether c is writable, has both controllers, and contains no processes except pids. The kernel
// enables a controller only for a group without processes, and those of another program must not be moved.
func (c cgroup) isDelegatedTo(pids ...string) bool {
	if c == "" || unix.Access(filepath.Join(string(c), "cgroup.subtree_control"), unix.W_OK) != nil {
		return false
	}
	controllers := strings.Fields(string(c.readFile("cgroup.controllers")))
	return slices.Contains(controllers, "memory") && slices.Contains(controllers, "pids") &&
		!slices.ContainsFunc(strings.Fields(string(c.readFile("cgroup.procs"))), func(pid string) bool { return !slices.Contains(pids, pid) })
}

// confineProcess moves the process initPID into a child of c that has limits, and this process into another. It returns
// the former, or "" if c is not delegated. The manager that delegated c removes both.
func (c cgroup) confineProcess(initPID int, limits Limits) cgroup {
	hostPID, sandboxPID := strconv.Itoa(os.Getpid()), strconv.Itoa(initPID)
	if limits.Memory == 0 || limits.Processes == 0 || !c.isDelegatedTo(hostPID, sandboxPID) {
		return ""
	}
	host, child := c+"/offing-host", c+"/offing-sandbox"
	if errors.Join(
		os.Mkdir(string(host), 0o755), os.Mkdir(string(child), 0o755),
		host.writeFile("cgroup.procs", hostPID), child.writeFile("cgroup.procs", sandboxPID),
		c.writeFile("cgroup.subtree_control", "+memory +pids"),
		child.writeFile("memory.max", strconv.FormatInt(limits.Memory, 10)), child.writeFile("memory.oom.group", "1"),
		child.writeFile("pids.max", strconv.FormatInt(limits.getHardProcessLimit(), 10)),
	) != nil {
		return "" // The monitor still enforces the limits.
	}
	_ = child.writeFile("memory.swap.max", "0") // A kernel without swap accounting lacks the file.
	return child
}

// hasReachedMemoryLimit reports whether the kernel has killed a process because of the limit of c.
func (c cgroup) hasReachedMemoryLimit() bool {
	return c != "" && sumFields(c.readFile("memory.events"), "oom") > 0 && sumFields(c.readFile("memory.events"), "oom_kill") > 0
}
