package archive

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"time"

	"offing/brew/syntax"
	"offing/storage/digest"
)

// bottleHistory summarises every index of one platform that has been seen, including pruned ones. It is immutable once
// published, and any two histories can be merged, so replicas share it without a lock. Its integer times are the
// signed generation times of indexes, in Unix seconds.
type bottleHistory struct {
	// StartedAt is the generation time of the earliest merged index.
	StartedAt int64               `json:"began"`
	Head      indexHead           `json:"head"`
	Formulae  map[string]*formula `json:"formulae"`
	// The remaining fields are copied from the head index. Casks excludes disabled casks.
	Casks       map[string]cask   `json:"casks"`
	Aliases     map[string]string `json:"aliases"`
	Renames     map[string]string `json:"renames"`
	CaskRenames map[string]string `json:"cask_renames"`
}

// indexHead identifies the newest index in a bottleHistory.
type indexHead struct {
	GeneratedAt int64 `json:"generated"`
	// SeenAt orders indexes that were signed in the same second.
	SeenAt time.Time `json:"seen"`
	Sum    Checksum  `json:"sum"`
}

func (h indexHead) compareTo(other indexHead) int {
	return cmp.Or(cmp.Compare(h.GeneratedAt, other.GeneratedAt), h.SeenAt.Compare(other.SeenAt))
}

type formula struct {
	// Current is nil if the head index does not list the formula.
	Current  *Release `json:"now,omitzero"`
	Disabled bool     `json:"disabled,omitzero"`
	Bottles  []Bottle `json:"bottles,omitempty"`
}

// Release is the version of a formula that one index lists.
type Release struct {
	// Version includes the revision suffix, if any, as in 1.2_3.
	Version string `json:"version"`
	Scheme  int32  `json:"scheme,omitzero"`
	Rebuild int32  `json:"rebuild,omitzero"`
	// Tag is the platform that the bottle was built for, or "all".
	Tag    string   `json:"tag"`
	Digest Checksum `json:"digest,omitzero"`
}

// FormatReference returns the release's OCI tag in the bottle registry.
func (r Release) FormatReference() string {
	if r.Rebuild > 0 {
		return fmt.Sprintf("%s-%d", r.Version, r.Rebuild)
	}
	return r.Version
}

// FormatFileName returns the bottle's registry.File name. It includes a digest prefix, because upstream can reassign a
// reference to different content.
func (r Release) FormatFileName() string {
	return r.FormatReference() + "." + r.Tag + "." + r.Digest.String()[:16]
}

// ToDigest returns c as a digest.
func (c Checksum) ToDigest() digest.Digest { return digest.Digest("sha256:" + c.String()) }

// Bottle is one bottle digest and the period during which it was listed.
type Bottle struct {
	Release `json:",embed"`
	// Dependencies is a space-separated list of formula names.
	Dependencies string `json:"needs,omitempty"`
	// FirstListedAt is the first index that listed the bottle. LastListedAt is the last index in which it was
	// installable.
	FirstListedAt int64 `json:"first"`
	LastListedAt  int64 `json:"last"`
	// WithdrawnAt is the first index after LastListedAt that showed a withdrawal, or zero. WithdrawalReason is stored,
	// and completes a sentence that starts with "Homebrew".
	WithdrawnAt      int64  `json:"pulled,omitzero"`
	WithdrawalReason string `json:"why,omitempty"`
}

// cask is recorded only to detect withdrawals.
type cask struct {
	Version       string `json:"version"`
	FirstListedAt int64  `json:"first"`
}

const reasonDisabled = "disabled the formula"

// mergeHistories returns the union of current and incoming, either of which may be nil. It does not modify current,
// but may modify and return incoming. It drops unlisted bottles whose last listing and withdrawal both precede cutoff.
func mergeHistories(current, incoming *bottleHistory, cutoff int64) *bottleHistory {
	if current == nil || incoming == nil {
		return cmp.Or(current, incoming)
	}
	older, h := current, incoming
	if current.Head.compareTo(incoming.Head) > 0 {
		older, h = incoming, current.cloneHistory()
	}
	h.StartedAt = min(h.StartedAt, older.StartedAt)
	for name, earlier := range older.Formulae {
		if h.Formulae[name] == nil {
			h.Formulae[name] = &formula{}
		}
		for _, b := range earlier.Bottles {
			h.Formulae[name].mergeBottle(b)
		}
	}
	for name, f := range h.Formulae {
		successor := f
		if renamed := h.Formulae[h.Renames[name]]; f.Current == nil && renamed != nil {
			successor = renamed
		}
		for i := range f.Bottles {
			f.Bottles[i].updateWithdrawal(successor, successor != f, h.Head.GeneratedAt)
		}
		f.Bottles = slices.DeleteFunc(f.Bottles, func(b Bottle) bool {
			return !f.hasCurrentDigest(b.Digest) && max(b.LastListedAt, b.WithdrawnAt) < cutoff
		})
		switch {
		case f.Current == nil && len(f.Bottles) == 0:
			delete(h.Formulae, name)
		case f.Current != nil && len(f.Bottles) > 0 && f.Bottles[0].Release == *f.Current:
			f.Current = &f.Bottles[0].Release // Share the allocation.
		}
	}
	for name, c := range h.Casks {
		if old, ok := older.Casks[name]; ok && old.Version == c.Version {
			h.Casks[name] = cask{c.Version, min(c.FirstListedAt, old.FirstListedAt)}
		}
	}
	return h
}

func (h *bottleHistory) cloneHistory() *bottleHistory {
	clone := *h
	clone.Formulae, clone.Casks = make(map[string]*formula, len(h.Formulae)), maps.Clone(h.Casks)
	for name, f := range h.Formulae {
		clone.Formulae[name] = &formula{f.Current, f.Disabled, slices.Clone(f.Bottles)}
	}
	return &clone
}

func (f *formula) hasCurrentDigest(digest Checksum) bool {
	return f.Current != nil && f.Current.Digest == digest
}

func (f *formula) findBottle(digest Checksum) *Bottle {
	if f != nil {
		for i := range f.Bottles {
			if f.Bottles[i].Digest == digest {
				return &f.Bottles[i]
			}
		}
	}
	return nil
}

// mergeBottle merges another history's record of a bottle into f.
func (f *formula) mergeBottle(other Bottle) {
	b := f.findBottle(other.Digest)
	if b == nil {
		f.Bottles = append(append(make([]Bottle, 0, len(f.Bottles)+1), f.Bottles...), other) // Avoid spare capacity.
		return
	}
	if other.FirstListedAt < b.FirstListedAt {
		b.FirstListedAt, b.Release = other.FirstListedAt, other.Release
	}
	b.LastListedAt = max(b.LastListedAt, other.LastListedAt)
	if b.WithdrawnAt <= b.LastListedAt {
		b.WithdrawnAt, b.WithdrawalReason = 0, ""
	}
	if other.WithdrawnAt > b.LastListedAt && (b.WithdrawnAt == 0 || other.WithdrawnAt < b.WithdrawnAt) {
		b.WithdrawnAt, b.WithdrawalReason = other.WithdrawnAt, other.WithdrawalReason
	}
}

// updateWithdrawal compares b with its formula f in the index generated at generatedAt. A withdrawn bottle stays
// withdrawn until the same digest is listed again; a later, higher version does not restore it.
func (b *Bottle) updateWithdrawal(f *formula, renamed bool, generatedAt int64) {
	if f.hasCurrentDigest(b.Digest) && !f.Disabled {
		b.WithdrawnAt, b.WithdrawalReason = 0, ""
	} else if b.WithdrawnAt == 0 {
		if b.WithdrawalReason = b.getWithdrawalReason(f, renamed); b.WithdrawalReason != "" {
			b.WithdrawnAt = max(generatedAt, b.LastListedAt+1)
		}
	}
}

// getWithdrawalReason describes how Homebrew withdrew b, or returns "" if b was only superseded.
func (b *Bottle) getWithdrawalReason(f *formula, renamed bool) string {
	current := f.Current
	switch {
	case current == nil:
		return "removed the formula"
	case f.Disabled:
		return reasonDisabled
	case current.Scheme > b.Scheme:
		return "restarted its version order at " + current.Version
	}
	switch order := syntax.CompareVersions(current.Version, b.Version); {
	case order < 0:
		return "went back to " + current.Version
	case order > 0 || renamed || current.Rebuild > b.Rebuild:
		return ""
	case current.Digest == (Checksum{}) || current.Rebuild < b.Rebuild:
		return "dropped the bottle"
	case current.Tag == b.Tag:
		return "replaced the bottle under the same name"
	default:
		return "" // The platform used another platform's bottle, and now has its own.
	}
}

// findWithdrawnCasks returns the casks that were first listed after since and that next removes, disables or
// downgrades.
func (h *bottleHistory) findWithdrawnCasks(next *bottleHistory, since int64) map[string]cask {
	withdrawn := map[string]cask{}
	for name, c := range h.Casks {
		current, listed := next.Casks[cmp.Or(next.CaskRenames[name], name)]
		if c.FirstListedAt > max(since, h.StartedAt) && (!listed || syntax.CompareVersions(current.Version, c.Version) < 0) {
			withdrawn[name] = c
		}
	}
	return withdrawn
}

// FromUnixSeconds converts a generation time to UTC. It maps 0 to the zero time.
func FromUnixSeconds(seconds int64) time.Time {
	if seconds == 0 {
		return time.Time{}
	}
	return time.Unix(seconds, 0).UTC()
}
