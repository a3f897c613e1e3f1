package outbox

import (
	"errors"
	"path/filepath"
	"strings"
	"time"
	"unicode"

	"offing/internal/config"
)

// DefaultBranches separates an agent's branches from those that are used for merges and deployments.
const DefaultBranches BranchPattern = "agent/*"

// Config is the [outbox] section: the remote and the branches to which an agent's commits may be pushed.
type Config struct {
	// Remote has no default. Nothing is pushed while it is empty.
	Remote   Remote          `toml:"remote"`
	Branches []BranchPattern `toml:"branches"`
	// AllowCI pushes changes to CI files without confirmation.
	AllowCI config.Bool `toml:"allow_ci"`
	// MaxSize is the maximum size of one bundle.
	MaxSize config.Size `toml:"max_size"`
	// Interval is the polling interval of WatchBundles.
	Interval config.Interval `toml:"interval"`
}

// NewConfig returns the defaults.
func NewConfig() Config {
	return Config{Branches: []BranchPattern{DefaultBranches}, MaxSize: 256 << 20, Interval: config.Interval(2 * time.Second)}
}

// Remote is the URL or absolute path of a git repository. A remote name is not accepted, because only the
// workspace's untrusted git configuration could resolve it.
type Remote string

// UnmarshalText implements encoding.TextUnmarshaler.
func (r *Remote) UnmarshalText(text []byte) error {
	address := strings.TrimSpace(string(text))
	// git parses the text as a URL or as host:path only if a colon precedes the first slash.
	host, _, hasColon := strings.Cut(address, ":")
	networked := hasColon && host != "" && !strings.ContainsAny(host, `/\`) && host[0] != '-'
	if address != "" && (!networked && !filepath.IsAbs(address) || strings.ContainsFunc(address, unicode.IsControl)) {
		return errors.New(`expected the repository's URL or absolute path, such as "git@git.example:team/app.git"; a name such as "origin" would be resolved by the workspace's git configuration`)
	}
	*r = Remote(address)
	return nil
}

// BranchPattern is a branch name that may contain one *, which matches any text as in a refspec.
type BranchPattern string

// UnmarshalText implements encoding.TextUnmarshaler.
func (p *BranchPattern) UnmarshalText(text []byte) error {
	pattern := strings.TrimPrefix(strings.TrimSpace(string(text)), "refs/heads/")
	if pattern == "" || strings.HasPrefix(pattern, "refs/") || strings.Count(pattern, "*") > 1 || strings.ContainsAny(pattern, ` ,?[\^~:`) {
		return errors.New(`expected a branch name with at most one *, such as "agent/*"`)
	}
	*p = BranchPattern(pattern)
	return nil
}

// MatchesBranch reports whether branch matches p.
func (p BranchPattern) MatchesBranch(branch string) bool {
	before, after, hasWildcard := strings.Cut(string(p), "*")
	if !hasWildcard {
		return branch == before
	}
	remainder, ok := strings.CutPrefix(branch, before)
	return ok && strings.HasSuffix(remainder, after)
}
