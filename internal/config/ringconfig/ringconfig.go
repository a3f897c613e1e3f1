// Package ringconfig declares the configuration keys from which rings are built: the default ring's policy, the
// [rings.NAME] sections and [[overrides]]. The server, the hook and `offing run` all resolve rings, so none of them
// owns these keys.
package ringconfig

import (
	"cmp"
	"maps"
	"slices"
	"strings"
	"time"

	"offing/internal/config"
	"offing/registry/policy"
)

// TargetParser parses a package pattern, such as "npm:@acme/*", and canonicalises its name.
type TargetParser func(text string) (policy.Target, error)

// Config holds top-level keys, so its config.Section has an empty Key.
type Config struct {
	MinAge    config.Duration `toml:"min_age" reload:"true"`
	FastTrack FastTrack       `toml:"fast_track" reload:"true"`
	Mode      Mode            `toml:"mode" reload:"true"`
	Contact   string          `toml:"contact" reload:"true"`
	OSV       OSV             `toml:"osv"`
	Inspect   Inspect         `toml:"inspect"`
	Rings     map[string]Ring `toml:"rings" reload:"true"`
	Overrides []Override      `toml:"overrides" reload:"true"`

	parseTarget TargetParser
}

// OSV is the [osv] section: the source of advisories, and which of them deny a version.
type OSV struct {
	Source  config.Source   `toml:"source" env:"OFFING_OSV"`
	Refresh config.Interval `toml:"refresh"`
	MaxAge  config.Interval `toml:"max_age"`
	Block   Block           `toml:"block" reload:"true"`
	Unfixed Unfixed         `toml:"unfixed" reload:"true"`
	Grace   config.Duration `toml:"grace" reload:"true"`
}

// Inspect is the [inspect] section.
type Inspect struct {
	Mode   InspectMode     `toml:"mode" reload:"true"`
	MaxAge config.Interval `toml:"max_age" reload:"true"`
	// PopularNames is a file of package names, one on each line.
	PopularNames config.Path `toml:"popular_names"`
}

// Ring is a [rings.NAME] section. A nil or empty field is inherited from the parent ring.
type Ring struct {
	Parent      string           `toml:"parent"`
	MinAge      *config.Duration `toml:"min_age"`
	FastTrack   *FastTrack       `toml:"fast_track"`
	Mode        *Mode            `toml:"mode"`
	Contact     string           `toml:"contact"`
	OSV         RingOSV          `toml:"osv"`
	NewPackages *NewPackages     `toml:"new_packages"`
	// Can is not inherited. Nil means install and request.
	Can []policy.Rights `toml:"can"`
	// Packages, unless nil, restricts the ring to packages that match one of these patterns. Validate canonicalises them.
	Packages []string `toml:"packages"`
}

// RingOSV holds the [osv] keys that a ring can make stricter.
type RingOSV struct {
	Block   *Block           `toml:"block"`
	Unfixed *Unfixed         `toml:"unfixed"`
	Grace   *config.Duration `toml:"grace"`
}

// New returns the defaults. Validate calls parseTarget for each package pattern.
func New(parseTarget TargetParser) *Config {
	return &Config{
		MinAge:      config.Duration(7 * 24 * time.Hour),
		OSV:         OSV{Refresh: config.Interval(15 * time.Minute), MaxAge: config.Interval(7 * 24 * time.Hour)},
		Inspect:     Inspect{MaxAge: config.Interval(90 * 24 * time.Hour)},
		parseTarget: parseTarget,
	}
}

// Validate implements config.Validator.
func (c *Config) Validate() error {
	for _, name := range c.listRingNames() {
		key := "rings." + name
		if name == "" || strings.Trim(strings.ToLower(name), "abcdefghijklmnopqrstuvwxyz0123456789_-") != "" {
			return config.NewKeyError(key, "", "%q is not a valid ring name; use letters, digits, - and _", name)
		}
		if err := c.canonicalizePatterns(key+".packages", c.Rings[name].Packages); err != nil {
			return err
		}
		if _, err := c.buildRing(name, nil); err != nil {
			return err
		}
	}
	return c.validateOverrides()
}

// canonicalizePatterns validates the package patterns of key, and replaces each with its canonical spelling.
func (c *Config) canonicalizePatterns(key string, patterns []string) error {
	for i, pattern := range patterns {
		target, err := c.parseTarget(pattern)
		if err != nil {
			return config.NewKeyError(key, pattern, "%w", err)
		}
		if target.Range != "" {
			return config.NewKeyError(key, pattern, "write a package name with no version")
		}
		patterns[i] = target.String()
	}
	return nil
}

// splitPatterns converts canonical package patterns.
func splitPatterns(patterns []string) []policy.Package {
	packages := make([]policy.Package, len(patterns))
	for i, pattern := range patterns {
		packages[i].Ecosystem, packages[i].Name, _ = strings.Cut(pattern, ":")
	}
	return packages
}

// ValidateRingName returns a *config.KeyError for key unless name is a declared ring or the default ring.
func (c *Config) ValidateRingName(key, name string) error {
	if names := c.listRingNames(); !slices.Contains(names, name) {
		return config.NewKeyError(key, name, `there is no such ring; use "%s", or add a [rings.NAME] section`, strings.Join(names, `", "`))
	}
	return nil
}

// GetPolicy returns the settings that the default ring starts from.
func (c *Config) GetPolicy() policy.Settings {
	return policy.Settings{
		MinAge:       time.Duration(c.MinAge),
		FastTrack:    time.Duration(c.FastTrack),
		Report:       c.Mode == Report,
		Block:        policy.Threshold(c.OSV.Block),
		AllowUnfixed: c.OSV.Unfixed == AllowUnfixed,
		Grace:        time.Duration(c.OSV.Grace),
		Inspect:      policy.InspectSettings{Mode: policy.InspectMode(c.Inspect.Mode), MaxAge: time.Duration(c.Inspect.MaxAge)},
	}
}

// GetRing returns the named ring with its inherited settings, and whether it exists.
func (c *Config) GetRing(name string) (*policy.Ring, bool) {
	if !slices.Contains(c.listRingNames(), name) {
		return nil, false
	}
	ring, err := c.buildRing(name, nil)
	if err == nil {
		ring.Overrides = c.selectOverrides(ring)
	}
	return ring, err == nil
}

// GetAllRings returns every ring by name, including the default ring. c must be valid.
func (c *Config) GetAllRings() map[string]*policy.Ring {
	rings := map[string]*policy.Ring{}
	for _, name := range c.listRingNames() {
		rings[name], _ = c.GetRing(name)
	}
	return rings
}

func (c *Config) listRingNames() []string {
	names := slices.AppendSeq([]string{policy.DefaultRing}, maps.Keys(c.Rings))
	slices.Sort(names)
	return slices.Compact(names)
}

// buildRing resolves an existing ring and, recursively, its ancestors. descendants holds the rings on the call stack,
// to detect a cycle.
func (c *Config) buildRing(name string, descendants []string) (*policy.Ring, error) {
	section, key := c.Rings[name], "rings."+name
	ring := &policy.Ring{Settings: c.GetPolicy(), Contact: c.Contact}
	parent := cmp.Or(section.Parent, policy.DefaultRing)
	switch {
	case name == policy.DefaultRing && section.Parent != "":
		return nil, config.NewKeyError(key+".parent", parent, "the default ring has no parent; remove this key")
	case name == policy.DefaultRing:
	case parent == name || slices.Contains(descendants, parent):
		return nil, config.NewKeyError(key+".parent", parent, `the rings' parents form a cycle; make one of them a child of "default"`)
	default:
		err := c.ValidateRingName(key+".parent", parent)
		if err == nil {
			ring, err = c.buildRing(parent, append(descendants, name))
		}
		if err != nil {
			return nil, err
		}
		ring.Ancestors = append(ring.Ancestors, parent)
	}
	if looserKey, value := section.applySettings(&ring.Settings); looserKey != "" {
		return nil, config.NewKeyError(key+"."+looserKey, value,
			"this is looser than the value inherited from %q, and a ring can only be stricter than its parent; loosen the parent, and set the stricter value in its other child rings", parent)
	}
	ring.Name, ring.Contact, ring.Can = name, cmp.Or(section.Contact, ring.Contact), 0
	if section.Can == nil {
		ring.Can = policy.Install | policy.Request
	}
	for _, right := range section.Can {
		ring.Can |= right
	}
	if section.Packages != nil {
		ring.Limits = append(ring.Limits, splitPatterns(section.Packages))
	}
	return ring, nil
}

// applySettings copies the section's keys into the inherited settings. It returns the first key that is looser than
// the inherited value, with that key's value, or "" if there is none.
func (r *Ring) applySettings(settings *policy.Settings) (key, value string) {
	inherited := *settings
	if r.MinAge != nil {
		settings.MinAge = time.Duration(*r.MinAge)
	}
	if r.FastTrack != nil {
		settings.FastTrack = time.Duration(*r.FastTrack)
	}
	if r.Mode != nil {
		settings.Report = *r.Mode == Report
	}
	if r.OSV.Block != nil {
		settings.Block = policy.Threshold(*r.OSV.Block)
	}
	if r.OSV.Unfixed != nil {
		settings.AllowUnfixed = *r.OSV.Unfixed == AllowUnfixed
	}
	if r.OSV.Grace != nil {
		settings.Grace = time.Duration(*r.OSV.Grace)
	}
	if r.NewPackages != nil {
		settings.RequestNewPackages = *r.NewPackages == RequestNewPackages
	}
	switch {
	case settings.MinAge < inherited.MinAge:
		return "min_age", config.Duration(settings.MinAge).String()
	case settings.FastTrack > 0 && settings.FastTrack < cmp.Or(inherited.FastTrack, inherited.MinAge):
		return "fast_track", config.Duration(settings.FastTrack).String()
	case settings.Report && !inherited.Report:
		return "mode", "report"
	case !settings.RequestNewPackages && inherited.RequestNewPackages:
		return "new_packages", "allow"
	case settings.Block > inherited.Block:
		return "osv.block", blockNames[settings.Block]
	case settings.AllowUnfixed && !inherited.AllowUnfixed:
		return "osv.unfixed", "allow"
	case settings.Grace > inherited.Grace:
		return "osv.grace", config.Duration(settings.Grace).String()
	}
	return "", ""
}
