package npm

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"slices"

	"offing/internal/ecosystem"
	"offing/registry"
)

// yarnBlock is one package of a yarn.lock.
type yarnBlock struct {
	name, version string
	// header is the line of descriptors, and body has the indented lines that follow it.
	header, body string
}

// editYarnBlocks replaces each package of the yarn.lock at path by the result of edit.
func editYarnBlocks(path string, edit func(yarnBlock) string) error {
	blockPattern := regexp.MustCompile(`(?m)^([^\s#].*\n)((?:[ \t].*(?:\n|\z))+)`)
	namePattern := regexp.MustCompile(`^"?(?:@?[^@]+@npm:(@?[^@",:\s]+)@|(@?[^@]+)@)`)
	versionPattern := regexp.MustCompile(`(?m)^  version:? "?([^"\s]+)`)
	return ecosystem.EditFile(path, func(content []byte) ([]byte, error) {
		return blockPattern.ReplaceAllFunc(content, func(text []byte) []byte {
			parts := blockPattern.FindStringSubmatch(string(text))
			name, version := namePattern.FindStringSubmatch(parts[1]), versionPattern.FindStringSubmatch(parts[2])
			if name == nil || version == nil {
				return text
			}
			return []byte(edit(yarnBlock{name[1] + name[2], version[1], parts[1], parts[2]}))
		}), nil
	})
}

// deleteMovedBlocks makes Yarn resolve the descriptors of the moved entries again. "yarn up" and "yarn upgrade" would
// also move the other versions of those packages.
func deleteMovedBlocks(u *ecosystem.Update) error {
	return editYarnBlocks(u.File.Path, func(b yarnBlock) string {
		if u.IsMoved(b.name, b.version) {
			return ""
		}
		return b.header + b.body
	})
}

// findYarn returns the executable that runs Yarn 1, or a later Yarn, in the project. The wrong one would convert the lockfile.
func findYarn(ctx context.Context, u *ecosystem.Update, isClassic bool) (string, error) {
	for _, program := range []string{"yarn", "yarn4"} {
		if version, err := u.RunCommand(ctx, nil, program, "--version"); err == nil && bytes.HasPrefix(version, []byte("1.")) == isClassic {
			return program, nil
		}
	}
	return "", errors.New(`no "yarn" on PATH has the major version that wrote it; install that version, or enable Corepack`)
}

func updateYarnBerryLock(ctx context.Context, u *ecosystem.Update) error {
	program, err := findYarn(ctx, u, false)
	if err == nil {
		err = deleteMovedBlocks(u)
	}
	if err != nil {
		return err
	}
	_, err = u.RunCommand(ctx, []string{
		"YARN_NPM_REGISTRY_SERVER=" + u.RegistryURL, "YARN_UNSAFE_HTTP_WHITELIST=" + ecosystem.GetHostname(u.RegistryURL),
		"YARN_GLOBAL_FOLDER=" + u.GetTempPath("global"), "YARN_INSTALL_STATE_PATH=" + u.GetTempPath("state.gz"),
		"YARN_ENABLE_SCRIPTS=0", "YARN_ENABLE_IMMUTABLE_INSTALLS=0", "YARN_ENABLE_HARDENED_MODE=0", "YARN_ENABLE_TELEMETRY=0",
	}, program, "install", "--mode=update-lockfile")
	return err
}

// updateYarnClassicLock installs into a temporary directory, because Yarn 1 writes the lockfile only after an install.
func updateYarnClassicLock(ctx context.Context, u *ecosystem.Update) error {
	program, err := findYarn(ctx, u, true)
	if err == nil {
		err = deleteMovedBlocks(u)
	}
	if err != nil {
		return err
	}
	originalBodies, err := stubRetainedBlocks(u)
	if err != nil {
		return err
	}
	registryURL := u.RegistryURL
	for _, e := range u.File.Entries {
		if host := ecosystem.GetHostname(e.URL); registryURL == getDefaultUpstream() && u.IsPublicHost(host) { // It may be Yarn's alias.
			registryURL = "https://" + host
			break
		}
	}
	if _, err = u.RunCommand(ctx, []string{"YARN_REGISTRY=" + registryURL, "npm_config_registry=" + registryURL, "YARN_YARN_OFFLINE_MIRROR=false"},
		program, "install", "--ignore-scripts", "--ignore-engines", "--non-interactive", "--no-progress", "--no-bin-links", "--disable-pnp", "--production=false",
		"--modules-folder", u.GetTempPath("node_modules"), "--cache-folder", u.GetTempPath("cache")); err != nil {
		return err
	}
	return editYarnBlocks(u.File.Path, func(b yarnBlock) string {
		if body, isStubbed := originalBodies[b.name+"@"+b.version]; isStubbed {
			return b.header + body
		}
		return b.header + b.body
	})
}

// stubRetainedBlocks points each of u.Retained to an empty local archive, because the mirror denies its own. It
// returns the original body of each block by NAME@VERSION.
func stubRetainedBlocks(u *ecosystem.Update) (originalBodies map[string]string, err error) {
	originalBodies = map[string]string{}
	sourcePattern := regexp.MustCompile(`(?m)^  (resolved|integrity) .*\n`)
	editErr := editYarnBlocks(u.File.Path, func(b yarnBlock) string {
		if !slices.Contains(u.Retained, registry.Spec{Ecosystem: Protocol.ID, Name: b.name, Version: b.version}) {
			return b.header + b.body
		}
		originalBodies[b.name+"@"+b.version] = b.body
		path := u.GetTempPath(fmt.Sprintf("stub%d.tgz", len(originalBodies)))
		manifest := `{"name":` + quoteJSON(b.name) + `,"version":` + quoteJSON(b.version) + "}"
		err = errors.Join(err, os.WriteFile(path, ecosystem.BuildStubArchive(".tgz", "package/"+manifestFile, []byte(manifest)), 0o600))
		return fmt.Sprintf("%s  resolved %q\n%s", b.header, "file:"+filepath.ToSlash(path), sourcePattern.ReplaceAllString(b.body, ""))
	})
	return originalBodies, errors.Join(err, editErr)
}
