package egress

import (
	"encoding/pem"
	"unsafe"

	"golang.org/x/crypto/x509roots/fallback/bundle"
	"golang.org/x/sys/windows"
)

// readSystemRoots returns, in PEM, the certificates of the ROOT store and Mozilla's roots. Windows adds a public root
// to that store only when it first verifies a chain to it. path is always empty.
func readSystemRoots() (path string, roots []byte) {
	appendRoot := func(der []byte) {
		roots = append(roots, pem.EncodeToMemory(&pem.Block{Type: certificateBlockType, Bytes: der})...)
	}
	for root := range bundle.Roots() {
		if root.Constraint == nil {
			appendRoot(root.Certificate)
		}
	}
	store, err := windows.CertOpenSystemStore(0, windows.StringToUTF16Ptr("ROOT"))
	if err != nil {
		return "", roots
	}
	defer func() { _ = windows.CertCloseStore(store, 0) }()
	for cert, err := windows.CertEnumCertificatesInStore(store, nil); err == nil; cert, err = windows.CertEnumCertificatesInStore(store, cert) {
		appendRoot(unsafe.Slice(cert.EncodedCert, cert.Length))
	}
	return "", roots
}
