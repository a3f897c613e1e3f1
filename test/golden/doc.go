// Package golden pins the public surface of the offing binary: API responses,
// --json output, MCP tools, commands and flags, metrics, configuration keys,
// and the formats that it writes to the store and to local state files.
//
// The tests run the binary against fake upstreams on loopback, and compare a
// normalized transcript with testdata/TEST.golden. Normalization keeps names,
// types, enumerated values and statuses. It replaces prose, random identifiers,
// digests, ports and temporary paths by placeholders, and writes timestamps
// relative to the start of the test.
//
// A difference is a compatibility break unless it only adds something. To
// accept an intended change, rewrite the files and review their diff:
//
//	go test ./test/golden -update
//
// OFFING_TEST_BINARY selects another binary, such as an earlier release.
package golden
