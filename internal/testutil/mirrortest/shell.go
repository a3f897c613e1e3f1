package mirrortest

import (
	"cmp"
	"context"
	"errors"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"offing/internal/testutil/fake"
	"offing/internal/testutil/testtool"
)

// Shell runs programs in an isolated environment: an empty home directory, none of the user's configuration, and proxy
// variables that block every host except loopback.
type Shell struct {
	Home string
	Dir  string // the working directory, and the base of relative paths

	t   testing.TB
	env []string // a later entry overrides an earlier one with the same name
}

// Result is the output and exit code of a program.
type Result struct {
	Output string // standard output and standard error, interleaved
	Code   int
}

// NewShell returns a shell whose directories are deleted when the test ends.
func NewShell(t testing.TB) *Shell {
	t.Helper()
	root := t.TempDir()
	s := &Shell{Home: filepath.Join(root, "home"), Dir: filepath.Join(root, "work"), t: t}
	temp := filepath.Join(root, "tmp")
	for _, dir := range []string{s.Home, s.Dir, temp} {
		s.requireNoError(os.Mkdir(dir, 0o755))
	}
	for _, name := range []string{"PATH", "RUSTUP_TOOLCHAIN", "SYSTEMROOT", "PATHEXT"} {
		if value, ok := os.LookupEnv(name); ok {
			s.Setenv(name, value)
		}
	}
	if home, err := os.UserHomeDir(); err == nil {
		s.Setenv("RUSTUP_HOME", cmp.Or(os.Getenv("RUSTUP_HOME"), filepath.Join(home, ".rustup")))
	}
	s.Setenv("HOME", s.Home)
	s.Setenv("USERPROFILE", s.Home)
	s.Setenv("TMPDIR", temp)
	s.Setenv("LANG", "C.UTF-8")
	s.Setenv("NO_COLOR", "1")
	s.Setenv("YARN_CACHE_FOLDER", filepath.Join(s.Home, "yarn-cache")) // As root, Yarn 1 uses a system-wide cache.
	s.Setenv("PIP_CONFIG_FILE", os.DevNull)                            // pip also reads files outside the home directory.

	// A proxy that returns 403 makes an unexpected request fail immediately. Clients retry a closed port for minutes.
	denyingProxy := fake.StartServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		http.Error(w, "a test may not reach "+r.Host, http.StatusForbidden)
	}), time.Now)
	t.Cleanup(denyingProxy.Close)
	s.SetProxy(denyingProxy.URL, "127.0.0.1,localhost,::1")
	return s
}

// Setenv sets an environment variable for subsequent programs.
func (s *Shell) Setenv(key, value string) { s.env = append(s.env, key+"="+value) }

// ApplyToProcess gives the test process the shell's environment and working directory until the test ends.
func (s *Shell) ApplyToProcess() {
	for _, envVar := range os.Environ() {
		// The test settings, such as OFFING_TEST_STRICT, must stay in effect.
		if name, _, _ := strings.Cut(envVar, "="); name != "" && !strings.HasPrefix(name, "OFFING_TEST_") {
			s.t.Setenv(name, "") // Setenv restores the value when the test ends.
			s.requireNoError(os.Unsetenv(name))
		}
	}
	for _, envVar := range s.env {
		name, value, _ := strings.Cut(envVar, "=")
		s.t.Setenv(name, value)
	}
	s.t.Chdir(s.Dir)
}

// SetProxy sets the proxy variables, in upper and lower case. except is the value of NO_PROXY.
func (s *Shell) SetProxy(url, except string) {
	for name, value := range map[string]string{"HTTP_PROXY": url, "HTTPS_PROXY": url, "NO_PROXY": except} {
		s.Setenv(name, value)
		s.Setenv(strings.ToLower(name), value)
	}
}

// ResolvePath returns name if it is absolute, and otherwise joins it to s.Dir.
func (s *Shell) ResolvePath(name string) string {
	if filepath.IsAbs(name) {
		return name
	}
	return filepath.Join(s.Dir, name)
}

// WriteFile writes text to the file name, and creates its parent directories.
func (s *Shell) WriteFile(name, text string) {
	s.t.Helper()
	s.requireNoError(os.MkdirAll(filepath.Dir(s.ResolvePath(name)), 0o755))
	s.requireNoError(os.WriteFile(s.ResolvePath(name), []byte(text), 0o644))
}

// ReadFile returns the contents of the file name.
func (s *Shell) ReadFile(name string) string {
	s.t.Helper()
	text, err := os.ReadFile(s.ResolvePath(name))
	s.requireNoError(err)
	return string(text)
}

// Run runs program until it exits. A name without a directory is resolved with testtool.RequireProgram.
func (s *Shell) Run(program string, args ...string) Result {
	s.t.Helper()
	ctx, cancel := context.WithTimeout(context.Background(), waitTimeout)
	defer cancel()
	cmd := s.buildCommand(ctx, program, args...)
	output, err := cmd.CombinedOutput()
	_, exited := errors.AsType[*exec.ExitError](err)
	if ctx.Err() != nil || err != nil && !exited && !errors.Is(err, exec.ErrWaitDelay) {
		s.t.Fatalf("%s: %v\n%s", cmd, cmp.Or(ctx.Err(), err), output)
	}
	return Result{Output: string(output), Code: cmd.ProcessState.ExitCode()}
}

// MustRun calls Run, and fails the test if the exit code is not 0.
func (s *Shell) MustRun(program string, args ...string) Result {
	s.t.Helper()
	result := s.Run(program, args...)
	if result.Code != 0 {
		s.t.Fatalf("%s %s exited with %d:\n%s", program, strings.Join(args, " "), result.Code, result.Output)
	}
	return result
}

func (s *Shell) buildCommand(ctx context.Context, program string, args ...string) *exec.Cmd {
	s.t.Helper()
	if filepath.Base(program) == program {
		program = testtool.RequireProgram(s.t, program)
	}
	cmd := exec.CommandContext(ctx, program, args...)
	cmd.Dir, cmd.Env = s.Dir, s.env
	cmd.WaitDelay = 5 * time.Second // A child process can outlive the program and keep its output open.
	return cmd
}

func (s *Shell) requireNoError(err error) {
	s.t.Helper()
	if err != nil {
		s.t.Fatal(err)
	}
}
