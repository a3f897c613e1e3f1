package dashboard

import (
	"fmt"
	"math"
	"slices"
	"time"

	"github.com/dustin/go-humanize"

	"offing/internal/server/audit"
	"offing/registry/policy"
	"offing/registry/query"
)

// percent is a coordinate relative to the chart's size. Relative coordinates let a chart resize without scaling its
// text.
type percent float64

func (p percent) String() string { return fmt.Sprintf("%.2f%%", float64(p)) }

type tick struct {
	At    percent
	Label string
}

type bar struct {
	X, Y, Width, Height percent
	Title               string
}

type barChart struct {
	Metric        string
	Bars          []bar
	Levels, Times []tick
}

func newBarChart(metric string, steps []audit.TimeBucket, p period, value func(audit.Counts) int64) barChart {
	var maxValue int64
	for _, step := range steps {
		maxValue = max(maxValue, value(step.Counts))
	}
	axisMax := getAxisMax(maxValue)
	chart := barChart{Metric: metric, Levels: []tick{{0, formatCompact(axisMax)}, {50, formatCompact(axisMax / 2)}, {100, "0"}}}
	layout, tickInterval := "Jan 2", 6*day
	switch p.length {
	case day:
		layout, tickInterval = "15:04", 6*time.Hour
	case 7 * day:
		layout, tickInterval = "Mon", day
	}
	barSpacing := 100 / percent(len(steps))
	for i, step := range steps {
		left, n := barSpacing*percent(i), value(step.Counts)
		if step.Start.Truncate(tickInterval).Equal(step.Start) {
			chart.Times = append(chart.Times, tick{left + barSpacing/2, step.Start.Format(layout)})
		}
		if n > 0 {
			height := max(100*percent(n)/percent(axisMax), 1.5)
			title := fmt.Sprintf("%s from %s UTC: %s", metric, step.Start.Format("Jan 2 15:04"), humanize.Comma(n))
			chart.Bars = append(chart.Bars, bar{left + barSpacing*0.14, 100 - height, barSpacing * 0.72, height, title})
		}
	}
	return chart
}

// getAxisMax returns a round, even number that is at least n.
func getAxisMax(n int64) int64 {
	for power := int64(1); ; power *= 10 {
		for _, factor := range []int64{2, 4, 6, 8, 10} {
			if factor*power >= n {
				return factor * power
			}
		}
	}
}

func formatCompact(n int64) string {
	value, prefix := humanize.ComputeSI(float64(n))
	return humanize.Ftoa(value) + prefix
}

// ageChart has one series for each verdict and one point for each version. Age increases to the left on a logarithmic
// scale, so that days and years are legible on the same axis.
type ageChart struct {
	Series []verdictSeries
	Times  []tick
	// MinAgePosition is the x coordinate of the minimum age, and QuarantineWidth is the width to its right.
	MinAgePosition, QuarantineWidth percent
}

type verdictSeries struct {
	Verdict policy.Kind
	Count   int
	Points  []chartPoint
}

type chartPoint struct {
	tick
	// Name is the version, or empty if the label would overlap another or is too long.
	Name string
}

// newAgeChart builds the chart of releases, which must be sorted newest first.
func newAgeChart(releases []query.Release, minAge time.Duration, now time.Time) ageChart {
	oldest := max(2*minAge, day)
	if len(releases) > 0 {
		oldest = max(oldest, now.Sub(releases[len(releases)-1].AgeStart))
	}
	scale := func(age time.Duration) float64 { return math.Log1p(max(age, 0).Hours() / 24) }
	getPosition := func(age time.Duration) percent { return percent(97 - 94*scale(age)/scale(oldest)) }
	chart := ageChart{MinAgePosition: getPosition(minAge), QuarantineWidth: 100 - getPosition(minAge), Times: []tick{{getPosition(0), "now"}}}
	for _, axisTick := range []struct {
		age   time.Duration
		label string
	}{{day, "1d"}, {7 * day, "7d"}, {30 * day, "30d"}, {182 * day, "6mo"}, {365 * day, "1y"}, {5 * 365 * day, "5y"}} {
		if at := getPosition(axisTick.age); axisTick.age <= oldest && chart.Times[len(chart.Times)-1].At-at > 11 {
			chart.Times = append(chart.Times, tick{at, axisTick.label})
		}
	}
	for _, kind := range slices.Backward(policy.Kinds) {
		series, lastLabelPosition := verdictSeries{Verdict: kind}, percent(200)
		for _, r := range releases {
			if r.Verdict != kind {
				continue
			}
			series.Count++
			// Skip a point that would overlap the previous one.
			if at := getPosition(now.Sub(r.AgeStart)); series.Points == nil || series.Points[len(series.Points)-1].At-at > 0.3 {
				point := chartPoint{tick: tick{at, r.Version + ", " + r.AgeStart.UTC().Format(time.DateOnly)}}
				if lastLabelPosition-at > 12 && len(r.Version) <= 10 {
					point.Name, lastLabelPosition = r.Version, at
				}
				series.Points = append(series.Points, point)
			}
		}
		if series.Count > 0 {
			chart.Series = append(chart.Series, series)
		}
	}
	return chart
}
