package mirror

import (
	"io"
	"net/http"
	"strings"

	"offing/registry"
	"offing/storage/digest"
)

// GetFileChecksum implements registry.Repository.
func (r *Repository) GetFileChecksum(req *registry.Request, name, file, algorithm string) (digest.Digest, error) {
	s, ref, err := r.authorizeFile(req, name, file)
	if err != nil {
		return "", err
	}
	// The file is served only if it matches both of these.
	for _, known := range []digest.Digest{s.Files[ref.Index].Digest, digest.Digest(s.Files[ref.Index].Checksum)} {
		if known.GetAlgorithm() == algorithm && !ref.IsSidecar {
			return known, nil
		}
	}
	content, _, _, err := r.downloads.OpenFile(req.Context(), r.newDownloadTarget(s, ref))
	if err != nil {
		return "", err
	}
	defer content.Close()
	digester := digest.NewDigester(algorithm)
	_, err = io.Copy(digester, content)
	return digester.GetDigest(), err
}

// setChecksumHeader sets the registry.Descriptor.ChecksumHeader of a response with file, if its SHA-1 is known.
func (r *Repository) setChecksumHeader(header http.Header, file *registry.File) {
	if sum, isSHA1 := strings.CutPrefix(file.Checksum, "sha1:"); isSHA1 && r.Descriptor.ChecksumHeader != "" {
		header[r.Descriptor.ChecksumHeader] = []string{sum}
	}
}
