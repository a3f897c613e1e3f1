package httpapi

import (
	"io"
	"net"
	"net/http"
	"os"
	"time"
)

// chunkSize is the number of bytes that a client must read within each limits.stall period. No timeout covers a
// complete response, because a large file can take hours on a slow connection.
const chunkSize = 512 << 10

// deadlineListener returns connections that time out if the client stops reading, and adds them to limiter.
type deadlineListener struct {
	net.Listener
	limiter      *connLimiter
	stallTimeout time.Duration
}

func (l deadlineListener) Accept() (net.Conn, error) {
	conn, err := l.Listener.Accept()
	if tcp, ok := conn.(*net.TCPConn); ok {
		return &deadlineConn{TCPConn: tcp, stallTimeout: l.stallTimeout, entry: l.limiter.addConn(tcp.Close)}, nil
	}
	return conn, err
}

// deadlineConn manages its own write deadline, and extends it only when less than stallTimeout remains. A small
// response therefore costs one clock read and no timer update.
type deadlineConn struct {
	*net.TCPConn
	stallTimeout time.Duration
	deadline     time.Time
	coalescer    writeCoalescer
	entry        *connEntry
}

func (c *deadlineConn) Read(p []byte) (int, error) {
	n, err := c.TCPConn.Read(p)
	c.entry.addUnadmittedSize(n)
	return n, err
}

func (c *deadlineConn) Close() error {
	c.entry.moveToQueue(nil)
	return c.TCPConn.Close()
}

func (c *deadlineConn) extendDeadline() {
	if time.Until(c.deadline) < c.stallTimeout {
		c.deadline = time.Now().Add(c.stallTimeout + c.stallTimeout/8)
		_ = c.TCPConn.SetWriteDeadline(c.deadline) // If the connection is closed, the write fails too.
	}
}

// SetWriteDeadline does nothing, because net/http would clear the deadline after every request.
func (c *deadlineConn) SetWriteDeadline(time.Time) error { return nil }

func (c *deadlineConn) SetDeadline(t time.Time) error { return c.SetReadDeadline(t) }

func (c *deadlineConn) Write(p []byte) (int, error) {
	if c.coalescer.bufferHead(p) {
		return len(p), nil
	}
	return writeChunks(p, func(p []byte) (int, error) {
		c.extendDeadline()
		n, err := c.coalescer.writeBuffered(c.TCPConn, p)
		c.resetOnTimeout(err)
		return n, err
	})
}

// ReadFrom sends r in chunks, and preserves sendfile, which requires a file inside at most one io.LimitedReader.
func (c *deadlineConn) ReadFrom(r io.Reader) (sent int64, err error) {
	limitedReader, limited := r.(*io.LimitedReader)
	if !limited {
		return io.Copy(struct{ io.Writer }{c}, r)
	}
	for part := (&io.LimitedReader{R: limitedReader.R}); limitedReader.N > 0 && part.N == 0 && err == nil; {
		c.extendDeadline()
		part.N = min(limitedReader.N, chunkSize)
		var n int64
		n, err = c.TCPConn.ReadFrom(part)
		sent, limitedReader.N = sent+n, limitedReader.N-n
	}
	c.resetOnTimeout(err)
	return sent, err
}

// resetOnTimeout resets the connection if err is a timeout, so that the kernel releases the unsent data.
func (c *deadlineConn) resetOnTimeout(err error) {
	if err != nil && os.IsTimeout(err) {
		_ = c.SetLinger(0)
		_ = c.Close()
	}
}

// writeWithDeadline applies stallTimeout to an HTTP/2 stream, which a client can stall while its connection stays
// active.
func writeWithDeadline(w http.ResponseWriter, p []byte, stallTimeout time.Duration) (int, error) {
	stream := http.NewResponseController(w)
	return writeChunks(p, func(p []byte) (int, error) {
		_ = stream.SetWriteDeadline(time.Now().Add(stallTimeout))
		return w.Write(p)
	})
}

func writeChunks(p []byte, write func([]byte) (int, error)) (sent int, err error) {
	for {
		n, err := write(p[sent:min(sent+chunkSize, len(p))])
		if sent += n; err != nil || sent == len(p) {
			return sent, err
		}
	}
}
