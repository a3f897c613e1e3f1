package config

import (
	"errors"
	"fmt"
	"math"
	"regexp"
	"strconv"
	"strings"
	"sync"
	"time"

	"github.com/dustin/go-humanize"
	"github.com/xhit/go-str2duration/v2"
)

var getDurationTermPattern = sync.OnceValue(func() *regexp.Regexp {
	return regexp.MustCompile(`^(\d+(?:\.\d+)?)[\s\pZ]*([A-Za-z]+)[\s\pZ]*`)
})

// ParseDuration parses a duration such as 90s, 36h, 1d12h, 2w or "7 days". The result is zero or at least one second.
// The error describes the expected syntax; the caller adds the key and the value.
func ParseDuration(text string) (time.Duration, error) {
	text = strings.TrimSpace(text)
	if isNumber(text) {
		return 0, fmt.Errorf("a duration needs a unit, such as \"%[1]sd\" for days or \"%[1]sh\" for hours", text)
	}
	var compact strings.Builder
	for {
		term := getDurationTermPattern().FindStringSubmatch(text)
		if term == nil || getDurationUnit(term[2]) == "" {
			return 0, errors.New(`write a number and a unit (s, m, h, d or w), such as "90s", "36h" or "7 days"`)
		}
		compact.WriteString(term[1] + getDurationUnit(term[2]))
		if text = text[len(term[0]):]; text == "" {
			break
		}
	}
	d, err := str2duration.ParseDuration(compact.String())
	switch {
	case err != nil || d > 100*365*24*time.Hour:
		return 0, errors.New("use a duration of at most 100 years")
	case d > 0 && d < time.Second:
		return 0, errTooShort
	}
	return d, nil
}

var errTooShort = errors.New(`use a duration of at least "1s"`)

// getDurationUnit returns the one-letter form of a unit name, or "" if the name is not accepted.
func getDurationUnit(word string) string {
	if word == "M" {
		return "" // "M" may mean months. Reading it as minutes would make min_age far shorter than intended.
	}
	switch word = strings.ToLower(word); word {
	case "s", "sec", "secs", "second", "seconds", "m", "min", "mins", "minute", "minutes",
		"h", "hr", "hrs", "hour", "hours", "d", "day", "days", "w", "week", "weeks":
		return word[:1]
	}
	return ""
}

func isNumber(text string) bool {
	_, err := strconv.ParseFloat(text, 64)
	return err == nil && strings.Trim(text, "0123456789.") == ""
}

// Duration is a time.Duration with the syntax of ParseDuration, for configuration keys and flags.
type Duration time.Duration

// UnmarshalText implements encoding.TextUnmarshaler.
func (d *Duration) UnmarshalText(text []byte) error {
	parsed, err := ParseDuration(string(text))
	*d = Duration(parsed)
	return err
}

// String formats d in the largest of the units d, h, m and s that divides it.
func (d Duration) String() string {
	duration := time.Duration(d)
	for _, unit := range []struct {
		size time.Duration
		name string
	}{{24 * time.Hour, "d"}, {time.Hour, "h"}, {time.Minute, "m"}, {time.Second, "s"}} {
		if duration >= unit.size && duration%unit.size == 0 {
			return fmt.Sprintf("%d%s", duration/unit.size, unit.name)
		}
	}
	return duration.String()
}

// MarshalText implements encoding.TextMarshaler.
func (d Duration) MarshalText() ([]byte, error) { return []byte(d.String()), nil }

// Interval is a Duration that cannot be zero.
type Interval time.Duration

// UnmarshalText implements encoding.TextUnmarshaler.
func (i *Interval) UnmarshalText(text []byte) error {
	if err := (*Duration)(i).UnmarshalText(text); err != nil || *i > 0 {
		return err
	}
	return errTooShort
}

func (i Interval) String() string { return Duration(i).String() }

// MarshalText implements encoding.TextMarshaler.
func (i Interval) MarshalText() ([]byte, error) { return Duration(i).MarshalText() }

// Size is a positive number of bytes, written with a unit: "256MiB", "2 GB".
type Size int64

// UnmarshalText implements encoding.TextUnmarshaler.
func (s *Size) UnmarshalText(text []byte) error {
	if isNumber(string(text)) {
		return fmt.Errorf("a size needs a unit, such as \"%[1]sMiB\", or \"%[1]sB\" for bytes", text)
	}
	// humanize.ParseBytes ignores commas, so it would read "1,5GB" as 15 GB.
	size, err := humanize.ParseBytes(string(text))
	if err != nil || size == 0 || size >= math.MaxInt64 || strings.Contains(string(text), ",") {
		return errors.New(`write a positive number and a unit, such as "256MiB" or "1.5GB"`)
	}
	*s = Size(size)
	return nil
}

// MarshalText implements encoding.TextMarshaler.
func (s Size) MarshalText() ([]byte, error) { return fmt.Appendf(nil, "%dB", s), nil }

// Count is a positive integer.
type Count int

// UnmarshalText implements encoding.TextUnmarshaler.
func (c *Count) UnmarshalText(text []byte) error {
	n, err := strconv.Atoi(string(text))
	if err != nil || n <= 0 {
		return errors.New("write a positive integer")
	}
	*c = Count(n)
	return nil
}
