package download

import (
	"cmp"
	"context"
	"maps"
	"net/http"
	"strconv"
	"time"

	"offing/internal/lib/flight"
)

const (
	// A response of up to maxDelayedSize bytes waits up to gateDelay for the check, so that a denial can usually be an
	// ordinary error response.
	maxDelayedSize = 8 << 20
	gateDelay      = 3 * time.Second
	// While only the check is outstanding, keepAliveSize bytes are sent every keepAliveInterval, so that the client
	// does not time out. At least half of the tail is always withheld.
	keepAliveSize     = 64
	keepAliveInterval = time.Second
)

// Gate keeps a response incomplete until a check that needs the whole file has passed.
type Gate struct {
	// Check runs concurrently with the response, once that has its first output. The file is then stored or being fetched.
	Check func(context.Context) error
	// OnStart is called before the first byte is sent.
	OnStart func()
}

// ServeResponse calls serve, and passes its output to w. If the check fails, it returns the error if nothing has been
// sent, and otherwise aborts the connection with the end of the body withheld.
func (g Gate) ServeResponse(w http.ResponseWriter, r *http.Request, serve func(http.ResponseWriter) error) error {
	ctx, cancel := context.WithCancel(r.Context())
	out := &gatedWriter{Gate: g, ctx: ctx, w: w, header: http.Header{}, isRange: r.Header["Range"] != nil}
	defer func() {
		if cancel(); out.check != nil {
			<-out.check.Done()
		}
	}()
	if err := serve(out); err != nil {
		return err
	}
	out.WriteHeader(http.StatusOK)
	err := out.waitAndSendTail()
	if err != nil && out.isStarted {
		panic(http.ErrAbortHandler)
	}
	return err
}

// gatedWriter is the http.ResponseWriter of a Gate. It discards its input if the check has failed before the start.
type gatedWriter struct {
	Gate
	ctx     context.Context
	w       http.ResponseWriter
	header  http.Header
	isRange bool

	check     *flight.Job
	isStarted bool
	tail      []byte
}

func (g *gatedWriter) Header() http.Header { return g.header }

func (g *gatedWriter) WriteHeader(status int) {
	if g.check != nil {
		return
	}
	g.check = flight.Start(func() (struct{}, error) { return struct{}{}, g.Check(g.ctx) })
	switch size, err := strconv.ParseInt(g.header.Get("Content-Length"), 10, 64); {
	case g.isRange || status != http.StatusOK || err == nil && size <= maxBufferedSize:
		<-g.check.Done()
	case size <= maxDelayedSize:
		g.check.WaitWithTimeout(gateDelay, nil)
	}
	if g.isStarted = !g.check.IsDone() || g.hasPassed(); g.isStarted {
		g.OnStart()
		maps.Copy(g.w.Header(), g.header)
		g.w.WriteHeader(status)
	}
}

func (g *gatedWriter) hasPassed() bool {
	if !g.check.IsDone() {
		return false
	}
	_, err := g.check.Wait(context.Background())
	return err == nil
}

func (g *gatedWriter) Write(p []byte) (int, error) {
	g.WriteHeader(http.StatusOK)
	switch {
	case !g.isStarted:
		return len(p), nil
	case len(g.tail) == 0 && g.hasPassed():
		return g.w.Write(p)
	}
	g.tail = append(g.tail, p...)
	return len(p), g.sendFromTail(len(g.tail) - withheldTailSize)
}

// FlushError implements the optional method that http.ResponseController calls.
func (g *gatedWriter) FlushError() error {
	if g.WriteHeader(http.StatusOK); !g.isStarted {
		return nil
	}
	return http.NewResponseController(g.w).Flush()
}

func (g *gatedWriter) sendFromTail(size int) error {
	if size <= 0 {
		return nil
	}
	_, err := g.w.Write(g.tail[:size])
	g.tail = append(g.tail[:0], g.tail[size:]...)
	return err
}

// waitAndSendTail waits for the check, and completes the response if it passes.
func (g *gatedWriter) waitAndSendTail() error {
	ticker := time.NewTicker(keepAliveInterval)
	defer ticker.Stop()
	for !g.check.IsDone() {
		select {
		case <-g.check.Done():
		case <-ticker.C:
			if err := cmp.Or(g.sendFromTail(min(keepAliveSize, len(g.tail)-withheldTailSize/2)), g.FlushError()); err != nil {
				return err
			}
		}
	}
	if _, err := g.check.Wait(context.Background()); err != nil {
		return err
	}
	return g.sendFromTail(len(g.tail))
}
