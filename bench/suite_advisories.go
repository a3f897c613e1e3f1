package main

import (
	"encoding/json/v2"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"time"

	"offing/internal/testutil/osvtest"
)

func newAdvisoriesSuite() suite {
	return suite{name: "advisories", title: "Advisories and rules", rows: []row{
		{"first-load", "Start to ready, with an empty store and a local export", measureFirstLoad},
		{"restart", "Restart to ready", measureRestart},
		{"new-advisory", "Indexes rerendered, out of 50, after an advisory for one package", measureNewAdvisory},
		{"new-rule", "Indexes rerendered, out of 50, after a rule for one package", measureNewRule},
	}}
}

// startAndVerify starts a mirror, verifies that it applies advisories as soon as it is ready, and stops it.
func (b *benchmark) startAndVerify(s serverConfig) (*offingServer, error) {
	p, err := b.getSharedPackage(npm10KB)
	if err != nil {
		return nil, err
	}
	o, err := b.startOffing(s)
	if err != nil {
		return nil, err
	}
	defer o.Stop()
	_, err = b.getIndex(o.server, p, o.newIndexRequest(p))
	return o, err
}

func (b *benchmark) measureStartups(s serverConfig, limit time.Duration) (result, error) {
	var cpu []time.Duration
	duration, err := measureMedian(b.rounds, func() (time.Duration, error) {
		o, err := b.startAndVerify(s)
		if err != nil {
			return 0, err
		}
		cpu = append(cpu, o.cmd.ProcessState.UserTime()+o.cmd.ProcessState.SystemTime())
		return o.startupTime, nil
	})
	r := newDurationResult(duration, limit)
	r.addCell("CPU", formatDuration(computeMedian(cpu)))
	return r, err
}

func measureFirstLoad(b *benchmark) (result, error) {
	return b.measureStartups(serverConfig{}, 10*time.Second)
}

func measureRestart(b *benchmark) (result, error) {
	first, err := b.startAndVerify(serverConfig{})
	if err != nil {
		return result{}, err
	}
	return b.measureStartups(first.config, 300*time.Millisecond)
}

// countRerenders counts the indexes that are rendered again after hide has hidden one version of one package.
func (b *benchmark) countRerenders(o *offingServer, hide func(name, version string) error) (result, error) {
	affected, err := b.publishNewPackage(npm10KB)
	if err != nil {
		return result{}, err
	}
	all := append(b.publishBulkPackages(49), affected)
	if err := b.warmIndexes(o.server, all, nil); err != nil {
		return result{}, err
	}
	before, err := b.getRenderCount(o)
	if err != nil {
		return result{}, err
	}
	if err := hide(affected.name, affected.allowed[0]); err != nil {
		return result{}, err
	}
	affected.allowed = affected.allowed[1:]
	if err := b.retryUntilSuccess(100*time.Millisecond, func() error { return b.warmIndexes(o.server, all, nil) }); err != nil {
		return result{}, err
	}
	// Request all indexes once more, because some were requested just before the change took effect.
	if err := b.warmIndexes(o.server, all, nil); err != nil {
		return result{}, err
	}
	after, err := b.getRenderCount(o)
	return result{value: fmt.Sprint(after - before), target: "1", meetsTarget: after-before == 1, cost: float64(after - before)}, err
}

func measureNewRule(b *benchmark) (result, error) {
	o, err := b.getSharedOffing()
	if err != nil {
		return result{}, err
	}
	return b.countRerenders(o, func(name, version string) error { return b.blockVersion(o, name, version) })
}

// measureNewAdvisory adds a record as OSV does between archives: as a JSON file and a line in modified_id.csv.
func measureNewAdvisory(b *benchmark) (result, error) {
	export, err := b.generateOSVExport()
	if err != nil {
		return result{}, err
	}
	dir, err := b.createDirectory("osv")
	if err != nil {
		return result{}, err
	}
	if err := os.CopyFS(dir, os.DirFS(export)); err != nil {
		return result{}, err
	}
	o, err := b.startOffing(serverConfig{env: []string{"OFFING_OSV_SOURCE=" + dir, "OFFING_OSV_REFRESH=1s"}})
	if err != nil {
		return result{}, err
	}
	defer o.Stop()
	return b.countRerenders(o, func(name, version string) error {
		record := osvtest.NewMalware("MAL-BENCH-NEW", "npm", name, version)
		record.Modified = time.Now().UTC()
		text, err := json.Marshal(record)
		if err != nil {
			return err
		}
		list := filepath.Join(dir, "npm", "modified_id.csv")
		changes, err := os.ReadFile(list)
		changes = append(fmt.Appendf(nil, "%s,%s\n", record.Modified.Format(time.RFC3339Nano), record.ID), changes...)
		return errors.Join(err, writeFile(filepath.Join(dir, "npm", record.ID+".json"), text), writeFile(list+".new", changes), os.Rename(list+".new", list))
	})
}
