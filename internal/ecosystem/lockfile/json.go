package lockfile

import (
	"encoding/json/jsontext"
	"encoding/json/v2"
	"errors"
	"fmt"
)

// WithOffset is a decoded JSON value and the byte offset that precedes it.
type WithOffset[T any] struct {
	Value  T
	Offset int64
}

// UnmarshalJSONFrom implements json.UnmarshalerFrom.
func (w *WithOffset[T]) UnmarshalJSONFrom(decoder *jsontext.Decoder) error {
	w.Offset = decoder.InputOffset()
	return json.UnmarshalDecode(decoder, &w.Value)
}

// DecodeJSON unmarshals text, which has the byte offsets of r.Text, into target. A syntax error names its line.
func (r *Reader) DecodeJSON(text []byte, target any) error {
	err := json.Unmarshal(text, target)
	if syntaxErr, ok := errors.AsType[*jsontext.SyntacticError](err); ok {
		return fmt.Errorf("line %d is not valid JSON: %w", r.GetLineNumber(syntaxErr.ByteOffset), syntaxErr.Err)
	}
	if semanticErr, ok := errors.AsType[*json.SemanticError](err); ok {
		return fmt.Errorf("line %d has a value of the wrong type", r.GetLineNumber(semanticErr.ByteOffset))
	}
	return err
}
