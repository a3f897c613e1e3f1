package maven

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"
	"strings"

	"offing/registry"
	"offing/registry/upstream"
	"offing/storage/digest"
)

// maxChecksumFileSize limits a .sha1 file, which may have a file name beside the checksum.
const maxChecksumFileSize = 4 << 10

// source reads one upstream repository. It requests no directory listing.
type source struct {
	server *upstream.Server
	// repository is the name of a further repository, and otherwise empty.
	repository string
}

var (
	_ registry.FileSource   = (*source)(nil)
	_ registry.FileVerifier = (*source)(nil)
)

// formatPath returns the upstream path of file, which is relative to the directory of the package called name.
func (s *source) formatPath(name, file string) (string, error) {
	c := splitName(name)
	if c.repository != "" && c.repository != s.repository {
		return "", registry.NewInvalidInputError("no repository called %q serves %s:%s; remove %q from the name", c.repository, c.group, c.artifact, c.repository+"/")
	}
	return c.formatDirectory() + file, nil
}

// FetchMetadata implements registry.MetadataSource.
func (s *source) FetchMetadata(ctx context.Context, name string, options registry.FetchOptions) (registry.Metadata, error) {
	path, err := s.formatPath(name, metadataName)
	if err != nil {
		return registry.Metadata{}, err
	}
	return s.server.FetchIndex(ctx, path, "*/*", options)
}

// ParseIndex implements registry.IndexParser.
func (*source) ParseIndex(name string, raw registry.RawIndex) (*registry.Index, error) {
	return parseMetadata(name, raw.Body)
}

// ResolveFileURL implements registry.MetadataSource.
func (s *source) ResolveFileURL(_ context.Context, name string, file registry.File) (string, error) {
	path, err := s.formatPath(name, file.Name)
	return s.server.BuildURL(path), err
}

// ListVersionFiles implements registry.FileSource.
func (*source) ListVersionFiles(name, version string) []string {
	if !isValidVersion(version) || isSnapshot(version) {
		return nil
	}
	return []string{formatFileName(name, version, "pom"), formatFileName(name, version, "jar")}
}

// ProbeFiles implements registry.FileSource. A file's publish time is its own Last-Modified.
func (s *source) ProbeFiles(ctx context.Context, name, fileName string) ([]registry.File, error) {
	file := registry.File{Name: fileName, Version: getFileVersion(fileName)}
	fileURL, err := s.ResolveFileURL(ctx, name, file)
	if err != nil {
		return nil, err
	}
	header, err := s.server.Head(ctx, fileURL)
	if err != nil {
		return nil, err
	}
	if strings.HasPrefix(header.Get("Content-Type"), "text/html") && !strings.HasSuffix(fileName, ".html") {
		return nil, fmt.Errorf("%s is an HTML page; check that the upstream is the root of a Maven repository and needs no login", fileName)
	}
	file.Published, _ = http.ParseTime(header.Get("Last-Modified")) // Without it, age counts from the first-seen time.
	checksum := findSHA1(cmp.Or(header.Get(checksumHeader), header.Get("X-Goog-Meta-Checksum-Sha1")))
	if checksum == "" {
		checksum, err = s.fetchChecksum(ctx, fileURL)
	}
	file.Checksum = string(checksum)
	return []registry.File{file}, err
}

// fetchChecksum returns the content of the .sha1 file of fileURL, or "" if upstream has none.
func (s *source) fetchChecksum(ctx context.Context, fileURL string) (digest.Digest, error) {
	resp, err := s.server.Get(ctx, fileURL+".sha1", nil)
	if upstream.IsNotFound(err) {
		return "", nil
	} else if err != nil {
		return "", err
	}
	defer resp.Body.Close()
	text, err := io.ReadAll(io.LimitReader(resp.Body, maxChecksumFileSize))
	checksum := findSHA1(string(text))
	if err == nil && checksum == "" && len(text) > 0 {
		err = errors.New("upstream's .sha1 file contains no checksum")
	}
	return checksum, err
}

// findSHA1 returns the first word of text that is a SHA-1 checksum, or "".
func findSHA1(text string) digest.Digest {
	for word := range strings.FieldsSeq(text) {
		if checksum, err := digest.Parse("sha1:" + word); err == nil {
			return checksum
		}
	}
	return ""
}

// HasFile implements registry.FileSource.
func (s *source) HasFile(ctx context.Context, name string, file registry.File) (bool, error) {
	fileURL, err := s.ResolveFileURL(ctx, name, file)
	if err == nil {
		_, err = s.server.Head(ctx, fileURL)
	}
	if upstream.IsNotFound(err) {
		return false, nil
	}
	return err == nil, err
}

// VerifyFile implements registry.FileVerifier.
func (*source) VerifyFile(_ context.Context, _ string, file registry.File, content *io.SectionReader) error {
	if file.Checksum == "" {
		return nil
	}
	digester := digest.NewDigester("sha1")
	if _, err := io.Copy(digester, content); err != nil {
		return err
	}
	if actual, expected := digester.GetDigest(), digest.Digest(file.Checksum); actual != expected {
		return &digest.MismatchError{Actual: actual, Expected: expected}
	}
	return nil
}
