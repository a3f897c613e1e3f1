package pypi

import (
	"context"
	"encoding/json/jsontext"
	"encoding/json/v2"
	"fmt"
	"io"
	"net/http"
	"strings"
	"time"

	"offing/internal/lib/jsonscan"
	"offing/registry"
	"offing/registry/upstream"
)

// upstreamAcceptHeader prefers JSON, the only format in which upload times are standardised.
const upstreamAcceptHeader = "application/vnd.pypi.simple.v1+json, application/vnd.pypi.simple.v1+html;q=0.2, text/html;q=0.1"

// maxJSONAPIResponseSize limits a response from /pypi/<project>/json.
const maxJSONAPIResponseSize = 256 << 20

// source reads one upstream simple index.
type source struct{ server *upstream.Server }

var _ registry.PublishTimeSource = source{}

// FetchMetadata implements registry.MetadataSource.
func (s source) FetchMetadata(ctx context.Context, name string, options registry.FetchOptions) (registry.Metadata, error) {
	return s.server.FetchIndex(ctx, name+"/", upstreamAcceptHeader, options)
}

// ParseIndex implements registry.IndexParser.
func (source) ParseIndex(name string, raw registry.RawIndex) (*registry.Index, error) {
	return parsePage(name, raw)
}

// ResolveFileURL implements registry.MetadataSource.
func (source) ResolveFileURL(_ context.Context, _ string, file registry.File) (string, error) {
	return file.Location, nil
}

// jsonAPIFile is a file in a JSON API response.
type jsonAPIFile struct {
	Filename string `json:"filename"`
	Time     string `json:"upload_time_iso_8601"`
	// LegacyTime is the older timestamp field: UTC, with no zone suffix.
	LegacyTime string `json:"upload_time"`
}

// FetchPublishTimes queries the JSON API on the same root as /simple/, and retries after a 429. It returns an empty map
// if upstream has no such API.
func (s source) FetchPublishTimes(ctx context.Context, name string) (map[string]time.Time, error) {
	origin, ok := strings.CutSuffix(s.server.BuildURL(""), "/simple/")
	if !ok {
		return map[string]time.Time{}, nil
	}
	publishTimes := map[string]time.Time{}
	err := upstream.RetryWhileRateLimited(ctx, upstream.MaxRetryAfter, func() error {
		resp, err := s.server.Get(upstream.WithRequestKind(ctx, upstream.KindPublishTimes), origin+"/pypi/"+name+"/json", http.Header{"Accept": {"application/json"}})
		if err != nil {
			return err
		}
		defer func() { _ = resp.Body.Close() }()
		publishTimes, err = parsePublishTimes(io.LimitReader(resp.Body, maxJSONAPIResponseSize))
		return err
	})
	if err != nil && !upstream.IsNotFound(err) {
		return nil, fmt.Errorf("query the JSON API for %s: %w", name, err)
	}
	return publishTimes, nil
}

// parsePublishTimes returns the latest upload time of each file in a JSON API response.
func parsePublishTimes(body io.Reader) (map[string]time.Time, error) {
	publishTimes := map[string]time.Time{}
	addFile := func(file *jsonAPIFile) error {
		if file.Filename == "" {
			return nil
		}
		publishTime := parseTime([]byte(file.Time))
		if publishTime.IsZero() {
			publishTime = parseTime([]byte(file.LegacyTime + "Z"))
		}
		if publishTime.After(publishTimes[file.Filename]) {
			publishTimes[file.Filename] = publishTime
		}
		return nil
	}
	response := struct {
		Releases jsonscan.ElementVisitor[jsonAPIFile] `json:"releases"`
		Latest   jsonscan.ElementVisitor[jsonAPIFile] `json:"urls"`
	}{addFile, addFile}
	return publishTimes, json.UnmarshalRead(body, &response, jsontext.AllowInvalidUTF8(true))
}
