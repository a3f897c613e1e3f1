package sandbox

import (
	"bytes"
	"os"
	"slices"
	"strconv"
	"time"

	"golang.org/x/sys/unix"
)

// HasNamespaces reports whether Spec.Limits and published ports are supported.
const HasNamespaces = true

// GetDefaultLimits returns limits that leave memory and process IDs for the rest of the machine.
func GetDefaultLimits() Limits {
	var info unix.Sysinfo_t
	_ = unix.Sysinfo(&info) // It fails only for an invalid pointer.
	memory := int64(info.Totalram) * int64(info.Unit)
	limits := Limits{Memory: memory / 4 * 3, TemporarySize: memory / 4, Processes: 8192}
	for _, name := range []string{"kernel/pid_max", "kernel/threads-max"} {
		if tableSize, err := strconv.ParseInt(readSysctl(name), 10, 64); err == nil {
			limits.Processes = min(limits.Processes, tableSize/4)
		}
	}
	return limits
}

// getHardProcessLimit returns the count at which the kernel refuses a new thread. The margin lets the monitor observe
// that l.Processes was exceeded, and covers the threads of the init process.
func (l Limits) getHardProcessLimit() int64 { return 2*l.Processes + 64 }

// resourceMonitor runs in the init process, whose /proc lists exactly the processes of the sandbox.
type resourceMonitor struct {
	Limits
	scratchDirs []string
}

// newResourceMonitor also sets RLIMIT_NPROC, which the kernel counts for each user namespace.
func newResourceMonitor(spec *Spec) *resourceMonitor {
	m := &resourceMonitor{Limits: spec.Limits}
	for _, e := range spec.Entries {
		if e.Kind == Scratch {
			m.scratchDirs = append(m.scratchDirs, e.Path)
		}
	}
	var limit unix.Rlimit
	if m.Processes > 0 && unix.Getrlimit(unix.RLIMIT_NPROC, &limit) == nil {
		hardLimit := uint64(m.getHardProcessLimit())
		_ = unix.Setrlimit(unix.RLIMIT_NPROC, &unix.Rlimit{Cur: min(limit.Cur, hardLimit), Max: min(limit.Max, hardLimit)}) // Lowering cannot fail.
	}
	return m
}

// waitForExcess returns the first limit that the sandbox exceeds. It uses at most a tenth of a core, unless a scan takes
// longer than 100 ms.
func (m *resourceMonitor) waitForExcess() LimitError {
	const minInterval, maxInterval = 40 * time.Millisecond, time.Second
	for interval := minInterval; ; {
		time.Sleep(interval)
		start := time.Now()
		if excess := m.findExcess(); excess != 0 {
			return excess
		}
		interval = min(max(minInterval, 10*time.Since(start)), maxInterval)
	}
}

// findExcess returns an exceeded limit, or zero. A limit of zero is disabled.
func (m *resourceMonitor) findExcess() LimitError {
	var temporarySize, threadCount int64
	for _, dir := range m.scratchDirs {
		var stat unix.Statfs_t
		if unix.Statfs(dir, &stat) == nil {
			temporarySize += int64(stat.Blocks-stat.Bfree) * int64(stat.Bsize) //nolint:unconvert // The type depends on the architecture.
		}
	}
	if m.TemporarySize > 0 && temporarySize >= m.TemporarySize {
		return ErrTemporarySizeLimit
	}
	entries, _ := os.ReadDir("/proc") // The next scan retries.
	memory, residentByPID := temporarySize, map[string]int64{}
	for _, entry := range entries {
		if pid, err := strconv.Atoi(entry.Name()); err != nil || pid == 1 {
			continue
		}
		status, _ := os.ReadFile("/proc/" + entry.Name() + "/status") // The process may have exited.
		if threadCount += sumFields(status, "Threads"); m.Processes > 0 && threadCount > m.Processes {
			return ErrProcessLimit
		}
		residentByPID[entry.Name()] = sumFields(status, "RssAnon", "RssShmem", "VmSwap") << 10
		memory += residentByPID[entry.Name()]
	}
	if m.Memory == 0 || memory <= m.Memory {
		return 0
	}
	// The sum counts a page once for each process that shares it. The proportional sizes are exact, but slow to read.
	for pid, resident := range residentByPID {
		if rollup, err := os.ReadFile("/proc/" + pid + "/smaps_rollup"); !os.IsPermission(err) {
			memory += sumFields(rollup, "Pss_Anon", "Pss_Shmem", "SwapPss")<<10 - resident
		}
	}
	if memory > m.Memory {
		return ErrMemoryLimit
	}
	return 0
}

// sumFields adds the numbers in those lines of a /proc or cgroup file that start with one of names.
func sumFields(text []byte, names ...string) (sum int64) {
	for line := range bytes.Lines(text) {
		if end := bytes.IndexAny(line, ": "); end > 0 && slices.Contains(names, string(line[:end])) {
			number, _ := strconv.ParseInt(string(bytes.Trim(line[end+1:], " \t\nkB")), 10, 64)
			sum += number
		}
	}
	return sum
}
