package main

import (
	"offing/brew"
	"offing/crates"
	"offing/gomod"
	"offing/internal/ecosystem"
	"offing/maven"
	"offing/npm"
	"offing/pypi"
)

// ecosystems lists what Offing mirrors. No other non-test file imports an ecosystem package.
var ecosystems = ecosystem.NewSet(npm.New(), pypi.New(), crates.New(), brew.New(), gomod.New(), maven.New())
