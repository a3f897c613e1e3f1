package ringconfig

import (
	"fmt"
	"strings"
	"time"

	"offing/internal/config"
	"offing/registry/policy"
)

// Mode selects whether held, vulnerable and suspicious versions are denied, or served and logged.
type Mode uint8

// The values of Mode.
const (
	Enforce Mode = iota
	Report
)

var modeNames = []string{"enforce", "report"}

func (m Mode) String() string { return modeNames[m] }

// UnmarshalText implements encoding.TextUnmarshaler.
func (m *Mode) UnmarshalText(text []byte) error {
	return config.ParseEnum(m, text, modeNames...)
}

// InspectMode selects whether suspicious versions are denied, or served and logged, or not looked for.
type InspectMode policy.InspectMode

var inspectModeNames = []string{"enforce", "report", config.Off}

func (m InspectMode) String() string { return inspectModeNames[m] }

// UnmarshalText implements encoding.TextUnmarshaler.
func (m *InspectMode) UnmarshalText(text []byte) error {
	return config.ParseEnum(m, text, inspectModeNames...)
}

// NewPackages selects whether a package that the mirror has never delivered needs an approval.
type NewPackages uint8

// The values of NewPackages.
const (
	AllowNewPackages NewPackages = iota
	RequestNewPackages
)

var newPackagesNames = []string{"allow", "request"}

func (n NewPackages) String() string { return newPackagesNames[n] }

// UnmarshalText implements encoding.TextUnmarshaler.
func (n *NewPackages) UnmarshalText(text []byte) error {
	return config.ParseEnum(n, text, newPackagesNames...)
}

// Block is the lowest advisory severity that denies a version.
type Block policy.Threshold

// blockNames is indexed by policy.Threshold.
var blockNames = []string{"any", "moderate", "high", "critical", "malware"}

// UnmarshalText implements encoding.TextUnmarshaler.
func (b *Block) UnmarshalText(text []byte) error { return config.ParseEnum(b, text, blockNames...) }

func (b Block) String() string { return blockNames[b] }

// Unfixed selects whether a version is denied when its advisories have no fixed version.
type Unfixed uint8

// The values of Unfixed.
const (
	BlockUnfixed Unfixed = iota
	AllowUnfixed
)

var unfixedNames = []string{"block", "allow"}

func (u Unfixed) String() string { return unfixedNames[u] }

// UnmarshalText implements encoding.TextUnmarshaler.
func (u *Unfixed) UnmarshalText(text []byte) error {
	return config.ParseEnum(u, text, unfixedNames...)
}

// FastTrack is the minimum age of a security fix: a config.Interval, or zero for "off".
type FastTrack time.Duration

// UnmarshalText implements encoding.TextUnmarshaler.
func (f *FastTrack) UnmarshalText(text []byte) error {
	if strings.EqualFold(string(text), config.Off) {
		*f = 0
	} else if err := (*config.Interval)(f).UnmarshalText(text); err != nil {
		return fmt.Errorf("%w, or else %q", err, config.Off)
	}
	return nil
}

func (f FastTrack) String() string {
	if f == 0 {
		return config.Off
	}
	return config.Duration(f).String()
}
