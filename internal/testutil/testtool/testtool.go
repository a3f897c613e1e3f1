// Package testtool locates the external programs and data that tests need.
package testtool

import (
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"
)

// SkipOrFail skips a test whose prerequisites are missing. It fails the test instead if OFFING_TEST_STRICT is set, as
// it is in .ci/run.
func SkipOrFail(t testing.TB, format string, args ...any) {
	t.Helper()
	if os.Getenv("OFFING_TEST_STRICT") != "" {
		t.Fatalf(format, args...)
	}
	t.Skipf(format, args...)
}

// RequireProgram returns the path of program on PATH, or calls SkipOrFail if there is none.
func RequireProgram(t testing.TB, program string) string {
	t.Helper()
	path, err := exec.LookPath(program)
	if err != nil {
		SkipOrFail(t, "%s is not installed; .ci/run installs it", program)
	}
	return path
}

// RequireNodeModule returns the path of the file that Node.js loads for specifier, or calls SkipOrFail if there is none.
func RequireNodeModule(t testing.TB, specifier string) string {
	t.Helper()
	path, err := exec.Command(RequireProgram(t, "node"), "--print", "require.resolve(process.argv[1])", specifier).Output()
	if err != nil {
		SkipOrFail(t, "the npm package for %s is not in NODE_PATH; .ci/run installs it", specifier)
	}
	return strings.TrimSpace(string(path))
}

// packageDirectory is the initial working directory, which go test sets to the directory of the package under test.
var packageDirectory, _ = os.Getwd()

// FindModuleRoot returns the directory that contains go.mod.
func FindModuleRoot() string {
	for dir := packageDirectory; ; dir = filepath.Dir(dir) {
		if _, err := os.Stat(filepath.Join(dir, "go.mod")); err == nil || dir == filepath.Dir(dir) {
			return dir
		}
	}
}

// RequireOSVSample returns a directory of real advisories in the layout of the OSV export, or calls SkipOrFail if it
// does not exist. The sample is not part of the repository.
func RequireOSVSample(t testing.TB) string {
	t.Helper()
	dir := filepath.Join(FindModuleRoot(), "..", "shared", "osv")
	if _, err := os.Stat(dir); err != nil {
		SkipOrFail(t, "no sample of real advisories: %v", err)
	}
	return dir
}
