package review

import (
	"bytes"
	"encoding/json/jsontext"
	"encoding/json/v2"
	"errors"
	"fmt"
	"io"
	"strings"

	"offing/internal/lib/textfile"
)

const maxInputSize = 1 << 20

// ReadRequest decodes a Request from the JSON in r. Any other input becomes the Action of the result.
func ReadRequest(r io.Reader) (Request, error) {
	data, err := io.ReadAll(io.LimitReader(r, maxInputSize+1))
	if err == nil && len(data) > maxInputSize {
		err = fmt.Errorf("it exceeds %d MiB; review the plan in parts", maxInputSize>>20)
	}
	if err == nil {
		data, err = textfile.DecodeText(data)
	}
	if err != nil {
		return Request{}, fmt.Errorf("read the input: %w", err)
	}
	data = bytes.TrimSpace(bytes.ReplaceAll(data, []byte("\r\n"), []byte("\n")))
	request := Request{Action: string(data)}
	// An object with an unknown member is treated as text, so that the model sees all of it.
	if parsed := (Request{}); jsontext.Value(data).Kind() == '{' && json.Unmarshal(data, &parsed, json.RejectUnknownMembers(true)) == nil {
		request = parsed
	}
	if strings.TrimSpace(request.Action) == "" {
		return Request{}, errors.New(`there is no action on standard input; pass a plan as text, or {"action": "…", "recent": ["…"]}`)
	}
	return request, nil
}
