package storage

import (
	"strings"

	"offing/storage/digest"
)

// maxBlobKey is an upper bound on the length of a blob's key.
const maxBlobKey = 160

// formatBlobKey returns the key of the blob with the valid digest d.
func formatBlobKey(d digest.Digest) string {
	return string(appendBlobKey(make([]byte, 0, maxBlobKey), d))
}

func appendBlobKey(key []byte, d digest.Digest) []byte {
	sum := d.GetHex()
	key = append(append(key, blobPrefix...), d.GetAlgorithm()...)
	key = append(append(key, '/'), sum[:min(2, len(sum))]...)
	return append(append(key, '/'), sum...)
}

// parseBlobKey is the inverse of formatBlobKey.
func parseBlobKey(key string) (digest.Digest, bool) {
	parts := strings.Split(key, "/")
	if len(parts) != 4 {
		return "", false
	}
	d := digest.Digest(parts[1] + ":" + parts[3])
	return d, d.Validate() == nil && formatBlobKey(d) == key
}
