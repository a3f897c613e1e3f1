package config

import (
	"fmt"
	"slices"
	"strings"
)

// Off is the value that disables a feature.
const Off = "off"

// ParseEnum sets target to the index of text in names, ignoring the case of text. It is a helper for UnmarshalText methods.
func ParseEnum[T ~uint8](target *T, text []byte, names ...string) error {
	index := slices.Index(names, strings.ToLower(string(text)))
	if index < 0 {
		return fmt.Errorf("use one of %s", strings.Join(names, ", "))
	}
	*target = T(index)
	return nil
}

// Bool is a boolean that is written "true" or "false".
type Bool bool

// UnmarshalText implements encoding.TextUnmarshaler.
func (b *Bool) UnmarshalText(text []byte) error {
	var index uint8
	err := ParseEnum(&index, text, "false", "true")
	*b = index == 1
	return err
}
