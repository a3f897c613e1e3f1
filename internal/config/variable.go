package config

import (
	"errors"
	"fmt"
	"strings"

	"offing/internal/lib/textfile"
)

// VariableName is the name of an environment variable.
type VariableName string

// UnmarshalText implements encoding.TextUnmarshaler.
func (v *VariableName) UnmarshalText(text []byte) error {
	const alphabet = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_"
	if len(text) == 0 || strings.Trim(string(text), alphabet) != "" {
		return errors.New("write the name of an environment variable, without its value")
	}
	*v = VariableName(text)
	return nil
}

// ReadSecret returns token if it is set, and otherwise the trimmed content of tokenFile. It returns "" if both are empty.
func ReadSecret(token string, tokenFile Path) (string, error) {
	if token != "" || tokenFile == "" {
		return token, nil
	}
	text, err := textfile.ReadText(string(tokenFile))
	if err != nil {
		return "", fmt.Errorf("token_file: %w", err)
	}
	return strings.TrimSpace(string(text)), nil
}
