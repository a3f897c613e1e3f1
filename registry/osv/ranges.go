package osv

import "slices"

// versionSpan is a contiguous interval of affected versions. A nil bound is unbounded.
type versionSpan struct {
	from, to  *version
	inclusive bool // whether to is itself affected
}

func (s versionSpan) containsVersion(o versionOrder, v version) bool {
	if s.from != nil && o.compareVersions(v, *s.from) < 0 {
		return false
	}
	if s.to == nil {
		return true
	}
	c := o.compareVersions(v, *s.to)
	return c < 0 || c == 0 && s.inclusive
}

// coversEveryVersion reports whether s has no upper bound, and starts at the lowest version as some database writes it.
func (s versionSpan) coversEveryVersion() bool {
	return s.to == nil && (s.from == nil || s.from.text == "0.0.0" || s.from.text == "0.0.0-0")
}

type parsedEvent struct {
	kind eventKind
	bound
}

// getUpperBound returns the upper bound of a span that e ends.
func (e parsedEvent) getUpperBound() (to *version, inclusive bool) {
	if !e.exact {
		return &e.until, false
	}
	return &e.at, e.kind == lastAffected
}

// evaluateRange converts the events of one range, in any order, to spans and fixed versions. A bound that does not
// parse makes the range cover every version.
func evaluateRange(o versionOrder, events []event) (spans []versionSpan, fixes []bound) {
	var steps []parsedEvent
	var upperLimit *version
	fromStart, hasStart, unlimited := false, false, false
	for _, e := range events {
		hasStart = hasStart || e.kind == introduced
		switch e {
		case event{introduced, "0"}:
			fromStart = true
			continue
		case event{limit, "*"}:
			unlimited = true
			continue
		}
		b, ok := o.parseBound(e.version)
		if !ok {
			return []versionSpan{{}}, nil
		}
		step := parsedEvent{e.kind, b}
		if e.kind != limit {
			steps = append(steps, step)
		} else if to, _ := step.getUpperBound(); upperLimit == nil || o.compareVersions(*to, *upperLimit) > 0 {
			upperLimit = to
		}
		if e.kind == fixed {
			fixes = append(fixes, b)
		}
	}
	spans = buildSpans(o, steps, fromStart || !hasStart)
	if upperLimit != nil && !unlimited {
		for i, s := range spans {
			if s.to == nil || o.compareVersions(*s.to, *upperLimit) >= 0 {
				spans[i].to, spans[i].inclusive = upperLimit, false
			}
		}
	}
	return spans, fixes
}

// buildSpans pairs events into spans. open is true if the lowest versions are affected.
func buildSpans(o versionOrder, steps []parsedEvent, open bool) []versionSpan {
	slices.SortStableFunc(steps, func(a, b parsedEvent) int { return o.compareVersions(a.at, b.at) })
	var spans []versionSpan
	var current versionSpan
	for len(steps) > 0 {
		n := 1
		for n < len(steps) && o.compareVersions(steps[n].at, steps[0].at) == 0 {
			n++
		}
		// Alternate between the events at one version: an open span ends before the next one starts, and a span that
		// starts at this version may also end at it.
		tied := steps[:n]
		steps = steps[n:]
		for {
			i := slices.IndexFunc(tied, func(e parsedEvent) bool { return (e.kind == introduced) != open })
			if i < 0 {
				break
			}
			if e := tied[i]; open {
				current.to, current.inclusive = e.getUpperBound()
				spans = append(spans, current)
			} else {
				current = versionSpan{from: &e.from}
			}
			open, tied = !open, slices.Delete(tied, i, i+1)
		}
	}
	if open {
		spans = append(spans, versionSpan{from: current.from})
	}
	return spans
}
