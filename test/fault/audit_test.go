//go:build linux

package fault

import (
	"errors"
	"fmt"
	"path/filepath"
	"syscall"
	"testing"

	"offing/internal/api"
	"offing/internal/testutil/mirrortest"
	"offing/internal/testutil/wait"
)

func TestExposure_ReplicaKilledDuringS3Outage(t *testing.T) {
	const tarball = "/npm/lib/-/lib-1.0.0.tgz"
	f, stateDir := newCluster(t), t.TempDir()
	startWithState := func() *mirrortest.Process {
		return startServer(t, mirrortest.FindFreeAddress(t), append(f.env, "OFFING_STATE_DIR="+stateDir)...)
	}
	checkExposure := func(p *mirrortest.Process, downloadCount int64, cause api.GapCause) error {
		found, err := newAdminClient(p.Client).FindExposure(t.Context(), api.ExposureQuery{Packages: []string{"npm:lib"}})
		if len(found.Fetches) != 1 || found.Fetches[0].Downloads != downloadCount || len(found.Gaps) != 1 || found.Gaps[0].Cause != cause {
			return errors.Join(err, fmt.Errorf("exposure = %+v, expected %d downloads and a gap with the cause %s", found, downloadCount, cause))
		}
		return nil
	}
	killed := startWithState()
	assertNoError(t, checkResponseBody(killed.Get(tarball), libBytes))
	wait.UntilTrue(t, "the first download is in the store", func() bool {
		return killed.GetMetric("offing_audit_lines_total") > 1 && killed.GetMetric("offing_audit_backlog_bytes") == 0
	})

	resume := f.s3.injectHang()
	defer resume()
	assertNoError(t, checkResponseBody(killed.Get(tarball), libBytes))
	wait.UntilTrue(t, "the second download is in the spool", func() bool {
		files, _ := filepath.Glob(filepath.Join(stateDir, "*", "audit", "*", "*-000000000002-000000000003-*.zst")) // The start is event 0.
		return len(files) > 0
	})
	killed.SendSignal(syscall.SIGKILL)
	killed.Wait()
	resume()

	other := f.startReplica(mirrortest.FindFreeAddress(t))
	assertNoError(t, checkExposure(other, 1, api.GapUnconfirmed))
	startWithState()
	waitForSuccess(t, func() error { return checkExposure(other, 2, api.GapCrash) })
}
