package brew

import (
	"bytes"
	"context"
	"encoding/json/v2"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"net/http"
	"strings"
	"time"

	"offing/brew/archive"
	"offing/brew/syntax"
	"offing/internal/lib/jsonscan"
	"offing/registry"
	"offing/registry/upstream"
	"offing/storage"
)

const (
	// maxManifestSize is the limit that OCI registries enforce.
	maxManifestSize = 4 << 20
	// manifestTimeout limits a manifest request, which blocks a client.
	manifestTimeout = 4 * time.Second
)

// serveManifest forwards a formula's OCI manifest without evaluation, because denying a manifest does not stop an
// install. During an outage it serves the last stored copy.
func (b *backend) serveManifest(w http.ResponseWriter, r *registry.Request, image, reference string) error {
	if !syntax.IsIdentifier(reference, "._-:") {
		return registry.NewInvalidInputError("invalid manifest reference: expected a version such as 1.2_1")
	}
	name := b.archive.FindFormula(image)
	if name == "" {
		b.archive.Reload(r.Context()) // The formula may be newer than the archive.
		name = b.archive.FindFormula(image)
	}
	if name == "" {
		return registry.NewNotFoundError("%s is in no signed index that the mirror has seen", image)
	}
	ctx, key := r.Context(), manifestsPrefix+fmt.Sprintf("%s@%x", name, reference)
	body, err := b.fetchManifest(upstream.WithVia(ctx, r.Request), name, reference)
	if upstream.IsNotFound(err) {
		return registry.NewNotFoundError("upstream has no manifest %s of %s", reference, name)
	}
	switch stored, readErr := storage.ReadAll(ctx, b.deps.Store.Objects, key); {
	case err != nil && readErr != nil:
		return upstream.WrapError(err)
	case err != nil:
		body = stored
	case !bytes.Equal(body, stored):
		_ = storage.WriteAll(ctx, b.deps.Store.Objects, key, body) // The store logs its own failures.
	}
	w.Header().Set("Content-Type", getManifestType(reference))
	w.Header().Set("Cache-Control", "private, no-cache")
	w.Header().Set("X-Content-Type-Options", "nosniff")
	w.Write(body)
	return nil
}

// getManifestType returns the media type of a reference. A digest names an image manifest, and a tag an image index.
func getManifestType(reference string) string {
	if strings.Contains(reference, ":") {
		return "application/vnd.oci.image.manifest.v1+json"
	}
	return "application/vnd.oci.image.index.v1+json"
}

// ociManifest is the subset of an OCI image index or image manifest that the mirror reads.
type ociManifest struct {
	ociDescriptor
	// Manifests visits the children of an image index.
	Manifests jsonscan.ElementVisitor[ociDescriptor] `json:"manifests"`
}

type ociDescriptor struct {
	Digest      string `json:"digest"`
	Annotations struct {
		Bottle  string `json:"sh.brew.bottle.digest"`
		Created string `json:"org.opencontainers.image.created"`
	} `json:"annotations"`
}

func (b *backend) fetchManifest(ctx context.Context, name, reference string) ([]byte, error) {
	ctx, cancel := context.WithTimeout(ctx, manifestTimeout)
	defer cancel()
	resp, err := b.bottles.Get(ctx, b.bottles.BuildURL(corePath+syntax.FormatImageName(name)+"/manifests/"+reference), http.Header{"Accept": {getManifestType(reference)}})
	if err != nil {
		return nil, err
	}
	defer resp.Body.Close()
	body, err := io.ReadAll(io.LimitReader(resp.Body, maxManifestSize))
	if err == nil {
		err = json.Unmarshal(body, &ociManifest{})
	}
	if err != nil {
		return nil, fmt.Errorf("read manifest %s of %s: %w", reference, name, err)
	}
	return body, nil
}

// getCreationTime returns the creation time in a bottle's manifest, or zero if there is none. The first result is
// stored, so that replicas agree. It contacts upstream only if allowFetch is true.
func (b *backend) getCreationTime(ctx context.Context, name string, r archive.Release, allowFetch bool) (time.Time, error) {
	key := createdPrefix + r.Digest.String()
	text, err := storage.ReadAll(ctx, b.deps.Store.Immutable, key)
	if err != nil && allowFetch {
		if text, err = b.fetchCreationTime(ctx, name, r); err == nil {
			_ = storage.WriteAll(ctx, b.deps.Store.Immutable, key, text) // The store logs its own failures.
		}
	}
	if err != nil && !errors.Is(err, fs.ErrNotExist) && !upstream.IsNotFound(err) {
		return time.Time{}, err
	}
	// Homebrew's OCI registry dates from 2021, so an earlier time is a placeholder.
	if date, err := time.Parse(time.RFC3339, string(text)); err == nil && date.Year() >= 2021 {
		return date.UTC(), nil
	}
	return time.Time{}, nil
}

// fetchCreationTime returns the creation time in the manifest of bottle r. The time of the image index is unsuitable,
// because bottles are added to an image index after it is created.
func (b *backend) fetchCreationTime(ctx context.Context, name string, r archive.Release) ([]byte, error) {
	readManifest := func(reference string, target *ociManifest) error {
		if !syntax.IsIdentifier(reference, "._-:") {
			return fs.ErrNotExist
		}
		body, err := b.fetchManifest(ctx, name, reference)
		if err != nil {
			return err
		}
		return json.Unmarshal(body, target)
	}
	var childDigest string
	bottleDigest := r.Digest.String()
	err := readManifest(r.FormatReference(), &ociManifest{Manifests: func(child *ociDescriptor) error {
		if childDigest == "" && child.Annotations.Bottle == bottleDigest {
			childDigest = child.Digest
		}
		return nil
	}})
	if err != nil || childDigest == "" {
		return nil, err
	}
	var bottleManifest ociManifest
	err = readManifest(childDigest, &bottleManifest)
	return []byte(bottleManifest.Annotations.Created), err
}
