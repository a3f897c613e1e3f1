package main

import (
	"errors"
	"fmt"
	"io/fs"
	"net/http"
	"net/http/httptest"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"syscall"
	"time"
)

func newRunSuite() suite {
	return suite{name: "run", title: "`offing run`, against a warm mirror", rows: []row{
		{"start", "`offing run -- true` in an empty directory", func(b *benchmark) (result, error) { return measureSandboxStart(b, 0, 50*time.Millisecond) }},
		{"repository", "`offing run -- true` in an unchanged repository of 10,000 files", func(b *benchmark) (result, error) {
			return measureSandboxStart(b, 10_000, 150*time.Millisecond)
		}},
		{"install", "`npm install` of 320 packages in the sandbox, with no lockfile or cache, relative to the time outside", func(b *benchmark) (result, error) {
			return measureSandboxInstall(b, 10*b.rounds, 1.15, "npm", "install", "--cache=cache", "--no-audit", "--no-fund", "--no-update-notifier", "--ignore-scripts")
		}},
		{"pnpm", "The same with pnpm", func(b *benchmark) (result, error) {
			return measureSandboxInstall(b, 3*b.rounds, 0, "pnpm", "install", "--store-dir=cache/store", "--config.cache-dir=cache/indexes", "--config.update-notifier=false", "--ignore-scripts")
		}},
		{"tunnel", "1 GiB through a CONNECT tunnel, as a percentage of a direct transfer's speed", func(b *benchmark) (result, error) { return measureSandboxTransfer(b, "--proxytunnel") }},
		{"plain", "1 GiB through the proxy as plain HTTP, as a percentage of a direct transfer's speed", func(b *benchmark) (result, error) { return measureSandboxTransfer(b, "--no-proxytunnel") }},
	}}
}

// newSandboxCommand returns `offing run` with args, in the directory workspace.
func (b *benchmark) newSandboxCommand(o *offingServer, workspace string, args ...string) *exec.Cmd {
	cmd := b.newUserCommand(o, append([]string{"run"}, args...)...)
	cmd.Dir = workspace
	return cmd
}

// createWorkspace returns the shared mirror and a new git repository.
func (b *benchmark) createWorkspace() (*offingServer, string, error) {
	o, err := b.getSharedOffing()
	if err != nil {
		return nil, "", err
	}
	dir, err := b.createDirectory("workspace")
	if err == nil {
		_, err = runCommand(b.newCommand("git", "init", "--quiet", dir), 0)
	}
	return o, dir, err
}

// measureSandboxStart times an empty command in a repository of fileCount files, or in an empty directory if that is 0.
// The first run, which saves the full checkpoint, is not timed.
func measureSandboxStart(b *benchmark, fileCount int, limit time.Duration) (result, error) {
	o, dir, err := b.createWorkspace()
	if err != nil {
		return result{}, err
	}
	if fileCount == 0 {
		err = os.RemoveAll(filepath.Join(dir, ".git"))
	} else {
		err = b.commitGeneratedFiles(dir, fileCount)
	}
	if err != nil {
		return result{}, err
	}
	return measureCommand(o, 10*b.rounds, limit, func() (timing, error) { return timeProcess(b.newSandboxCommand(o, dir, "--", "true"), 0, "") })
}

// commitGeneratedFiles commits fileCount distinct files of 2 KB, 20 to a directory, and packs the repository as a clone is.
func (b *benchmark) commitGeneratedFiles(dir string, fileCount int) error {
	names := []string{".npmrc", ".vscode/settings.json"}
	for i := len(names); i < fileCount; i++ {
		names = append(names, fmt.Sprintf("src/%d/%d/%d.js", i/500, i/20, i))
	}
	for _, name := range names {
		if err := writeFile(filepath.Join(dir, name), fmt.Appendf(nil, "#%2000s\n", name)); err != nil {
			return err
		}
	}
	for _, args := range [][]string{{"add", "--all"}, {"commit", "--quiet", "--message=Add files"}, {"gc", "--quiet"}} {
		options := []string{"-C", dir, "-c", "user.name=Bench", "-c", "user.email=bench@example.test", "-c", "gc.auto=0"}
		if _, err := runCommand(b.newCommand("git", append(options, args...)...), 0); err != nil {
			return err
		}
	}
	return nil
}

// measureSandboxInstall compares an npm client inside and outside the sandbox. command must keep all of its cache in
// the directory "cache".
func measureSandboxInstall(b *benchmark, pairs int, target float64, command ...string) (result, error) {
	t, err := b.getPackageTree()
	if err != nil {
		return result{}, err
	}
	o, dir, err := b.createWorkspace()
	if err != nil {
		return result{}, err
	}
	scratchDir, err := b.createDirectory("scratch")
	if err != nil {
		return result{}, err
	}
	defer os.RemoveAll(scratchDir)
	config := filepath.Join(scratchDir, "npmrc")
	if err := errors.Join(writeProject(dir, "tree-"), writeFile(config, []byte(o.formatNpmrc()))); err != nil {
		return result{}, err
	}
	install := func(cmd *exec.Cmd) (float64, error) {
		syscall.Sync()
		o.pid.waitUntilIdle()
		_, duration, err := runTimedCommand(cmd, 0)
		if err != nil {
			return 0, err
		}
		flat, _ := filepath.Glob(filepath.Join(dir, "node_modules", "tree-*", "package.json"))
		linked, _ := filepath.Glob(filepath.Join(dir, "node_modules", ".pnpm", "tree-*"))
		if installedCount := max(len(flat), len(linked)); installedCount != len(t) {
			return 0, fmt.Errorf("%s installed %d packages of %d", command[0], installedCount, len(t))
		}
		// The files are moved instead of deleted, because ext4 can be slow to create files right after many deletions.
		for _, name := range []string{"node_modules", "package-lock.json", "pnpm-lock.yaml", "cache"} {
			if err := os.Rename(filepath.Join(dir, name), filepath.Join(scratchDir, strconv.Itoa(b.nextCount("scratch")))); err != nil && !errors.Is(err, fs.ErrNotExist) {
				return 0, err
			}
		}
		return float64(duration), nil
	}
	c, err := measurePairs(pairs, func() (float64, error) {
		cmd := b.newCommand(command[0], command[1:]...)
		cmd.Dir, cmd.Env = dir, append(cmd.Env, "NPM_CONFIG_USERCONFIG="+config)
		return install(cmd)
	}, func() (float64, error) {
		return install(b.newSandboxCommand(o, dir, append([]string{"--"}, command...)...))
	})
	if err != nil {
		return result{}, err
	}
	r := result{value: fmt.Sprintf("%.2f", c.ratio), cost: c.ratio}
	if target > 0 {
		r.target, r.meetsTarget = fmt.Sprint(target), c.ratio <= target
	}
	r.addCell("95% interval", fmt.Sprintf("%.3f to %.3f", c.low, c.high))
	r.addCell("Outside", formatDuration(time.Duration(c.referenceMedian)))
	return r, nil
}

func measureSandboxTransfer(b *benchmark, mode string) (result, error) {
	const blocks = 1024
	o, dir, err := b.createWorkspace()
	if err != nil {
		return result{}, err
	}
	block := make([]byte, 1<<20)
	source := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
		w.Header().Set("Content-Length", strconv.Itoa(blocks<<20))
		for range blocks {
			_, _ = w.Write(block) // curl reports a truncated response.
		}
	}))
	defer source.Close()
	args := []string{"--silent", "--fail", "--noproxy", "", "--output", os.DevNull, "--write-out", "%{speed_download}", source.URL}
	speed := func(cmd *exec.Cmd) (float64, error) {
		stdout, runErr := runCommand(cmd, 0)
		perSecond, err := strconv.ParseFloat(stdout, 64)
		return perSecond, errors.Join(runErr, err)
	}
	c, err := measurePairs(3*b.rounds, func() (float64, error) { return speed(b.newCommand("curl", args...)) }, func() (float64, error) {
		return speed(b.newSandboxCommand(o, dir, append([]string{"--allow", source.Listener.Addr().String(), "--", "curl", mode}, args...)...))
	})
	if err != nil {
		return result{}, err
	}
	r := result{value: formatPercent(c.ratio), target: "50%", meetsTarget: c.ratio >= 0.5, cost: 1 / c.ratio}
	r.addCell("95% interval", formatPercent(c.low)+" to "+formatPercent(c.high))
	r.addCell("Outside", formatSize(int(c.referenceMedian))+"/s")
	return r, nil
}
