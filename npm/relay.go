package npm

import (
	"bufio"
	"context"
	"encoding/json/jsontext"
	"encoding/json/v2"
	"errors"
	"fmt"
	"io"
	"net/http"
	"strings"

	"github.com/dustin/go-humanize"
	"github.com/klauspost/compress/gzip"

	"offing/registry"
	"offing/registry/upstream"
)

// maxMessageSize limits the decompressed size of every JSON message other than a packument.
const maxMessageSize = 16 << 20

var errTooLarge = errors.New("the body is too large after decompression")

// rawObject is a JSON object whose member values are forwarded unchanged.
type rawObject map[string]jsontext.Value

// readMessage returns the JSON object in a request or response body, up to maxSize bytes. It decompresses gzip even if
// header does not declare the encoding, which the public registry has omitted from audit responses.
func readMessage(body io.Reader, header http.Header, maxSize int64) ([]byte, error) {
	buffered := bufio.NewReader(body)
	prefix, _ := buffered.Peek(2) // The next read repeats an error of the body.
	if body = buffered; isGzipEncoded(header) || upstream.HasGzipHeader(prefix) {
		decompressed, err := gzip.NewReader(body)
		if err != nil {
			return nil, fmt.Errorf("read gzip: %w", err)
		}
		body = decompressed
	}
	text, err := io.ReadAll(io.LimitReader(body, maxSize+1))
	switch {
	case err != nil:
		return nil, err
	case int64(len(text)) > maxSize:
		return nil, fmt.Errorf("%w: it exceeds the limit of %s", errTooLarge, humanize.IBytes(uint64(maxSize)))
	case jsontext.Value(text).Kind() != '{':
		return nil, fmt.Errorf("the body is not a JSON object: %.40q", text)
	}
	return text, nil
}

// decodeResponse decodes the JSON object in the body of resp into target.
func decodeResponse(resp *http.Response, target any) error {
	text, err := readMessage(resp.Body, resp.Header, maxMessageSize)
	if err != nil {
		return err
	}
	return json.Unmarshal(text, target, jsontext.AllowInvalidUTF8(true))
}

func isGzipEncoded(header http.Header) bool {
	return strings.EqualFold(header.Get("Content-Encoding"), "gzip")
}

// newUpstreamHeader returns the complete header of an upstream request. No client header is forwarded.
func newUpstreamHeader() http.Header {
	return http.Header{"Accept": {jsonType}, "Accept-Encoding": {"gzip"}}
}

func getJSON(ctx context.Context, server *upstream.Server, path string, target any) error {
	resp, err := server.Get(ctx, server.BuildURL(path), newUpstreamHeader())
	if err != nil {
		return upstream.WrapError(err)
	}
	defer resp.Body.Close()
	if err := decodeResponse(resp, target); err != nil {
		return upstream.WrapError(fmt.Errorf("read the response: %w", err))
	}
	return nil
}

// relayJSON forwards the small JSON document at path. description names the document in the not-found error.
func relayJSON(w http.ResponseWriter, r *registry.Request, server *upstream.Server, path, description string) error {
	var document jsontext.Value
	if err := getJSON(upstream.WithRequestKind(r.Context(), "provenance"), server, path, &document); upstream.IsNotFound(err) {
		return registry.NewNotFoundError("upstream has no %s", description)
	} else if err != nil {
		return err
	}
	return writeJSON(w, document)
}
