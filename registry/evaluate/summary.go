package evaluate

import (
	"crypto/sha256"
	"encoding/binary"
	"slices"
	"sync"

	"offing/registry"
	"offing/registry/policy"
)

// MaxHiddenVersions is the maximum number of hidden versions that an audit event or a query result lists.
const MaxHiddenVersions = 20

// Summary describes a whole Result, for indexes and denials.
type Summary struct {
	// Key is equal for two results that render identically, so a new advisory or rule invalidates only the cached
	// indexes that it changes.
	Key [sha256.Size]byte
	// Notice is the registry.View.Notice.
	Notice string
	// Hidden is nil if every file is visible.
	Hidden *registry.HiddenVersions
	// GetNewestAllowed returns the highest resolvable version, preferring stable ones.
	GetNewestAllowed func() string
}

// GetSummary returns the summary of r. It is computed on the first call.
func (r *Result) GetSummary() *Summary {
	r.summaryOnce.Do(func() {
		s := &Summary{GetNewestAllowed: sync.OnceValue(r.findNewestAllowed)}
		state := make([]byte, 0, 10*len(r.Files))
		for i := range r.Files {
			view := r.GetFileView(i)
			if state = append(state, byte(slices.Index(policy.Kinds, view.Verdict)), byte(view.Visibility)); view.IsAdopted {
				state[len(state)-1] |= 0x80
			}
			state = binary.LittleEndian.AppendUint64(state, uint64(view.Published.UnixMicro()-view.FirstSeen.UnixMicro()))
		}
		if files := r.ListHiddenVersions(); len(files) > 0 {
			e := r.NewEvaluator()
			s.Hidden = &registry.HiddenVersions{
				Key: sha256.Sum256(state), Count: len(files), Versions: e.BuildVerdicts(files[:min(len(files), MaxHiddenVersions)]),
				NewestAllowed: s.GetNewestAllowed(),
			}
			s.Notice = e.formatNotice(files, s.GetNewestAllowed())
		}
		s.Key = sha256.Sum256(append(state, s.Notice...))
		r.summary = s
	})
	return r.summary
}

// GetFileView returns how file appears in an index.
func (r *Result) GetFileView(file int) registry.FileView {
	view := registry.FileView{Visibility: r.GetVisibility(file), Verdict: r.fileResults[file].verdict, IsAdopted: r.fileResults[file].isAdopted, Published: r.Files[file].Published}
	if view.Published.IsZero() {
		view.FirstSeen = r.Files[file].FirstSeen
	}
	return view
}

// BuildVersionVerdict returns the displayable form of verdict, which is the verdict on file.
func (r *Result) BuildVersionVerdict(file int, verdict policy.Verdict) registry.VersionVerdict {
	f := &r.Files[file]
	result := registry.VersionVerdict{Version: f.Version, Verdict: verdict.Kind, Reason: verdict.FormatReason(), Published: f.Published}
	if until := verdict.GetHeldUntil(); !until.IsZero() {
		result.Until = policy.CeilSecond(until)
	}
	return result
}

// BuildVerdicts returns the displayable verdict on each of files.
func (e *Evaluator) BuildVerdicts(files []int) []registry.VersionVerdict {
	verdicts := make([]registry.VersionVerdict, len(files))
	for i, file := range files {
		verdicts[i] = e.BuildVersionVerdict(file, e.DecideFile(file))
	}
	return verdicts
}
