// Package jsonscan reads a JSON document in a single pass without copying it. Parsers use it to extract a few members
// from a large index and to record the byte ranges of the others.
package jsonscan

import (
	"bytes"
	"encoding/json/jsontext"
	"encoding/json/v2"
	"errors"
	"fmt"
	"io"
)

// Scanner reads one document. Like the parsers of package managers, it accepts duplicate member names. After the first
// error every read returns a zero value and every loop ends; Finish returns that error.
//
// Call Reset before the first read, and do not copy the Scanner afterwards.
type Scanner struct {
	// RequireUTF8 makes invalid UTF-8 an error. It takes effect at the next Reset.
	RequireUTF8 bool

	decoder jsontext.Decoder
	input   bytes.Buffer
	err     error
}

// Member is an object member whose name has been read and whose value has not.
type Member struct {
	Name []byte
	// Start is the offset of the quoted name. PreviousEnd is the offset at which the preceding token ends.
	Start, PreviousEnd int
}

// Reset starts reading document. Returned values reference document, so they remain valid after later reads.
func (s *Scanner) Reset(document []byte) {
	// A jsontext.Decoder reads a bytes.Buffer in place and does not modify it.
	s.input, s.err = *bytes.NewBuffer(document), nil
	s.decoder.Reset(&s.input, jsontext.AllowDuplicateNames(true), jsontext.AllowInvalidUTF8(!s.RequireUTF8))
}

// GetOffset returns the offset at which the most recently read token or value ends.
func (s *Scanner) GetOffset() int { return int(s.decoder.InputOffset()) }

// PeekKind returns the kind of the next token without consuming it.
func (s *Scanner) PeekKind() jsontext.Kind { return s.decoder.PeekKind() }

// ReadValue consumes the next value and returns its raw text.
func (s *Scanner) ReadValue() (value jsontext.Value) {
	if s.err == nil {
		value, s.err = s.decoder.ReadValue()
	}
	return value
}

// ReadString consumes the next value and returns it as Unquote does.
func (s *Scanner) ReadString() []byte { return Unquote(s.ReadValue()) }

// DecodeValue unmarshals the next value into target.
func (s *Scanner) DecodeValue(target any) {
	if s.err == nil {
		s.err = json.UnmarshalDecode(&s.decoder, target)
	}
}

// EnterObject consumes the opening brace and returns true if the next value is an object. It skips any other value.
func (s *Scanner) EnterObject() bool {
	if s.err != nil || s.PeekKind() != '{' {
		s.ReadValue()
		return false
	}
	_, s.err = s.decoder.ReadToken()
	return s.err == nil
}

// ExpectToken consumes the next token, and records an error unless it has the given kind.
func (s *Scanner) ExpectToken(kind jsontext.Kind) {
	if s.err != nil {
		return
	}
	var token jsontext.Token
	if token, s.err = s.decoder.ReadToken(); s.err == nil && token.Kind() != kind {
		s.err = fmt.Errorf("expected %s at JSON pointer %q", kind, s.decoder.StackPointer())
	}
}

// HasNext reports whether the current object or array has another element. If not, it consumes the closing token.
func (s *Scanner) HasNext() bool {
	if s.err != nil {
		return false
	}
	if kind := s.PeekKind(); kind != '}' && kind != ']' {
		return true
	}
	_, s.err = s.decoder.ReadToken()
	return false
}

// ReadMember reads the next member name of the current object into member. At the end of the object it consumes the
// closing brace and returns false.
func (s *Scanner) ReadMember(member *Member) bool {
	member.PreviousEnd = s.GetOffset()
	if !s.HasNext() {
		return false
	}
	quoted := s.ReadValue()
	member.Name, member.Start = Unquote(quoted), s.GetOffset()-len(quoted)
	return s.err == nil
}

// SetError ends reading with err, unless err is nil or an error has already occurred.
func (s *Scanner) SetError(err error) {
	if s.err == nil {
		s.err = err
	}
}

// Finish returns the first error. It also returns an error if anything but white space follows the document.
func (s *Scanner) Finish() error {
	if s.err != nil {
		return s.err
	}
	if _, err := s.decoder.ReadToken(); !errors.Is(err, io.EOF) {
		return errors.New("unexpected data after the JSON value")
	}
	return nil
}

// Unquote returns the content of a JSON string, or nil if value is of another kind. The result references value
// unless it contains an escape sequence.
func Unquote(value jsontext.Value) []byte {
	if len(value) < 2 || value[0] != '"' {
		return nil
	}
	if bytes.IndexByte(value, '\\') < 0 {
		return value[1 : len(value)-1]
	}
	text, _ := jsontext.AppendUnquote(nil, value) // The only possible error is invalid UTF-8, which is replaced.
	return text
}

// VisitMembers calls visit for each member of value, which must be valid JSON. It does nothing if value is not an object.
func VisitMembers(value jsontext.Value, visit func(name string, value jsontext.Value)) {
	var s Scanner
	if s.Reset(value); s.EnterObject() {
		for m := (Member{}); s.ReadMember(&m); {
			visit(string(m.Name), s.ReadValue())
		}
	}
}
