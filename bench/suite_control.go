package main

import "time"

func newControlSuite() suite {
	return suite{name: "control", title: "Incident response", rows: []row{
		{"block", "Maximum time from `block` on one replica to a denial on another with the same store directory", measureBlockPropagation},
	}}
}

func (b *benchmark) blockVersion(o *offingServer, name, version string) error {
	_, err := runCommand(b.newAdminCommand(o, "block", "npm:"+name+"@"+version, "--reason", "benchmark"), 0)
	return err
}

// measureBlockPropagation reports the slowest round. Every round after the first starts just after the second replica
// has polled the store, which is the worst case.
func measureBlockPropagation(b *benchmark) (result, error) {
	first, err := b.getSharedOffing()
	if err != nil {
		return result{}, err
	}
	second, err := b.startOffing(first.config)
	if err != nil {
		return result{}, err
	}
	defer second.Stop()
	var maxLatency time.Duration
	for range b.rounds + 1 {
		p, err := b.publishNewPackage(npm10KB)
		if err != nil {
			return result{}, err
		}
		if _, _, err := fileRoute.fetchAndVerify(b, second.server, p); err != nil {
			return result{}, err
		}
		start := time.Now()
		if err := b.blockVersion(first, p.name, p.getNewestAllowed()); err != nil {
			return result{}, err
		}
		if err := b.retryUntilSuccess(10*time.Millisecond, func() error { _, err := b.sendRequest(second.newDeniedRequest(p, p.getNewestAllowed())); return err }); err != nil {
			return result{}, err
		}
		maxLatency = max(maxLatency, time.Since(start))
	}
	return newDurationResult(maxLatency, 5*time.Second), nil
}
