//go:build !race

package alloctest

const isRaceEnabled = false
