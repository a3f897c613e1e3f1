package hook

import (
	"errors"
	"io/fs"
	"os"
	"path"
	"path/filepath"
	"runtime"
	"slices"
	"strings"

	"offing/internal/agent/integration"
	"offing/internal/client/setup"
	"offing/internal/ecosystem"
	"offing/internal/lib/shell"
	"offing/internal/lib/textfile"
)

// checkFileAccess evaluates access under its literal path, each match of its wildcards, and their symlink targets.
func (e *callEvaluation) checkFileAccess(access shell.FileAccess) {
	if e.Level == integration.Deny {
		return
	}
	e.checkPath(access)
	names := []string{access.Path}
	if strings.ContainsAny(access.Path, "*?[") {
		if names = nil; access.Mode != shell.Read {
			names = e.expandGlob(access.Path)
		}
	}
	for _, name := range names {
		original := access.Path
		for _, access.Path = range []string{name, resolveSymlinks(name, access.Mode)} {
			if access.Path != original {
				e.checkPath(access)
			}
		}
		access.Path = original
	}
}

// expandGlob returns the paths that a shell would match with pattern, or nil if that needs a search more than two
// directories deep.
func (e *Evaluator) expandGlob(pattern string) []string {
	parts := strings.Split(pattern, "/")
	if first := slices.IndexFunc(parts, func(part string) bool { return strings.ContainsAny(part, "*?[") }); len(parts)-first > 2 {
		return nil
	}
	matches, _ := filepath.Glob(pattern) // A shell treats a malformed pattern as a literal path, which the caller has checked.
	// Skip dot files as a shell does. In a large directory, keep only the names that could be protected.
	return slices.DeleteFunc(matches, func(name string) bool {
		base := filepath.Base(name)
		return base[0] == '.' && !strings.HasPrefix(path.Base(pattern), ".") ||
			len(matches) > 200 && base[0] != '.' && base != "offing" && !slices.Contains(e.configFileNames, base)
	})
}

// resolveSymlinks returns the path that an access to name affects. Removing a symlink does not affect its target.
func resolveSymlinks(name string, mode shell.AccessMode) string {
	if !shell.IsKnown(name) {
		return name
	}
	if mode != shell.Remove {
		if resolved, err := filepath.EvalSymlinks(name); err == nil {
			return filepath.ToSlash(resolved)
		}
	}
	if mode > shell.Use {
		if dir, err := filepath.EvalSymlinks(path.Dir(name)); err == nil {
			return path.Join(filepath.ToSlash(dir), path.Base(name))
		}
	}
	return name
}

func (e *callEvaluation) checkPath(access shell.FileAccess) {
	name, base := access.Path, path.Base(access.Path)
	switch {
	case e.isTokenPath(name):
		if access.Mode <= shell.Use {
			e.addFinding(ruleReadToken, "%s contains Offing's tokens", name)
		} else {
			e.addFinding(ruleStopOffing, "%s contains Offing's tokens", name)
		}
		return
	case access.Mode == shell.Read:
		return
	case e.modifiesOffing(access):
		e.addFinding(ruleStopOffing, "this call modifies or removes a file of Offing: %s", name)
	case e.isConfigAccess(access, integration.IsConfigFile), isSamePath(name, e.paths.ConfigFile):
		e.addFinding(ruleHookSettings, "this call may change the agent's hook configuration in %s", name)
	case e.isConfigAccess(access, e.isManagerConfigFile) && !e.isHarmlessConfigWrite(access):
		e.addFinding(rulePackageSettings, "this call may change a package manager's configuration in %s", name)
	case e.ecosystems.SetsRegistry(base, access.Text):
		e.addFinding(rulePackageSettings, "this call changes the package index in %s", name)
	case shell.IsOneOf(base, ".bashrc .bash_profile .profile .zshrc .zshenv .zprofile .envrc config.fish environment") || path.Base(path.Dir(name)) == "profile.d":
		for word := range strings.FieldsFuncSeq(access.Text, func(r rune) bool { return r != '_' && (r < 'A' || r > 'Z') && (r < 'a' || r > 'z') }) {
			if e.ecosystems.ClassifyVariable(word) != ecosystem.UnrelatedVariable || isHookDisablingVariable(word) || isOffingVariable(word) {
				e.addFinding(rulePackageSettings, "this call sets %s in the shell startup file %s", word, name)
			}
		}
	}
}

// isHarmlessConfigWrite reports whether access, which affects a package manager's configuration, restores the committed
// file, or writes only keys that cannot affect the registry, scripts or hooks and replaces no key that can.
func (e *Evaluator) isHarmlessConfigWrite(access shell.FileAccess) bool {
	if access.IsRestore {
		return true
	}
	if strings.TrimSpace(access.Text) == "" || !e.ecosystems.IsConfigFile(access.Path) || strings.HasSuffix(access.Path, "js") || !ecosystem.HasOnlyHarmlessKeys(access.Text) {
		return false
	}
	if access.IsAppend {
		return true
	}
	const maxConfigSize = 1 << 20
	info, err := os.Stat(access.Path)
	if err != nil {
		return errors.Is(err, fs.ErrNotExist) && shell.IsKnown(access.Path)
	}
	if !info.Mode().IsRegular() || info.Size() > maxConfigSize {
		return false
	}
	existing, err := textfile.ReadText(access.Path)
	return err == nil && ecosystem.HasOnlyHarmlessKeys(string(existing))
}

// isConfigAccess reports whether access affects a file for which isConfigFile is true, or a directory dedicated to such
// a file.
func (e *Evaluator) isConfigAccess(access shell.FileAccess, isConfigFile func(string) bool) bool {
	if isConfigFile(filepath.FromSlash(access.Path)) {
		return true
	}
	dir := access.Path
	if !shell.IsKnown(path.Base(dir)) && strings.Trim(shell.FormatText(path.Base(dir)), "…") == "" {
		dir = path.Dir(dir) // The base name is unknown, as with tar or find, so any file in the directory may be affected.
	} else if access.Mode == shell.Use {
		return false
	}
	if !slices.Contains(e.configDirNames, strings.ToLower(strings.TrimPrefix(path.Base(dir), "."))) {
		// A directory with a usual name counts even if it does not exist yet. Any other must exist: an environment
		// variable may have moved the configuration there.
		if info, err := os.Stat(dir); err != nil || !info.IsDir() {
			return false
		}
	}
	for _, name := range e.configFileNames {
		// A name such as pip.conf is a configuration file in every directory, but only protects the directory dedicated
		// to it.
		tool, _, _ := strings.Cut(name, ".")
		isDedicatedDir := strings.HasSuffix(dir, "/.config/"+tool) || strings.HasSuffix(dir, "/."+tool) ||
			integration.IsManagedHookFile(dir, name)
		if isConfigFile(filepath.FromSlash(dir+"/"+name)) && (isDedicatedDir || !isConfigFile(filepath.FromSlash("/elsewhere/"+name))) {
			return true
		}
	}
	return false
}

func (e *Evaluator) isManagerConfigFile(name string) bool {
	return e.ecosystems.IsConfigFile(name) || setup.IsJournalFile(name)
}

// foldPathCase returns name in lower case on systems with case-insensitive file names.
func foldPathCase(name string) string {
	if runtime.GOOS == "darwin" || runtime.GOOS == "windows" {
		return strings.ToLower(name)
	}
	return name
}

func isSamePath(a, b string) bool { return b != "" && foldPathCase(a) == foldPathCase(b) }

// isTokenPath reports whether name, a path or a glob, matches one of Offing's token files or the directory of the admin
// token.
func (e *callEvaluation) isTokenPath(name string) bool {
	for _, protected := range []string{e.paths.DataDir, e.paths.DataDir + "/admin-token", filepath.ToSlash(string(e.cfg.Review.KeyFile))} {
		// A glob must spell out part of "offing" or "token", or every search of a data directory would match.
		if matched, _ := path.Match(foldPathCase(name), foldPathCase(protected)); matched && (strings.Contains(name, "/off") || strings.Contains(name, "token")) || isSamePath(name, protected) {
			return true
		}
	}
	base, parentName := foldPathCase(path.Base(name)), foldPathCase(path.Base(path.Dir(name)))
	return base == "admin-token" && (parentName == "offing" || !shell.IsKnown(path.Dir(name)) || isWithinDir(e.paths.DataDir, path.Dir(name))) ||
		parentName == "offing" && shell.IsOneOf(base, "token tokens") ||
		base == "environ" && strings.Contains(name, shell.Watched)
}

// modifiesOffing reports whether access modifies Offing's executable, service units, store or audit queue.
func (e *callEvaluation) modifiesOffing(access shell.FileAccess) bool {
	name, base := foldPathCase(access.Path), foldPathCase(path.Base(access.Path))
	offingDirs := []string{e.paths.DataDir, e.paths.StateDir, filepath.ToSlash(string(e.cfg.Storage))}
	if slices.ContainsFunc(offingDirs, func(dir string) bool { return isWithinDir(name, foldPathCase(dir)) }) {
		return true
	}
	if access.Mode == shell.Use {
		return false
	}
	if access.Mode == shell.Remove && slices.ContainsFunc(append(offingDirs, e.paths.Executable, e.paths.ConfigFile), func(protected string) bool {
		if !isWithinDir(foldPathCase(protected), name) {
			return false
		}
		_, err := os.Lstat(protected)
		return err == nil
	}) {
		return true
	}
	// Only standard bin directories count. A project's own bin directory holds its build output.
	dir := path.Dir(name)
	installed := path.Base(dir) == "bin" && (!shell.IsKnown(dir) || strings.HasPrefix(dir, "/usr/") || strings.HasPrefix(dir, "/opt/homebrew/") ||
		slices.Contains([]string{"/bin", "/.local/bin", "/go/bin"}, strings.TrimPrefix(dir, foldPathCase(e.paths.Home))))
	unit := hasOffingWord(base) && (strings.Contains(name, "/systemd/") && !strings.Contains(name, "/deploy/") || strings.Contains(access.Path, "/Library/Launch"))
	return isSamePath(name, e.paths.Executable) || base == "offing" && installed || unit
}
