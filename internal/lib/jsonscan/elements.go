package jsonscan

import (
	"encoding/json/jsontext"
	"encoding/json/v2"
	"fmt"
)

// ElementVisitor is an unmarshal target that is called with each element of an array, or of each array in an object.
// Use it instead of a slice for untrusted input, where each 3-byte "{}," would allocate a complete T. The element is
// reused, so the function must not retain the pointer. A nil ElementVisitor discards the elements.
type ElementVisitor[T any] func(element *T) error

// UnmarshalJSONFrom implements json.UnmarshalerFrom.
func (visit ElementVisitor[T]) UnmarshalJSONFrom(decoder *jsontext.Decoder) error {
	element := new(T)
	if decoder.PeekKind() != '{' {
		return visit.readArray(decoder, element)
	}
	if _, err := decoder.ReadToken(); err != nil {
		return err
	}
	for {
		if name, err := decoder.ReadToken(); err != nil || name.Kind() == '}' {
			return err
		}
		if err := visit.readArray(decoder, element); err != nil {
			return err
		}
	}
}

// readArray reads an array or null, and decodes each element into element.
func (visit ElementVisitor[T]) readArray(decoder *jsontext.Decoder, element *T) error {
	switch token, err := decoder.ReadToken(); {
	case err != nil || token.Kind() == 'n':
		return err
	case token.Kind() != '[':
		return fmt.Errorf("expected an array, found %s", token.Kind())
	}
	for decoder.PeekKind() != ']' {
		*element = *new(T)
		err := json.UnmarshalDecode(decoder, element)
		if err == nil && visit != nil {
			err = visit(element)
		}
		if err != nil {
			return err
		}
	}
	_, err := decoder.ReadToken()
	return err
}

// A document may have baseElementCount array elements, plus one for each minElementSize bytes.
const baseElementCount, minElementSize = 1024, 16

// CheckElementCount returns an error if an array in document has more than maxArrayLength elements, or if all arrays
// together have too many for the size of document. Call it before unmarshaling untrusted input into slices. It ignores
// syntax errors, which the unmarshaling reports at the same offset.
func CheckElementCount(document []byte, maxArrayLength int) error {
	var s Scanner
	s.Reset(document)
	maxElementCount := baseElementCount + len(document)/minElementSize
	for elementCount := 0; ; {
		if kind, length := s.decoder.StackIndex(s.decoder.StackDepth()); kind == '[' && s.PeekKind() != ']' {
			if length >= int64(maxArrayLength) {
				return fmt.Errorf("an array has more than %d elements", maxArrayLength)
			}
			if elementCount++; elementCount > maxElementCount {
				return fmt.Errorf("the arrays have more than %d elements, which is the limit for %d bytes", maxElementCount, len(document))
			}
		}
		if _, err := s.decoder.ReadToken(); err != nil {
			return nil
		}
	}
}
