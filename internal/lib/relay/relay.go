// Package relay accepts TCP connections and copies between them.
package relay

import (
	"context"
	"errors"
	"io"
	"net"
	"sync"
	"time"
)

// AcceptConnections calls serve in a new goroutine for each connection. It closes listener when ctx is canceled.
func AcceptConnections(ctx context.Context, listener net.Listener, serve func(net.Conn)) {
	context.AfterFunc(ctx, func() { _ = listener.Close() })
	for {
		switch conn, err := listener.Accept(); {
		case err == nil:
			go serve(conn)
		case errors.Is(err, net.ErrClosed):
			return
		default: // The process may be temporarily out of file descriptors.
			time.Sleep(10 * time.Millisecond)
		}
	}
}

// CopyBidirectional copies between client and server until both directions end; between TCP connections io.Copy uses
// splice. checkClient, if not nil, is called before the first copy from client, and its error closes both connections.
func CopyBidirectional(client, server net.Conn, checkClient func() error) {
	copyStream := func(to, from net.Conn, err error) {
		if err == nil {
			_, err = io.Copy(to, from)
		}
		if err != nil || CloseWrite(to) != nil {
			_, _ = to.Close(), from.Close()
		}
	}
	var download sync.WaitGroup
	download.Go(func() { copyStream(client, server, nil) })
	var err error
	if checkClient != nil {
		err = checkClient()
	}
	copyStream(server, client, err)
	download.Wait()
}

// CloseWrite closes the sending side of conn, or returns errors.ErrUnsupported.
func CloseWrite(conn net.Conn) error {
	if half, ok := conn.(interface{ CloseWrite() error }); ok {
		return half.CloseWrite()
	}
	return errors.ErrUnsupported
}
