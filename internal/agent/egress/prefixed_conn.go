package egress

import (
	"bufio"
	"bytes"
	"io"
	"net"

	"offing/internal/lib/relay"
)

// prependBuffered returns a connection that first returns the data buffered in reader, and then reads from conn.
func prependBuffered(conn net.Conn, reader *bufio.Reader) net.Conn {
	if reader.Buffered() == 0 {
		return conn
	}
	prefix, _ := reader.Peek(reader.Buffered())
	return &prefixedConn{conn, bytes.NewReader(prefix)}
}

// prefixedConn forwards WriteTo, ReadFrom and CloseWrite, so that splice and half-close still work.
type prefixedConn struct {
	net.Conn
	prefix *bytes.Reader
}

func (c *prefixedConn) Read(p []byte) (int, error) {
	if c.prefix.Len() > 0 {
		return c.prefix.Read(p)
	}
	return c.Conn.Read(p)
}

func (c *prefixedConn) WriteTo(w io.Writer) (int64, error) {
	prefixSize, err := c.prefix.WriteTo(w)
	if err != nil {
		return prefixSize, err
	}
	n, err := io.Copy(w, c.Conn)
	return prefixSize + n, err
}

func (c *prefixedConn) ReadFrom(from io.Reader) (int64, error) { return io.Copy(c.Conn, from) }

func (c *prefixedConn) CloseWrite() error { return relay.CloseWrite(c.Conn) }
