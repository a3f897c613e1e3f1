//go:build linux

package fault

import (
	"context"
	"flag"
	"fmt"
	"io"
	"log/slog"
	"net"
	"net/http"
	"net/http/httptest"
	"net/http/httputil"
	"net/url"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"

	"offing/internal/config"
	"offing/internal/server"
	"offing/internal/testutil/builtin"
	"offing/internal/testutil/fake"
	"offing/internal/testutil/mirrortest"
	"offing/internal/testutil/s3test"
	"offing/internal/testutil/wait"
)

// replicaVariable makes the test binary run as a replica: the server of `offing serve`, with a clock that the test
// controls. Its value is the replica's index.
const replicaVariable = "FAULTTEST_REPLICA"

func TestMain(m *testing.M) {
	if index, err := strconv.Atoi(os.Getenv(replicaVariable)); err == nil {
		fmt.Fprintln(os.Stderr, "the replica exited:", serveReplica(index))
		os.Exit(1)
	}
	flag.Parse()
	os.Exit(m.Run())
}

func serveReplica(index int) error {
	go func() { // Standard input closes when the test process exits for any reason.
		_, _ = io.Copy(io.Discard, os.Stdin)
		os.Exit(0)
	}()
	listener, err := net.FileListener(os.NewFile(3, "listener"))
	if err != nil {
		return err
	}
	clocks, err := mapClocks(os.NewFile(4, "clocks"))
	if err != nil {
		return err
	}
	cfg := server.NewConfig(builtin.Ecosystems)
	err = config.Load(config.Sources{Env: os.Getenv}, cfg.ListSections()...)
	if err != nil {
		return err
	}
	mirror, err := server.New(context.Background(), server.Options{
		Config:     cfg,
		Now:        func() time.Time { return clocks.getTime().Add(time.Duration(clocks.skew[index].Load())) },
		Log:        slog.New(slog.NewTextHandler(os.Stderr, &slog.HandlerOptions{Level: slog.LevelWarn})),
		AdminToken: mirrortest.AdminToken,
	})
	if err != nil {
		return err
	}
	return mirror.Serve(context.Background(), listener)
}

// sharedClocks lives in memory that all processes map. offset is the simulated time minus real time, and skew is each
// replica's clock minus the simulated time.
type sharedClocks struct {
	offset atomic.Int64
	skew   [3]atomic.Int64
}

func (c *sharedClocks) getTime() time.Time {
	return time.Now().Add(time.Duration(c.offset.Load())).UTC()
}

func mapClocks(file *os.File) (*sharedClocks, error) {
	memory, err := unix.Mmap(int(file.Fd()), 0, int(unsafe.Sizeof(sharedClocks{})), unix.PROT_READ|unix.PROT_WRITE, unix.MAP_SHARED)
	if err != nil {
		return nil, err
	}
	return (*sharedClocks)(unsafe.Pointer(&memory[0])), nil
}

// faultServer is a loopback server with fault injection. Unlike fake.Server, it does not record requests, and removing
// a fault releases the stalled requests.
type faultServer struct {
	*httptest.Server
	fault atomic.Pointer[fake.Fault]
	// faultCount is the number of requests that were passed to a fault.
	faultCount atomic.Int64
}

func newFaultServer(t *testing.T, h http.Handler, now func() time.Time) *faultServer {
	l := &faultServer{}
	l.Server = httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if now != nil {
			w.Header().Set("Date", now().UTC().Format(http.TimeFormat))
		}
		if fault := l.fault.Load(); fault != nil {
			l.faultCount.Add(1)
			(*fault)(w, r, h)
		} else {
			h.ServeHTTP(w, r)
		}
	}))
	t.Cleanup(func() {
		l.CloseClientConnections()
		l.Close()
	})
	return l
}

// newS3Proxy returns a reverse proxy for S3. It preserves the Host header, which the request signature covers.
func newS3Proxy(t *testing.T, bucket s3test.Bucket) *faultServer {
	target, err := url.Parse(bucket.Endpoint)
	assertNoError(t, err)
	proxy := httputil.NewSingleHostReverseProxy(target)
	proxy.Transport = &http.Transport{MaxIdleConnsPerHost: 64, DisableCompression: true}
	proxy.ErrorLog = slog.NewLogLogger(slog.DiscardHandler, slog.LevelError)
	return newFaultServer(t, proxy, nil)
}

func (l *faultServer) injectFault(fault fake.Fault) (removeFault func()) {
	l.fault.Store(&fault)
	return func() { l.fault.Store(nil) }
}

// injectHang blocks all requests until removeFault is called, and then resets their connections.
func (l *faultServer) injectHang() (removeFault func()) {
	removed := make(chan struct{})
	restore := l.injectFault(func(w http.ResponseWriter, r *http.Request, next http.Handler) {
		select {
		case <-removed:
		case <-r.Context().Done():
		}
		fake.ResetConnection(w, r, next)
	})
	return sync.OnceFunc(func() {
		restore()
		close(removed)
	})
}

// fakeServices are the services that replicas connect to.
type fakeServices struct {
	bucket    s3test.Bucket
	s3, osv   *faultServer
	upstreams []*faultServer
	// env points a replica at the services, as NAME=value.
	env []string
}

func newFakeServices(t *testing.T, protocols []*protocol, osv http.Handler, now func() time.Time) *fakeServices {
	s := &fakeServices{bucket: s3test.New(t), osv: newFaultServer(t, osv, now)}
	s.s3 = newS3Proxy(t, s.bucket)
	s.env = append(s3test.GetEnv(), "OFFING_STORAGE="+s.bucket.Location, "OFFING_S3_ENDPOINT="+s.s3.URL, "OFFING_OSV_SOURCE="+s.osv.URL,
		"OFFING_ADMIN_TOKEN="+mirrortest.AdminToken)
	for i, p := range protocols {
		s.upstreams = append(s.upstreams, newFaultServer(t, p.upstream, now))
		for key, value := range p.listSettings(s.upstreams[i].URL) {
			s.env = append(s.env, strings.ToUpper("OFFING_"+p.id+"_"+key)+"="+value)
		}
	}
	return s
}

// replica is a server process that is restarted whenever it exits, with the same address and directory.
type replica struct {
	*mirrortest.Client
	dir     string
	process atomic.Pointer[os.Process]
	// mustClearCache makes the next process start with an empty cache directory.
	mustClearCache atomic.Bool
}

func newClocks(t *testing.T) (*sharedClocks, *os.File) {
	file, err := os.Create(filepath.Join(t.TempDir(), "clocks"))
	assertNoError(t, err)
	t.Cleanup(func() { file.Close() })
	assertNoError(t, file.Truncate(int64(unsafe.Sizeof(sharedClocks{}))))
	clocks, err := mapClocks(file)
	assertNoError(t, err)
	return clocks, file
}

func startReplica(t *testing.T, index int, clockFile *os.File, env ...string) *replica {
	listener, err := net.ListenTCP("tcp", &net.TCPAddr{IP: net.IPv4(127, 0, 0, 1)})
	assertNoError(t, err)
	defer listener.Close()
	socket, err := listener.File()
	assertNoError(t, err)
	program, err := os.Executable()
	assertNoError(t, err)
	r := &replica{Client: mirrortest.NewClient(t, listener.Addr().String()), dir: t.TempDir()}
	ctx, stop := context.WithCancel(context.Background())
	var supervisor sync.WaitGroup
	supervisor.Go(func() {
		for ctx.Err() == nil {
			if r.mustClearCache.Swap(false) {
				os.RemoveAll(filepath.Join(r.dir, "cache"))
			}
			var output tailBuffer
			cmd := exec.CommandContext(ctx, program)
			cmd.Env = append([]string{replicaVariable + "=" + strconv.Itoa(index), "HOME=" + r.dir, "TMPDIR=" + r.dir,
				"OFFING_S3_CACHE_DIR=" + filepath.Join(r.dir, "cache"), "GORACE=halt_on_error=1"}, env...)
			cmd.ExtraFiles, cmd.Stderr = []*os.File{socket, clockFile}, &output
			if _, err := cmd.StdinPipe(); err != nil || cmd.Start() != nil {
				continue
			}
			r.process.Store(cmd.Process)
			_ = cmd.Wait()
			// A replica may be killed, or exit with 1 if S3 is unavailable at startup. A higher exit code is a panic
			// or a data race.
			if code := cmd.ProcessState.ExitCode(); code > 1 {
				t.Errorf("replica %d crashed with %d:\n%s", index, code, output)
			} else if ctx.Err() != nil && t.Failed() {
				t.Logf("last log lines of replica %d:\n%s", index, output[max(len(output)-3000, 0):])
			}
		}
	})
	t.Cleanup(func() {
		stop()
		supervisor.Wait()
		socket.Close()
	})
	waitForSuccess(t, func() error { return checkReady(r.Client) })
	return r
}

func (r *replica) restartWithEmptyCache() {
	r.mustClearCache.Store(true)
	_ = r.process.Load().Kill() // It fails only if the process has just exited.
}

// limitFileSize makes every write beyond size bytes of a file fail, to simulate a full disk.
func (r *replica) limitFileSize(size uint64) {
	// Prlimit fails only if the process has just exited, and its replacement has no limit.
	_ = unix.Prlimit(r.process.Load().Pid, unix.RLIMIT_FSIZE, &unix.Rlimit{Cur: size, Max: unix.RLIM_INFINITY}, nil)
}

// tailBuffer keeps the last write and the 16 KiB before it.
type tailBuffer []byte

func (t *tailBuffer) Write(p []byte) (int, error) {
	*t = append((*t)[max(len(*t)-16<<10, 0):], p...)
	return len(p), nil
}

func checkReady(c *mirrortest.Client) error {
	if resp := c.Get("/readyz"); resp.Status != http.StatusOK {
		return fmt.Errorf("not ready: %s", resp.ReasonPhrase)
	}
	return nil
}

// waitForSuccess polls attempt until it returns nil, and logs its last error on timeout.
func waitForSuccess(t *testing.T, attempt func() error) {
	t.Helper()
	var err error
	defer func() {
		if err != nil {
			t.Logf("last error: %v", err)
		}
	}()
	wait.UntilTrue(t, "the attempt succeeds", func() bool { err = attempt(); return err == nil })
}

// waitForMetric waits until the metric name has the value expected.
func waitForMetric(t *testing.T, c *mirrortest.Client, name string, expected float64) {
	t.Helper()
	waitForSuccess(t, func() error {
		if actual := c.GetMetric(name); actual != expected {
			return fmt.Errorf("%s = %v, expected %v", name, actual, expected)
		}
		return nil
	})
}

func assertNoError(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}
