//go:build linux

package fault

import (
	"context"
	"crypto/sha256"
	"crypto/sha512"
	"errors"
	"flag"
	"fmt"
	"io/fs"
	"math/rand/v2"
	"net/http"
	"os"
	"path"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"offing/internal/testutil/mirrortest"
	"offing/internal/testutil/osvtest"
	"offing/storage"
	"offing/storage/s3"
)

var (
	minResponses = flag.Int64("requests", 1000, "minimum number of responses that TestFaults checks")
	seed         = flag.Uint64("seed", 1, "random seed of TestFaults")
)

// faultRun is one run of TestFaults, with two replicas on one bucket. The first replica is never killed, so that
// resource leaks accumulate in it.
type faultRun struct {
	*simulation
	*fakeServices
	t             *testing.T
	clocks        *sharedClocks
	replicas      []*replica
	clients       []*mirrortest.Client
	faultDuration time.Duration
	workers       uint64

	// installLock is read-locked during each simulated install.
	installLock sync.RWMutex

	// store accesses the bucket without faults. syncedChangeKeys are the rule changes that both replicas have read, and
	// damagedKeys the objects that a scenario has deleted or damaged.
	store                         *storage.Store
	syncedChangeKeys, damagedKeys map[string]bool
	oldExport                     *osvtest.Export

	responseCount, wrongResponseCount, shrunkenExportCount atomic.Int64
	// lostRules is a set of the results of listLostRules.
	lostRules map[string]bool
	// statuses counts responses by HTTP status. Index 0 counts failed or truncated responses.
	statuses [600]atomic.Int64
}

func newFaultRun(t *testing.T) (run *faultRun, addReplica func() *replica) {
	clocks, file := newClocks(t)
	run = &faultRun{
		t: t, clocks: clocks, simulation: newSimulation(*seed, clocks.getTime, osvtest.NewExport()), faultDuration: 400 * time.Millisecond, workers: 12,
		syncedChangeKeys: map[string]bool{}, damagedKeys: map[string]bool{}, lostRules: map[string]bool{}, oldExport: osvtest.NewExport(),
	}
	if *minResponses > 100_000 {
		run.faultDuration, run.workers = 3*time.Second, 48
	}
	run.getClockSkew = func(replica int) time.Duration { return time.Duration(clocks.skew[replica].Load()) }
	addOldAdvisories(run.protocols, run.now(), run.oldExport, run.simulation.osv)
	run.fakeServices = newFakeServices(t, run.protocols, run.simulation.osv, clocks.getTime)
	addReplica = func() *replica {
		return startReplica(t, len(run.replicas), file, slices.Concat(run.env, []string{
			"OFFING_REFRESH=1s", "OFFING_OSV_REFRESH=1s", "OFFING_LIMITS_STALL=3s", "OFFING_LIMITS_MEMORY=8MiB", "OFFING_AUDIT_RETENTION=400d",
		})...)
	}
	for range 2 {
		r := addReplica()
		run.replicas, run.clients = append(run.replicas, r), append(run.clients, r.Client)
	}
	run.bucket.Setenv(t)
	var err error
	run.store, err = s3.OpenStore(t.Context(), storage.Options{Location: run.bucket.Location, Endpoint: run.bucket.Endpoint, CacheDir: t.TempDir()})
	assertNoError(t, err)
	t.Cleanup(func() { run.store.Close(context.Background()) })
	return run, addReplica
}

func TestFaults(t *testing.T) {
	run, addReplica := newFaultRun(t)
	run.waitForConvergence()
	before, startTime := run.getIdleUsage(), time.Now()
	stop := run.startLoad()
	defer stop()

	scenarios, injectionCounts := run.listScenarios(), map[string]int{}
	var warm resourceUsage
	for round := 0; round == 0 || run.responseCount.Load() < *minResponses && !t.Failed(); round++ {
		run.random.Shuffle(len(scenarios), func(i, j int) { scenarios[i], scenarios[j] = scenarios[j], scenarios[i] })
		for i, first := range scenarios {
			concurrent := []faultScenario{first}
			if second := pickRandom(run.random, scenarios); run.random.IntN(2) == 0 && second.name != first.name {
				concurrent = append(concurrent, second)
			}
			run.runScenarios(concurrent, injectionCounts)
			if i%12 == 11 || i == len(scenarios)-1 {
				run.waitForConvergence()
				run.changeRules(t.Context())
				time.Sleep(run.faultDuration / 2) // Run load with no fault and converged replicas, where the model requires an exact response to every request.
			}
		}
		now := getResourceUsage(run.clients[0])
		if round <= 1 {
			warm = now
		}
		t.Logf("%d responses in %s; under load: %v", run.responseCount.Load(), time.Since(startTime).Round(time.Second), now)
	}
	stop()

	var after resourceUsage
	waitForSuccess(t, func() error {
		// The tolerance covers the connections to S3 and OSV, which are polled continuously.
		if after = run.getIdleUsage(); after.goroutines > before.goroutines+20 || after.descriptors > before.descriptors+8 {
			return fmt.Errorf("resource leak: idle usage before the run: %v; after: %v", before, after)
		}
		return nil
	})
	if after.heap > warm.heap*3/2+32 {
		t.Errorf("memory grew from %v to %v", warm, after)
	}
	// A new replica has no local state, so it knows only what is in the bucket.
	newReplica := addReplica()
	run.recordLostRules(append(run.clients, newReplica.Client))
	run.reportResults(run.readAuditLog(newReplica.Client), run.assertBlobsMatchDigests())
	t.Logf("faults: %v\nidle before: %v\nidle after:  %v", injectionCounts, before, after)
}

// reportResults logs the counts of the run. It fails unless there are no violations, and the run could have had each kind.
func (run *faultRun) reportResults(audit auditComparison, blobCount int) {
	t, statusCounts := run.t, map[int]int64{}
	for status := range run.statuses {
		if n := run.statuses[status].Load(); n > 0 {
			statusCounts[status] = n
		}
	}
	var blockCount, exceptionCount, revocationCount int
	for _, r := range run.rules {
		if r == r.release.block {
			blockCount++
		} else if exceptionCount++; r.revocation.ackTick > 0 {
			revocationCount++
		}
	}
	t.Logf("seed %d\nwrong responses: %d of %d; by status %v\nlost rules: %d of %d blocks, %d exceptions and %d revocations\n"+
		"unmarked lost events: %d of %d downloads; %d are lost and marked, %d lie outside every marked interval\n"+
		"%d objects were deleted or damaged, %d shrunken exports were downloaded, %d stored files were verified",
		*seed, run.wrongResponseCount.Load(), run.responseCount.Load(), statusCounts, len(run.lostRules), blockCount, exceptionCount, revocationCount,
		audit.countUnmarked(), len(run.downloads.completed), audit.markedLostCount, audit.outsideGapCount,
		len(run.damagedKeys), run.shrunkenExportCount.Load(), blobCount)
	for lost := range run.lostRules {
		t.Errorf("a replica has lost %s", lost)
	}
	if lost := audit.unmarkedLost; len(lost) > 0 {
		t.Errorf("%d downloads have no audit event and lie in no marked interval, from %v to %v; the test destroyed the first one's segment: %t",
			len(lost), lost[0], lost[len(lost)-1], run.downloads.destroyed[lost[0].userAgent])
	}
	if count := audit.unmarkedExposureCount; count > 0 {
		t.Errorf("exposure omits %d downloads that lie in no marked interval", count)
	}
	if lost := audit.avoidableLost; len(lost) > 0 {
		t.Errorf("%d audit events are marked as lost although no fault explains it, from %v to %v", len(lost), lost[0], lost[len(lost)-1])
	}
	for name, count := range map[string]int{
		"allowed response": int(statusCounts[http.StatusOK]), "denied response": int(statusCounts[http.StatusForbidden]),
		"block": blockCount, "exception": exceptionCount, "revocation": revocationCount, "recorded download": audit.recordedCount,
		"damaged object": len(run.damagedKeys), "shrunken export": int(run.shrunkenExportCount.Load()), "stored file": blobCount,
	} {
		if count == 0 {
			t.Errorf("the run had no %s, so it proves nothing about that", name)
		}
	}
}

// startLoad runs simulated installs until stop is called.
func (run *faultRun) startLoad() (stop func()) {
	ctx, cancel := context.WithCancel(context.Background())
	var workers sync.WaitGroup
	for i := range run.workers {
		workers.Go(func() {
			for random := rand.New(rand.NewPCG(*seed, i+1)); ctx.Err() == nil; {
				run.installLock.RLock()
				run.simulateInstall(random, run.clients, run.recordResponse)
				run.installLock.RUnlock()
			}
		})
	}
	return func() {
		cancel()
		workers.Wait()
	}
}

func (run *faultRun) recordResponse(resp mirrortest.Response, err error) {
	run.responseCount.Add(1)
	if resp.Err != nil {
		resp.Status = 0
	}
	run.statuses[resp.Status].Add(1)
	if err != nil && run.wrongResponseCount.Add(1) <= 10 {
		run.t.Errorf("seed %d: %v", *seed, err)
	}
}

// runScenarios activates scenarios for faultDuration. Meanwhile it changes the upstreams, advances the simulated time
// by one day, and changes the rules.
func (run *faultRun) runScenarios(scenarios []faultScenario, injectionCounts map[string]int) {
	run.applyEvent(func() { run.lastFaultTick = ongoing })
	deadline := time.Now().Add(run.faultDuration)
	for _, h := range scenarios {
		injectionCounts[h.name]++
		defer h.inject()()
	}
	run.addProject()
	run.flagAsMalware(run.pickUndeniedRelease())
	run.removeRelease(run.pickUndeniedRelease())
	for range 3 {
		run.publishRelease(pickRandom(run.random, run.projects), 3+run.random.IntN(5))
	}
	run.applyEvent(func() { run.clocks.offset.Add(int64(day)) })

	ctx, cancel := context.WithDeadline(context.Background(), deadline)
	defer cancel()
	run.changeRules(ctx)
	<-ctx.Done()
}

// changeRules blocks a release, allows two held ones, and revokes an active exception. Each change goes through a random
// replica.
func (run *faultRun) changeRules(ctx context.Context) {
	p, r := run.pickUndeniedRelease()
	replica := run.random.IntN(len(run.clients))
	run.blockRelease(ctx, p, r, replica, run.clients[replica])
	for range 2 {
		p, replica = pickRandom(run.random, run.projects), run.random.IntN(len(run.clients))
		if ctx.Err() == nil {
			run.allowRelease(ctx, p, run.publishRelease(p, 0), 1+run.random.IntN(8), replica, run.clients[replica])
		}
	}
	exceptions := slices.DeleteFunc(slices.Clone(run.rules), func(r *rule) bool { return r != r.release.exception || !r.isActive(run.now()) })
	if replica = run.random.IntN(len(run.clients)); len(exceptions) > 0 && ctx.Err() == nil {
		run.revokeException(ctx, pickRandom(run.random, exceptions), replica, run.clients[replica])
	}
}

// waitForConvergence waits until every replica has loaded and stored all events so far.
func (run *faultRun) waitForConvergence() {
	run.t.Helper()
	run.applyEvent(func() { run.lastFaultTick = run.tick })
	var syncPoint logicalTime
	changes := run.listObjects("changes/")
	run.recordLostRules(run.clients)
	run.applyEvent(func() { syncPoint = logicalTime{run.tick, run.now()} })
	for i, c := range run.clients {
		waitForSuccess(run.t, func() error {
			if err := checkReady(c); err != nil {
				return err
			}
			for _, p := range run.protocols {
				c.Get(p.getIndexPath("absent")) // The first request starts the syncs of an optional ecosystem.
				// Require a sync more than one second later, so that the upstream's Retry-After has expired too.
				synced := int64(c.GetMetric("offing_advisories_synced_timestamp_seconds", `ecosystem="`+p.id+`"`))
				if synced <= syncPoint.time.Unix()+1 || synced > run.now().Unix() {
					return fmt.Errorf("replica %d has not synced the advisories of %s", i, p.id)
				}
			}
			return run.checkConverged(run.clients, i, syncPoint)
		})
	}
	// Pause the load, which would keep producing confirmation times to store.
	run.installLock.Lock()
	defer run.installLock.Unlock()
	for _, c := range run.clients {
		waitForMetric(run.t, c, "offing_store_up", 1)
		waitForMetric(run.t, c, "offing_unsaved_packages", 0)
	}
	run.applyEvent(func() { run.lastSync = syncPoint })
	for _, change := range changes {
		run.syncedChangeKeys[change.Key] = true
	}
}

// resourceUsage has heap and resident in MiB. heap is the garbage collector's goal: twice the live heap.
type resourceUsage struct{ goroutines, descriptors, heap, resident int }

func (u resourceUsage) String() string {
	return fmt.Sprintf("%d goroutines, %d descriptors, heap goal %d MiB, resident %d MiB", u.goroutines, u.descriptors, u.heap, u.resident)
}

func getResourceUsage(c *mirrortest.Client) resourceUsage {
	return resourceUsage{
		int(c.GetMetric("go_goroutines")), int(c.GetMetric("process_open_fds")),
		int(c.GetMetric("go_memstats_next_gc_bytes")) >> 20, int(c.GetMetric("process_resident_memory_bytes")) >> 20,
	}
}

// getIdleUsage closes the idle connections to and from the first replica, and returns its resource usage.
func (run *faultRun) getIdleUsage() resourceUsage {
	for _, l := range append([]*faultServer{run.s3, run.fakeServices.osv}, run.upstreams...) {
		l.Config.SetKeepAlivesEnabled(false)
		l.Config.SetKeepAlivesEnabled(true)
	}
	run.clients[0].CloseIdle()
	http.DefaultClient.CloseIdleConnections()
	time.Sleep(100 * time.Millisecond)
	return getResourceUsage(run.clients[0])
}

// retryUntilSettled calls attempt until it succeeds and reports isSettled. After settleTimeout, success is enough.
func (run *faultRun) retryUntilSettled(attempt func() (isSettled bool, err error)) {
	const settleTimeout = 45 * time.Second
	startTime := time.Now()
	waitForSuccess(run.t, func() error {
		isSettled, err := attempt()
		if err == nil && !isSettled && time.Since(startTime) < settleTimeout {
			time.Sleep(200 * time.Millisecond)
			return errors.New("the result has not settled")
		}
		return err
	})
}

// recordLostRules adds to run.lostRules the acknowledged changes that one of clients still lacks after it had time to
// load them.
func (run *faultRun) recordLostRules(clients []*mirrortest.Client) {
	for _, c := range clients {
		var lost []string
		run.retryUntilSettled(func() (_ bool, err error) {
			lost, err = run.listLostRules(run.t.Context(), c)
			return len(lost) == 0, err
		})
		for _, description := range lost {
			run.lostRules[description] = true
		}
	}
}

// readAuditLog compares the downloads with the audit log, after the replicas had time to store their queued events.
func (run *faultRun) readAuditLog(c *mirrortest.Client) (comparison auditComparison) {
	run.retryUntilSettled(func() (_ bool, err error) {
		comparison, err = run.downloads.compareWithAuditLog(run.t.Context(), c)
		return comparison.countUnmarked()+len(comparison.avoidableLost) == 0, err
	})
	return comparison
}

// assertBlobsMatchDigests hashes every blob in the bucket and the local caches, except those that a scenario
// damaged, and returns their number.
func (run *faultRun) assertBlobsMatchDigests() (count int) {
	verify := func(key string, content []byte, err error) {
		assertNoError(run.t, err)
		count++
		if name := path.Base(key); name != fmt.Sprintf("%x", sha256.Sum256(content)) && name != fmt.Sprintf("%x", sha512.Sum512(content)) {
			run.t.Errorf("the content of %s does not match the digest in its name", key)
		}
	}
	for _, object := range run.listObjects("blobs/") {
		if !run.damagedKeys[object.Key] {
			content, err := storage.ReadAll(run.t.Context(), run.store.Objects, object.Key)
			verify(object.Key, content, err)
		}
	}
	for _, r := range run.replicas {
		assertNoError(run.t, filepath.WalkDir(r.dir, func(name string, entry fs.DirEntry, err error) error {
			if err == nil && strings.Contains(name, "/blobs/") && !entry.IsDir() {
				content, err := os.ReadFile(name)
				verify(name, content, err)
			}
			return nil // The replica is still running, so temporary files can disappear during the walk.
		}))
	}
	return count
}
