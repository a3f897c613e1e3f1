package outbox

import (
	"context"
	"encoding/json/v2"
	"errors"
	"io/fs"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"offing/internal/lib/sanitize"
)

const statusExtension = ".status"

// Queued is the state of a bundle that the host has not tried to push yet.
const Queued State = "queued"

// Status is the state of a branch's latest bundle, as the agent sees it.
type Status struct {
	Branch string `json:"branch"`
	Head   string `json:"head"`
	State  State  `json:"state"`
	Reason string `json:"reason,omitempty"`
}

// writeStatus records the result of pushing bundle for the agent. The host never reads the file, and an error does not
// affect the push, so errors are ignored.
func (d *directory) writeStatus(bundle *Bundle) {
	data, err := json.Marshal(Status{bundle.Branch, bundle.Head, bundle.State, bundle.Reason})
	if err != nil || bundle.Branch == "" {
		return
	}
	// Creating a new file never follows a link that the agent has put at the name.
	name := d.path + "/" + hashStrings(bundle.Branch) + statusExtension
	_ = d.root.Remove(name + ".part")
	file, err := d.root.OpenFile(name+".part", os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o644)
	if err != nil {
		return
	}
	if _, err = file.Write(data); errors.Join(err, file.Close()) == nil {
		_ = d.root.Rename(name+".part", name)
	}
}

// ListStatuses returns the state of each branch's latest bundle, sorted by branch. Like PutBundle, it runs git with the
// repository's own configuration, so it must be called only on the agent's side.
func ListStatuses(ctx context.Context, dir string, env []string) ([]Status, error) {
	gitDir, err := runAgentGit(ctx, dir, env, "rev-parse", "--absolute-git-dir")
	if err != nil {
		return nil, err
	}
	dir = filepath.Join(gitDir, directoryName)
	entries, err := os.ReadDir(dir)
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return nil, err
	}
	statuses := map[string]Status{}
	var headers []bundleHeader
	for _, entry := range entries {
		// The host may remove or replace a file at any time, so an unreadable one is skipped.
		switch path := filepath.Join(dir, entry.Name()); filepath.Ext(path) {
		case statusExtension:
			var s Status
			if data, err := os.ReadFile(path); err == nil && json.Unmarshal(data, &s) == nil {
				s.Reason = sanitize.ReplaceUnprintable(s.Reason)
				statuses[s.Branch] = s
			}
		case bundleExtension:
			if header, _, err := inspectBundleFile(path); err == nil {
				headers = append(headers, header)
			}
		}
	}
	for _, header := range headers {
		if statuses[header.branch].Head != header.head {
			statuses[header.branch] = Status{Branch: header.branch, Head: header.head, State: Queued}
		}
	}
	return slices.SortedFunc(maps.Values(statuses), func(a, b Status) int { return strings.Compare(a.Branch, b.Branch) }), nil
}
