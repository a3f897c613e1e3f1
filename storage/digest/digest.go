// Package digest identifies files by a hash of their content.
package digest

import (
	"crypto"
	_ "crypto/md5"  // Some old files have no stronger digest upstream.
	_ "crypto/sha1" // The same applies to SHA-1.
	_ "crypto/sha256"
	_ "crypto/sha512"
	"encoding/hex"
	"errors"
	"fmt"
	"hash"
	"strings"
)

// ErrInvalid is wrapped by the error for a digest with an unknown algorithm, the wrong length or a character that is
// not hexadecimal.
var ErrInvalid = errors.New("invalid digest")

// Digest has the form "<algorithm>:<lower-case hex>". The algorithms are sha512, sha384, sha256, sha224, sha1 and md5.
type Digest string

// MismatchError reports content that does not hash to its expected digest.
type MismatchError struct{ Actual, Expected Digest }

func (e *MismatchError) Error() string {
	return fmt.Sprintf("digest mismatch: got %s, expected %s", e.Actual, e.Expected)
}

// New returns the digest with the given algorithm and raw sum.
func New(algorithm string, sum []byte) (Digest, error) {
	return Parse(algorithm + ":" + hex.EncodeToString(sum))
}

// Parse parses "<algorithm>:<hex>" in upper or lower case.
func Parse(text string) (Digest, error) {
	d := Digest(strings.ToLower(text))
	if err := d.Validate(); err != nil {
		return "", err
	}
	return d, nil
}

// GetAlgorithm returns the part before the colon.
func (d Digest) GetAlgorithm() string {
	algorithm, _, _ := strings.Cut(string(d), ":")
	return algorithm
}

// GetHex returns the part after the colon.
func (d Digest) GetHex() string {
	_, sum, _ := strings.Cut(string(d), ":")
	return sum
}

// Validate checks the syntax of d. Any string converts to a Digest, so call it before d becomes part of a path.
func (d Digest) Validate() error {
	function := getHashFunction(d.GetAlgorithm())
	if function == 0 {
		return fmt.Errorf("%w %.140q: the algorithm must be sha512, sha384, sha256, sha224, sha1 or md5", ErrInvalid, d)
	}
	if sum := d.GetHex(); len(sum) != 2*function.Size() || strings.TrimLeft(sum, "0123456789abcdef") != "" {
		return fmt.Errorf("%w %.140q: %s needs %d hex digits", ErrInvalid, d, d.GetAlgorithm(), 2*function.Size())
	}
	return nil
}

// getHashFunction returns zero for an unknown algorithm.
func getHashFunction(algorithm string) crypto.Hash {
	switch algorithm {
	case "sha512":
		return crypto.SHA512
	case "sha384":
		return crypto.SHA384
	case "sha256":
		return crypto.SHA256
	case "sha224":
		return crypto.SHA224
	case "sha1":
		return crypto.SHA1
	case "md5":
		return crypto.MD5
	}
	return 0
}

// Digester computes the digest of the bytes that are written to it.
type Digester struct {
	hash.Hash
	algorithm string
}

// NewDigester returns a Digester for algorithm, which must be that of a valid Digest.
func NewDigester(algorithm string) Digester {
	return Digester{getHashFunction(algorithm).New(), algorithm}
}

// GetDigest returns the digest of the bytes written so far.
func (h Digester) GetDigest() Digest {
	return Digest(h.algorithm + ":" + hex.EncodeToString(h.Sum(nil)))
}
