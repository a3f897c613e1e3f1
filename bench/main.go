// Command bench compares Offing with nginx, a bare Go server, Verdaccio and other mirrors over loopback, and prints
// Markdown tables. It requires Linux.
//
//	go run ./bench                   run the main suites
//	go run ./bench -wide             run all suites
//	go run ./bench -only warm/pypi   run the rows whose names match; -list shows the names
//	go run ./bench -baseline BINARY  compare with another offing binary
//
// It needs nginx, wrk and npm on PATH, and weed for the S3 suite. Inputs are generated from -seed, and every response
// is verified before it is timed. An incorrect response from Offing fails the run; a missed target does not.
//
// With -baseline, each row alternates between the two binaries for -rounds pairs, after one warm-up pair, and reports
// the median ratio. Above 100% the measured binary is better than the baseline: faster, or using less memory. The
// reference servers and peers are not measured. Use at least 10 rounds to resolve a difference of 5%.
//
// To compare another mirror, set the fake upstream's address with -upstream. Start the mirror with an empty cache, a
// minimum age of seven days, and these upstream paths: / for npm, /simple/ for PyPI, /index/ for cargo and /osv/ for
// advisories. Then pass its URL with -peer, and optionally its process ID to measure its CPU time:
//
//	go run ./bench -upstream 127.0.0.1:9100 -peer other:npm=http://127.0.0.1:8080/npm/ -peer other:pid=4321
//
// Such a mirror must hide versions below the minimum age, but need not hide flagged versions.
//
// To add a suite, write a function that returns it and add that to listSuites.
package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"io"
	"log"
	"os"
	"os/signal"
	"regexp"
	"syscall"
	"time"
)

type options struct {
	seed                               uint64
	advisories, rounds                 int
	duration                           time.Duration
	only                               *regexp.Regexp
	wide, list, anonymous, noVerdaccio bool
	binaryPath, baselinePath           string
	upstreamAddress, bareAddress       string
	peers                              peerFlag
}

func main() {
	log.SetFlags(log.Ltime)
	var o options
	flag.Uint64Var(&o.seed, "seed", 1, "random seed for the generated inputs")
	flag.IntVar(&o.advisories, "advisories", 250_000, "number of advisories to generate")
	flag.IntVar(&o.rounds, "rounds", 3, "number of measurements of each server; the median is reported")
	flag.DurationVar(&o.duration, "duration", 2*time.Second, "duration of one round of load, in whole seconds")
	flag.Func("only", "run the rows, wide ones included, whose names match this `regexp`", func(text string) (err error) {
		o.only, err = regexp.Compile(text)
		return err
	})
	flag.BoolVar(&o.wide, "wide", false, "run the wide suites too")
	flag.BoolVar(&o.list, "list", false, "list the rows and run none")
	flag.BoolVar(&o.anonymous, "anonymous", false, "send requests to Offing without a token or ring")
	flag.BoolVar(&o.noVerdaccio, "no-verdaccio", false, "do not measure Verdaccio")
	flag.StringVar(&o.binaryPath, "offing", "", "the `binary` to measure (default: built from this checkout)")
	flag.StringVar(&o.baselinePath, "baseline", "", "report each row as a ratio to this offing `binary`, measured in alternating rounds")
	flag.StringVar(&o.upstreamAddress, "upstream", "127.0.0.1:0", "the fake upstream's `address`")
	flag.Var(&o.peers, "peer", "another mirror, as `NAME:KEY=VALUE`: the URL for npm, pypi or crates, or its pid; repeatable")
	flag.StringVar(&o.bareAddress, "serve-bare", "", "internal: serve the working directory at this `address` as the bare Go reference")
	flag.Parse()
	if err := runBenchmark(o); err != nil {
		log.Fatal(err)
	}
}

func runBenchmark(o options) error {
	switch {
	case flag.NArg() > 0:
		return fmt.Errorf("unexpected argument %q; select rows with -only", flag.Arg(0))
	case o.rounds < 1 || o.advisories < 0:
		return errors.New("-rounds must be at least 1, and -advisories at least 0")
	case o.duration < time.Second || o.duration%time.Second != 0:
		return errors.New("-duration must be a whole number of seconds, because wrk accepts no fractions")
	case o.baselinePath != "" && len(o.peers) > 0:
		return errors.New("-baseline cannot be combined with -peer")
	case o.bareAddress != "":
		return serveBare(o.bareAddress)
	}
	selected := selectSuites(listSuites(), o.only, o.wide || o.list)
	if len(selected) == 0 {
		return fmt.Errorf("no row matches %q; -list shows them", o.only)
	}
	if o.list {
		listRows(os.Stdout, selected)
		return nil
	}

	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM, syscall.SIGHUP)
	defer stop()
	signal.Ignore(syscall.SIGPIPE) // A closed stdout then causes a write error, so the servers are still stopped.
	o.noVerdaccio = o.noVerdaccio || o.isComparison()
	b, err := newBenchmark(ctx, o)
	if err != nil {
		return err
	}
	defer b.Close()
	if _, err := io.WriteString(os.Stdout, b.formatHeading()); err != nil {
		return err
	}
	if o.isComparison() {
		return b.runComparison(os.Stdout, selected)
	}
	return b.runSuites(os.Stdout, selected)
}
