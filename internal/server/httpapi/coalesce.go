package httpapi

import (
	"context"
	"crypto/tls"
	"io"
	"net"
)

// httpBufferSize is the size of net/http's write buffer. net/http sends a longer response in two system calls: one for
// the header and the start of the body, and one for the remainder.
const httpBufferSize = 4 << 10

// writeCoalescer combines those two calls into one writev, which raises throughput for responses of tens of kilobytes.
type writeCoalescer struct {
	enabled bool
	// head has the bytes of the first write until the second write sends them.
	head []byte
	// parts and buffers are fields so that a write does not allocate.
	parts   [2][]byte
	buffers net.Buffers
}

type connKey struct{}

// withConn implements http.Server.ConnContext.
func withConn(ctx context.Context, conn net.Conn) context.Context {
	if tlsConn, ok := conn.(*tls.Conn); ok {
		conn = tlsConn.NetConn()
	}
	return context.WithValue(ctx, connKey{}, conn)
}

// writeCoalesced writes body to w, the ResponseWriter of c, with coalescing enabled. No bytes remain in the coalescer
// on success.
func (c *deadlineConn) writeCoalesced(w io.Writer, body []byte) (int, error) {
	c.coalescer.enabled = true
	n, err := w.Write(body)
	if c.coalescer.enabled = false; len(c.coalescer.head) > 0 && err == nil {
		_, err = c.Write(nil)
	}
	return n, err
}

// bufferHead buffers p if coalescing is enabled, nothing is buffered yet and p fits in httpBufferSize. It reports
// whether it did.
func (c *writeCoalescer) bufferHead(p []byte) bool {
	if !c.enabled || len(c.head) > 0 || len(p) > httpBufferSize {
		return false
	}
	c.head = append(c.head, p...)
	return true
}

// writeBuffered writes the buffered bytes followed by p, and returns the number of bytes of p that were written.
func (c *writeCoalescer) writeBuffered(conn *net.TCPConn, p []byte) (int, error) {
	headLength := len(c.head)
	if headLength == 0 {
		return conn.Write(p)
	}
	c.parts = [2][]byte{c.head, p}
	c.buffers, c.head = c.parts[:], c.head[:0]
	n, err := c.buffers.WriteTo(conn)
	c.parts[1] = nil
	return max(int(n)-headLength, 0), err
}
