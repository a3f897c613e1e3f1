package outbox

import (
	"cmp"
	"fmt"
	"maps"
	"path"
	"slices"
	"strings"
	"time"

	"offing/internal/agent/integration"
	"offing/internal/api"
	"offing/internal/lib/sanitize"
)

// State is the result of verifying or pushing a bundle.
type State string

// Values of State. A bundle is removed from the outbox only if it is Pushed or Present.
const (
	Ready State = "ready"
	// Held means that the bundle is valid, but the user must confirm the push.
	Held State = "held"
	// Refused means that the bundle is invalid or not allowed. Confirmation does not override it.
	Refused State = "refused"
	// Waiting means that the remote is unavailable or not configured.
	Waiting State = "waiting"
	// Present means that the remote branch already contained the commits.
	Present State = "present"
	Pushed  State = "pushed"
	// Declined means that the user did not confirm the push.
	Declined State = "declined"
)

// Bundle describes the contents and the state of one git bundle. Its strings contain only printable characters.
type Bundle struct {
	File string `json:"file"`
	Size int64  `json:"size"`
	// Session is the session ID in the file name. It is not authenticated.
	Session string `json:"session,omitempty"`
	Remote  string `json:"remote,omitempty"`
	Branch  string `json:"branch,omitempty"`
	Head    string `json:"head,omitempty"`
	// RemoteHead is the commit of the remote branch before the push, or empty if the branch did not exist.
	RemoteHead string `json:"old,omitempty"`
	State      State  `json:"state"`
	Reason     string `json:"reason,omitempty"`
	// Commits are the commits that are on no remote branch, parents first. Files are the files that any of them
	// changes.
	Commits []Commit `json:"commits"`
	Files   []Change `json:"files"`
	// Patch contains the lines of the commit messages and diffs, if Options.Patch is set.
	Patch []string `json:"patch,omitempty"`
}

// Commit is the metadata of one commit. The author controls every field.
type Commit struct {
	ID      string    `json:"id"`
	Author  string    `json:"author"`
	Time    time.Time `json:"time,omitzero"`
	Subject string    `json:"subject"`
}

// Change describes how a bundle changes one file.
type Change struct {
	Path string `json:"path"`
	// Status is "added", "modified", "deleted", or "passing" for a file that one commit adds and a later one deletes.
	Status string `json:"status"`
	// CI is true if a CI service executes the file, possibly with access to secrets.
	CI bool `json:"ci,omitzero"`
}

// IsDelivered reports whether the remote branch contains the bundle's commits.
func (b *Bundle) IsDelivered() bool { return b.State == Pushed || b.State == Present }

func (b *Bundle) setState(state State, reason string) {
	const maxReasonLength = 2000
	b.State, b.Reason = state, sanitize.ReplaceUnprintable(reason[:min(len(reason), maxReasonLength)])
}

// addHoldReason changes the state of a Ready or Held bundle to Held, and prepends reason to its Reason.
func (b *Bundle) addHoldReason(reason string) {
	b.setState(Held, reason+"; "+cmp.Or(b.Reason, "to confirm the push, run `offing outbox push` in a terminal"))
}

// BuildEvent returns the audit event for a bundle that is Pushed, Held, Refused or Declined. It returns false for other
// states.
func (b *Bundle) BuildEvent() (api.Event, bool) {
	event := api.Event{Kind: api.EventEgress, Action: "push", Session: b.Session, File: b.File, ID: b.Head,
		Subject: strings.TrimSpace(b.Remote + " " + b.Branch), Verdict: "deny", Reason: b.Reason}
	if b.State == Pushed {
		event.Verdict = "pass"
		event.Reason = fmt.Sprintf("commits: %d, files: %d", len(b.Commits), len(b.Files))
		if files := b.formatCIFiles(); files != "" {
			event.Reason += ", for CI: " + files
		}
	}
	return event, b.State != Waiting && b.State != Present && b.State != Ready
}

func (b *Bundle) formatCIFiles() string { return b.formatFiles(func(c Change) bool { return c.CI }) }

// formatFiles lists the changed files that satisfy predicate.
func (b *Bundle) formatFiles(predicate func(Change) bool) string {
	var paths []string
	for _, file := range b.Files {
		if predicate(file) {
			paths = append(paths, file.Path)
		}
	}
	return strings.Join(paths, ", ")
}

// isAgentConfigFile reports whether a coding agent reads file, in any directory, as its configuration or instructions.
func isAgentConfigFile(file string) bool {
	segments := strings.Split(strings.ToLower(file), "/")
	return slices.ContainsFunc(integration.CodingAgents, func(agent *integration.CodingAgent) bool {
		names := slices.Concat([]string{agent.ConfigDir}, agent.ProjectInstructions, slices.Collect(maps.Keys(agent.ProjectPlaceholders)))
		return slices.ContainsFunc(names, func(name string) bool { return slices.Contains(segments, strings.ToLower(name)) })
	})
}

// isCIFile reports whether a CI service executes file because of its path. It also matches the parent directories of CI
// directories, which a symbolic link or a submodule could replace.
func isCIFile(file string) bool {
	const (
		directories = `.github/workflows .github/actions .gitea/workflows .forgejo/workflows .gitlab/ci .circleci .buildkite
			.woodpecker .semaphore .teamcity .tekton .builds .azure-pipelines .ci`
		names = `*.gitlab-ci.y*ml action.y*ml jenkinsfile* *.jenkinsfile *azure-pipelines*.y*ml bitbucket-pipelines.y*ml .travis.y*ml
			.drone.* .woodpecker.y*ml appveyor.y*ml .appveyor.y*ml .cirrus.* cloudbuild*.y*ml cloudbuild*.json buildspec*.y*ml buildkite.y*ml .build.y*ml`
	)
	file = strings.ToLower(file)
	return slices.ContainsFunc(strings.Fields(directories), func(dir string) bool {
		return strings.HasPrefix(file, dir+"/") || strings.HasPrefix(dir+"/", file+"/")
	}) || slices.ContainsFunc(strings.Fields(names), func(name string) bool {
		matches, _ := path.Match(name, path.Base(file)) // The patterns are valid.
		return matches
	})
}
