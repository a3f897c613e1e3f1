package pypi

// IsRelayedPath reports whether path belongs to the JSON API, which reads a core metadata file for each request.
func (*handler) IsRelayedPath(path string) bool { return isJSONAPIPath(path) }
