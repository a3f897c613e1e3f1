//go:build race

package alloctest

const isRaceEnabled = true
