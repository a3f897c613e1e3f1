package dashboard

import (
	"cmp"
	"maps"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/dustin/go-humanize"

	"offing/registry/policy"
)

const (
	day      = 24 * time.Hour
	pageSize = 100
)

// navLink is one link of a navigation bar.
type navLink struct {
	Label, Link string
	Current     bool
}

// GetTitle returns the page's title.
func (r *pageRequest) GetTitle() string { return r.page.title }

// GetMenu returns links to the top-level pages that the viewer may open.
func (r *pageRequest) GetMenu() (menu []navLink) {
	for _, p := range listPages() {
		if p.section == "" && r.Caller.Rights.HasAll(p.requiredRights) {
			menu = append(menu, navLink{p.title, r.KeepPeriod(p.getPath()), p.name == cmp.Or(r.page.section, r.page.name)})
		}
	}
	return menu
}

// CanAudit reports whether the viewer may see other identities' events.
func (r *pageRequest) CanAudit() bool { return r.Caller.Rights.HasAll(policy.Audit) }

// CanInstall reports whether the viewer may make the mirror query upstream.
func (r *pageRequest) CanInstall() bool { return r.Caller.Rights.HasAll(policy.Install) }

// KeepPeriod returns the link to the page at path for the period that the viewer has selected.
func (r *pageRequest) KeepPeriod(path string) string {
	if r.GetParam("last") == "" {
		return "./" + path
	}
	return "./" + path + "?last=" + r.GetPeriod().Key
}

// GetSkipLink returns the link to the page's content. A bare fragment would be relative to Root.
func (r *pageRequest) GetSkipLink() string {
	return "./" + strings.TrimSuffix(r.URL.EscapedPath()[1:]+"?"+r.URL.RawQuery, "?") + "#main"
}

// GetParam returns the trimmed value of a query parameter.
func (r *pageRequest) GetParam(key string) string { return strings.TrimSpace(r.query.Get(key)) }

// FormatRelativeTime formats t relative to the time of the request.
func (r *pageRequest) FormatRelativeTime(t time.Time) string {
	if r.Now.Sub(t).Abs() < time.Minute {
		return "just now"
	}
	return humanize.RelTime(t, r.Now, "ago", "from now")
}

// BuildLink returns the current URL without its page parameter, and with the query parameters in pairs, which has
// alternating keys and values.
func (r *pageRequest) BuildLink(pairs ...string) string {
	query := maps.Clone(r.query)
	query.Del("page")
	for pair := range slices.Chunk(pairs, 2) {
		query.Set(pair[0], pair[1])
	}
	return "./" + r.page.getPath() + "?" + query.Encode()
}

// matchesSearch calls matchesTerms with the query parameter q.
func (r *pageRequest) matchesSearch(texts ...string) bool {
	return matchesTerms(r.GetParam("q"), texts...)
}

// matchesTerms reports whether each word of search is in one of texts, ignoring case and punctuation.
func matchesTerms(search string, texts ...string) bool {
	for term := range strings.FieldsSeq(search) {
		if !slices.ContainsFunc(texts, func(text string) bool { return strings.Contains(foldText(text), foldText(term)) }) {
			return false
		}
	}
	return true
}

// period is a selectable reporting period. step is the interval of one bar in its charts.
type period struct {
	Key, Label   string
	length, step time.Duration
}

var periods = []period{{"24h", "24 hours", day, time.Hour}, {"7d", "7 days", 7 * day, 6 * time.Hour}, {"30d", "30 days", 30 * day, day}}

// GetPeriod returns the period that the query parameter last selects. The default is 7 days.
func (r *pageRequest) GetPeriod() period {
	if i := slices.IndexFunc(periods, func(p period) bool { return p.Key == r.GetParam("last") }); i >= 0 {
		return periods[i]
	}
	return periods[1]
}

// GetPeriodLinks returns a link for each period.
func (r *pageRequest) GetPeriodLinks() (links []navLink) {
	for _, p := range periods {
		links = append(links, navLink{p.Label, r.BuildLink("last", p.Key), p == r.GetPeriod()})
	}
	return links
}

// getPeriodStart returns the start time of the period's first bar.
func (r *pageRequest) getPeriodStart() time.Time {
	p := r.GetPeriod()
	return r.Now.Truncate(p.step).Add(p.step - p.length)
}

// pagedRows is one page of a list.
type pagedRows[T any] struct {
	Rows            []T
	From, To, Total int
	// Previous and Next are links. Each is empty if there is no such page.
	Previous, Next string
}

// paginateRows returns the page that the query parameter page selects, clamped to the valid range.
func paginateRows[T any](r *pageRequest, rows []T) pagedRows[T] {
	requested, _ := strconv.Atoi(r.GetParam("page"))
	last := max(1, (len(rows)+pageSize-1)/pageSize)
	number := min(max(requested, 1), last)
	from, to := (number-1)*pageSize, min(number*pageSize, len(rows))
	result := pagedRows[T]{Rows: rows[from:to], From: from + 1, To: to, Total: len(rows)}
	if number > 1 {
		result.Previous = r.BuildLink("page", strconv.Itoa(number-1))
	}
	if number < last {
		result.Next = r.BuildLink("page", strconv.Itoa(number+1))
	}
	return result
}

func takeFirst[T any](rows []T, n int) []T { return rows[:min(len(rows), n)] }
