package integration

import (
	"bytes"
	"errors"
	"fmt"
	"slices"
	"strings"

	"offing/internal/lib/configfile"
)

// hookTimeoutSeconds is how long an agent waits for the hook. It must exceed the maximum of review.timeout.
const hookTimeoutSeconds = 120

// getEventKey returns the path of the array that lists the handlers of event.
func getEventKey(event string) keyPath { return keyPath{"hooks", event} }

func (a *CodingAgent) buildHandlerJSON(line string) string {
	return fmt.Sprintf(a.handlerFormat, configfile.QuoteString(line), hookTimeoutSeconds)
}

// listHandlers returns the paths of all handlers in the event's array at list.
func (f *configDocument) listHandlers(list keyPath) (keys []keyPath) {
	if !f.agent.groupsHandlers {
		return f.listChildKeys(list)
	}
	for _, group := range f.listChildKeys(list) {
		keys = append(keys, f.listChildKeys(group.appendSegments("hooks"))...)
	}
	return keys
}

func (f *configDocument) getHandlerCommand(handler keyPath) string {
	return f.getString(handler.appendSegments("command"))
}

// listOffingHandlers returns the paths of the handlers at list that run Offing's hook; see isOffingHook.
func (f *configDocument) listOffingHandlers(list keyPath, knownLines ...string) []keyPath {
	return slices.DeleteFunc(f.listHandlers(list), func(k keyPath) bool { return !isOffingHook(f.getHandlerCommand(k), knownLines...) })
}

// isHandlerValid reports whether handler is exactly what installation writes for line, and matches every tool.
func (f *configDocument) isHandlerValid(handler keyPath, line string) bool {
	if f.getJSON(handler) != canonicalizeJSON([]byte(f.agent.buildHandlerJSON(line))) {
		return false
	}
	return !f.agent.groupsHandlers || slices.Contains([]string{"", `""`, `"*"`}, f.getJSON(handler.getParent().getParent().appendSegments("matcher")))
}

// registerHandler makes list contain exactly one valid handler for line, and returns its path, or nil on an error.
// previousLine is the command line of an earlier registration, whose handler is replaced.
func (f *configDocument) registerHandler(list keyPath, line, previousLine string) keyPath {
	offingHandlers := f.listOffingHandlers(list, line, previousLine)
	switch {
	case f.Err != nil:
		return nil
	case len(offingHandlers) == 1 && f.isHandlerValid(offingHandlers[0], line):
		return offingHandlers[0]
	case len(offingHandlers) == 0:
		f.addProblem("the hook is missing")
	default:
		f.addProblem("the hook's handler differs from the required one, which matches every tool and fails closed")
	}
	f.unregisterHandlers(list, line, previousLine)
	switch handler := f.agent.buildHandlerJSON(line); {
	case f.isTOML():
		f.appendBlock(line)
	case !f.agent.groupsHandlers:
		f.appendElement(list, handler)
	default:
		f.appendElement(list, `{"hooks":[`+handler+`]}`)
	}
	if offingHandlers = f.listOffingHandlers(list, line); len(offingHandlers) == 0 {
		return nil
	}
	return offingHandlers[len(offingHandlers)-1]
}

// unregisterHandlers removes Offing's handlers from list.
func (f *configDocument) unregisterHandlers(list keyPath, knownLines ...string) {
	if f.isTOML() {
		f.removeBlock()
		if len(f.listOffingHandlers(list, knownLines...)) > 0 {
			f.Err = errors.New("the file runs `offing hook` outside the block that Offing manages; remove that handler manually")
		}
		return
	}
	for _, handler := range slices.Backward(f.listOffingHandlers(list, knownLines...)) {
		f.removeHandler(list, handler)
	}
}

// removeHandler removes handler, and its group if that becomes empty.
func (f *configDocument) removeHandler(list, handler keyPath) {
	f.removeKey(handler)
	if group := handler.getParent().getParent(); f.agent.groupsHandlers && len(f.listChildKeys(handler.getParent())) == 0 {
		// A trust entry is keyed by the handler's index, so the later groups must keep theirs.
		if groups := f.listChildKeys(list); f.agent.trustHandler == nil || slices.Equal(group, groups[len(groups)-1]) {
			f.removeKey(group)
		}
	}
}

// In TOML a handler is a nested array of tables, which configfile cannot edit. It is written as a text block between
// these two markers, which are a stored format.
const (
	blockStart = "# Start of Offing's hook. `offing hook uninstall --managed` removes it."
	blockEnd   = "# End of Offing's hook."
)

func (f *configDocument) appendBlock(line string) {
	if f.Err != nil {
		return
	}
	block := fmt.Sprintf("%s\n[[hooks.PreToolUse]]\n[[hooks.PreToolUse.hooks]]\ntype = \"command\"\ncommand = %s\ntimeout = %d\nonFailure = \"block\"\n%s\n",
		blockStart, configfile.QuoteString(line), hookTimeoutSeconds, blockEnd)
	if len(f.text) > 0 && !bytes.HasSuffix(f.text, []byte("\n")) {
		block = "\n" + block
	}
	if f.replaceRange(len(f.text), len(f.text), strings.ReplaceAll(block, "\n", f.getLineEnding())); f.Err != nil {
		f.Err = errors.New("the file defines its hooks inline, so no handler can be appended; rewrite them as [[hooks.PreToolUse]] tables")
	}
}

func (f *configDocument) removeBlock() {
	before, remainder, _ := bytes.Cut(f.text, []byte(blockStart))
	if _, after, ok := bytes.Cut(remainder, []byte(blockEnd)); ok {
		f.loadText(slices.Concat(before, bytes.TrimPrefix(after, []byte(f.getLineEnding()))))
	}
}
