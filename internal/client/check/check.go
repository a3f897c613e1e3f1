// Package check evaluates a project's lockfiles against a mirror, rewrites their URLs, and fills the
// mirror's cache from them. A file or version that could not be evaluated is never reported as clean.
package check

import (
	"context"
	"errors"
	"fmt"
	"runtime"
	"slices"
	"strings"
	"time"

	"golang.org/x/sync/errgroup"

	"offing/internal/api"
	"offing/internal/ecosystem"
	"offing/internal/ecosystem/lockfile"
	"offing/registry"
	"offing/registry/policy"
)

// Values of Finding.Verdict in addition to the policy's verdicts.
const (
	// Absent means that upstream has never listed the version, so the mirror cannot serve it.
	Absent policy.Kind = "absent"
	// Skipped means that the entry is not a pinned version from one of the mirror's registries.
	Skipped policy.Kind = "not judged"
	// Bypass means that a file has entries whose URLs bypass the mirror.
	Bypass policy.Kind = "bypass"
	// Failed means that the mirror could not evaluate the version.
	Failed policy.Kind = "failed"
)

// Options configure CheckLockfiles.
type Options struct {
	Ecosystems *ecosystem.Set
	// Paths are lockfiles or directories to search. Empty means the working directory.
	Paths []string
	// Strict makes Skipped and Bypass entries fail the check.
	Strict bool
	// MaxFileSize limits the size of each file in bytes; zero means lockfile.DefaultMaxSize.
	MaxFileSize int64
	// PublicHosts are the hosts of third-party registries that have only public packages.
	PublicHosts []string
	// RewriteTarget, if not empty, rewrites the files' URLs before the check.
	RewriteTarget URLTarget
	// Adopt, if not nil, creates an exception for the vulnerable versions before the check.
	Adopt *api.Adoption
}

// Report is the result of a check.
type Report struct {
	// OK is true if there are no Findings and no Errors.
	OK      bool     `json:"ok"`
	Files   []string `json:"files"`
	Summary Summary  `json:"summary"`
	// Findings fail the check, and Notes do not. Both are sorted by verdict, strongest first. An entry in
	// neither list is allowed and has no advisory.
	Findings []Finding `json:"findings"`
	Notes    []Finding `json:"notes"`
	// Errors describe the files and versions that could not be read, evaluated or rewritten.
	Errors []string `json:"errors"`
	// Changes describe what was rewritten or adopted before the check.
	Changes []string `json:"changes,omitempty"`
	// Lockfiles are those of Files that are valid.
	Lockfiles []*lockfile.File `json:"-"`
}

// Summary counts entries.
type Summary struct {
	Entries    int `json:"entries"`
	Allowed    int `json:"allowed"`
	NotAllowed int `json:"not_allowed"`
	Skipped    int `json:"not_judged"`
}

// Finding is the result for one entry.
type Finding struct {
	File string `json:"file"`
	Line int    `json:"line"`
	// Package has the form "npm:axios". It is empty for a Bypass.
	Package        string          `json:"package,omitempty"`
	Version        string          `json:"version,omitempty"`
	Verdict        policy.Kind     `json:"verdict"`
	Reason         string          `json:"reason"`
	Until          time.Time       `json:"until,omitzero"`
	Advisories     []string        `json:"advisories,omitempty"`
	Signals        []policy.Signal `json:"signals,omitempty"`
	NearestAllowed string          `json:"nearest_allowed,omitempty"`
	// Undisclosed is true if the name may be private, and must not be sent to a public upstream.
	Undisclosed bool `json:"undisclosed,omitzero"`
}

// FormatSubject returns PACKAGE@VERSION, or PACKAGE if there is no version.
func (f *Finding) FormatSubject() string { return strings.TrimSuffix(f.Package+"@"+f.Version, "@") }

// CheckLockfiles evaluates the lockfiles in opts.Paths. It returns an error only if a request to the
// mirror fails; failures of a file or a version are in Report.Errors.
func CheckLockfiles(ctx context.Context, client *api.Client, opts Options) (*Report, error) {
	files, errs := readLockfiles(opts)
	report := &Report{Lockfiles: slices.DeleteFunc(slices.Clone(files), func(f *lockfile.File) bool { return f.IsIncomplete })}
	roots, err := classifyEntries(ctx, client, opts.Ecosystems, opts.PublicHosts, files)
	if err != nil {
		return nil, err
	}
	results, err := evaluateEntries(ctx, client, files)
	if err != nil {
		return nil, err
	}
	if opts.Adopt != nil {
		if err := report.adoptVersions(ctx, client, *opts.Adopt, results.listDisclosed()); err != nil {
			return nil, err
		}
		if results, err = evaluateEntries(ctx, client, files); err != nil {
			return nil, err
		}
	}
	if opts.RewriteTarget != "" {
		if err := report.rewriteURLs(ctx, client, report.Lockfiles, opts.RewriteTarget, roots, results); err != nil {
			return nil, err
		}
		roots.markThirdPartyEntries(files) // A rewritten file has new entries.
	}
	for _, err := range errs {
		report.Errors = append(report.Errors, err.Error())
	}
	if err := roots.findDigestMismatches(ctx, client, files, results); err != nil {
		return nil, err
	}
	report.addVerdicts(files, roots, opts.Strict, results.getResult)
	return report, nil
}

// addVerdicts completes the report, using getResult for the mirror's result on each version.
func (r *Report) addVerdicts(files []*lockfile.File, roots *registryRoots, strict bool, getResult func(registry.Spec) registry.CheckResult) {
	type position struct {
		path                  string
		spec, inferredVersion registry.Spec
		line                  int
	}
	seen := map[position]bool{} // An included file may also be found by the directory search.
	for _, f := range files {
		r.Files = append(r.Files, f.Path)
		for i := range f.Entries {
			e := &f.Entries[i]
			key := position{e.Path, e.Spec, e.InferredVersion, e.Line}
			if seen[key] {
				continue
			}
			seen[key] = true
			result := registry.CheckResult{Verdict: Skipped, Reason: e.SkipReason}
			if e.SkipReason == "" {
				result = roots.resolveEntryVerdict(getResult(e.Spec), e)
			} else if e.InferredVersion.Version != "" {
				// The URL may return any content, so the inferred version can fail the entry but never allow it.
				if inferred := getResult(e.InferredVersion); inferred.Verdict != "" && inferred.Verdict != policy.Allowed {
					inferred.Reason += "; the entry's archive is named after this version"
					result, e = inferred, &lockfile.Entry{Path: e.Path, Line: e.Line, Spec: e.InferredVersion}
				}
			}
			r.addEntry(e, &result, strict)
		}
		for _, bypass := range roots.findBypasses(f) {
			r.addFinding(bypass, strict)
		}
	}
	r.addFailureError()
	order := slices.Concat(policy.Kinds, []policy.Kind{Absent, Failed, Bypass, Skipped})
	for _, list := range [][]Finding{r.Findings, r.Notes} {
		slices.SortStableFunc(list, func(a, b Finding) int { return slices.Index(order, a.Verdict) - slices.Index(order, b.Verdict) })
	}
	r.OK = len(r.Findings)+len(r.Errors) == 0
}

// readLockfiles finds and parses the files in parallel.
func readLockfiles(opts Options) ([]*lockfile.File, []error) {
	catalog := opts.Ecosystems.NewLockfileCatalog()
	paths, errs := catalog.ExpandPaths(opts.Paths)
	files, readErrs := make([]*lockfile.File, len(paths)), make([]error, len(paths))
	var group errgroup.Group
	group.SetLimit(runtime.GOMAXPROCS(0))
	for i, path := range paths {
		group.Go(func() error {
			files[i], readErrs[i] = catalog.ReadFile(path, opts.MaxFileSize)
			return nil
		})
	}
	_ = group.Wait() // readErrs has every error, not only the first.
	files = slices.DeleteFunc(files, func(f *lockfile.File) bool { return f == nil })
	return files, slices.DeleteFunc(append(errs, readErrs...), func(err error) bool { return err == nil })
}

func (r *Report) addEntry(e *lockfile.Entry, result *registry.CheckResult, strict bool) {
	finding := Finding{
		File: e.Path, Line: e.Line, Package: e.Spec.Package.String(), Version: e.Spec.Version,
		Verdict: result.Verdict, Reason: result.Reason, Until: result.Until, Advisories: result.Advisories, NearestAllowed: result.NearestAllowed,
		Undisclosed: result.Undisclosed, Signals: result.Signals,
	}
	r.Summary.Entries++
	switch result.Verdict {
	case policy.Allowed:
		if r.Summary.Allowed++; result.Waived || len(result.Advisories)+len(result.Signals) > 0 {
			if !result.Waived && len(result.Signals) > 0 {
				finding.Reason = "the mirror had delivered it before it found it suspicious (" + policy.FormatSignals(result.Signals) + ")"
			} else if !result.Waived {
				finding.Reason = "no rule denies it for " + strings.Join(result.Advisories, ", ")
			}
			r.addFinding(finding, false)
		}
	case Skipped, Failed:
		r.Summary.Skipped++
		r.addFinding(finding, result.Verdict == Failed || strict && !e.IsWorkspaceMember)
	default:
		r.Summary.NotAllowed++
		r.addFinding(finding, true)
	}
}

func (r *Report) addFinding(finding Finding, isFailure bool) {
	if isFailure {
		r.Findings = append(r.Findings, finding)
	} else {
		r.Notes = append(r.Notes, finding)
	}
}

// addFailureError adds one error for all Failed versions, because they usually share a cause.
func (r *Report) addFailureError() {
	failed := slices.DeleteFunc(slices.Clone(r.Findings), func(f Finding) bool { return f.Verdict != Failed })
	if len(failed) > 0 {
		r.Errors = append(r.Errors, fmt.Sprintf("the mirror returned no verdict for %s, such as %s: %s", formatEntryCount(len(failed)), failed[0].FormatSubject(), failed[0].Reason))
	}
}

// JoinErrors returns r.Errors as one error, or nil if there are none.
func (r *Report) JoinErrors() error {
	if len(r.Errors) == 0 {
		return nil
	}
	return errors.New(strings.Join(r.Errors, "\n"))
}

// FormatTotals returns a one-line summary of the report.
func (r *Report) FormatTotals() string {
	fileList := fmt.Sprint(len(r.Files), " files")
	if 0 < len(r.Files) && len(r.Files) <= 3 {
		fileList = strings.Join(r.Files, ", ")
	}
	s := r.Summary
	return fmt.Sprintf("%s in %s: %d allowed, %d not allowed, %d not judged.", formatEntryCount(s.Entries), fileList, s.Allowed, s.NotAllowed, s.Skipped)
}

func formatEntryCount(n int) string {
	if n == 1 {
		return "1 entry"
	}
	return fmt.Sprint(n, " entries")
}
