package sandbox

import (
	"context"
	"errors"
	"fmt"
	"net"
	"os"
	"strconv"

	"offing/internal/lib/relay"
)

// listenOnHost returns a socket that listens on the host's loopback, for each of ports.
func listenOnHost(ports []int) (sockets []*os.File, err error) {
	for _, port := range ports {
		listener, err := net.ListenTCP("tcp", &net.TCPAddr{IP: net.IPv4(127, 0, 0, 1), Port: port})
		if err != nil {
			return sockets, fmt.Errorf("publish port %d: %w; use another port, or end the program that has it", port, err)
		}
		socket, err := listener.File()
		if err = errors.Join(err, listener.Close()); err != nil {
			return sockets, err
		}
		sockets = append(sockets, socket)
	}
	return sockets, nil
}

// servePublishedPorts runs in the init process. The sockets that it inherited belong to the host's network namespace,
// and those that it connects belong to the sandbox's.
func servePublishedPorts(ports []int) error {
	for i, port := range ports {
		socket := os.NewFile(uintptr(firstPublishedFD+i), "published")
		listener, err := net.FileListener(socket)
		if err = errors.Join(err, socket.Close()); err != nil {
			return err
		}
		go relay.AcceptConnections(context.Background(), listener, func(client net.Conn) {
			defer client.Close()
			for _, host := range []string{"127.0.0.1", "::1"} { // A server that binds "localhost" may get either.
				if server, err := net.Dial("tcp", net.JoinHostPort(host, strconv.Itoa(port))); err == nil {
					defer server.Close()
					relay.CopyBidirectional(client, server, nil)
					return
				}
			}
		})
	}
	return nil
}
