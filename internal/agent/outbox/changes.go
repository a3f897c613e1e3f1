package outbox

import (
	"context"
	"errors"
	"maps"
	"slices"
	"strconv"
	"strings"
	"time"

	"offing/internal/lib/sanitize"
)

// listCommits sets the bundle's Commits, Files and Patch from revisionRange. related reports whether a commit in the
// range has a parent outside it.
func (v *verification) listCommits(ctx context.Context, revisionRange []string) (related bool, err error) {
	const fieldsPerCommit = 5
	log, err := v.git.runIsolated(ctx, v.dir, newLineReader(revisionRange...), "log", "-z", "--topo-order", "--reverse", "--format=%H%x00%P%x00%an <%ae>%x00%at%x00%s", "--stdin")
	if err != nil || log == "" {
		return true, err
	}
	fields := strings.Split(strings.TrimSuffix(log, "\x00"), "\x00")
	if len(fields)%fieldsPerCommit != 0 {
		return false, errors.New("malformed output from git log")
	}
	var ids []string
	bases, merges := map[string]bool{}, false
	for f := range slices.Chunk(fields, fieldsPerCommit) {
		ids = append(ids, f[0])
		for i, parent := range strings.Fields(f[1]) {
			bases[parent], merges = true, merges || i > 0
		}
		v.bundle.Commits = append(v.bundle.Commits, Commit{f[0], sanitize.ReplaceUnprintable(f[2]), parseUnixTime(f[3]), sanitize.ReplaceUnprintable(f[4])})
	}
	for _, id := range ids {
		delete(bases, id)
	}
	v.baseCommits = bases
	// A merge can restore an old version of a file and then differs from only one parent, so a combined diff omits the
	// file. Therefore also compare the head with its newest ancestors outside the range.
	if merges && len(bases) > 0 {
		newest, err := v.git.runIsolated(ctx, v.dir, nil, append([]string{"merge-base", "--independent"}, slices.Sorted(maps.Keys(bases))...)...)
		if err != nil {
			return false, err
		}
		ids = append(ids, v.header.head+" "+strings.Join(strings.Fields(newest), " "))
	}
	if err := v.listFiles(ctx, ids); err != nil || !v.opts.Patch && v.opts.Reviewer == nil {
		return len(bases) > 0, err
	}
	patch, err := v.git.runIsolated(ctx, v.dir, newLineReader(ids...), "diff-tree", "--stdin", "--root", "--always", "--cc", "--pretty=medium", "--no-ext-diff", "--no-textconv")
	if v.patch = patch; !v.opts.Patch {
		return len(bases) > 0, err
	}
	for line := range strings.Lines(strings.ReplaceAll(patch, "\t", "    ")) {
		v.bundle.Patch = append(v.bundle.Patch, sanitize.ReplaceUnprintable(strings.TrimSuffix(line, "\n")))
	}
	return len(bases) > 0, err
}

// listFiles sets the bundle's Files. It diffs each commit separately, because a file that a later commit deletes is
// still pushed.
func (v *verification) listFiles(ctx context.Context, commits []string) error {
	diff, err := v.git.runIsolated(ctx, v.dir, newLineReader(commits...), "diff-tree", "--stdin", "--root", "-r", "-c", "-z",
		"--name-status", "--no-renames", "--no-commit-id", "--ignore-submodules=none")
	if err != nil {
		return err
	}
	type history struct{ first, last byte }
	files := map[string]history{}
	for fields := strings.Split(diff, "\x00"); len(fields) >= 2; fields = fields[2:] {
		if fields[0] == "" {
			return errors.New("malformed output from git diff-tree")
		}
		status, path := fields[0][0], fields[1]
		if before, ok := files[path]; ok {
			files[path] = history{before.first, status}
		} else {
			files[path] = history{status, status}
		}
	}
	for _, path := range slices.Sorted(maps.Keys(files)) {
		status := "modified"
		switch h := files[path]; {
		case h == history{'A', 'D'}:
			status = "passing"
		case h.last == 'D':
			status = "deleted"
		case h.first == 'A':
			status = "added"
		}
		v.bundle.Files = append(v.bundle.Files, Change{sanitize.ReplaceUnprintable(path), status, isCIFile(path)})
	}
	return nil
}

// parseUnixTime parses seconds since the epoch. It returns the zero time if text is invalid or the time cannot be
// encoded in JSON.
func parseUnixTime(text string) time.Time {
	const year10000 = 253402300800
	seconds, err := strconv.ParseInt(text, 10, 64)
	if err != nil || seconds < 0 || seconds >= year10000 {
		return time.Time{}
	}
	return time.Unix(seconds, 0).UTC()
}
