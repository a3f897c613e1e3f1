package registry

import (
	"context"
	"time"

	"offing/registry/policy"
	"offing/storage/digest"
)

// RefreshTimeout is the maximum time that a request waits for upstream when it could be served from cached metadata.
const RefreshTimeout = 1500 * time.Millisecond

// MetadataSource provides the metadata of one upstream's packages. Names are canonical. Implementations are safe for
// concurrent use.
type MetadataSource interface {
	// FetchMetadata returns the current metadata of the package called name. For an upstream with one index per
	// package, implement it with upstream.Server.FetchIndex, and implement IndexParser too.
	FetchMetadata(ctx context.Context, name string, options FetchOptions) (Metadata, error)
	// ResolveFileURL returns the upstream URL of file.
	ResolveFileURL(ctx context.Context, name string, file File) (string, error)
}

// IndexParser is implemented by a MetadataSource that returns Metadata.Index.
type IndexParser interface {
	// ParseIndex parses raw without I/O. It fails if raw is truncated or is not the index of the package called name.
	ParseIndex(name string, raw RawIndex) (*Index, error)
}

// PublishTimeSource is implemented by a MetadataSource that can look up publish times that the index omits.
type PublishTimeSource interface {
	// FetchPublishTimes returns publish times by File.Name. It runs in the background, and blocks for as long as
	// upstream's rate limit requires, including after a 429 response.
	FetchPublishTimes(ctx context.Context, name string) (map[string]time.Time, error)
}

// RevisionSource is implemented by a MetadataSource that can tell cheaply whether its metadata has changed.
type RevisionSource interface {
	// GetRevision is called on every request. Its result changes whenever any package's metadata may have changed.
	GetRevision(ctx context.Context) uint64
	// Reload checks for updates from upstream and from other replicas, and waits only briefly for them.
	Reload(ctx context.Context)
}

// FetchOptions are the parameters of MetadataSource.FetchMetadata.
type FetchOptions struct {
	// Previous describes the cached index, for a conditional request. It is zero if the index must be fetched.
	Previous IndexInfo
	// Now is the local time at which the fetch starts.
	Now time.Time
	// MaxIndexSize is the limit on the size of the index, in bytes.
	MaxIndexSize int64
	Lease        FetchLease
}

// FetchLease grants one fetch its share of the mirror's limits. The mirror releases it.
type FetchLease interface {
	// BeginRequest must be called once, before upstream is contacted. It fails if too many fetches are in flight.
	BeginRequest() error
	// ReserveMemory blocks until size bytes are available. It replaces any earlier reservation.
	ReserveMemory(ctx context.Context, size int64) error
}

// Metadata is the result of MetadataSource.FetchMetadata. If Index and History are nil, the index is not modified.
type Metadata struct {
	// ConfirmedAt and SeenAt are the earliest and latest times at which upstream may have responded. They differ only
	// if the clocks disagree, so that a step in either clock can only delay a release.
	ConfirmedAt, SeenAt time.Time
	// Index is upstream's index. The mirror stores it, parses it, and merges its files into the package's record.
	Index *EncodedIndex
	// History is set instead of Index by a source that tracks files itself. It replaces the package's record.
	History *History
}

// IndexInfo describes one copy of an upstream index. It is part of the stored format.
type IndexInfo struct {
	// Hash is the hexadecimal SHA-256 of the response body before decompression.
	Hash string `json:"hash"`
	// Size is the size after decompression, in bytes.
	Size         int64  `json:"size"`
	Gzip         bool   `json:"gzip,omitzero"`
	ETag         string `json:"etag,omitempty"`
	LastModified string `json:"last_modified,omitempty"`
	ContentType  string `json:"content_type,omitempty"`
	URL          string `json:"url"`
}

// EncodedIndex is an index in upstream's content encoding, which saves compressing it again for the store.
type EncodedIndex struct {
	IndexInfo
	Body []byte
}

// History is the authoritative file list of a package: a file that it omits is forgotten, not marked as removed. It is
// immutable.
type History struct {
	Files []FileHistory
	// GetManifest returns the manifest of the file at the given index of Files.
	GetManifest func(file int) Manifest
	// Aliases are other names of the package. A block on an alias applies to the package.
	Aliases []string
	// Threshold, unless it is nil, replaces the advisory threshold for this package.
	Threshold *policy.Threshold
	// ExpiresAt, unless it is zero, is when the history must be fetched again even if the revision is unchanged.
	ExpiresAt time.Time
}

// FileHistory is one file of a History.
type FileHistory struct {
	File
	FirstSeen, Removed time.Time
	// ConfirmedAt is when upstream last confirmed the index that lists the file.
	ConfirmedAt time.Time
	// Remark is appended to the reason in the explanation of the file's version.
	Remark string
}

// File is one downloadable file as upstream lists it. It is part of the stored format.
type File struct {
	// Name is the file name, or the version if every version has exactly one file.
	Name    string `json:"name"`
	Version string `json:"version"`
	// Location is the input of MetadataSource.ResolveFileURL, usually the upstream URL.
	Location string `json:"location,omitempty"`
	// Digest is the strongest digest that upstream publishes, or empty.
	Digest digest.Digest `json:"digest,omitempty"`
	// Checksum is upstream's checksum in a format that only the source's FileVerifier reads, or empty.
	Checksum string `json:"checksum,omitempty"`
	// IsReencodable is true if upstream may change the file's bytes without changing its content. A new Digest then
	// replaces the previous one, and does not restart the file's age.
	IsReencodable bool `json:"reencodable,omitzero"`
	// Published is zero if the publish time is missing or invalid.
	Published time.Time `json:"published,omitzero"`
	// Yanked is true if upstream marks the file as yanked. An npm deprecation is not a yank.
	Yanked bool `json:"yanked,omitzero"`
	// Sidecar is the URL suffix of a small metadata file that shares this file's verdict, such as ".metadata", or empty.
	Sidecar       string        `json:"sidecar,omitempty"`
	SidecarDigest digest.Digest `json:"sidecar_digest,omitempty"`
}
