//go:build unix

package main

import (
	"bufio"
	"io"
	"net/http"
	"os"
	"os/exec"
	"regexp"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/creack/pty"

	"offing/internal/testutil/fake"
)

// waitForLine reads lines until one matches pattern, and returns the submatches.
func waitForLine(t *testing.T, lines *bufio.Scanner, pattern string) []string {
	t.Helper()
	for expected := regexp.MustCompile(pattern); lines.Scan(); {
		if groups := expected.FindStringSubmatch(lines.Text()); groups != nil {
			return groups
		}
	}
	t.Fatalf("no line matches %s", pattern)
	return nil
}

func TestServe_PrintsAddressAndStopsOnSignal(t *testing.T) {
	notFoundServer := fake.StartServer(http.NotFoundHandler(), time.Now)
	defer notFoundServer.Close()
	for _, signal := range []os.Signal{os.Interrupt, syscall.SIGTERM} {
		t.Run(signal.String(), func(t *testing.T) {
			serve := exec.CommandContext(t.Context(), "offing", "serve", "--listen", "127.0.0.1:0", "--storage", t.TempDir(), "--osv", notFoundServer.URL)
			serve.Env = []string{"HOME=" + t.TempDir(), "OFFING_NPM_UPSTREAM=" + notFoundServer.URL, "OFFING_PYPI_UPSTREAM=" + notFoundServer.URL, "OFFING_CRATES_UPSTREAM=" + notFoundServer.URL}
			stdout, _ := serve.StdoutPipe()
			stderr, _ := serve.StderrPipe()
			if err := serve.Start(); err != nil {
				t.Fatal(err)
			}
			defer time.AfterFunc(time.Minute, func() { _ = serve.Process.Kill() }).Stop()

			lines := bufio.NewScanner(stdout)
			root := waitForLine(t, lines, `^npm config set registry (http://127.0.0.1:[1-9]\d*/)npm/$`)[1]
			waitForLine(t, lines, `^pip config set global.index-url `+root+`pypi/simple/$`)
			waitForLine(t, lines, `"sparse\+`+root+`crates/"`)
			waitForLine(t, bufio.NewScanner(stderr), `level=ERROR.*404.*--osv off`)
			resp, err := http.Get(root + "readyz")
			if err != nil {
				t.Fatal(err)
			}
			resp.Body.Close()
			if resp.StatusCode != http.StatusServiceUnavailable {
				t.Errorf("/readyz returned %s, expected 503", resp.Status)
			}

			if err := serve.Process.Signal(signal); err != nil {
				t.Fatal(err)
			}
			if err := serve.Wait(); err != nil {
				t.Errorf("serve exited with %v", err)
			}
		})
	}
}

func TestProgress_DrawsOnlyOnTerminal(t *testing.T) {
	load := func(out io.Writer) {
		p := newProgress(out, "Loading")
		p.updateTask("npm", 50, 100)
		_, _ = io.WriteString(p, "logged\n")
	}
	var piped strings.Builder
	if load(&piped); piped.String() != "logged\n" {
		t.Errorf("output to a pipe = %q, expected only the log line", piped.String())
	}

	screen, terminal, err := pty.Open()
	if err != nil {
		t.Skip("cannot open a pseudo-terminal:", err)
	}
	defer screen.Close()
	defer terminal.Close()
	load(terminal)
	waitForLine(t, bufio.NewScanner(screen), `Loading +50%.*\r +\rlogged$`)
}
