package audit

import (
	"bytes"
	"slices"
	"strings"
	"sync"

	"offing/internal/api"
	"offing/internal/lib/sanitize"

	"offing/registry"
	"offing/registry/policy"
)

// View is the part of the log that one caller may read. Without the audit right, that is the events of the caller's
// token and its child tokens; an anonymous caller owns the events from its address. In a ring that is limited to listed
// packages, the view is further limited to events about those packages, plus the caller's own refusals and own events
// that name no package.
type View struct {
	log *Log
	// viewer is nil for the server's own unrestricted view.
	viewer *registry.Caller
}

// ViewFor returns the view that viewer is permitted to read.
func (l *Log) ViewFor(viewer *registry.Caller) View { return View{l, viewer} }

// ViewAll returns an unrestricted view.
func (l *Log) ViewAll() View { return View{log: l} }

func (v View) canViewOthers() bool { return v.viewer == nil || v.viewer.Rights.HasAll(policy.Audit) }

func (v View) isPackageLimited() bool { return v.viewer != nil && len(v.viewer.Ring.Limits) > 0 }

func (v View) isOwnIdentity(identity, host string) bool {
	return isSameOrChildIdentity(identity, v.viewer.Name) && host == getAnonymousHost(v.viewer.Name, v.viewer.RemoteAddress)
}

// CanViewCaller reports whether the view includes what identity has done from the address source, whatever the package.
func (v View) CanViewCaller(identity, source string) bool {
	return v.canViewEvent(&api.Event{Identity: identity, Source: source})
}

func (v View) canViewPackage(pkg policy.Package) bool {
	if !v.isPackageLimited() {
		return true
	}
	p := findDescriptor(v.log.opts.Protocols, pkg.Ecosystem)
	return p != nil && v.viewer.Ring.AllowsPackage(func(pattern policy.Package) bool { return p.MatchesName(pattern, pkg.Name) })
}

func (v View) canViewEvent(e *api.Event) bool {
	if v.viewer == nil {
		return true
	}
	isOwn := v.isOwnIdentity(e.Identity, getAnonymousHost(e.Identity, e.Source))
	switch {
	case !isOwn && !v.canViewOthers():
		return false
	case !v.isPackageLimited():
		return true
	default:
		// A caller's own refusal reveals only a package name that the caller itself requested.
		return isOwn && (e.Package == "" || e.Kind == api.EventRefusal) || v.canViewPackage(parsePackage(e.Package))
	}
}

// packageMatcher caches the predicates of a Selection by package string, so that the Selection is called once for each
// package. It is safe for concurrent use.
type packageMatcher struct {
	selection  Selection
	mu         sync.Mutex
	predicates map[string]func(string) bool
}

func newPackageMatcher(selection Selection) *packageMatcher {
	return &packageMatcher{selection: selection, predicates: map[string]func(string) bool{}}
}

func (p *packageMatcher) getVersionPredicate(pkg string) func(string) bool {
	p.mu.Lock()
	defer p.mu.Unlock()
	predicate, ok := p.predicates[pkg]
	if !ok {
		pkg = strings.Clone(pkg) // pkg is a substring of a segment's directory, which the map must not retain.
		predicate = p.selection.GetVersionPredicate(parsePackage(pkg))
		p.predicates[pkg] = predicate
	}
	return predicate
}

func (p *packageMatcher) matchesPackage(pkg string) bool { return p.getVersionPredicate(pkg) != nil }

// eventMatcher is a compiled Filter, combined with the permissions of a View.
type eventMatcher struct {
	api.EventFilter
	view     View
	span     timeRange
	packages *packageMatcher // nil matches all packages
	// requiredSubstrings is a prefilter that avoids decoding most lines: a matching line contains at least one
	// substring of each group.
	requiredSubstrings [][][]byte
}

func (v View) newEventMatcher(f api.EventFilter) (*eventMatcher, error) {
	if f.Limit == 0 {
		f.Limit = api.DefaultEventLimit
	}
	if f.Limit < 0 || f.Limit > api.MaxEventLimit {
		return nil, registry.NewInvalidInputError("the limit must be from 1 to %d; use a narrower time range to see more events", api.MaxEventLimit)
	}
	if f.Session != "" {
		f.Session = sanitize.SanitizeText(f.Session, maxNameLength)
	}
	m := &eventMatcher{EventFilter: f, view: v, span: allTime}
	if !f.Since.IsZero() {
		m.span.From = max(m.span.From, f.Since.UnixMicro())
	}
	if !f.Until.IsZero() {
		m.span.To = f.Until.UnixMicro()
	}
	if f.Package != "" {
		target, err := registry.ParseTarget(v.log.opts.Protocols, f.Package)
		if err != nil {
			return nil, err
		}
		selection, err := NewTargetSelection(v.log.opts.Protocols, target)
		if err != nil {
			return nil, err
		}
		m.packages = newPackageMatcher(selection)
	}
	var kinds []string
	for _, kind := range f.Kinds {
		if !slices.Contains(api.EventKinds, kind) {
			return nil, registry.NewInvalidInputError("%q is not an event kind; use one of %v", kind, api.EventKinds)
		}
		kinds = append(kinds, string(kind))
	}
	m.requireFieldPrefix("kind", kinds...)
	m.requireFieldPrefix("session", f.Session)
	m.requireFieldPrefix("identity", f.Identity)
	if !v.canViewOthers() {
		m.requireFieldPrefix("identity", v.viewer.Name)
	}
	m.requireFieldPrefix("verdict", f.Verdict)
	if f.Waived {
		m.requiredSubstrings = append(m.requiredSubstrings, [][]byte{[]byte(`"waived":`)})
	}
	return m, nil
}

// requireFieldPrefix adds a prefilter group that requires the JSON field to start with one of values. Empty values are
// ignored.
func (m *eventMatcher) requireFieldPrefix(field string, values ...string) {
	var group [][]byte
	for _, value := range values {
		if quoted := marshalJSON(value); value != "" {
			group = append(group, append([]byte(`"`+field+`":`), quoted[:len(quoted)-1]...))
		}
	}
	if group != nil {
		m.requiredSubstrings = append(m.requiredSubstrings, group)
	}
}

func (m *eventMatcher) matchesCaller(identity, ring, session string) bool {
	return (m.Identity == "" || isSameOrChildIdentity(identity, m.Identity)) && (m.Ring == "" || ring == m.Ring) &&
		(m.Session == "" || session == m.Session) && (m.view.canViewOthers() || isSameOrChildIdentity(identity, m.view.viewer.Name))
}

// mayMatchCounts reports whether any event that t counts could match.
func (m *eventMatcher) mayMatchCounts(t *hourlyCounts) bool {
	return t.overlapsRange(m.span) && m.matchesCaller(t.Identity, t.Ring, t.Session) && (!m.Waived || t.Waived > 0) &&
		(len(m.Kinds) == 0 || slices.ContainsFunc(m.Kinds, func(kind api.EventKind) bool { return *t.getCounter(kind) > 0 }))
}

func (m *eventMatcher) hasRequiredSubstrings(text []byte) bool {
	for _, group := range m.requiredSubstrings {
		if !slices.ContainsFunc(group, func(substring []byte) bool { return bytes.Contains(text, substring) }) {
			return false
		}
	}
	return true
}

// decodeIfMatching returns the event that line encodes, or nil if it does not match.
func (m *eventMatcher) decodeIfMatching(line []byte) (*api.Event, error) {
	if !m.hasRequiredSubstrings(line) {
		return nil, nil
	}
	if m.packages != nil {
		// Quotes inside values are escaped, so this substring can only be the package field.
		_, suffix, _ := bytes.Cut(line, []byte(`"package":"`))
		if pkg, _, _ := bytes.Cut(suffix, []byte(`"`)); !m.packages.matchesPackage(string(pkg)) {
			return nil, nil
		}
	}
	var e api.Event
	if err := unmarshalJSON(line, &e); err != nil || !m.matchesEvent(&e) {
		return nil, err
	}
	return &e, nil
}

func (m *eventMatcher) matchesEvent(e *api.Event) bool {
	at := e.Time.UnixMicro()
	if !m.span.overlapsRange(timeRange{at, at}) || !m.matchesCaller(e.Identity, e.Ring, e.Session) || !m.view.canViewEvent(e) ||
		len(m.Kinds) > 0 && !slices.Contains(m.Kinds, e.Kind) || m.Waived && len(e.Waived) == 0 {
		return false
	}
	isSelected := func(string) bool { return true }
	if m.packages != nil {
		if isSelected = m.packages.getVersionPredicate(e.Package); isSelected == nil {
			return false
		}
	}
	matchesVersion := func(version, verdict string) bool {
		return isSelected(version) && (m.Verdict == "" || verdict == m.Verdict)
	}
	return matchesVersion(e.Version, e.Verdict) ||
		slices.ContainsFunc(e.Hidden, func(v registry.VersionVerdict) bool { return matchesVersion(v.Version, string(v.Verdict)) })
}

// readCandidateFrames returns the frames of a segment, or none if its summary shows that no event can match.
func (m *eventMatcher) readCandidateFrames(r segmentReader) ([]frame, error) {
	header, err := r.readHeader()
	if err != nil || !slices.ContainsFunc(header.HourlyCounts, m.mayMatchCounts) {
		return nil, err
	}
	var packages []string
	selectedBlocks, err := r.readDirectory(func(pkg string) bool {
		if m.packages != nil && m.packages.matchesPackage(pkg) {
			packages = append(packages, pkg)
		}
		return false
	})
	if err != nil || m.packages != nil && packages == nil {
		return nil, err
	}
	for i, f := range header.Frames {
		header.Frames[i].isExcluded = m.Verdict != "" && !f.Filter.mayContain(m.Verdict) ||
			packages != nil && len(packages) <= maxFilteredPackages && !slices.ContainsFunc(packages, f.Filter.mayContain)
	}
	if !slices.ContainsFunc(header.Frames, func(f frame) bool { return !f.isExcluded }) {
		return nil, nil
	}
	if err := r.readBlocks(selectedBlocks, nil); err != nil {
		return nil, err
	}
	return header.Frames, r.readFrames(header.Frames)
}

// scanFrame calls visit with each matching event of f, its index in the frame and its encoded size.
func (m *eventMatcher) scanFrame(f *frame, visit func(index int64, size int, e *api.Event)) error {
	if f.isExcluded || !f.overlapsRange(m.span) {
		return nil
	}
	buffer := rawBuffers.Get().(*[]byte)
	defer rawBuffers.Put(buffer)
	var err error
	if *buffer, err = decompressData(f.data, (*buffer)[:0]); err != nil || !m.hasRequiredSubstrings(*buffer) {
		return err
	}
	index := int64(0)
	for line := range bytes.Lines(*buffer) {
		e, err := m.decodeIfMatching(line)
		if err != nil {
			return err
		}
		if e != nil {
			visit(index, len(line), e)
		}
		index++
	}
	return nil
}
