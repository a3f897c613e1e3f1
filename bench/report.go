package main

import (
	"fmt"
	"os"
	"regexp"
	"runtime"
	"slices"
	"strings"
	"time"

	"github.com/dustin/go-humanize"
	"github.com/prometheus/procfs"
)

// A result is one row of the report: Offing's value, an optional target, and additional cells.
type result struct {
	value, target string
	meetsTarget   bool
	extraCells    []cell
	// cost is the quantity that -baseline compares, such as a time or a size. Lower is better.
	cost float64
}

type cell struct{ column, text string }

func (r *result) addCell(column, text string) {
	r.extraCells = append(r.extraCells, cell{column, text})
}

// newDurationResult returns the result for a duration whose target is at most limit.
func newDurationResult(duration, limit time.Duration) result {
	return result{value: formatDuration(duration), target: formatDuration(limit), meetsTarget: duration <= limit, cost: float64(duration)}
}

// formatDuration formats d with three significant digits.
func formatDuration(d time.Duration) string {
	unit := time.Duration(1)
	for d.Abs()/unit >= 1000 {
		unit *= 10
	}
	return regexp.MustCompile(`([0-9])([nµm]?s)$`).ReplaceAllString(d.Round(unit).String(), "$1 $2")
}

func formatPercent(fraction float64) string {
	if fraction < 0.1 {
		return fmt.Sprintf("%.2g%%", 100*fraction)
	}
	return fmt.Sprintf("%.0f%%", 100*fraction)
}

func formatMiB(n uint64) string { return fmt.Sprintf("%d MiB", n>>20) }

func formatSize(n int) string { return humanize.Bytes(uint64(n)) }

// formatTable returns a Markdown table with a column for every cell name in results.
func formatTable(s suite, results []result) string {
	columns := []string{"Row", "Case", "Offing", "Target", "Met"}
	var lines []map[string]string
	for i, r := range results {
		line := map[string]string{"Row": "`" + s.rows[i].name + "`", "Case": s.rows[i].title, "Offing": r.value, "Target": r.target}
		if r.target != "" {
			line["Met"] = map[bool]string{true: "yes", false: "**no**"}[r.meetsTarget]
		}
		for _, c := range r.extraCells {
			if line[c.column] = c.text; !slices.Contains(columns, c.column) {
				columns = append(columns, c.column)
			}
		}
		lines = append(lines, line)
	}
	text := fmt.Sprintf("\n### %s\n\n| %s |\n|%s\n", s.title, strings.Join(columns, " | "), strings.Repeat("---|", len(columns)))
	for _, line := range lines {
		for _, column := range columns {
			text += "| " + line[column] + " "
		}
		text += "|\n"
	}
	return text
}

// formatHeading describes the command line, hardware, software and parameters of the run.
func (b *benchmark) formatHeading() string {
	hardware := fmt.Sprintf("%d cores", runtime.NumCPU())
	if info, err := os.ReadFile("/proc/cpuinfo"); err == nil {
		if model := regexp.MustCompile(`model name\s*: (.*)`).FindSubmatch(info); model != nil {
			hardware += " of " + string(model[1])
		}
	}
	if proc, err := procfs.NewDefaultFS(); err == nil {
		if memory, err := proc.Meminfo(); err == nil && memory.MemTotalBytes != nil {
			hardware += ", " + humanize.IBytes(*memory.MemTotalBytes)
		}
		if load, err := proc.LoadAvg(); err == nil {
			hardware += fmt.Sprintf(", load %.1f at the start", load.Load1)
		}
	}
	software := []string{runtime.GOOS + "/" + runtime.GOARCH, runtime.Version()}
	for _, program := range []string{"nginx", "wrk", "node", "npm"} {
		output, _ := b.newCommand(program, "-v").CombinedOutput() // wrk -v exits with status 1.
		if version := regexp.MustCompile(`\d+\.\d+\.\d+`).Find(output); version != nil {
			software = append(software, program+" "+string(version))
		}
	}
	if !b.noVerdaccio {
		software = append(software, "Verdaccio "+verdaccioVersion)
	}
	caller := "a token and a ring"
	if b.anonymous {
		caller = "no token"
	}
	return fmt.Sprintf("`%s`\n\n- Hardware: %s.\n- Software: %s.\n- Seed %d, %s advisories, %s. Medians of %d interleaved rounds; load is %d connections for %s.\n",
		strings.Join(append([]string{"go run ./bench"}, os.Args[1:]...), " "), hardware, strings.Join(software, ", "),
		b.seed, humanize.Comma(int64(b.advisories)), caller, b.rounds, connectionCount, formatDuration(b.duration))
}
