package main

import (
	"cmp"
	"fmt"
	"io"
	"math"
	"slices"
)

// minBaselineRatio is the target of every row in a comparison with a baseline binary.
const minBaselineRatio = 0.95

func (o options) isComparison() bool { return o.baselinePath != "" }

// runComparison is runSuites with each row reported as a ratio to the baseline binary. The baseline gets its own
// upstream with the same generated inputs.
func (b *benchmark) runComparison(out io.Writer, selected []suite) error {
	pairs := b.rounds
	b.rounds = 1
	baselineOptions := b.options
	baselineOptions.binaryPath, baselineOptions.upstreamAddress = b.baselinePath, "127.0.0.1:0"
	baseline, err := newBenchmark(b.ctx, baselineOptions)
	if err != nil {
		return err
	}
	defer baseline.Close()
	baseline.now = b.now
	for i := range selected {
		s := &selected[i]
		s.title = "`" + s.name + "`, relative to the baseline (higher is better)"
		for j, r := range s.rows {
			s.rows[j].measure = func(b *benchmark) (result, error) { return compareRow(r, pairs, b, baseline) }
		}
	}
	return b.runSuites(out, selected)
}

// compareRow measures r on both benchmarks in alternating pairs. The result is baseline's cost divided by current's.
func compareRow(r row, pairs int, current, baseline *benchmark) (result, error) {
	samples := map[*benchmark][]result{}
	newSampler := func(name string, b *benchmark) func() (float64, error) {
		return func() (float64, error) {
			sample, err := r.measure(b)
			if err != nil {
				return 0, fmt.Errorf("%s binary: %w", name, err)
			}
			samples[b] = append(samples[b], sample)
			return sample.cost, nil
		}
	}
	c, err := measurePairs(pairs, newSampler("current", current), newSampler("baseline", baseline))
	if err != nil {
		return result{}, err
	}
	getMedianValue := func(b *benchmark) string {
		measured := samples[b][1:] // The first sample is from the warm-up pair.
		slices.SortFunc(measured, func(x, y result) int { return cmp.Compare(x.cost, y.cost) })
		return measured[len(measured)/2].value
	}
	ratio := result{value: formatPercent(c.ratio), target: formatPercent(minBaselineRatio), meetsTarget: c.ratio >= minBaselineRatio}
	ratio.addCell("95% interval", formatPercent(c.low)+" to "+formatPercent(c.high))
	ratio.addCell("Current", getMedianValue(current))
	ratio.addCell("Baseline", getMedianValue(baseline))
	return ratio, nil
}

// A comparison is the ratio of a subject's measurements to a reference's.
type comparison struct {
	// ratio is the median over all pairs. low and high bound its 95% confidence interval.
	ratio, low, high float64
	referenceMedian  float64
}

// measurePairs measures reference and subject in pairs of alternating order, after one warm-up pair. The machine's
// speed drifts during a run, but little within a pair.
func measurePairs(pairs int, measureReference, measureSubject func() (float64, error)) (comparison, error) {
	var ratios, referenceSamples []float64
	for round := range pairs + 1 {
		var pair [2]float64
		for i := range pair {
			side := (i + round) % 2
			var err error
			if pair[side], err = []func() (float64, error){measureReference, measureSubject}[side](); err != nil {
				return comparison{}, err
			}
		}
		if round > 0 {
			ratios, referenceSamples = append(ratios, pair[1]/pair[0]), append(referenceSamples, pair[0])
		}
	}
	slices.Sort(ratios)
	// The number of samples below the true median is binomially distributed.
	rank := max(0, int(float64(pairs)/2-0.98*math.Sqrt(float64(pairs)))-1)
	return comparison{computeMedian(ratios), ratios[rank], ratios[pairs-1-rank], computeMedian(referenceSamples)}, nil
}
