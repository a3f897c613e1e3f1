package main

import (
	"io"
	"os"
	"sync"
	"time"

	"github.com/schollz/progressbar/v3"
	"golang.org/x/term"
)

// progress draws one combined progress bar for several tasks, if the output is a terminal. It is also an io.Writer that
// keeps log lines from overlapping the bar. It is safe for concurrent use.
type progress struct {
	out        io.Writer
	label      string
	isTerminal bool

	mu    sync.Mutex
	tasks map[string]taskProgress
	bar   *progressbar.ProgressBar // nil while no task is in progress
}

type taskProgress struct{ done, total int64 }

func newProgress(out io.Writer, label string) *progress {
	file, ok := out.(*os.File)
	return &progress{out: out, label: label, isTerminal: ok && term.IsTerminal(int(file.Fd())), tasks: map[string]taskProgress{}}
}

// updateTask records that done of total bytes of the named task are complete. An unknown total is treated as equal to
// done.
func (p *progress) updateTask(name string, done, total int64) {
	if !p.isTerminal {
		return
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	p.tasks[name] = taskProgress{done, max(done, total)}
	var sum taskProgress
	for _, task := range p.tasks {
		sum.done += task.done
		sum.total += task.total
	}
	if sum.done == sum.total {
		p.clearBarLocked()
		p.bar = nil
		return
	}
	if p.bar == nil {
		p.bar = progressbar.NewOptions64(sum.total,
			progressbar.OptionSetWriter(p.out),
			progressbar.OptionSetDescription(p.label),
			progressbar.OptionSetWidth(15),
			progressbar.OptionShowBytes(true),
			progressbar.OptionThrottle(100*time.Millisecond),
		)
	}
	if p.bar.GetMax64() != sum.total {
		p.bar.ChangeMax64(sum.total)
	}
	_ = p.bar.Set64(sum.done) // A drawing error does not affect the command.
}

// Write clears the bar and writes text. The next updateTask redraws the bar below it.
func (p *progress) Write(text []byte) (int, error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.clearBarLocked()
	return p.out.Write(text)
}

// clearBar removes the bar from the terminal.
func (p *progress) clearBar() {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.clearBarLocked()
}

func (p *progress) clearBarLocked() {
	if p.bar != nil {
		_ = p.bar.Clear()
	}
}
