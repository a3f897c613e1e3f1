package brew

import "strings"

// IsRelayedPath reports whether path is an OCI manifest, which is fetched from upstream for each request.
func (*backend) IsRelayedPath(path string) bool { return strings.Contains(path, "/manifests/") }
