package npm

import "strings"

// IsRelayedPath reports whether path is an endpoint, such as search or audit, whose response may come from upstream
// without being cached.
func (handler) IsRelayedPath(path string) bool { return strings.HasPrefix(path, "-/") }
