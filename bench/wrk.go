package main

import (
	"errors"
	"fmt"
	"regexp"
	"runtime"
	"strconv"
	"time"
)

const connectionCount = 16

// wrkStats are the totals that wrk reports. errorResponses counts statuses of 400 and above.
type wrkStats struct {
	requests, errorResponses, socketErrors int
	perSecond                              float64
}

// runWrk repeats r for duration, and returns an error unless every response is in the same class as r.status: success
// or error.
func (b *benchmark) runWrk(r request, duration time.Duration) (wrkStats, error) {
	// With fewer threads than cores, wrk would limit nginx's rate and inflate the other servers' percentages.
	args := []string{
		"--threads", strconv.Itoa(min(runtime.NumCPU(), 4)), "--connections", strconv.Itoa(connectionCount),
		"--duration", fmt.Sprintf("%.0fs", duration.Seconds()), "--timeout", "60s",
	}
	for key, value := range r.header {
		args = append(args, "--header", key+": "+value)
	}
	if r.script != "" {
		args = append(args, "--script", r.script)
	}
	text, err := runCommand(b.newCommand("wrk", append(args, r.url)...), 0)
	if err != nil {
		return wrkStats{}, err
	}
	stats, err := parseWrkOutput(text)
	if err != nil {
		return wrkStats{}, err
	}
	return stats, stats.verifyStatuses(r.status)
}

func (c wrkStats) verifyStatuses(status int) error {
	unexpectedCount := c.errorResponses
	if status >= 400 {
		unexpectedCount = c.requests - c.errorResponses
	}
	if unexpectedCount > 0 || c.socketErrors > 0 {
		return fmt.Errorf("of %d requests, wrk saw %d with an unexpected status, and %d socket errors", c.requests, unexpectedCount, c.socketErrors)
	}
	return nil
}

func parseWrkOutput(text string) (wrkStats, error) {
	// sum adds the capture groups of pattern. wrk omits the line for an error type that did not occur.
	sum := func(pattern string) (total float64, found bool) {
		match := regexp.MustCompile(pattern).FindStringSubmatch(text)
		for i := 1; i < len(match); i++ {
			n, _ := strconv.ParseFloat(match[i], 64) // The patterns capture only numbers.
			total += n
		}
		return total, match != nil
	}
	requests, hasCount := sum(`(\d+) requests in `)
	perSecond, hasRate := sum(`Requests/sec:\s+(\d+\.\d+)`)
	errorResponses, _ := sum(`Non-2xx or 3xx responses: (\d+)`)
	socketErrors, _ := sum(`Socket errors: connect (\d+), read (\d+), write (\d+), timeout (\d+)`)
	if !hasCount || !hasRate {
		return wrkStats{}, errors.New("wrk printed no totals:\n" + text)
	}
	return wrkStats{int(requests), int(errorResponses), int(socketErrors), perSecond}, nil
}
