// Package builtin gives tests the ecosystems that the offing command registers.
package builtin

import (
	"offing/brew"
	"offing/crates"
	"offing/gomod"
	"offing/internal/ecosystem"
	"offing/maven"
	"offing/npm"
	"offing/pypi"
)

// Ecosystems matches the list in cmd/offing/ecosystems.go.
var Ecosystems = ecosystem.NewSet(npm.New(), pypi.New(), crates.New(), brew.New(), gomod.New(), maven.New())
