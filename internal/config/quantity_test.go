package config_test

import (
	"fmt"
	"testing"
	"time"

	"pgregory.net/rapid"

	"offing/internal/config"
)

const day = 24 * time.Hour

func TestParseDuration(t *testing.T) {
	for text, expected := range map[string]time.Duration{
		"0s": 0, "90s": 90 * time.Second, "5m": 5 * time.Minute, "2w": 14 * day, " 7 Days ": 7 * day,
		"7D": 7 * day, "1.5d": 36 * time.Hour, "1 week 1 day": 8 * day, "7\u00a0days": 7 * day,
	} {
		if actual, err := config.ParseDuration(text); actual != expected || err != nil {
			t.Errorf("ParseDuration(%q) = %v, %v; expected %v", text, actual, err, expected)
		}
	}
	for _, text := range []string{"", "7", "0", "d", "-1d", "7ms", "0.5s", "1M", "1 month", "1,5d", "7 7d", "1d7", "99999999999w", "P7D"} {
		if actual, err := config.ParseDuration(text); err == nil {
			t.Errorf("ParseDuration(%q) = %v, expected an error", text, actual)
		}
	}
}

func TestDuration_RoundTrip(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		unit := rapid.SampledFrom([]time.Duration{time.Second, time.Minute, time.Hour, day}).Draw(t, "unit")
		expected := time.Duration(rapid.IntRange(0, 30000).Draw(t, "count")) * unit
		if actual, err := config.ParseDuration(fmt.Sprint(config.Duration(expected))); actual != expected || err != nil {
			t.Fatalf("round trip returned %v, %v; expected %v", actual, err, expected)
		}
	})
}
