package registry

import "offing/registry/policy"

// DiffRequest selects the two archives to compare, and the files to show.
type DiffRequest struct {
	// Spec names the highest version if its Version is empty.
	Spec
	// BaselineVersion replaces the baseline of release inspection, unless it is empty.
	BaselineVersion string
	// File is a File.Name of the version. The default is a typical one.
	File string
	// PathPattern, unless it is empty, matches the paths in the archives to show. "*" matches any text.
	PathPattern string
}

// ReleaseDiff has the differences between a release and its baseline. Its JSON fields are part of the public API. Its
// text from the package is printable, apart from the line breaks of a patch.
type ReleaseDiff struct {
	Package string      `json:"package"`
	Version string      `json:"version"`
	File    string      `json:"file"`
	Verdict policy.Kind `json:"verdict"`
	Reason  string      `json:"reason"`
	// BaselineVersion and BaselineFile are empty if there is no baseline. Every file then counts as added.
	BaselineVersion string          `json:"baseline,omitempty"`
	BaselineFile    string          `json:"baseline_file,omitempty"`
	Signals         []policy.Signal `json:"signals"`
	// Changes start with the manifest, followed by the files that have a signal, other code, and the rest.
	Changes []FileChange `json:"changes"`
	// Warnings state why Changes is incomplete.
	Warnings []string `json:"warnings,omitempty"`
}

// The values of FileChange.Status.
const (
	FileAdded    = "added"
	FileModified = "modified"
	FileRemoved  = "removed"
)

// FileChange is one path whose content differs between two archives.
type FileChange struct {
	Path         string `json:"path"`
	Status       string `json:"status"`
	Size         int64  `json:"size"`
	BaselineSize int64  `json:"baseline_size"`
	// Patch has the hunks of a unified diff, for reading: long lines are shortened and invisible characters are escaped.
	Patch string `json:"patch,omitempty"`
	// OmitReason states why Patch is empty or incomplete. A removed file has neither.
	OmitReason string `json:"omitted,omitempty"`
}
