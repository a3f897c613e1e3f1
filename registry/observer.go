package registry

import (
	"crypto/sha256"

	"offing/registry/policy"
	"offing/storage/digest"
)

// Observer receives the events of the request pipeline. Its methods are called concurrently on the request path, so
// they must return quickly and must not retain the Request.
type Observer interface {
	// RecordDelivery is called before the first byte of a file is sent. It is not called for a sidecar.
	RecordDelivery(r *Request, delivery Delivery)
	// RecordDenial is called for each denied request for a file or an index.
	RecordDenial(r *Request, denial *DeniedError)
	// RecordHiddenVersions is called for each index response that omits a version.
	RecordHiddenVersions(r *Request, pkg policy.Package, hidden *HiddenVersions)
}

// Delivery describes one download.
type Delivery struct {
	Spec
	File string
	// Digest is empty if upstream publishes none and the file is being fetched for the first time.
	Digest digest.Digest
	// Waived are the findings against the file that a rule or setting waived, strongest first.
	Waived []policy.Finding
}

// HiddenVersions describes the versions that an index omits. It is immutable.
type HiddenVersions struct {
	// Key is equal for two indexes of a package that hide the same files.
	Key [sha256.Size]byte
	// Versions are the most recent hidden versions, newest first. Count is the total number of hidden versions.
	Versions []VersionVerdict
	Count    int
	// NewestAllowed is empty if no version is allowed.
	NewestAllowed string
}
