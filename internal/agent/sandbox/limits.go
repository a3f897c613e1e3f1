package sandbox

// Limits bound the resources of all processes in a sandbox together.
type Limits struct {
	// Memory and TemporarySize are in bytes. Memory includes swap and the files in Scratch directories, which
	// TemporarySize also limits on their own.
	Memory, TemporarySize int64
	// Processes counts every thread, as the kernel's process table does.
	Processes int64
}

// LimitError is the error of Wait if the sandbox was terminated because it reached one of its Limits.
type LimitError uint8

// The values of LimitError.
const (
	ErrMemoryLimit LimitError = iota + 1
	ErrTemporarySizeLimit
	ErrProcessLimit
)

func (e LimitError) Error() string {
	return "the sandbox reached its limit on " + [...]string{"memory", "temporary files", "processes"}[e-1]
}
