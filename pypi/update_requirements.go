package pypi

import (
	"cmp"
	"context"
	"encoding/json/v2"
	"errors"
	"fmt"
	"maps"
	"os"
	"os/exec"
	"regexp"
	"slices"
	"strings"
	"sync"

	"offing/internal/ecosystem"
	"offing/internal/ecosystem/lockfile"
	"offing/internal/lib/textfile"
	"offing/registry"
)

// pinPattern matches a pinned requirement with its continuation lines. Its groups are the text before the version, the
// name, the version, the marker and the hashes.
var pinPattern = sync.OnceValue(func() *regexp.Regexp {
	const space = `(?:[ \t]|\\\r?\n)`
	return regexp.MustCompile(`(?m)^([ \t]*([A-Za-z0-9][\w.-]*)[ \t]*(?:\[[^\]\n]*\])?[ \t(]*===?[ \t]*)([\w.+!-]+)` +
		`([ \t)]*;(?:[ \t]*(?:"[^"\n]*"|'[^'\n]*'|[\w.()<>=!~]+))*)?((?:` + space + `+--hash[= ]\S+)*)`)
})

// pin is a match of pinPattern.
type pin struct{ prefix, name, version, marker, hashes string }

func parsePin(text string) pin {
	match := pinPattern().FindStringSubmatch(text)
	return pin{match[1], normalizeName(match[2]), match[3], match[4], match[5]}
}

// editPins replaces each pinned requirement in paths by the result of edit. It preserves the files' encodings.
func editPins(paths []string, edit func(pin) pin) error {
	for _, path := range paths {
		if err := editText(path, func(text string) string {
			return pinPattern().ReplaceAllStringFunc(text, func(match string) string {
				p := edit(parsePin(match))
				return p.prefix + p.version + p.marker + p.hashes
			})
		}); err != nil {
			return err
		}
	}
	return nil
}

func editText(path string, edit func(text string) string) error {
	return ecosystem.EditFile(path, func(content []byte) ([]byte, error) {
		text, err := textfile.DecodeText(content)
		if err != nil {
			return nil, err
		}
		return textfile.DetectEncoding(content).NewEncoder().Bytes([]byte(edit(string(text))))
	})
}

// updateRequirementsFile rewrites the moved pins and their hashes. pip then resolves those pins, with all others as
// constraints, which verifies them and finds the dependencies that they add.
func updateRequirementsFile(ctx context.Context, u *ecosystem.Update) (err error) {
	var paths, inputs []string
	for _, e := range u.File.Entries {
		paths = append(paths, e.Path)
	}
	constraints, hashSeparator := map[string][]string{}, ""
	editErr := editPins(slices.Compact(slices.Sorted(slices.Values(paths))), func(p pin) pin {
		separator, _, _ := strings.Cut(p.hashes, "--hash")
		hashSeparator = cmp.Or(hashSeparator, separator)
		marker := strings.TrimLeft(p.marker, " \t)")
		if i := slices.IndexFunc(u.Moves, func(m ecosystem.Move) bool { return m.Name == p.name && m.Version == p.version && m.Target != "" }); i >= 0 {
			p.version = u.Moves[i].Target
			hashes, hasWheel, listErr := formatHashes(ctx, u, p.name, p.version, separator)
			if p.hashes, err = hashes, cmp.Or(err, listErr); hasWheel {
				inputs = append(inputs, strings.ReplaceAll(p.prefix, "(", "")+p.version+marker)
			}
		}
		constraints[p.name] = append(constraints[p.name], p.name+"=="+p.version+marker)
		return p
	})
	if err = cmp.Or(err, editErr); err != nil || len(inputs) == 0 {
		return err
	}
	resolved, err := resolveRequirements(ctx, u, inputs, slices.Concat(slices.Collect(maps.Values(constraints))...))
	if err != nil {
		return err
	}
	maps.DeleteFunc(resolved, func(name, _ string) bool {
		return slices.ContainsFunc(u.File.Entries, func(e lockfile.Entry) bool { return e.Spec.Name == name })
	})
	return appendDependencies(ctx, u, resolved, hashSeparator)
}

// formatHashes returns a --hash option, preceded by separator, for each allowed file of a version. It returns none if
// separator is empty.
func formatHashes(ctx context.Context, u *ecosystem.Update, name, version, separator string) (text string, hasWheel bool, err error) {
	files, err := u.ListAllowedFiles(ctx, registry.Spec{Ecosystem: Protocol.ID, Name: name, Version: version})
	var options []string
	for _, file := range files {
		if hasWheel = hasWheel || strings.HasSuffix(file.Name, ".whl"); separator != "" && strings.HasPrefix(file.Digest, "sha") {
			options = append(options, separator+"--hash="+file.Digest)
		}
	}
	if err == nil && separator != "" && options == nil {
		err = fmt.Errorf("upstream lists no SHA-2 digest for %s %s; compile the requirements again", name, version)
	}
	return strings.Join(slices.Compact(slices.Sorted(slices.Values(options))), ""), hasWheel, err
}

// appendDependencies pins versions at the end of the file, if that lists every dependency: it has hashes, or the
// "via" comments of pip-compile and uv.
func appendDependencies(ctx context.Context, u *ecosystem.Update, versions map[string]string, hashSeparator string) (err error) {
	editErr := editText(u.File.Path, func(text string) string {
		if len(versions) == 0 || hashSeparator == "" && !strings.Contains(text, "# via") {
			return text
		}
		newline := "\n"
		if strings.Contains(text, "\r\n") {
			newline = "\r\n"
		}
		text = strings.TrimRight(text, "\r\n") + newline
		for _, name := range slices.Sorted(maps.Keys(versions)) {
			hashes, _, listErr := formatHashes(ctx, u, name, versions[name], hashSeparator)
			text, err = text+name+"=="+versions[name]+hashes+newline, cmp.Or(err, listErr)
		}
		return text
	})
	return cmp.Or(err, editErr)
}

// resolveRequirements returns the version of each package that inputs need on this platform. It uses pip, or uv if
// there is no pip, and installs nothing.
func resolveRequirements(ctx context.Context, u *ecosystem.Update, inputs, constraints []string) (map[string]string, error) {
	inputPath, constraintPath := u.GetTempPath("inputs.txt"), u.GetTempPath("constraints.txt")
	if err := errors.Join(
		os.WriteFile(inputPath, []byte(strings.Join(inputs, "\n")), 0o600), os.WriteFile(constraintPath, []byte(strings.Join(constraints, "\n")), 0o600),
	); err != nil {
		return nil, err
	}
	versions := map[string]string{}
	args := []string{"--quiet", "--only-binary", ":all:", "--index-url", Protocol.GetDefaultUpstream(), "--cache-dir", u.GetTempPath("cache"), "--constraint", constraintPath}
	for _, pip := range []string{"pip", "pip3"} {
		output, err := u.RunCommand(ctx, []string{"PIP_REQUIRE_VIRTUALENV=0", "PIP_REQUIRE_HASHES=0"}, pip, slices.Concat(
			[]string{"install", "--dry-run", "--ignore-installed", "--disable-pip-version-check", "--report", "-", "--requirement", inputPath}, args)...)
		if errors.Is(err, exec.ErrNotFound) {
			continue
		}
		var report struct {
			Install []struct {
				Metadata struct {
					Name    string `json:"name"`
					Version string `json:"version"`
				} `json:"metadata"`
			} `json:"install"`
		}
		if err == nil {
			err = json.Unmarshal(output, &report)
		}
		for _, item := range report.Install {
			versions[normalizeName(item.Metadata.Name)] = item.Metadata.Version
		}
		return versions, err
	}
	outputPath := u.GetTempPath("output.txt")
	_, err := u.RunCommand(ctx, nil, "uv", slices.Concat([]string{"pip", "compile", inputPath, "--no-config", "--output-file", outputPath}, args)...)
	for _, match := range pinPattern().FindAllString(string(ecosystem.ReadRegularFile(outputPath)), -1) {
		p := parsePin(match)
		versions[p.name] = p.version
	}
	return versions, err
}
