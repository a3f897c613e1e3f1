// Package xmltree parses XML into a tree of elements with their byte offsets, for code that edits a document in place
// or reports line numbers. It ignores namespaces, and resolves no entity other than those of HTML.
package xmltree

import (
	"bytes"
	"encoding/xml"
	"errors"
	"fmt"
	"io"
	"strings"
)

// The limits bound the memory that an untrusted document takes, and the recursion over its tree.
const (
	maxElementCount = 200_000
	maxDepth        = 100
)

// ErrNoRoot reports a document that has only white space, comments and declarations.
var ErrNoRoot = errors.New("the XML document has no root element")

// Element is one XML element. A nil *Element has no children, attributes or text.
type Element struct {
	Name string
	// Text is the character data of an element without children, without surrounding white space.
	Text       string
	Attributes []xml.Attr
	Children   []*Element
	// The element is in the byte range [Start, End), and its content in [ContentStart, ContentEnd). For an
	// empty-element tag, the last three are equal.
	Start, ContentStart, ContentEnd, End int
}

// ParseDocument returns the root element of text. It treats text as UTF-8 whatever encoding the XML declaration names.
func ParseDocument(text []byte) (*Element, error) {
	decoder := xml.NewDecoder(bytes.NewReader(text))
	decoder.Entity = xml.HTMLEntity
	decoder.CharsetReader = func(_ string, input io.Reader) (io.Reader, error) { return input, nil }
	document := &Element{}
	stack, elementCount := []*Element{document}, 0
	var characters []byte
	for {
		start, current := int(decoder.InputOffset()), stack[len(stack)-1]
		token, err := decoder.Token()
		switch {
		case errors.Is(err, io.EOF) && len(document.Children) == 0:
			return nil, ErrNoRoot
		case errors.Is(err, io.EOF):
			return document.Children[0], nil
		case err != nil:
			return nil, err
		}
		line, _ := decoder.InputPos()
		switch token := token.(type) {
		case xml.StartElement:
			if elementCount++; elementCount > maxElementCount || len(stack) > maxDepth {
				return nil, fmt.Errorf("the XML document has more than %d elements, or is nested more than %d deep", maxElementCount, maxDepth)
			}
			if current == document && len(document.Children) > 0 {
				return nil, &xml.SyntaxError{Msg: "a second root element", Line: line}
			}
			e := &Element{Name: token.Name.Local, Attributes: token.Attr, Start: start, ContentStart: int(decoder.InputOffset())}
			current.Children, stack, characters = append(current.Children, e), append(stack, e), characters[:0]
		case xml.EndElement:
			if len(current.Children) == 0 {
				current.Text = strings.TrimSpace(string(characters))
			}
			current.ContentEnd, current.End, stack = start, int(decoder.InputOffset()), stack[:len(stack)-1]
		case xml.CharData:
			if current == document && len(bytes.TrimSpace(token)) > 0 {
				return nil, &xml.SyntaxError{Msg: "text outside the root element", Line: line}
			}
			characters = append(characters, token...)
		}
	}
}

// FindAll returns the descendants of e at the path of element names, in document order.
func (e *Element) FindAll(path ...string) (matches []*Element) {
	if e == nil {
		return nil
	}
	if len(path) == 0 {
		return []*Element{e}
	}
	for _, child := range e.Children {
		if child.Name == path[0] {
			matches = append(matches, child.FindAll(path[1:]...)...)
		}
	}
	return matches
}

// FindFirst returns the first result of FindAll, or nil.
func (e *Element) FindFirst(path ...string) *Element {
	if matches := e.FindAll(path...); len(matches) > 0 {
		return matches[0]
	}
	return nil
}

// GetText returns the Text of the result of FindFirst, or "".
func (e *Element) GetText(path ...string) string {
	if match := e.FindFirst(path...); match != nil {
		return match.Text
	}
	return ""
}

// GetAttribute returns the value of the attribute called name, or "".
func (e *Element) GetAttribute(name string) string {
	if e != nil {
		for _, attribute := range e.Attributes {
			if attribute.Name.Local == name {
				return attribute.Value
			}
		}
	}
	return ""
}
