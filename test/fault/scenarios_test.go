//go:build linux

package fault

import (
	"errors"
	"fmt"
	"io/fs"
	"net"
	"net/http"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"offing/internal/testutil/fake"
	"offing/internal/testutil/mirrortest"
	"offing/internal/testutil/osvtest"
	"offing/storage"
)

// A faultScenario is a named fault. inject activates it and returns the function that removes it.
type faultScenario struct {
	name   string
	inject func() (removeFault func())
}

func (run *faultRun) listScenarios() []faultScenario {
	upstream := func(inject func(*faultServer) func()) func() func() {
		return func() func() {
			var removeFuncs []func()
			for _, l := range run.upstreams {
				removeFuncs = append(removeFuncs, inject(l))
			}
			return func() {
				for _, removeFault := range removeFuncs {
					removeFault()
				}
			}
		}
	}
	// Every third request succeeds, because without an index no file would be requested.
	intermittently := func(fault fake.Fault) func() func() {
		return upstream(func(l *faultServer) func() {
			return l.injectFault(func(w http.ResponseWriter, r *http.Request, next http.Handler) {
				if l.faultCount.Load()%3 == 0 {
					next.ServeHTTP(w, r)
				} else {
					fault(w, r, next)
				}
			})
		})
	}
	osv := func(fault osvtest.Fault) func() func() {
		return func() func() {
			run.simulation.osv.SetFault(fault)
			return func() { run.simulation.osv.SetFault(osvtest.Healthy) }
		}
	}
	skewClock := func(skewAmount time.Duration, last *int) func() func() {
		return func() func() {
			skew := &run.clocks.skew[run.random.IntN(2)]
			run.applyEvent(func() { *last = ongoing })
			skew.Store(int64(skewAmount))
			return func() {
				skew.Store(0)
				run.applyEvent(func() { *last = run.tick })
			}
		}
	}
	return []faultScenario{
		{"upstream resets", intermittently(fake.ResetConnection)},
		{"upstream stalls", upstream((*faultServer).injectHang)},
		{"upstream 429", intermittently(fake.RespondWithRetryAfter(http.StatusTooManyRequests, 1))},
		{"upstream 500", upstream(func(l *faultServer) func() {
			return l.injectFault(fake.RespondWithStatus(http.StatusInternalServerError))
		})},
		{"upstream truncates", intermittently(fake.TruncateBody)},
		{"upstream corrupts", intermittently(fake.CorruptBody)},
		{"OSV down", osv(osvtest.Down)},
		{"OSV corrupt", osv(osvtest.Corrupt)},
		{"OSV export empty", func() func() { return run.replaceExport(osvtest.NewExport()) }},
		{"OSV export old", func() func() { return run.replaceExport(run.oldExport) }},
		{"S3 slow", func() func() {
			return run.s3.injectFault(func(w http.ResponseWriter, r *http.Request, next http.Handler) {
				time.Sleep(300 * time.Millisecond)
				next.ServeHTTP(w, r)
			})
		}},
		{"S3 down", func() func() { return run.s3.injectFault(fake.ResetConnection) }},
		{"S3 hangs", run.s3.injectHang},
		{"disk full", func() func() {
			r := pickRandom(run.random, run.replicas)
			r.limitFileSize(pickRandom(run.random, []uint64{0, 1 << 10, 100 << 10}))
			return func() { r.limitFileSize(^uint64(0)) }
		}},
		{"S3 full", func() func() {
			return run.s3.injectFault(func(w http.ResponseWriter, r *http.Request, next http.Handler) {
				if r.Method == http.MethodPut || r.Method == http.MethodPost {
					next = http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) { w.WriteHeader(http.StatusInsufficientStorage) })
				}
				next.ServeHTTP(w, r)
			})
		}},
		{"objects missing", func() func() { return run.damageObjects(nil) }},
		{"objects damaged", func() func() {
			return run.damageObjects(pickRandom(run.random, []func([]byte) []byte{
				func(content []byte) []byte { return content[:len(content)/2] },
				func(content []byte) []byte { content[len(content)/2] ^= 1; return content },
			}))
		}},
		{"clock 30 days ahead", skewClock(30*day, &run.lastClockAheadTick)},
		{"clock 2 years ahead", skewClock(730*day, &run.lastClockAheadTick)},
		{"clock behind", skewClock(-5*day, &run.lastClockBehindTick)},
		{"kill -9", func() func() {
			killed := make(chan struct{})
			time.AfterFunc(time.Duration(run.random.Int64N(int64(run.faultDuration))), func() {
				_ = run.replicas[1].process.Load().Kill()
				close(killed)
			})
			return func() { <-killed }
		}},
		{"clients disconnect", func() func() {
			for range 20 {
				conn := sendRawRequests(run.t, pickRandom(run.random, run.clients), run.pickLargeFilePath(), 1)
				time.AfterFunc(time.Duration(run.random.IntN(20))*time.Millisecond, func() {
					_ = conn.SetLinger(0)
					conn.Close()
				})
			}
			return func() {}
		}},
		{"clients read slowly", func() func() {
			for range 5 {
				// These clients never disconnect, so the mirror must close their connections.
				conn := sendRawRequests(run.t, run.clients[0], run.pickLargeFilePath(), 12)
				go func() {
					for err := error(nil); err == nil; time.Sleep(time.Second) {
						_, err = conn.Read(make([]byte, 1))
					}
				}()
			}
			return func() {}
		}},
	}
}

// addOldAdvisories adds the same years-old records to both exports, and twice as many recent ones to current.
func addOldAdvisories(protocols []*protocol, now time.Time, old, current *osvtest.Export) {
	for _, p := range protocols {
		for i := range 60 {
			record := osvtest.NewMalware(fmt.Sprintf("MAL-%s-%d", p.id, i), p.osv, fmt.Sprint(p.namePrefix, "unused", i))
			if record.Modified = now; i%3 == 0 {
				record.Modified = now.AddDate(-3, 0, 0)
				old.AddRecords(record)
			}
			current.AddRecords(record)
		}
	}
}

// replaceExport serves export instead of OSV's. removeFault first waits until a replica has downloaded one of its
// archives, unless another fault prevents that.
func (run *faultRun) replaceExport(export *osvtest.Export) (removeFault func()) {
	downloaded := make(chan struct{})
	markDownloaded := sync.OnceFunc(func() {
		run.shrunkenExportCount.Add(1)
		close(downloaded)
	})
	restore := run.fakeServices.osv.injectFault(func(w http.ResponseWriter, r *http.Request, _ http.Handler) {
		if export.ServeHTTP(w, r); strings.HasSuffix(r.URL.Path, "/all.zip") {
			markDownloaded()
		}
	})
	return func() {
		select {
		case <-downloaded:
		case <-time.After(3 * time.Second):
		}
		restore()
	}
}

// damageObjects applies edit to one random object of each kind, or deletes it if edit is nil. It then restarts the
// second replica with an empty cache, so that it has to read them. removeFault restores the damaged objects of the rule
// log, as an operator would from a backup. The replicas must cope with all other damage.
func (run *faultRun) damageObjects(edit func(content []byte) []byte) (removeFault func()) {
	ctx, backups := run.t.Context(), map[string][]byte{}
	for _, prefix := range []string{"blobs/", "packages/", "osv/", "changes/", "receipts/", "audit/"} {
		// A rule change can be repaired only if a replica has read it. The newest of the other objects are in use.
		objects := slices.DeleteFunc(run.listObjects(prefix), func(o storage.Object) bool {
			return o.Size == 0 || prefix == "changes/" && !run.syncedChangeKeys[o.Key]
		})
		if len(objects) == 0 {
			continue
		}
		slices.SortFunc(objects, func(a, b storage.Object) int { return b.Modified.Compare(a.Modified) })
		key := pickRandom(run.random, objects[:min(len(objects), 30)]).Key
		content, err := storage.ReadAll(ctx, run.store.Objects, key)
		if errors.Is(err, fs.ErrNotExist) {
			continue // A replica has superseded it.
		}
		assertNoError(run.t, err)
		if prefix == "audit/" {
			run.downloads.markDestroyed(content)
		}
		if run.damagedKeys[key] = true; edit == nil {
			assertNoError(run.t, run.store.Objects.Delete(ctx, key))
		} else {
			assertNoError(run.t, storage.WriteAll(ctx, run.store.Objects, key, edit(slices.Clone(content))))
			if prefix == "changes/" || prefix == "receipts/" {
				backups[key] = content
			}
		}
	}
	run.replicas[1].restartWithEmptyCache()
	return func() {
		for key, content := range backups {
			assertNoError(run.t, storage.WriteAll(ctx, run.store.Objects, key, content))
		}
	}
}

// listObjects retries, because a long listing can time out while the S3 server shares the processors with the load.
func (run *faultRun) listObjects(prefix string) (objects []storage.Object) {
	waitForSuccess(run.t, func() (err error) {
		objects, err = run.store.Objects.List(run.t.Context(), prefix)
		return err
	})
	return objects
}

func (run *faultRun) pickLargeFilePath() string {
	p := pickRandom(run.random, run.projects)
	return p.getFilePath(p.name, p.releases[0].version)
}

// sendRawRequests pipelines count GET requests for path on a new connection, and does not read the responses.
func sendRawRequests(t *testing.T, c *mirrortest.Client, path string, count int) *net.TCPConn {
	conn, err := net.Dial("tcp", strings.TrimPrefix(c.URL, "http://"))
	assertNoError(t, err)
	t.Cleanup(func() { conn.Close() })
	_, _ = conn.Write([]byte(strings.Repeat("GET "+path+" HTTP/1.1\r\nHost: localhost\r\n\r\n", count))) // A killed replica resets the connection.
	return conn.(*net.TCPConn)
}
