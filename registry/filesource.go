package registry

import (
	"context"
	"io"
)

// FileSource is implemented by a MetadataSource whose index is partial: it omits files that exist, and has no publish
// times. The mirror probes each file once, when a client or an index needs it. A file's absence from the index is not a
// removal.
type FileSource interface {
	// ProbeFiles returns the file called file, and any other files that the same upstream request describes. A zero
	// File.Published means that age counts from the first-seen time. If the file does not exist, the result omits it or
	// the error satisfies upstream.IsNotFound.
	ProbeFiles(ctx context.Context, name, file string) ([]File, error)
	// ListVersionFiles returns the names of the files that version usually has, without I/O. It returns nil if version
	// is invalid.
	ListVersionFiles(name, version string) []string
	// HasFile reports whether upstream still serves file.
	HasFile(ctx context.Context, name string, file File) (bool, error)
}

// FileVerifier is implemented by a MetadataSource whose checksums are not a File.Digest.
type FileVerifier interface {
	// VerifyFile checks the downloaded content of file. After an error, the file is neither stored nor sent completely.
	VerifyFile(ctx context.Context, name string, file File, content *io.SectionReader) error
}
