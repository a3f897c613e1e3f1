//go:build linux

package session_test

import (
	"os"
	"runtime"
	"strings"
	"testing"
	"unsafe"

	"github.com/google/go-cmp/cmp"
	"golang.org/x/sys/unix"

	"offing/internal/testutil/testtool"
	"offing/internal/testutil/texttest"
)

func TestRun_FileCallsMatchKernel(t *testing.T) {
	t.Parallel()
	testtool.RequireProgram(t, "python3")
	f, _ := newDefaultFixture(t)
	script, err := os.ReadFile("testdata/file_calls.py")
	assertNoError(t, err)
	f.writeFile("file_calls.py", string(script))
	expected := f.runOnHost("python3 -W ignore file_calls.py; mv calls expected")
	actual, _, _ := strings.Cut(f.runInSandbox("python3 -W ignore file_calls.py"), "offing: run-")
	if diff := cmp.Diff(strings.Split(expected, "\n"), strings.Split(actual, "\n")); diff != "" {
		t.Errorf("results differ (-host +sandbox):\n%s", diff)
	}
}

// A process can have only one seccomp listener, so the run cannot have a supervisor.
func TestRun_WithoutSupervisor(t *testing.T) {
	f := newGitFixture(t)
	f.runOnHost(branchesScript + "git config http.extraheader host-secret")
	runtime.LockOSThread() // Never unlocked, so that the filter ends with the test's thread.
	assertNoError(t, unix.Prctl(unix.PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0))
	program := unix.SockFprog{Len: 1, Filter: &unix.SockFilter{Code: unix.BPF_RET | unix.BPF_K, K: unix.SECCOMP_RET_ALLOW}}
	listener, _, errno := unix.Syscall(unix.SYS_SECCOMP, unix.SECCOMP_SET_MODE_FILTER, unix.SECCOMP_FILTER_FLAG_NEW_LISTENER, uintptr(unsafe.Pointer(&program)))
	if errno != 0 {
		t.Fatal(errno)
	}
	defer unix.Close(int(listener))
	output := f.runInSandbox(buildReadOnlyCheck(".git/config .git/hooks .git/commondir .npmrc .mcp.json .codex .vscode") + commitScript +
		"cat .git/config; mkdir nested; cd nested; " + initRepoScript + "{ " + installHooksScript + "} || true")
	texttest.AssertContains(t, output, "protected paths are read-only", "nested/.git/hooks/post-commit could have made git execute")
	texttest.AssertNotContains(t, output, "host-secret")
	f.runOnHost(`git -C nested commit -q --allow-empty -m host; test ! -e ~/ran; test "$(git status --porcelain --ignored)" = "?? nested/"`)
}
