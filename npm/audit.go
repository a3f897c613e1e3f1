package npm

import (
	"bytes"
	"context"
	"encoding/json/jsontext"
	"encoding/json/v2"
	"errors"
	"fmt"
	"net/http"

	"github.com/klauspost/compress/gzip"

	"offing/internal/lib/jsonscan"
	"offing/registry"
	"offing/registry/upstream"
)

// auditQuery maps a package name to its installed versions.
type auditQuery map[string][]string

// auditReport maps a package name to its advisories. Clients read an empty report as "no vulnerabilities", so a failure
// must never produce one.
type auditReport map[string]advisoryList

// advisoryList is a JSON array that is forwarded without decoding its elements.
type advisoryList struct{ jsontext.Value }

// UnmarshalJSON implements json.Unmarshaler.
func (l *advisoryList) UnmarshalJSON(text []byte) error {
	switch jsontext.Value(text).Kind() {
	case 'n':
		text = []byte("[]")
	case '[':
	default:
		return errors.New("expected an array of advisories")
	}
	return l.Value.UnmarshalJSON(text)
}

const (
	// baseQuerySize is the decompressed size that an audit request may have at any compression ratio.
	baseQuerySize = 64 << 10
	// maxQueryVersions limits the versions of one package in an audit request.
	maxQueryVersions = 10_000
)

// readAuditRequest decodes the body of r into target, within the size for which the server has reserved memory.
// expectedContent describes a valid body.
func readAuditRequest(r *http.Request, target any, expectedContent string) error {
	maxSize := r.ContentLength
	if maxSize < 0 {
		maxSize = maxMessageSize
	} else if isGzipEncoded(r.Header) {
		maxSize *= registry.MaxCompressionRatio
	}
	text, err := readMessage(r.Body, r.Header, min(baseQuerySize+maxSize, maxMessageSize))
	if err == nil {
		err = jsonscan.CheckElementCount(text, maxQueryVersions)
	}
	if err == nil {
		err = json.Unmarshal(text, target, jsontext.AllowInvalidUTF8(true))
	}
	switch _, isOverLimit := errors.AsType[*http.MaxBytesError](err); {
	case err == nil || isOverLimit:
		return err
	case errors.Is(err, errTooLarge):
		return registry.NewHTTPError(http.StatusRequestEntityTooLarge, "invalid audit request: %v", err)
	}
	return registry.NewInvalidInputError("an audit request must be a JSON object, optionally gzipped, that has %s: %v", expectedContent, err)
}

// serveAudit answers a request to auditPath.
func (h handler) serveAudit(w http.ResponseWriter, r *registry.Request) error {
	var query auditQuery
	if err := readAuditRequest(r.Request, &query, "a list of versions for each package name"); err != nil {
		return err
	}
	report, err := h.queryUpstreams(r, query)
	if err != nil {
		return err
	}
	return writeJSON(w, report)
}

// queryUpstreams splits query by upstream and merges the reports, so that each upstream receives only the names that it
// serves.
func (h handler) queryUpstreams(r *registry.Request, query auditQuery) (auditReport, error) {
	queriesByServer := map[*upstream.Server]auditQuery{}
	for name, versions := range query {
		if _, err := canonicalizeName(name); err != nil {
			continue // An invalid name belongs to a local package, which no registry has.
		}
		server := h.routes.SelectRoute(Protocol, name).Server
		if queriesByServer[server] == nil {
			queriesByServer[server] = auditQuery{}
		}
		queriesByServer[server][name] = versions
	}
	ctx := r.Context()
	if command := r.Header.Get("Npm-Command"); command != "" && command != "audit" {
		// npm runs an audit during every install and waits for it. If the audit times out, npm only omits the summary.
		var cancel context.CancelFunc
		ctx, cancel = h.repo.WithUpstreamTimeout(ctx)
		defer cancel()
	}
	report := auditReport{}
	for server, serverQuery := range queriesByServer {
		serverReport, err := fetchAuditReport(ctx, server, serverQuery)
		if err != nil {
			return nil, upstream.WrapError(fmt.Errorf("audit: %w", err))
		}
		for name := range serverQuery {
			if advisories, ok := serverReport[name]; ok {
				report[name] = advisories
			}
		}
	}
	return report, nil
}

// fetchAuditReport posts query to server, gzip-compressed as npm does.
func fetchAuditReport(ctx context.Context, server *upstream.Server, query auditQuery) (auditReport, error) {
	var body bytes.Buffer
	compressor := gzip.NewWriter(&body)
	if err := errors.Join(json.MarshalWrite(compressor, query, jsontext.AllowInvalidUTF8(true)), compressor.Close()); err != nil {
		return nil, err
	}
	req, err := http.NewRequestWithContext(upstream.WithRequestKind(ctx, "audit"), http.MethodPost, server.BuildURL(auditPath), &body)
	if err != nil {
		return nil, err
	}
	req.Header = newUpstreamHeader()
	req.Header.Set("Content-Type", jsonType)
	req.Header.Set("Content-Encoding", "gzip")
	resp, err := server.Do(req)
	if err != nil {
		return nil, err
	}
	defer resp.Body.Close()
	if resp.StatusCode != http.StatusOK {
		return nil, &upstream.StatusError{Host: req.URL.Host, Status: resp.StatusCode}
	}
	var report auditReport
	if err := decodeResponse(resp, &report); err != nil {
		return nil, fmt.Errorf("read the response from %s: %w", req.URL.Host, err)
	}
	return report, nil
}
