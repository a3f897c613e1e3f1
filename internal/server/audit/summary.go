package audit

import (
	"slices"
	"strings"
	"time"

	"offing/internal/api"
	"offing/registry/policy"
)

// timeRange is an inclusive range of Unix microseconds. The zero value is empty.
type timeRange struct {
	From int64 `json:"from"`
	To   int64 `json:"to"`
}

func (r *timeRange) extendRange(other timeRange) {
	if *r == (timeRange{}) {
		*r = other
		return
	}
	r.From, r.To = min(r.From, other.From), max(r.To, other.To)
}

func (r timeRange) overlapsRange(other timeRange) bool {
	return r.From <= other.To && other.From <= r.To
}

func (r timeRange) getBounds() (first, last time.Time) {
	return time.UnixMicro(r.From).UTC(), time.UnixMicro(r.To).UTC()
}

// Counts holds event counts by category.
type Counts struct {
	Downloads int64 `json:"downloads,omitzero"`
	// Waived counts the downloads that had a waived cause of denial.
	Waived   int64 `json:"waived,omitzero"`
	Refusals int64 `json:"refusals,omitzero"`
	Hidden   int64 `json:"hidden,omitzero"`
	Alerts   int64 `json:"alerts,omitzero"`
	// Reported counts the client-reported events of agents, and Denied counts those with the verdict "deny".
	Reported int64 `json:"reported,omitzero"`
	Denied   int64 `json:"denied,omitzero"`
	// Changes counts rule, request, token, policy, gap and doctor events.
	Changes int64 `json:"changes,omitzero"`
}

func (c *Counts) addCounts(other *Counts) {
	c.Downloads += other.Downloads
	c.Waived += other.Waived
	c.Refusals += other.Refusals
	c.Hidden += other.Hidden
	c.Alerts += other.Alerts
	c.Reported += other.Reported
	c.Denied += other.Denied
	c.Changes += other.Changes
}

// getCounter returns the counter for events of the given kind.
func (c *Counts) getCounter(kind api.EventKind) *int64 {
	switch {
	case kind == api.EventDownload:
		return &c.Downloads
	case kind == api.EventRefusal:
		return &c.Refusals
	case kind == api.EventHidden:
		return &c.Hidden
	case kind == api.EventAlert:
		return &c.Alerts
	case kind.IsClientReported() && kind != api.EventDoctor:
		return &c.Reported
	default:
		return &c.Changes
	}
}

type hourlyCountsKey struct {
	Hour     int64  `json:"hour"`
	Identity string `json:"identity,omitempty"`
	Ring     string `json:"ring,omitempty"`
	Session  string `json:"session,omitempty"`
}

// hourlyCounts holds one caller's event counts for one hour.
type hourlyCounts struct {
	hourlyCountsKey
	Counts
	timeRange
}

type fileKey struct {
	Package string `json:"package"`
	Version string `json:"version"`
	Digest  string `json:"digest,omitempty"`
	// WaivedAdvisories is a space-separated list of the advisories that were waived for these downloads, each as
	// KIND:ID.
	WaivedAdvisories string `json:"known,omitempty"`
}

type fetcherKey struct {
	Identity string `json:"identity"`
	Ring     string `json:"ring"`
	Host     string `json:"host,omitempty"`
}

// fetcher counts one identity's downloads of one file.
type fetcher struct {
	fetcherKey
	Count int64 `json:"count"`
	timeRange
}

// fetchedFile lists the identities that downloaded one file.
type fetchedFile struct {
	fileKey
	By []fetcher `json:"by"`
	// indexByFetcher maps a key to its index in By. It is nil while By is short enough for a linear search.
	indexByFetcher map[fetcherKey]int
}

func (f *fetchedFile) addFetcher(row fetcher) {
	const maxLinearSearch = 16
	i, ok := f.indexByFetcher[row.fetcherKey]
	if f.indexByFetcher == nil {
		i = slices.IndexFunc(f.By, func(other fetcher) bool { return other.fetcherKey == row.fetcherKey })
		ok = i >= 0
	}
	if ok {
		f.By[i].Count += row.Count
		f.By[i].extendRange(row.timeRange)
		return
	}
	if f.By = append(f.By, row); len(f.By) > maxLinearSearch {
		if f.indexByFetcher == nil {
			f.indexByFetcher = map[fetcherKey]int{}
		}
		for i := len(f.indexByFetcher); i < len(f.By); i++ {
			f.indexByFetcher[f.By[i].fetcherKey] = i
		}
	}
}

// summary aggregates the events of a segment, so that most queries do not need to decode them.
type summary struct {
	hourlyCounts map[hourlyCountsKey]*hourlyCounts
	files        map[fileKey]*fetchedFile
	// packages is the set of packages that the events name.
	packages map[string]bool
}

func newSummary() *summary {
	return &summary{hourlyCounts: map[hourlyCountsKey]*hourlyCounts{}, files: map[fileKey]*fetchedFile{}, packages: map[string]bool{}}
}

func (s *summary) getHourlyCounts(key hourlyCountsKey) *hourlyCounts {
	t := s.hourlyCounts[key]
	if t == nil {
		t = &hourlyCounts{hourlyCountsKey: key}
		s.hourlyCounts[key] = t
	}
	return t
}

func (s *summary) getFile(key fileKey) *fetchedFile {
	f := s.files[key]
	if f == nil {
		f = &fetchedFile{fileKey: key}
		s.files[key], s.packages[key.Package] = f, true
	}
	return f
}

// countEvent adds one event, whose time is at in Unix microseconds. The identity, ring, source and session are read
// from caller, and all other fields from e.
func (s *summary) countEvent(at int64, caller, e *api.Event) {
	t := s.getHourlyCounts(hourlyCountsKey{at / time.Hour.Microseconds(), caller.Identity, caller.Ring, caller.Session})
	t.extendRange(timeRange{at, at})
	*t.getCounter(e.Kind)++
	if e.Kind != api.EventDownload {
		if e.Kind.IsClientReported() && e.Verdict == "deny" {
			t.Denied++
		}
		if e.Package != "" {
			s.packages[e.Package] = true
		}
		return
	}
	var waived []string
	if len(e.Waived) > 0 {
		t.Waived++
		for _, waiver := range e.Waived {
			if waiver.Kind == policy.Vulnerable || waiver.Kind == policy.Malware {
				waived = append(waived, string(waiver.Kind)+":"+waiver.Ref)
			}
		}
	}
	by := fetcherKey{caller.Identity, caller.Ring, getAnonymousHost(caller.Identity, caller.Source)}
	s.getFile(fileKey{e.Package, e.Version, e.Digest, strings.Join(waived, " ")}).addFetcher(fetcher{by, 1, timeRange{at, at}})
}

func (s *summary) addHourlyCounts(counts []*hourlyCounts) {
	for _, other := range counts {
		t := s.getHourlyCounts(other.hourlyCountsKey)
		t.addCounts(&other.Counts)
		t.extendRange(other.timeRange)
	}
}

func (s *summary) addFile(other *fetchedFile) {
	f := s.getFile(other.fileKey)
	for _, row := range other.By {
		f.addFetcher(row)
	}
}
