// Package deploy contains deployment examples and no code. Its tests check the examples against the mirror's
// configuration keys, routes and metrics.
package deploy
