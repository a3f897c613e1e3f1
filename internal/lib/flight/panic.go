package flight

import (
	"fmt"
	"log/slog"
	"net/http"
	"runtime/debug"
	"sync"
)

// PanicError is a recovered panic. Its message omits the stack, because clients receive it.
type PanicError struct {
	Value any
	Stack string
}

func (e *PanicError) Error() string { return fmt.Sprintf("internal error: %v", e.Value) }

// panicHandlers is a set of *func(*PanicError).
var panicHandlers sync.Map

// AddPanicHandler registers handle for every panic that RecoverPanic recovers in this process, including in a task
// that no caller waits for. While no handler is registered, panics are written to slog's default logger.
func AddPanicHandler(handle func(*PanicError)) (remove func()) {
	panicHandlers.Store(&handle, nil)
	return func() { panicHandlers.Delete(&handle) }
}

// RecoverPanic converts a panic to a *PanicError, which it stores in *err and passes to the panic handlers. It must be
// deferred directly. It does not recover http.ErrAbortHandler, with which a handler aborts its response.
func RecoverPanic(err *error) {
	value := recover()
	if value == nil {
		return
	}
	if value == any(http.ErrAbortHandler) {
		panic(value)
	}
	panicErr, isHandled := &PanicError{Value: value, Stack: string(debug.Stack())}, false
	*err = panicErr
	for handle := range panicHandlers.Range {
		(*handle.(*func(*PanicError)))(panicErr)
		isHandled = true
	}
	if !isHandled {
		slog.Error("recovered a panic", "error", panicErr, "stack", panicErr.Stack)
	}
}
