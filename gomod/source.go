package gomod

import (
	"archive/zip"
	"cmp"
	"context"
	"crypto/sha256"
	"encoding/json/v2"
	"fmt"
	"io"
	"net/url"
	"slices"
	"strings"
	"time"

	"golang.org/x/mod/module"
	"golang.org/x/mod/sumdb/dirhash"
	modzip "golang.org/x/mod/zip"

	"offing/registry"
	"offing/registry/upstream"
)

// The maximum sizes of a version list and of an .info file, in bytes.
const (
	maxListSize = 2 << 20
	maxInfoSize = 64 << 10
)

// source reads one upstream module proxy.
type source struct {
	server *upstream.Server
	// checksums is nil for a private upstream, and if go.sumdb is off. timeline is also nil if go.index is off.
	checksums *checksumDB
	timeline  *timeline
}

var _ interface {
	registry.IndexParser
	registry.FileSource
	registry.FileVerifier
} = (*source)(nil)

// formatFilePath returns the escaped path of file below the root of a proxy. file may be a query with a suffix.
func formatFilePath(name, file string) (string, error) {
	path, err := escapeVersionPath(name, "/@v/", file)
	return strings.ReplaceAll((&url.URL{Path: path}).EscapedPath(), "%21", "!"), err
}

// FetchMetadata implements registry.MetadataSource. The index is a moduleIndex, which combines up to three responses.
func (s *source) FetchMetadata(ctx context.Context, name string, options registry.FetchOptions) (registry.Metadata, error) {
	escapedName, err := module.EscapePath(name)
	if err == nil {
		err = options.Lease.BeginRequest()
	}
	if err != nil {
		return registry.Metadata{}, err
	}
	list, err := fetchDocument(ctx, s.server, escapedName+"/@v/list", min(maxListSize, options.MaxIndexSize), options.Now)
	metadata := registry.Metadata{ConfirmedAt: list.earliest, SeenAt: list.latest}
	// ETag is the hash of the list if the rest of the index cannot change unless the list does.
	info := registry.IndexInfo{ETag: fmt.Sprintf("%x", sha256.Sum256(list.body)), URL: s.server.BuildURL(escapedName + "/@v/list")}
	if err != nil || options.Previous.ETag == info.ETag {
		return metadata, err
	}
	index, err := parseVersionList(name, list.body)
	if err != nil {
		return metadata, err
	}
	if version := selectLatest(index.Versions); version != "" {
		switch text, err := s.fetchFile(ctx, name, version+modSuffix, modzip.MaxGoMod); {
		case upstream.IsNotFound(err):
			info.ETag = ""
		case err != nil:
			return metadata, err
		default:
			index.setRetractions(version, text)
		}
	}
	if !slices.ContainsFunc(index.Versions, func(version string) bool { return !index.isRetracted(version) }) {
		info.ETag = ""
		if index.Head, err = s.resolveQuery(ctx, name, escapedName+"/@latest"); err != nil && !upstream.IsNotFound(err) {
			return metadata, err
		}
	}
	body, err := json.Marshal(index)
	info.Hash = fmt.Sprintf("%x", sha256.Sum256(body))
	metadata.Index = &registry.EncodedIndex{IndexInfo: info, Body: body}
	return metadata, err
}

// ParseIndex implements registry.IndexParser.
func (*source) ParseIndex(_ string, raw registry.RawIndex) (*registry.Index, error) {
	index := &moduleIndex{}
	if err := json.Unmarshal(raw.Body, index); err != nil {
		return nil, err
	}
	return &registry.Index{Files: index.listFiles(), Document: index}, nil
}

func (s *source) fetchFile(ctx context.Context, name, file string, maxSize int64) ([]byte, error) {
	path, err := formatFilePath(name, file)
	if err != nil {
		return nil, err
	}
	response, err := fetchDocument(ctx, s.server, path, maxSize, time.Time{})
	return response.body, err
}

// resolveQuery returns the version of the module called name that the .info response at path names.
func (s *source) resolveQuery(ctx context.Context, name, path string) (string, error) {
	response, err := fetchDocument(ctx, s.server, path, maxInfoSize, time.Time{})
	if err != nil {
		return "", err
	}
	return parseInfo(name, response.body)
}

// parseInfo returns the version in an .info file. It ignores the time, which is the commit time: the author chooses it.
func parseInfo(name string, text []byte) (string, error) {
	var info struct{ Version string }
	if err := json.Unmarshal(text, &info); err != nil {
		return "", fmt.Errorf("invalid .info file: %w", err)
	}
	if !isExactVersion(name, info.Version) {
		return "", fmt.Errorf("the .info file names %.100q, which is not a version of the module", info.Version)
	}
	return info.Version, nil
}

// ResolveFileURL implements registry.MetadataSource.
func (s *source) ResolveFileURL(_ context.Context, name string, file registry.File) (string, error) {
	path, err := formatFilePath(name, file.Name)
	return s.server.BuildURL(path), err
}

// ListVersionFiles implements registry.FileSource.
func (*source) ListVersionFiles(name, version string) []string {
	version = addVersionPrefix(version)
	for _, exact := range []string{version, version + "+incompatible"} {
		if isExactVersion(name, exact) {
			return []string{exact + zipSuffix} // Its probe returns the other files too.
		}
	}
	return nil
}

// ProbeFiles implements registry.FileSource. It returns all files of the version of file.
func (s *source) ProbeFiles(ctx context.Context, name, file string) ([]registry.File, error) {
	version, _, _ := splitFileName(file)
	// The checksum database also has the versions that the proxy has taken down.
	text, err := s.fetchFile(ctx, name, version+infoSuffix, maxInfoSize)
	if err == nil {
		_, err = parseInfo(name, text)
	}
	if err != nil {
		return nil, err
	}
	files := newVersionFiles(version)
	if s.checksums == nil {
		return files[:], nil
	}
	record, err := s.checksums.lookUpRecord(ctx, name, version)
	if err != nil {
		return nil, err
	}
	published := record.seenAt
	if s.timeline != nil {
		if published, err = s.timeline.findPublishTime(ctx, record); err != nil {
			return nil, err
		}
	}
	for i := range files {
		files[i].Published = published
	}
	files[modIndex].Checksum = record.modHash
	files[zipIndex].Checksum, files[zipIndex].IsReencodable = record.zipHash, true
	return files[:], nil
}

// HasFile implements registry.FileSource. A proxy removes all files of a version together, so it requests the smallest.
func (s *source) HasFile(ctx context.Context, name string, file registry.File) (bool, error) {
	_, err := s.fetchFile(ctx, name, file.Version+infoSuffix, maxInfoSize)
	if upstream.IsNotFound(err) {
		return false, nil
	}
	return err == nil, err
}

// VerifyFile implements registry.FileVerifier. Without a checksum, it still rejects a .zip file that is not an archive.
func (s *source) VerifyFile(ctx context.Context, name string, file registry.File, content *io.SectionReader) error {
	version, suffix, _ := splitFileName(file.Name)
	if suffix == infoSuffix {
		text, readErr := io.ReadAll(io.LimitReader(content, maxInfoSize))
		actual, err := parseInfo(name, text)
		if err == nil && actual != version {
			err = fmt.Errorf("the .info file names the version %s", actual)
		}
		return cmp.Or(readErr, err)
	}
	expected := file.Checksum
	if expected == "" && s.checksums != nil { // The version was first seen while go.sumdb was off.
		record, err := s.checksums.lookUpRecord(ctx, name, version)
		if err != nil {
			return err
		}
		expected = map[string]string{modSuffix: record.modHash, zipSuffix: record.zipHash}[suffix]
	}
	hashContent := hashZip
	if suffix == modSuffix {
		hashContent = hashModFile
	}
	actual, err := hashContent(content)
	if err == nil && expected != "" && actual != expected {
		err = fmt.Errorf("checksum mismatch: the content has the hash %s, and the checksum database has %s", actual, expected)
	}
	return err
}

func hashModFile(content *io.SectionReader) (string, error) {
	return dirhash.Hash1([]string{"go.mod"}, func(string) (io.ReadCloser, error) { return io.NopCloser(content), nil })
}

// hashZip is dirhash.HashZip for content that has no path. It rejects an archive that exceeds the go command's size
// limit, or has duplicate names, of which the hash would cover only one.
func hashZip(content *io.SectionReader) (string, error) {
	errTooLarge := fmt.Errorf("the module is larger than the limit of %d bytes", modzip.MaxZipFile)
	if content.Size() > modzip.MaxZipFile {
		return "", errTooLarge
	}
	archive, err := zip.NewReader(content, content.Size())
	if err != nil {
		return "", err
	}
	var names []string
	filesByName, remainingSize := map[string]*zip.File{}, uint64(modzip.MaxZipFile)
	for _, file := range archive.File {
		if filesByName[file.Name] != nil {
			return "", fmt.Errorf("the archive has two files called %.200q", file.Name)
		}
		if file.UncompressedSize64 > remainingSize {
			return "", errTooLarge
		}
		names, filesByName[file.Name], remainingSize = append(names, file.Name), file, remainingSize-file.UncompressedSize64
	}
	return dirhash.Hash1(names, func(name string) (io.ReadCloser, error) { return filesByName[name].Open() })
}
