package session

import (
	"bytes"
	"cmp"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"syscall"

	"offing/internal/agent/sandbox"
)

// gitConfigEntry is one git configuration variable. The section and the name in key are lower case.
type gitConfigEntry struct{ file, key, value string }

// getPattern returns the key without its subsection.
func (s gitConfigEntry) getPattern() string {
	return s.key[:strings.IndexByte(s.key, '.')+1] + s.key[strings.LastIndexByte(s.key, '.')+1:]
}

// preferenceKeys cannot make git execute a program, or read or write outside the repository.
const preferenceKeys = ` user.name user.email init.defaultbranch core.autocrlf core.eol core.safecrlf core.quotepath
 core.sparsecheckout core.sparsecheckoutcone index.sparse pull.rebase pull.ff push.default push.autosetupremote fetch.prune
 merge.ff merge.conflictstyle rebase.autostash rebase.autosquash rebase.updaterefs rerere.enabled diff.algorithm gc.auto
 branch.autosetupmerge branch.autosetuprebase branch.merge branch.rebase branch.description submodule.active submodule.branch `

// layoutKeys describe a repository. They are harmless only in one that the command created.
const layoutKeys = ` core.repositoryformatversion core.filemode core.bare core.logallrefupdates core.ignorecase core.precomposeunicode
 core.symlinks extensions.objectformat extensions.refstorage extensions.worktreeconfig extensions.relativeworktrees
 remote.fetch remote.tagopt remote.promisor remote.partialclonefilter `

func (s gitConfigEntry) isListedIn(keys string) bool {
	return slices.Contains(strings.Fields(keys), s.getPattern())
}

// hasPlainURL reports whether the value is a URL or path that selects no remote helper and is not an option.
func (s gitConfigEntry) hasPlainURL() bool {
	return !strings.Contains(s.value, "::") && !strings.HasPrefix(s.value, "-")
}

// isInert reports whether s may be added to any repository. config has the entries that define the remotes.
func (s gitConfigEntry) isInert(config []gitConfigEntry) bool {
	switch s.getPattern() {
	case "branch.remote", "branch.pushremote": // Any other value would be a URL.
		return s.value == "." || slices.ContainsFunc(config, func(other gitConfigEntry) bool { return other.key == "remote."+s.value+".url" })
	case "submodule.url":
		return s.hasPlainURL()
	}
	return s.isListedIn(preferenceKeys)
}

// listConfig returns the configuration that applies in dir, or that of one file if args contains --file.
func (g hostGit) listConfig(dir string, args ...string) []gitConfigEntry {
	return parseConfigList(g.readOutput(dir, "", append([]string{"config", "--list", "--show-origin", "-z"}, args...)...))
}

// parseConfig returns the entries of the configuration file text, without following includes.
func (g hostGit) parseConfig(text []byte) ([]gitConfigEntry, error) {
	if len(text) == 0 {
		return nil, nil
	}
	output, err := g.runCommand("/", string(text), "config", "--list", "--show-origin", "-z", "--no-includes", "--file", "-")
	return parseConfigList(output), err
}

func parseConfigList(output string) (all []gitConfigEntry) {
	for fields := strings.Split(output, "\x00"); len(fields) >= 2; fields = fields[2:] {
		key, value, hasValue := strings.Cut(fields[1], "\n")
		if !hasValue {
			value = "true"
		}
		if strings.Contains(key, ".") { // Git ignores a variable that precedes every section.
			all = append(all, gitConfigEntry{strings.TrimPrefix(fields[0], "file:"), key, value})
		}
	}
	return all
}

// formatGitConfig formats entries as a git configuration file.
func formatGitConfig(entries []gitConfigEntry) []byte {
	quote := strings.NewReplacer(`\`, `\\`, `"`, `\"`, "\n", `\n`)
	var text []byte
	for _, s := range entries {
		dot := strings.LastIndexByte(s.key, '.')
		section, sub, named := strings.Cut(s.key[:dot], ".")
		if named {
			section += ` "` + quote.Replace(sub) + `"`
		}
		text = fmt.Appendf(text, "[%s]\n\t%s = \"%s\"\n", section, s.key[dot+1:], quote.Replace(s.value))
	}
	return text
}

// removeCredentials returns config without URL credentials, passwords, credential helpers and the HTTP headers that CI
// services add.
func removeCredentials(config []byte) []byte {
	lower := bytes.ToLower(config)
	if !bytes.Contains(lower, []byte("http")) && !bytes.Contains(lower, []byte("helper")) && !bytes.Contains(lower, []byte("pass")) {
		return config
	}
	config = regexp.MustCompile(`(?i)(https?://)[^/\s"]*@`).ReplaceAll(config, []byte("$1"))
	return regexp.MustCompile(`(?im)^[ \t]*(extraheader|helper|password|smtppass)[ \t]*=.*\n?`).ReplaceAll(config, nil)
}

// configShadow is the configuration file of a repository that existed at the start, and its private copy.
type configShadow struct {
	Path, Copy string
	// Baseline is the host's content when it was last copied, without credentials.
	Baseline []byte

	hostContent []byte
}

func (c *configShadow) getEntry() sandbox.Entry {
	return sandbox.Entry{Path: c.Path, Source: filepath.Base(c.Copy), Kind: sandbox.Shadow}
}

// decideRequest lets the command overwrite the private copy, which is also how a rename to c.Path is emulated.
func (c *configShadow) decideRequest(r sandbox.Request) (sandbox.Decision, error) {
	switch r.Operation {
	case sandbox.WriteFile:
		return sandbox.Decision{Shadow: c.getEntry()}, nil
	case sandbox.LinkFile:
		return sandbox.Decision{}, syscall.EXDEV
	default:
		return sandbox.Decision{}, syscall.EBUSY
	}
}

// synchronizeCopy copies a change on the host to the private copy, unless the command has changed that too. It reports
// whether Baseline changed.
func (c *configShadow) synchronizeCopy() bool {
	content := readSmallFile(c.Path)
	if len(content) == 0 || bytes.Equal(content, c.hostContent) {
		return false
	}
	c.hostContent, content = content, removeCredentials(content)
	if bytes.Equal(content, c.Baseline) || !bytes.Equal(readSmallFile(c.Copy), c.Baseline) || os.WriteFile(c.Copy, content, 0o600) != nil {
		return false
	}
	c.Baseline = content
	return true
}

// replaceLockedFile replaces the file at path as git does, by renaming its lock file.
func replaceLockedFile(path string, content []byte) error {
	root, err := os.OpenRoot(filepath.Dir(path))
	if err != nil {
		return err
	}
	defer root.Close()
	name := filepath.Base(path)
	info, err := root.Stat(name)
	if err != nil {
		return err
	}
	lock, err := root.OpenFile(name+".lock", os.O_WRONLY|os.O_CREATE|os.O_EXCL, info.Mode().Perm())
	if err != nil {
		return err
	}
	_, err = lock.Write(content)
	if err = cmp.Or(err, lock.Chmod(info.Mode().Perm()), lock.Close()); err != nil {
		return errors.Join(err, root.Remove(name+".lock"))
	}
	return root.Rename(name+".lock", name)
}

// listChangedKeys returns the keys whose values differ between before and after, and those of them that are not inert.
func listChangedKeys(before, after []gitConfigEntry) (changed, untrusted []string) {
	for _, s := range slices.Concat(before, after) {
		values := filterByKey(after, s.key)
		if slices.Contains(changed, s.key) || slices.Equal(filterByKey(before, s.key), values) {
			continue
		}
		changed = append(changed, s.key)
		if len(values) == 0 {
			values = []gitConfigEntry{{key: s.key, value: "."}} // A key that can be inert may be removed.
		}
		if slices.ContainsFunc(values, func(s gitConfigEntry) bool { return !s.isInert(before) }) {
			untrusted = append(untrusted, s.key)
		}
	}
	return changed, untrusted
}

func filterByKey(entries []gitConfigEntry, key string) []gitConfigEntry {
	return slices.DeleteFunc(slices.Clone(entries), func(s gitConfigEntry) bool { return s.key != key })
}

// applyChanges applies the command's inert changes to the host's file, and returns the other changed keys. scratchFile
// is a path outside the sandbox.
func (c *configShadow) applyChanges(git hostGit, scratchFile string) (untrusted []string, err error) {
	content := readSmallFile(c.Copy)
	if bytes.Equal(content, c.Baseline) {
		return nil, nil
	}
	before, beforeErr := git.parseConfig(c.Baseline)
	after, afterErr := git.parseConfig(content)
	if err := cmp.Or(beforeErr, afterErr, os.WriteFile(scratchFile, readSmallFile(c.Path), 0o600)); err != nil {
		return nil, err
	}
	changed, untrusted := listChangedKeys(before, after)
	for _, key := range changed {
		if slices.Contains(untrusted, key) {
			continue
		}
		_, _ = git.runCommand("/", "", "config", "--file", scratchFile, "--unset-all", key) // This fails if the key is new.
		for _, s := range filterByKey(after, key) {
			if _, err := git.runCommand("/", "", "config", "--file", scratchFile, "--add", key, s.value); err != nil {
				return untrusted, err
			}
		}
	}
	if len(changed) == len(untrusted) {
		return untrusted, nil
	}
	return untrusted, replaceLockedFile(c.Path, readSmallFile(scratchFile))
}
