package archive

import (
	"bytes"
	"cmp"
	"encoding/hex"
	"encoding/json/jsontext"
	"encoding/json/v2"
	"errors"
	"fmt"
	"io"
	"slices"
	"strconv"
	"strings"
	"time"

	"offing/brew/syntax"
	"offing/internal/lib/jsonscan"
)

// payload is the subset of a signed index that the mirror reads.
type payload struct {
	Metadata struct {
		Platform  string `json:"bottle_tag"`
		Generated int64  `json:"generated_at"`
	} `json:"metadata"`
	Formulae    map[string]*formulaEntry `json:"formulae"`
	Casks       map[string]*caskEntry    `json:"casks"`
	Aliases     map[string]string        `json:"formula_aliases"`
	Renames     map[string]string        `json:"formula_renames"`
	CaskRenames map[string]string        `json:"cask_renames"`
}

// formulaEntry is a formula in a payload. Strings that start with a colon are Ruby symbols.
type formulaEntry struct {
	Version      string        `json:"stable_version"`
	Revision     int           `json:"revision"`
	Scheme       int32         `json:"version_scheme"`
	Rebuild      int32         `json:"bottle_rebuild"`
	Checksum     Checksum      `json:"bottle_checksum"`
	Tag          string        `json:"bottle_tag"`
	DisableArgs  *disableArgs  `json:"disable_args"`
	Dependencies []requirement `json:"stable_dependencies"`
	// FromMacOS lists dependencies that macOS provides, and that must be installed on Linux.
	FromMacOS []requirement `json:"stable_uses_from_macos"`
}

type caskEntry struct {
	Version     string       `json:"version"`
	DisableArgs *disableArgs `json:"disable_args"`
}

// disableArgs holds the date on which a formula or cask is disabled, which may be in the future.
type disableArgs struct {
	Date string `json:":date"`
}

func (d *disableArgs) isEffectiveAt(generatedAt int64) bool {
	if d == nil {
		return false
	}
	date, err := time.Parse(time.DateOnly, d.Date)
	return err != nil || date.Unix() <= generatedAt
}

// Checksum is a SHA-256 hash. The zero value means absent.
type Checksum [32]byte

func (c Checksum) String() string { return hex.EncodeToString(c[:]) }

// MarshalText implements encoding.TextMarshaler.
func (c Checksum) MarshalText() ([]byte, error) { return hex.AppendEncode(nil, c[:]), nil }

// UnmarshalText implements encoding.TextUnmarshaler.
func (c *Checksum) UnmarshalText(text []byte) error {
	if len(text) != 2*len(c) {
		return errors.New("a SHA-256 checksum must have 64 hex digits")
	}
	_, err := hex.Decode(c[:], text)
	return err
}

// requirement is the name of a runtime dependency. It is empty for a build, test or optional dependency, and for a
// system requirement.
type requirement string

// UnmarshalJSON accepts "name", {"name": tags}, or an array whose first element is one of those.
func (r *requirement) UnmarshalJSON(data []byte) error {
	value := jsontext.Value(data)
	if value.Kind() == '[' {
		var s jsonscan.Scanner
		s.Reset(data)
		s.ExpectToken('[')
		value = s.ReadValue()
	}
	name := string(jsonscan.Unquote(value))
	if value.Kind() == '{' {
		jsonscan.VisitMembers(value, func(key string, tags jsontext.Value) {
			unneeded := slices.ContainsFunc([]string{`":build"`, `":test"`, `":optional"`}, func(tag string) bool { return bytes.Contains(tags, []byte(tag)) })
			if !unneeded && !strings.HasPrefix(key, ":") {
				name = key
			}
		})
	}
	if !strings.HasPrefix(name, ":") {
		*r = requirement(name)
	}
	return nil
}

// parsePayload returns the platform of one index, and a history that consists of only that index.
func parsePayload(r io.Reader) (platform string, history *bottleHistory, err error) {
	var p payload
	if err := json.UnmarshalRead(r, &p); err != nil {
		return "", nil, fmt.Errorf("parse the payload: %w", err)
	}
	platform, generatedAt := p.Metadata.Platform, p.Metadata.Generated
	if !syntax.IsValidPlatform(platform) || generatedAt <= 0 || len(p.Formulae) == 0 {
		return "", nil, errors.New("the payload has no valid bottle_tag, generated_at or formulae")
	}
	history = &bottleHistory{
		StartedAt: generatedAt, Head: indexHead{GeneratedAt: generatedAt},
		Formulae: make(map[string]*formula, len(p.Formulae)), Casks: make(map[string]cask, len(p.Casks)),
		Aliases: p.Aliases, Renames: p.Renames, CaskRenames: p.CaskRenames,
	}
	for name, entry := range p.Formulae {
		if entry != nil {
			history.Formulae[name] = entry.toFormula(platform, generatedAt)
		}
		delete(p.Formulae, name) // Release each entry, so that both representations are not in memory at once.
	}
	for name, entry := range p.Casks {
		if entry != nil && !entry.DisableArgs.isEffectiveAt(generatedAt) {
			history.Casks[name] = cask{Version: entry.Version, FirstListedAt: generatedAt}
		}
	}
	return platform, history, nil
}

func (e *formulaEntry) toFormula(platform string, generatedAt int64) *formula {
	current := Release{Version: e.Version, Scheme: e.Scheme, Rebuild: e.Rebuild, Digest: e.Checksum, Tag: cmp.Or(strings.TrimPrefix(e.Tag, ":"), platform)}
	if e.Revision > 0 {
		current.Version += "_" + strconv.Itoa(e.Revision)
	}
	f := &formula{Current: &current, Disabled: e.DisableArgs.isEffectiveAt(generatedAt)}
	if current.Digest == (Checksum{}) {
		return f
	}
	if strings.HasSuffix(platform, "_linux") {
		e.Dependencies = append(e.Dependencies, e.FromMacOS...)
	}
	var dependencies []string
	for _, name := range e.Dependencies {
		if name != "" {
			dependencies = append(dependencies, string(name))
		}
	}
	b := Bottle{Release: current, Dependencies: strings.Join(dependencies, " "), FirstListedAt: generatedAt, LastListedAt: generatedAt}
	if f.Disabled {
		b.LastListedAt, b.WithdrawnAt, b.WithdrawalReason = 0, generatedAt, reasonDisabled
	}
	f.Bottles = []Bottle{b}
	return f
}
