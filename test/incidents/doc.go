// Package incidents runs reconstructions of 32 documented supply-chain attacks through a complete mirror.
//
// The fixtures are model-labelled. A model wrote them from public descriptions, without any of the real packages. They
// are inert: a payload only has the form of the original, and names no real host. docs/inspection-results.md has the
// method and the results.
package incidents
