package archive

import (
	"cmp"
	"errors"
	"slices"
	"strings"
	"time"

	"offing/brew/syntax"
	"offing/registry"
	"offing/registry/upstream"
	"offing/storage"
)

// MergedBottle is a bottle's record merged across platforms, several of which may list the same digest.
type MergedBottle struct {
	Bottle
	// HasSignedDate is true if the bottle first appeared after archiving began, so that FirstListedAt is its real
	// publish time.
	HasSignedDate bool
	ConfirmedAt   time.Time
	// history belongs to one of the platforms that list the bottle.
	history *bottleHistory
}

// ListBottles returns the bottles of the formula name in ascending version order. If there are none, the error
// explains why.
func (a *Archive) ListBottles(name string) (bottles []*MergedBottle, err error) {
	for _, p := range a.listPlatforms() {
		s := p.state.Load()
		if s.history == nil || s.history.Formulae[name] == nil {
			continue
		}
		for _, b := range s.history.Formulae[name].Bottles {
			i := slices.IndexFunc(bottles, func(merged *MergedBottle) bool { return merged.Digest == b.Digest })
			if i < 0 {
				i, bottles = len(bottles), append(bottles, &MergedBottle{Bottle: b, history: s.history})
			}
			merged := bottles[i]
			merged.FirstListedAt = min(merged.FirstListedAt, b.FirstListedAt)
			if b.WithdrawnAt > 0 && (merged.WithdrawnAt == 0 || b.WithdrawnAt < merged.WithdrawnAt) {
				merged.WithdrawnAt, merged.WithdrawalReason = b.WithdrawnAt, b.WithdrawalReason // A withdrawal on any platform counts.
			}
			merged.HasSignedDate = merged.HasSignedDate || b.FirstListedAt > s.history.StartedAt
			merged.ConfirmedAt = getLaterTime(merged.ConfirmedAt, s.confirmedAt)
		}
	}
	if len(bottles) == 0 {
		return nil, a.explainNotFound(name)
	}
	slices.SortStableFunc(bottles, func(a, b *MergedBottle) int {
		return cmp.Or(syntax.CompareVersions(a.Version, b.Version), cmp.Compare(a.FirstListedAt, b.FirstListedAt))
	})
	return bottles, nil
}

// explainNotFound returns the reason why the archive has no bottle for name.
func (a *Archive) explainNotFound(name string) error {
	if !a.IsActive() {
		return registry.NewNotFoundError("this mirror has no Homebrew archive yet; add [brew] to its configuration, or configure brew to use it with: offing setup")
	}
	var notReadyErr error
	ready := false
	for _, p := range a.listPlatforms() {
		s := p.state.Load()
		if s.history == nil {
			if !p.isAbsentUpstream() || notReadyErr == nil {
				notReadyErr = p.checkReady(s)
			}
			continue
		}
		ready = true
		_, isCask := s.history.Casks[name]
		switch other := cmp.Or(s.history.Aliases[name], s.history.Renames[name]); {
		case other != "":
			return registry.NewNotFoundError("brew:%s is an alias or former name of brew:%s; use that name", name, other)
		case s.history.Formulae[name] != nil:
			return registry.NewNotFoundError("brew:%s has no bottle; brew builds it from source, which bypasses the mirror", name)
		case isCask:
			return registry.NewNotFoundError("brew:%s is a cask; casks are delayed with the index and have no verdict of their own", name)
		}
	}
	if !ready {
		if errors.Is(notReadyErr, storage.ErrUnavailable) {
			return notReadyErr
		}
		return upstream.WrapError(notReadyErr)
	}
	return registry.NewNotFoundError("brew:%s is not in Homebrew's index; check its spelling", name)
}

// ListAliases returns the aliases of the formula name, and its names before and after a rename.
func (b *MergedBottle) ListAliases(name string) (names []string) {
	history := b.history
	if renamed := history.Renames[name]; renamed != "" {
		name, names = renamed, append(names, renamed)
	}
	for _, mapping := range []map[string]string{history.Aliases, history.Renames} {
		for other, target := range mapping {
			if target == name {
				names = append(names, other)
			}
		}
	}
	return names
}

// BuildManifest returns everything that brew installs together with version when it uses the newest index: the current
// version of each transitive dependency, on each platform.
func BuildManifest(bottles []*MergedBottle, version string) (manifest registry.Manifest) {
	for _, merged := range bottles {
		if merged.Version != version {
			continue
		}
		seen := map[string]bool{}
		for queue := strings.Fields(merged.Dependencies); len(queue) > 0; queue = queue[1:] {
			name := cmp.Or(merged.history.Aliases[queue[0]], merged.history.Renames[queue[0]], queue[0])
			f := merged.history.Formulae[name]
			if f == nil || f.Current == nil || seen[name] {
				continue
			}
			seen[name] = true
			if b := f.findBottle(f.Current.Digest); b != nil {
				// An explicit revision makes the range match only this version.
				baseVersion, revision := syntax.SplitRevision(b.Version)
				if dependency := (registry.Dependency{Name: name, Range: baseVersion + "_" + cmp.Or(revision, "0")}); !slices.Contains(manifest.Dependencies, dependency) {
					manifest.Dependencies = append(manifest.Dependencies, dependency)
				}
				queue = append(queue, strings.Fields(b.Dependencies)...)
			}
		}
	}
	return manifest
}

// iterateHistories yields the history of each platform that has one.
func (a *Archive) iterateHistories(yield func(*bottleHistory) bool) {
	for _, p := range a.listPlatforms() {
		if history := p.state.Load().history; history != nil && !yield(history) {
			return
		}
	}
}

// FindFormula returns the name of a formula whose OCI image name is image, or "".
func (a *Archive) FindFormula(image string) string {
	return a.findMatchingFormula(image, func(*formula) bool { return true })
}

// FindBottle returns the formula name and file name of the bottle sum in image, or empty strings. Image names are
// ambiguous, so sum determines the formula.
func (a *Archive) FindBottle(image string, sum Checksum) (name, fileName string) {
	name = a.findMatchingFormula(image, func(f *formula) bool { return f.findBottle(sum) != nil })
	for history := range a.iterateHistories {
		if b := history.Formulae[name].findBottle(sum); b != nil && name != "" {
			return name, b.FormatFileName()
		}
	}
	return "", ""
}

func (a *Archive) findMatchingFormula(image string, matches func(*formula) bool) string {
	likelyName := strings.ReplaceAll(image, "/", "@")
	for history := range a.iterateHistories {
		if f := history.Formulae[likelyName]; f != nil && matches(f) {
			return likelyName
		}
	}
	// An "x" in an image name may represent a "+" in the formula name.
	if strings.Contains(image, "x") {
		for history := range a.iterateHistories {
			for name, f := range history.Formulae {
				if len(name) == len(image) && syntax.FormatImageName(name) == image && matches(f) {
					return name
				}
			}
		}
	}
	return ""
}

// IsBottleOfOtherFormula reports whether sum is a bottle of any formula other than name.
func (a *Archive) IsBottleOfOtherFormula(name string, sum Checksum) bool {
	for history := range a.iterateHistories {
		for other, f := range history.Formulae {
			if other != name && f.findBottle(sum) != nil {
				return true
			}
		}
	}
	return false
}
