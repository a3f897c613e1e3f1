package main

import (
	"bufio"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"strings"
	"sync"
	"time"

	"offing/internal/api"
)

// A flood is a load that one caller without the admin right sends on many connections.
type flood struct {
	connectionCount int
	// formatRequest returns the bytes that each connection sends. header has the Host and Authorization lines, and p is
	// a cached package.
	formatRequest func(header string, p floodPackage) string
}

type floodPackage struct{ name, version string }

func formatPost(header, path, body string) string {
	return fmt.Sprintf("POST %s%s HTTP/1.1\r\n%sContent-Length: %d\r\n\r\n%s", api.Root, path, header, len(body), body)
}

func newFloodSuite() suite {
	return suite{name: "flood", title: "Slowest of `block`, `freeze`, `token create` and `token revoke` during a flood", rows: []row{
		{"flood-headers", "8,000 connections with 60 KB of unfinished headers, without a token", flood{8000, func(string, floodPackage) string {
			return "GET / HTTP/1.1\r\nPadding: " + strings.Repeat("x", 60_000)
		}}.measureAdminLatency},
		{"flood-bodies", "8,000 requests with unfinished bodies", flood{8000, func(header string, _ floodPackage) string {
			return strings.TrimSuffix(formatPost(header, api.CheckPath, "{}"), "}")
		}}.measureAdminLatency},
		{"flood-indexes", "1,000 connections that request an uncompressed index", flood{1000, func(header string, p floodPackage) string {
			return "GET /npm/" + p.name + " HTTP/1.1\r\n" + header + "\r\n"
		}}.measureAdminLatency},
		{"flood-checks", "64 connections that check 50,000 versions", flood{64, func(header string, p floodPackage) string {
			spec := fmt.Sprintf(`{"ecosystem":"npm","name":%q,"version":%q}`, p.name, p.version)
			return formatPost(header, api.CheckPath, `{"versions":[`+strings.Repeat(spec+",", api.MaxBatchSize-1)+spec+"]}")
		}}.measureAdminLatency},
		{"flood-events", "256 connections that post 1.5 MB of empty events", flood{256, func(header string, _ floodPackage) string {
			return formatPost(header, api.EventsPath, `{"events":[`+strings.Repeat("{},", 500_000)+"{}]}")
		}}.measureAdminLatency},
		{"flood-tokens", "256 connections that create child tokens", flood{256, func(header string, _ floodPackage) string {
			return formatPost(header, api.ChildTokenPath, `{"name":"job","for":"1s"}`)
		}}.measureAdminLatency},
	}}
}

// measureAdminLatency reports the slowest administrative command during the flood, and the server's peak memory.
func (f flood) measureAdminLatency(b *benchmark) (result, error) {
	o, err := b.startOffing(serverConfig{})
	if err != nil {
		return result{}, err
	}
	defer o.Stop()
	p, err := b.publishNewPackage(npm10KB)
	if err != nil {
		return result{}, err
	}
	if _, _, err := fileRoute.fetchAndVerify(b, o.server, p); err != nil {
		return result{}, err
	}
	if _, err := o.pid.getPeakRSS(); err != nil {
		return result{}, err
	}
	address := strings.TrimPrefix(o.url, "http://")
	request := []byte(f.formatRequest("Host: "+address+"\r\nAuthorization: Bearer "+o.config.token+"\r\n", floodPackage{p.name, p.getNewestAllowed()}))

	ctx, cancel := context.WithCancel(b.ctx)
	var senders sync.WaitGroup
	defer senders.Wait()
	defer cancel()
	for range f.connectionCount {
		senders.Go(func() {
			for ctx.Err() == nil {
				repeatRequest(ctx, address, request)
			}
		})
	}
	time.Sleep(b.duration)

	var maxLatency time.Duration
	for range b.rounds {
		tokenName := strings.ToLower(rand.Text())
		for _, args := range [][]string{
			{"block", "npm:" + tokenName, "--reason", "benchmark"},
			{"freeze", "--reason", "benchmark"},
			{"token", "create", tokenName, "--ring", "default"},
			{"token", "revoke", tokenName},
		} {
			_, latency, commandErr := runTimedCommand(b.newAdminCommand(o, args...), 0)
			maxLatency, err = max(maxLatency, latency), errors.Join(err, commandErr)
		}
	}
	peakRSS, rssErr := o.pid.getPeakRSS()
	r := newDurationResult(maxLatency, time.Second)
	r.addCell("Peak RSS", formatMiB(peakRSS))
	return r, errors.Join(err, rssErr)
}

// repeatRequest sends request on one connection, again after each response, until the connection fails or ctx ends.
func repeatRequest(ctx context.Context, address string, request []byte) {
	conn, err := new(net.Dialer).DialContext(ctx, "tcp", address)
	if err != nil {
		return
	}
	defer conn.Close()
	defer context.AfterFunc(ctx, func() { _ = conn.Close() })()
	for reader := bufio.NewReader(conn); err == nil; {
		var response *http.Response
		if _, err = conn.Write(request); err == nil {
			response, err = http.ReadResponse(reader, nil)
		}
		if err == nil {
			_, err = io.Copy(io.Discard, response.Body)
			_ = response.Body.Close()
		}
	}
}
