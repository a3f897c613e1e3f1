package shell

import (
	"cmp"
	"fmt"
	"strconv"
	"strings"

	"mvdan.cc/sh/v3/expand"
	"mvdan.cc/sh/v3/syntax"
)

// fieldSeparator marks a field boundary in expanded text. No argument can contain this byte.
const fieldSeparator = "\x00"

// maxBraces limits both the number of braces in a word and the number of words in its expansion.
const maxBraces = 256

// expandFields expands words into an argument list.
func (t *tracer) expandFields(words ...*syntax.Word) (fields []string) {
	for _, word := range words {
		for _, word := range t.expandBraces(word) {
			text, quoted := t.expandParts(word.Parts, asFields)
			if text == "" && quoted {
				fields = append(fields, "")
			}
			for field := range strings.SplitSeq(text, fieldSeparator) {
				if field != "" {
					fields = append(fields, field)
				}
			}
		}
	}
	return fields
}

func (t *tracer) expandBraces(word *syntax.Word) (words []*syntax.Word) {
	if word == nil {
		return nil
	}
	// The cost of brace expansion is exponential in the number of braces, so count them first.
	opened := 0
	for _, part := range word.Parts {
		if text, ok := part.(*syntax.Lit); ok {
			opened += strings.Count(text.Value, "{")
		}
	}
	if opened == 0 {
		return []*syntax.Word{word}
	} else if opened > maxBraces {
		t.consumeWork(t.remainingWork + 1)
		return nil
	}
	copied := *word // SplitBraces modifies its argument, and a loop may expand word again.
	if !syntax.SplitBraces(&copied) {
		return []*syntax.Word{word}
	}
	for each, err := range expand.BracesSeq(nil, &copied) {
		if err != nil || len(words) == maxBraces {
			return append(words, word)
		}
		words = append(words, each)
	}
	return words
}

// expandWord expands word without field splitting, as in an assignment.
func (t *tracer) expandWord(word *syntax.Word) string {
	if word == nil {
		return ""
	}
	text, _ := t.expandParts(word.Parts, asText)
	return strings.ReplaceAll(text, fieldSeparator, " ")
}

func (t *tracer) expandHeredoc(redirect *syntax.Redirect) string {
	if redirect.Hdoc == nil {
		return ""
	}
	if end := redirect.Word.Lit(); end == "" || strings.Contains(end, `\`) {
		return redirect.Hdoc.Lit()
	}
	text, _ := t.expandParts(redirect.Hdoc.Parts, asHeredoc)
	return strings.ReplaceAll(text, fieldSeparator, " ")
}

// quotingContext selects the splitting and escaping rules for the parts of a word.
type quotingContext uint8

const (
	asFields quotingContext = iota
	asText
	asQuoted
	asHeredoc
)

func (t *tracer) expandParts(parts []syntax.WordPart, quoting quotingContext) (text string, quoted bool) {
	var out strings.Builder
	for i, part := range parts {
		var segment string
		expanded := false
		switch part := part.(type) {
		case *syntax.Lit:
			segment = removeEscapes(part.Value, quoting)
			if i == 0 && quoting <= asText {
				segment = t.expandTilde(part.Value, segment)
			}
		case *syntax.SglQuoted:
			segment, quoted = part.Value, true
			if part.Dollar {
				segment, _ = expand.Literal(nil, &syntax.Word{Parts: []syntax.WordPart{part}}) // Expanding a single-quoted string cannot fail.
			}
		case *syntax.DblQuoted:
			segment, _ = t.expandParts(part.Parts, asQuoted)
			quoted = quoted || !isListExpansion(part)
		case *syntax.ParamExp:
			segment, expanded = t.expandParameter(part), true
		case *syntax.CmdSubst:
			segment, expanded = strings.TrimRight(t.expandCommandSubstitution(part.Stmts), "\n"), true
		case *syntax.ProcSubst:
			segment = t.expandProcessSubstitution(part)
		case *syntax.ExtGlob:
			segment = "*"
		default:
			t.traceChildren(part)
			segment = Unknown
		}
		if expanded && quoting == asFields {
			segment = strings.Map(func(r rune) rune {
				if r == ' ' || r == '\t' || r == '\n' {
					return 0
				}
				return r
			}, segment)
		}
		if !t.consumeWork(len(segment)) {
			break
		}
		out.WriteString(segment)
	}
	return out.String(), quoted
}

// isListExpansion reports whether text has the form "$@" or "${a[@]}", which expands to no field if the list is empty.
func isListExpansion(text *syntax.DblQuoted) bool {
	if len(text.Parts) != 1 {
		return false
	}
	list, ok := text.Parts[0].(*syntax.ParamExp)
	return ok && (list.Index != nil || list.Param != nil && list.Param.Value == "@")
}

func (t *tracer) expandTilde(raw, text string) string {
	user, _, _ := strings.Cut(raw, "/")
	if name, ok := strings.CutPrefix(user, "~"); ok && (name == "" || syntax.ValidName(name)) {
		return t.lookupVariable("HOME") + text[len(user):]
	}
	return text
}

func removeEscapes(text string, quoting quotingContext) string {
	if !strings.Contains(text, `\`) {
		return text
	}
	var out strings.Builder
	for i := 0; i < len(text); i++ {
		if text[i] == '\\' && i+1 < len(text) {
			next := text[i+1]
			if quoting <= asText || next == '$' || next == '`' || next == '\\' || next == '"' && quoting == asQuoted {
				i++
			}
		}
		out.WriteByte(text[i])
	}
	return out.String()
}

func (t *tracer) expandCommandSubstitution(list []*syntax.Stmt) string {
	if len(list) == 1 && list[0].Cmd == nil && len(list[0].Redirs) == 1 && list[0].Redirs[0].Op == syntax.RdrIn {
		return t.readFile(t.expandWord(list[0].Redirs[0].Word)) // $(<file)
	}
	return t.captureOutput(func() { t.traceStatements(list) })
}

// expandProcessSubstitution traces part, and returns the /dev/fd path that replaces it.
func (t *tracer) expandProcessSubstitution(part *syntax.ProcSubst) string {
	text := t.expandCommandSubstitution(part.Stmts)
	name := fmt.Sprint("/dev/fd/", 63+len(t.files))
	if t.files[name] = text; part.Op == syntax.CmdOut {
		t.sinks[name] = part.Stmts
	}
	return name
}

func (t *tracer) lookupVariable(name string) string {
	if value, ok := t.vars[name]; ok {
		return value
	}
	args, known := t.arrays["@"]
	switch n, err := strconv.Atoi(name); {
	case name == "PWD":
		return t.dir
	case name == "IFS":
		return " "
	case known && (name == "@" || name == "*"):
		return strings.Join(args, fieldSeparator)
	case err == nil && n > 0 && n <= len(args):
		return args[n-1]
	}
	// The value includes the variable's name, so that every occurrence of "$f" refers to the same file.
	return Unknown + name + Unknown
}

func (t *tracer) expandParameter(node *syntax.ParamExp) string {
	if node.Param == nil {
		return t.traceChildren(node)
	}
	name := node.Param.Value
	value := t.lookupVariable(name)
	switch items, isArray := t.arrays[name]; {
	case node.Length:
		t.traceChildren(node)
		return Unknown
	case node.Excl:
		return deriveOutput(value, t.lookupVariable(value), t.traceChildren(node))
	case node.Index != nil && isArray && node.Exp == nil && node.Repl == nil && node.Slice == nil:
		if index, ok := node.Index.(*syntax.Word); ok && IsOneOf(index.Lit(), "@ *") {
			return strings.Join(items, fieldSeparator)
		}
		return deriveOutput(value, t.traceChildren(node))
	case node.Index != nil || node.Repl != nil || node.Slice != nil:
		return deriveOutput(value, t.traceChildren(node))
	case node.Exp == nil:
		return value
	}
	other := t.expandWord(node.Exp.Word)
	switch node.Exp.Op {
	case syntax.AlternateUnset, syntax.AlternateUnsetOrNull:
		return other
	case syntax.DefaultUnset, syntax.DefaultUnsetOrNull, syntax.AssignUnset, syntax.AssignUnsetOrNull:
		if _, set := t.vars[name]; set || IsKnown(value) || IsUntrusted(value) {
			return cmp.Or(value, other)
		}
		return cmp.Or(other, value)
	case syntax.ErrorUnset, syntax.ErrorUnsetOrNull:
		return value
	}
	return deriveOutput(value)
}
