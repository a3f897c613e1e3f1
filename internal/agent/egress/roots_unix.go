//go:build !windows

package egress

import "os"

// systemBundlePaths are the CA bundles of Debian, Fedora, openSUSE, and Alpine and macOS.
var systemBundlePaths = []string{
	"/etc/ssl/certs/ca-certificates.crt", "/etc/pki/ca-trust/extracted/pem/tls-ca-bundle.pem", "/etc/pki/tls/certs/ca-bundle.crt",
	"/etc/ssl/ca-bundle.pem", "/etc/ssl/cert.pem",
}

// readSystemRoots returns the path and the PEM content of the system's CA bundle. Both are empty if it has none.
func readSystemRoots() (path string, roots []byte) {
	for _, path := range systemBundlePaths {
		if roots, err := os.ReadFile(path); err == nil {
			return path, roots
		}
	}
	return "", nil
}
