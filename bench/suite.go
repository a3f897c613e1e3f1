package main

import (
	"fmt"
	"io"
	"log"
	"regexp"
	"slices"
	"strings"
)

// listSuites returns all suites in execution order.
func listSuites() []suite {
	return []suite{
		newWarmSuite(), newColdSuite(), newInstallSuite(), newMemorySuite(), newAdvisoriesSuite(), newControlSuite(), newFloodSuite(), newCommandsSuite(), newHookSuite(), newRunSuite(), newTranscriptSuite(),
		newFormsSuite(), newS3Suite(), newS3CostSuite(), newCompanySuite(), newWorkingSetSuite(), newScaleSuite(), newLargeCommandsSuite(), newExposureSuite(), newBrewSuite(), newOverheadSuite(), newGoSuite(), newMavenSuite(),
	}
}

// A suite is one table of the report. A wide suite runs only with -wide or -only.
type suite struct {
	name, title string
	wide        bool
	rows        []row
}

// A row is one measurement. Rows are independent, so each can run alone.
type row struct {
	name, title string
	measure     func(*benchmark) (result, error)
}

// selectSuites returns the suites with only the rows to run, each renamed to SUITE/ROW.
func selectSuites(all []suite, only *regexp.Regexp, wide bool) []suite {
	var selected []suite
	for _, s := range all {
		var rows []row
		for _, r := range s.rows {
			r.name = s.name + "/" + r.name
			if only != nil && only.MatchString(r.name) || only == nil && (wide || !s.wide) {
				rows = append(rows, r)
			}
		}
		if s.rows = rows; rows != nil {
			selected = append(selected, s)
		}
	}
	return selected
}

func listRows(out io.Writer, selected []suite) {
	for _, s := range selected {
		for _, r := range s.rows {
			fmt.Fprintf(out, "%-26s %-5s %s\n", r.name, map[bool]string{true: "wide"}[s.wide], r.title)
		}
	}
}

// runSuites prints each table when its suite finishes. It continues after a failed row, and then returns an error.
func (b *benchmark) runSuites(out io.Writer, selected []suite) error {
	var failed []string
	for _, s := range selected {
		results := make([]result, len(s.rows))
		for i, r := range s.rows {
			log.Print(r.name)
			var err error
			if results[i], err = r.measure(b); b.ctx.Err() != nil {
				return b.ctx.Err()
			} else if err != nil {
				log.Printf("%s failed: %v", r.name, err)
				results[i], failed = result{value: "failed"}, append(failed, r.name)
			}
		}
		if _, err := io.WriteString(out, formatTable(s, results)); err != nil {
			return err
		}
	}
	if failed != nil {
		return fmt.Errorf("rows failed (see the log above): %s", strings.Join(failed, ", "))
	}
	return nil
}

// computeMedian returns 0 if samples is empty.
func computeMedian[T ~int64 | ~float64](samples []T) T {
	if len(samples) == 0 {
		return 0
	}
	sorted := slices.Sorted(slices.Values(samples))
	return (sorted[(len(sorted)-1)/2] + sorted[len(sorted)/2]) / 2
}

// measureMedian calls sample n times and returns the median.
func measureMedian[T ~int64 | ~float64](n int, sample func() (T, error)) (T, error) {
	samples := make([]T, n)
	for i := range samples {
		var err error
		if samples[i], err = sample(); err != nil {
			return 0, err
		}
	}
	return computeMedian(samples), nil
}
