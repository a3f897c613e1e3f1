package brew

import (
	"errors"
	"slices"
	"strings"
	"time"

	"offing/internal/config"
	"offing/internal/config/ringconfig"
	"offing/internal/ecosystem"
	"offing/registry/policy"
)

// backendConfig is the [brew] section.
type backendConfig struct {
	// API, Bottles and Key default to Homebrew's own servers and public key.
	API     config.URL  `toml:"api"`
	Bottles config.URL  `toml:"bottles"`
	Key     config.Path `toml:"key"`
	// Platforms are archived from startup. It defaults to defaultPlatforms if any key of the section is set.
	Platforms []platformName `toml:"platforms"`
	ColdStart coldStartMode  `toml:"cold_start"`
	// Import lists files with signed indexes to add to the archive at startup.
	Import []config.Path `toml:"import"`
	Pin    pinTime       `toml:"pin"`
	// Block is the lowest severity at which one of Homebrew's advisories denies a bottle.
	Block ringconfig.Block `toml:"block"`
}

var defaultPlatforms = []platformName{"arm64_golden_gate", "arm64_tahoe", "arm64_linux", "x86_64_linux"}

func newConfig() ecosystem.BackendConfig {
	return &backendConfig{ColdStart: coldStartWarm, Block: ringconfig.Block(policy.BlockMalware)}
}

// ApplyConditionalDefaults implements config.ConditionalDefaulter.
func (c *backendConfig) ApplyConditionalDefaults(isSet func(key string) bool) {
	if isSet("brew") && !isSet("brew.platforms") {
		c.Platforms = slices.Clone(defaultPlatforms)
	}
}

// Validate implements ecosystem.BackendConfig.
func (c *backendConfig) Validate() error {
	if bottles := string(c.Bottles); strings.Contains(bottles+"/", "/v2/homebrew/") || strings.HasSuffix(strings.TrimRight(bottles, "/"), "/v2") {
		return config.NewKeyError("brew.bottles", bottles, "end the URL before /v2/")
	}
	return nil
}

// HasPrivateUpstream implements ecosystem.BackendConfig. Only the public homebrew/core tap is mirrored.
func (*backendConfig) HasPrivateUpstream() bool { return false }

// platformName is a bottle tag, such as arm64_tahoe.
type platformName string

// UnmarshalText implements encoding.TextUnmarshaler.
func (p *platformName) UnmarshalText(text []byte) error {
	if strings.Trim(string(text), "abcdefghijklmnopqrstuvwxyz0123456789_") != "" {
		return errors.New(`write one platform, such as "arm64_tahoe" or "x86_64_linux", in each item of the list`)
	}
	*p = platformName(text)
	return nil
}

// coldStartMode determines what is served until an archived index reaches the minimum age.
type coldStartMode uint8

const (
	// coldStartWarm serves the first index, and counts the age of its bottles from their unsigned creation times.
	coldStartWarm coldStartMode = iota
	// coldStartStrict serves no index, and never uses a bottle's creation time.
	coldStartStrict
)

// UnmarshalText implements encoding.TextUnmarshaler.
func (m *coldStartMode) UnmarshalText(text []byte) error {
	return config.ParseEnum(m, text, "warm", "strict")
}

// pinTime is a time in Unix seconds. Zero means no pin.
type pinTime int64

// UnmarshalText implements encoding.TextUnmarshaler.
func (p *pinTime) UnmarshalText(text []byte) error {
	// The last layout is how the loader formats an unquoted TOML time.
	for _, layout := range []string{time.RFC3339, time.DateOnly, "2006-01-02 15:04:05 -0700 MST"} {
		if parsed, err := time.Parse(layout, string(text)); err == nil && parsed.Unix() > 0 {
			*p = pinTime(parsed.Unix())
			return nil
		}
	}
	return errors.New(`write a time such as "2027-01-04T12:00:00Z", or a date`)
}
