package ringconfig

import (
	"fmt"
	"slices"
	"time"

	"offing/internal/config"
	"offing/registry/policy"
)

// Override is an [[overrides]] section: another minimum age for some packages.
type Override struct {
	// Packages are name patterns. Validate canonicalises them.
	Packages []string         `toml:"packages"`
	MinAge   *config.Duration `toml:"min_age"`
	// Rings is empty for the rings that have the default ring's minimum age.
	Rings []string `toml:"rings"`
}

func (c *Config) validateOverrides() error {
	for i, override := range c.Overrides {
		if len(override.Packages) == 0 || override.MinAge == nil {
			return config.NewKeyError("overrides", "", `section %d needs both packages and min_age, as in packages = ["npm:@types/*"] and min_age = "1d"`, i+1)
		}
		if err := c.canonicalizePatterns("overrides.packages", override.Packages); err != nil {
			return err
		}
		for _, name := range override.Rings {
			if err := c.ValidateRingName("overrides.rings", name); err != nil {
				return err
			}
		}
	}
	return nil
}

// selectOverrides returns the overrides of ring, whose other fields are resolved. Like a block, an override that is
// stricter than ring also applies if it targets an ancestor, so that a child token cannot avoid it.
func (c *Config) selectOverrides(ring *policy.Ring) (selected []policy.Override) {
	hasOwnMinAge := slices.ContainsFunc(append([]string{ring.Name}, ring.Ancestors...), func(name string) bool {
		return name != policy.DefaultRing && c.Rings[name].MinAge != nil
	})
	for i, override := range c.Overrides {
		if override.MinAge == nil {
			continue // Validate reports it.
		}
		minAge := time.Duration(*override.MinAge)
		isTargeted, isInherited := !hasOwnMinAge, true
		if len(override.Rings) > 0 {
			isTargeted, isInherited = slices.Contains(override.Rings, ring.Name), slices.ContainsFunc(override.Rings, ring.IsWithin)
		}
		if isTargeted || isInherited && minAge > ring.MinAge {
			selected = append(selected, policy.Override{ID: fmt.Sprint(policy.OverrideIDPrefix, i+1), Packages: splitPatterns(override.Packages), MinAge: minAge})
		}
	}
	return selected
}
