package main

import (
	"cmp"
	"encoding/json/v2"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"time"
)

func newCommandsSuite() suite {
	return suite{name: "commands", title: "Commands, as whole processes, against a warm mirror", rows: []row{
		{"explain", "`explain` of a held version", measureExplain},
		{"check-2000", "`check` of a lockfile of 2,000 entries", newCheckMeasurement(2000, 300*time.Millisecond)},
		{"doctor", "`doctor` after `setup`, with the clients on PATH", measureDoctor},
	}}
}

func newLargeCommandsSuite() suite {
	return suite{name: "commands", title: "Commands at ten times the usual size", wide: true, rows: []row{
		{"check-20000", "`check` of a lockfile of 20,000 entries", newCheckMeasurement(20_000, 3*time.Second)},
	}}
}

// timeProcess runs cmd and returns an error unless it exits with status and its output contains text.
func timeProcess(cmd *exec.Cmd, status int, text string) (timing, error) {
	stdout, duration, err := runTimedCommand(cmd, status)
	if err != nil {
		return timing{}, err
	}
	if !strings.Contains(stdout, text) {
		return timing{}, fmt.Errorf("the output of %s does not contain %q:\n%s", cmd, text, truncateOutput([]byte(stdout)))
	}
	return timing{duration, cmd.ProcessState.UserTime() + cmd.ProcessState.SystemTime()}, nil
}

// measureCommand reports the median of n runs, after one warm-up run.
func measureCommand(o *offingServer, n int, limit time.Duration, run func() (timing, error)) (result, error) {
	if _, err := run(); err != nil {
		return result{}, err
	}
	before, timings := o.pid.waitUntilIdle(), make([]timing, n)
	for i := range timings {
		var err error
		if timings[i], err = run(); err != nil {
			return result{}, err
		}
	}
	r := newDurationResult(computeMedianTiming(timings).latency, limit)
	r.addCell("CPU", fmt.Sprintf("command %s, mirror %s", formatDuration(computeMedianTiming(timings).cpu), formatDuration((o.pid.getCPUTime()-before)/time.Duration(n))))
	return r, nil
}

func measureExplain(b *benchmark) (result, error) {
	o, err := b.getSharedOffing()
	if err != nil {
		return result{}, err
	}
	p, err := b.getSharedPackage(npm1MB)
	if err != nil {
		return result{}, err
	}
	return measureCommand(o, 10*b.rounds, 30*time.Millisecond, func() (timing, error) {
		return timeProcess(b.newUserCommand(o, "explain", "npm:"+p.name+"@"+p.quarantined[0]), 1, "held")
	})
}

// newCheckMeasurement pins a different package in each lockfile entry, and a quarantined version in 1% of them.
func newCheckMeasurement(entries int, limit time.Duration) func(*benchmark) (result, error) {
	return func(b *benchmark) (result, error) {
		o, err := b.getSharedOffing()
		if err != nil {
			return result{}, err
		}
		lock, quarantined := lockfile{Version: 3, Packages: map[string]lockfileEntry{"": {}}}, 0
		for i, p := range b.publishBulkPackages(entries) {
			version := p.getNewestAllowed()
			if i%100 == 0 {
				version, quarantined = p.quarantined[0], quarantined+1
			}
			lock.Packages["node_modules/"+p.name] = lockfileEntry{version, o.newTarballRequest(p, version).url}
		}
		text, err := json.Marshal(lock, json.Deterministic(true))
		if err != nil {
			return result{}, err
		}
		file := filepath.Join(b.tempDir, fmt.Sprint("lock-", entries), "package-lock.json")
		if err := writeFile(file, text); err != nil {
			return result{}, err
		}
		// The totals are verified as JSON, because the wording of the text output differs between releases.
		var report struct {
			Summary map[string]int `json:"summary"`
		}
		output, err := runCommand(b.newUserCommand(o, "check", "--json", file), 1)
		if err := errors.Join(err, json.Unmarshal([]byte(output), &report)); err != nil {
			return result{}, err
		}
		if report.Summary["allowed"] != entries-quarantined || report.Summary["not_allowed"] != quarantined {
			return result{}, fmt.Errorf("check summary = %v, expected %d of %d entries to be denied", report.Summary, quarantined, entries)
		}
		return measureCommand(o, b.rounds, limit, func() (timing, error) { return timeProcess(b.newUserCommand(o, "check", file), 1, "") })
	}
}

func measureDoctor(b *benchmark) (result, error) {
	o, err := b.getSharedOffing()
	if err != nil {
		return result{}, err
	}
	home, err := b.createDirectory("home")
	if err != nil {
		return result{}, err
	}
	realHome, _ := os.UserHomeDir() // Without a home directory, doctor only reports that rustup's cargo fails.
	newHomeCommand := func(args ...string) *exec.Cmd {
		cmd := b.newUserCommand(o, args...)
		cmd.Dir, cmd.Env = home, append(cmd.Env, "HOME="+home, "RUSTUP_HOME="+cmp.Or(os.Getenv("RUSTUP_HOME"), filepath.Join(realHome, ".rustup")))
		return cmd
	}
	setupCommand := newHomeCommand("setup")
	if !b.anonymous {
		setupCommand = newHomeCommand("setup", "--token-stdin")
		setupCommand.Stdin = strings.NewReader(o.token + "\n")
	}
	// Status 1 means that this machine's environment makes a client bypass the mirror.
	if _, err := runCommand(setupCommand, 0); err != nil && setupCommand.ProcessState.ExitCode() != 1 {
		return result{}, err
	}
	// The findings of doctor, and therefore its exit status, depend on the machine.
	probe := newHomeCommand("doctor", "--json")
	text, _ := probe.Output()
	var report struct {
		Clients []struct {
			Name     string `json:"name"`
			Mirrored bool   `json:"mirrored"`
		} `json:"clients"`
	}
	if err := json.Unmarshal(text, &report); err != nil {
		return result{}, fmt.Errorf("parse the output of doctor --json: %w", err)
	}
	var clients []string
	anyMirrored := false
	for _, client := range report.Clients {
		clients, anyMirrored = append(clients, client.Name), anyMirrored || client.Mirrored
	}
	if !anyMirrored {
		return result{}, fmt.Errorf("doctor reports that none of the clients %q uses the mirror", clients)
	}
	r, err := measureCommand(o, b.rounds, 3*time.Second, func() (timing, error) {
		return timeProcess(newHomeCommand("doctor"), probe.ProcessState.ExitCode(), "")
	})
	r.addCell("Clients", strings.Join(clients, ", "))
	return r, err
}
