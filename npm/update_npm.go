package npm

import (
	"cmp"
	"context"
	"encoding/json/jsontext"
	"encoding/json/v2"
	"fmt"
	"regexp"
	"strings"

	"offing/internal/ecosystem"
	"offing/internal/lib/textfile"
)

// updatePackageLock deletes the moved entries, and lets npm resolve the dependencies that are then missing. "npm
// update" would also move the other versions of those packages.
func updatePackageLock(ctx context.Context, u *ecosystem.Update) error {
	var formatVersion int
	err := ecosystem.EditFile(u.File.Path, func(content []byte) ([]byte, error) {
		var lock map[string]any
		if err := json.Unmarshal(textfile.TrimUTF8BOM(content), &lock); err != nil {
			return nil, err
		}
		number, _ := lock["lockfileVersion"].(float64)
		formatVersion = max(1, int(number))
		deleteMovedPackages(u, lock["packages"])
		deleteMovedNodes(u, lock)
		// npm keeps the indentation and the line endings of the file that it reads.
		newline, indent := "\n", "  "
		if match := regexp.MustCompile(`\{(\r?\n)([ \t]+)`).FindSubmatch(content); match != nil {
			newline, indent = string(match[1]), string(match[2])
		}
		text, err := json.Marshal(lock, jsontext.WithIndent(indent), json.Deterministic(true))
		return []byte(strings.ReplaceAll(string(text)+"\n", "\n", newline)), err
	})
	if err != nil {
		return err
	}
	_, err = u.RunCommand(ctx, nil, "npm", "install", "--package-lock-only", "--package-lock", "--ignore-scripts", "--no-audit", "--no-fund",
		"--no-update-notifier", "--registry="+u.RegistryURL, "--cache="+u.GetTempPath("cache"),
		fmt.Sprint("--lockfile-version=", formatVersion), fmt.Sprint("--omit-lockfile-registry-resolved=", !hasRecordedURL(u.File)))
	return err
}

// deleteMovedPackages edits the "packages" object of formats 2 and 3, whose keys are directories.
func deleteMovedPackages(u *ecosystem.Update, packages any) {
	entries, _ := packages.(map[string]any)
	for directory, value := range entries {
		entry, _ := value.(map[string]any)
		_, directoryName, isInstalled := strings.CutLast("/"+directory, "/node_modules/")
		name, _ := entry["name"].(string)
		if version, _ := entry["version"].(string); isInstalled && entry["inBundle"] != true && u.IsMoved(cmp.Or(name, directoryName), version) {
			delete(entries, directory)
		}
	}
}

// deleteMovedNodes edits the "dependencies" tree of formats 1 and 2.
func deleteMovedNodes(u *ecosystem.Update, parent map[string]any) {
	children, _ := parent["dependencies"].(map[string]any)
	for key, value := range children {
		child, _ := value.(map[string]any)
		name := key
		version, _ := child["version"].(string)
		if alias, ok := strings.CutPrefix(version, "npm:"); ok {
			name, version = splitSpec(alias)
		}
		if u.IsMoved(name, version) && child["bundled"] != true {
			delete(children, key)
		} else {
			deleteMovedNodes(u, child)
		}
	}
}
