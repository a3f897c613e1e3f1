package configfile

import (
	"errors"
	"html"
	"slices"
	"strings"

	"offing/internal/lib/xmltree"
)

const (
	// xmlIDName is the child element that a SelectItem step matches.
	xmlIDName = "id"
	xmlIndent = "  "
)

// xmlEditor edits the text of XML elements.
type xmlEditor struct {
	sourceText
	// document is the parent of the root element.
	document *xmltree.Element
}

func parseXML(text sourceText) (*xmlEditor, error) {
	root, err := xmltree.ParseDocument([]byte(text))
	x := &xmlEditor{sourceText: text, document: &xmltree.Element{}}
	if errors.Is(err, xmltree.ErrNoRoot) {
		return x, nil
	}
	x.document.Children = []*xmltree.Element{root}
	return x, err
}

// splitStep returns the first element name of key, the ID that selects among the elements of that name, if any, and
// the other steps.
func splitStep(key Key) (name, id string, remaining Key) {
	if len(key) > 1 {
		if id, ok := parseItemSelector(key[1]); ok {
			return key[0], id, key[2:]
		}
	}
	return key[0], "", key[1:]
}

// findElements returns x.document followed by the elements of key that exist, and the steps of the others.
func (x *xmlEditor) findElements(key Key) (path []*xmltree.Element, missing Key) {
	path = []*xmltree.Element{x.document}
	for len(key) > 0 {
		name, id, remaining := splitStep(key)
		candidates := path[len(path)-1].FindAll(name)
		i := slices.IndexFunc(candidates, func(e *xmltree.Element) bool { return id == "" || e.GetText(xmlIDName) == id })
		if i < 0 {
			break
		}
		path, key = append(path, candidates[i]), remaining
	}
	return path, key
}

func (x *xmlEditor) getValue(key Key) (Value, bool) {
	path, missing := x.findElements(key)
	if len(missing) > 0 {
		return Value{}, false
	}
	return NewString(path[len(path)-1].Text), true
}

// formatElements returns the nested elements of key around value. Each line starts with a line break and indent.
func formatElements(key Key, value, indent string) string {
	name, id, remaining := splitStep(key)
	content := html.EscapeString(value)
	if len(remaining) > 0 {
		content = formatElements(remaining, value, indent+xmlIndent) + "\n" + indent
	}
	if id != "" {
		content = formatElements(Key{xmlIDName}, id, indent+xmlIndent) + content
	}
	return "\n" + indent + "<" + name + ">" + content + "</" + name + ">"
}

func (x *xmlEditor) setValue(s Setting) string {
	path, missing := x.findElements(s.Key)
	e := path[len(path)-1]
	switch {
	case e == x.document:
		return x.insertLines(len(x.sourceText), formatElements(missing, s.Value.Text, "")[1:]+"\n")
	case len(missing) == 0:
		return x.replaceContent(e, html.EscapeString(s.Value.Text))
	}
	indent := x.getIndent(e.Start)
	if len(e.Children) == 0 {
		comments := string(x.sourceText[e.ContentStart:x.trimEnd(e.ContentStart, e.ContentEnd)])
		return x.replaceContent(e, comments+formatElements(missing, s.Value.Text, indent+xmlIndent)+"\n"+indent)
	}
	offset := x.trimEnd(e.ContentStart, e.ContentEnd)
	if _, id, _ := splitStep(missing); s.First && id != "" {
		offset = e.ContentStart
	}
	return x.replaceRange(offset, offset, formatElements(missing, s.Value.Text, x.getIndent(e.Children[0].Start)))
}

func (x *xmlEditor) replaceContent(e *xmltree.Element, content string) string {
	if e.ContentEnd == e.End { // An empty-element tag.
		return x.replaceRange(e.End-len("/>"), e.End, ">"+content+"</"+e.Name+">")
	}
	return x.replaceRange(e.ContentStart, e.ContentEnd, content)
}

// removeKey also removes each ancestor, except the root, that would have neither a comment nor a child other than its ID.
func (x *xmlEditor) removeKey(key Key) string {
	path, _ := x.findElements(key)
	e := path[len(path)-1]
	for _, parent := range slices.Backward(path[min(2, len(path)-1) : len(path)-1]) {
		hasOtherChild := slices.ContainsFunc(parent.Children, func(child *xmltree.Element) bool { return child != e && child.Name != xmlIDName })
		if hasOtherChild || strings.Contains(string(x.sourceText[parent.Start:parent.End]), "<!--") {
			break
		}
		e = parent
	}
	return x.replaceRange(x.trimEnd(0, e.Start), e.End, "")
}
