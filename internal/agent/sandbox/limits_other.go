//go:build !linux

package sandbox

// HasNamespaces reports whether Spec.Limits and published ports are supported.
const HasNamespaces = false

// GetDefaultLimits returns no limits.
func GetDefaultLimits() Limits { return Limits{} }
