package main

import (
	"errors"
	"fmt"
	"strings"

	"offing/internal/lib/textfile"
	"offing/registry"
	"offing/registry/policy"
)

// listEntry is one entry of a --from file, or one argument.
type listEntry struct {
	position string // FILE:LINE, or "argument"
	text     string
}

// readList returns the lines of file, without empty lines and # comments.
func readList(file string) ([]listEntry, error) {
	content, err := textfile.ReadText(file)
	if err != nil {
		return nil, fmt.Errorf("--from: %w", err)
	}
	var entries []listEntry
	for i, line := range strings.Split(strings.NewReplacer("\r\n", "\n", "\r", "\n").Replace(string(content)), "\n") {
		line, _, _ = strings.Cut(line, "#")
		if line = strings.TrimSpace(line); line != "" {
			entries = append(entries, listEntry{fmt.Sprintf("%s:%d", file, i+1), line})
		}
	}
	if len(entries) == 0 {
		return nil, fmt.Errorf("--from: %s has no entries; write one entry on each line", file)
	}
	return entries, nil
}

// readTargets parses the package patterns in file, unless file is "", and in arguments. It reports up to 10 errors.
func readTargets(arguments []string, file string) ([]policy.Target, error) {
	var entries []listEntry
	if file != "" {
		var err error
		if entries, err = readList(file); err != nil {
			return nil, err
		}
	}
	for _, text := range arguments {
		entries = append(entries, listEntry{"argument", text})
	}
	if len(entries) == 0 {
		return nil, errors.New("pass a package, such as npm:axios@1.14.1 or 'npm:@scope/*', or --from FILE")
	}
	var targets []policy.Target
	var errs []error
	for _, entry := range entries {
		target, err := registry.ParseTarget(ecosystems.ListDescriptors(), strings.Trim(entry.text, `"',;`+" \t"))
		if err != nil {
			errs = append(errs, fmt.Errorf("%s: %w", entry.position, err))
		}
		targets = append(targets, target)
	}
	return targets, errors.Join(errs[:min(len(errs), 10)]...)
}
