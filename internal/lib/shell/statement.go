package shell

import (
	"slices"
	"strings"

	"mvdan.cc/sh/v3/syntax"
)

// maxLoopIterations is the largest number of items for which a loop is unrolled. A longer loop is traced once.
const maxLoopIterations = 32

func (t *tracer) traceStatements(list []*syntax.Stmt) {
	for _, stmt := range list {
		t.traceStatement(stmt)
	}
}

func (t *tracer) traceStatement(stmt *syntax.Stmt) {
	if !t.consumeWork(0) {
		return
	}
	stdin, out := t.stdin, t.out
	var targets []string
	appends, redirected := false, false
	for _, redirect := range stmt.Redirs {
		word := t.expandWord(redirect.Word)
		switch op := redirect.Op; {
		case op == syntax.Hdoc || op == syntax.DashHdoc:
			t.stdin = t.expandHeredoc(redirect)
		case op == syntax.WordHdoc:
			t.stdin = word + "\n"
		case strings.HasPrefix(word, "/dev/tcp/") || strings.HasPrefix(word, "/dev/udp/"):
			t.stdin = Downloaded
		case op == syntax.RdrIn:
			t.stdin = t.readFile(word)
		case op == syntax.DplIn, op == syntax.DplOut && strings.Trim(word, "0123456789-") == "":
		case redirect.N != nil && redirect.N.Value != "1":
			t.writeFile(word, Unknown)
		default:
			targets, redirected = append(targets, word), word != "/dev/stdout"
			appends = op == syntax.AppOut || op == syntax.AppAll
		}
	}
	if redirected {
		t.out = &strings.Builder{}
	}
	t.traceCommandNode(stmt.Cmd)
	printed := t.out
	t.stdin, t.out = stdin, out
	for _, target := range targets {
		if text := printed.String(); appends {
			t.appendFile(target, text)
		} else {
			t.writeFile(target, text)
		}
	}
}

func (t *tracer) traceCommandNode(command syntax.Command) {
	switch node := command.(type) {
	case nil:
	case *syntax.CallExpr:
		argv := t.expandFields(node.Args...)
		for _, assign := range node.Assigns {
			t.traceAssignment(assign)
		}
		t.traceProgram(argv)
	case *syntax.BinaryCmd:
		if node.Op != syntax.Pipe && node.Op != syntax.PipeAll {
			t.traceStatement(node.X)
			t.traceStatement(node.Y)
			return
		}
		stdin := t.stdin
		t.stdin = t.captureOutput(func() { t.traceStatement(node.X) })
		t.traceStatement(node.Y)
		t.stdin = stdin
	case *syntax.Subshell:
		t.writeStdout(t.captureOutput(func() { t.traceStatements(node.Stmts) }))
	case *syntax.DeclClause:
		t.traceDeclaration(node)
	case *syntax.FuncDecl:
		// Trace the body at its definition too, since a later tool call may invoke the function.
		t.captureOutput(func() { t.traceFunctionCall(node.Body, []string{Unknown}) })
		if node.Name != nil {
			t.funcs[node.Name.Value] = node.Body
		}
	case *syntax.ForClause:
		t.traceForLoop(node)
	default:
		t.traceChildren(node)
	}
}

// traceChildren traces every statement and word below root, and returns the output derived from the words.
func (t *tracer) traceChildren(root syntax.Node) (text string) {
	syntax.Walk(root, func(node syntax.Node) bool {
		switch node := node.(type) {
		case *syntax.Stmt:
			t.traceStatement(node)
		case *syntax.Word:
			text = deriveOutput(text, t.expandWord(node))
		default:
			return true
		}
		return false
	})
	return deriveOutput(text)
}

func (t *tracer) traceForLoop(node *syntax.ForClause) {
	each, ok := node.Loop.(*syntax.WordIter)
	if !ok || each.Name == nil {
		t.traceChildren(node)
		return
	}
	items := t.expandFields(each.Items...)
	if len(items) == 0 || len(items) > maxLoopIterations || t.remainingWork < baseWork/2 {
		items = []string{deriveOutput(items...)}
	}
	for _, item := range items {
		t.vars[each.Name.Value] = item
		t.traceStatements(node.Do)
	}
}

func (t *tracer) traceFunctionCall(body *syntax.Stmt, args []string) {
	t.withArguments(args, func() { t.runNested(func() { t.traceStatement(body) }) })
}

func (t *tracer) withArguments(args []string, step func()) {
	outer, wasSet := t.arrays["@"]
	t.arrays["@"] = args
	step()
	if t.arrays["@"] = outer; !wasSet {
		delete(t.arrays, "@")
	}
}

func (t *tracer) traceDeclaration(node *syntax.DeclClause) {
	var flags []string
	for _, assign := range node.Args {
		switch {
		case assign.Name != nil && assign.Naked && slices.Contains(flags, "-n"):
			t.unsetVariable(assign.Name.Value)
		case assign.Name != nil && assign.Naked && slices.Contains(flags, "-p"):
			t.traceProgram([]string{"printenv", assign.Name.Value})
		case assign.Name != nil:
			t.traceAssignment(assign)
		default:
			for _, word := range t.expandFields(assign.Value) {
				if name, value, ok := strings.Cut(word, "="); ok {
					t.setVariable(name, value)
				} else {
					flags = append(flags, word)
				}
			}
		}
	}
	if len(flags) == len(node.Args) {
		t.writeStdout(EnvListing)
	}
}

func (t *tracer) traceAssignment(node *syntax.Assign) {
	if node.Index != nil {
		t.traceChildren(node.Index)
	}
	if node.Naked || node.Name == nil {
		return
	}
	name := node.Name.Value
	if node.Array != nil {
		var items []string
		if node.Append {
			items = t.arrays[name]
		}
		for _, element := range node.Array.Elems {
			items = append(items, t.expandFields(element.Value)...)
		}
		t.arrays[name], t.vars[name] = items, deriveOutput(items...)
		return
	}
	value := t.expandWord(node.Value)
	if node.Append {
		value = t.lookupVariable(name) + value
	}
	t.setVariable(name, value)
}

func (t *tracer) setVariable(name, value string) {
	t.Variables = append(t.Variables, Variable{Name: name, Value: value})
	// Keep the old placeholders, since this assignment may be on a branch that is not taken.
	if old := t.vars[name]; IsUntrusted(old) && !IsUntrusted(value) {
		value += deriveOutput(old)
	}
	t.vars[name] = value
}

func (t *tracer) unsetVariable(name string) {
	t.Variables = append(t.Variables, Variable{Name: name, Unset: true})
}
