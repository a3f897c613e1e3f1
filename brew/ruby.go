package brew

import (
	"archive/tar"
	"context"
	"fmt"
	"io"
	"path"
	"strings"
	"time"

	"github.com/klauspost/compress/gzip"

	"offing/brew/archive"
	"offing/registry"
	"offing/registry/policy"
	"offing/registry/upstream"
	"offing/storage"
)

// portableRuby is the image of the interpreter that brew runs on. No index lists it; brew's source code pins its
// digest.
const portableRuby = "portable-ruby"

// verifyPortableRuby checks that upstream serves sum under the portableRuby image and that the archive's keg has that
// name, and stores the result. Blobs are stored by digest alone, and some registries serve any blob under any image
// name, so without this check a client could download a held bottle as portable Ruby.
func (b *backend) verifyPortableRuby(ctx context.Context, sum archive.Checksum) error {
	key := rubyPrefix + sum.String()
	_, markerErr := storage.ReadAll(ctx, b.deps.Store.Immutable, key)
	if markerErr != nil {
		b.archive.Reload(ctx)
	}
	denial := registry.NewError(registry.ErrForbidden, "Offing refused %s: it is not brew's portable Ruby; request a bottle under its formula's name", sum.ToDigest())
	if b.archive.IsBottleOfOtherFormula(portableRuby, sum) {
		return denial
	}
	if markerErr == nil {
		return nil
	}
	resp, err := b.bottles.Get(ctx, b.formatBlobURL(portableRuby, sum), nil)
	if upstream.IsNotFound(err) {
		return denial
	}
	if err != nil {
		return upstream.WrapError(err)
	}
	defer resp.Body.Close()
	switch keg, err := readKegName(resp.Body); {
	case err != nil:
		return upstream.WrapError(fmt.Errorf("read %s as a bottle: %w", sum.ToDigest(), err))
	case keg != portableRuby:
		return denial
	}
	return storage.WriteAll(ctx, b.deps.Store.Immutable, key, nil)
}

// readKegName returns the top-level directory of a bottle, which is named after its formula.
func readKegName(bottle io.Reader) (string, error) {
	decompressed, err := gzip.NewReader(io.LimitReader(bottle, 1<<20))
	if err != nil {
		return "", err
	}
	for files := tar.NewReader(decompressed); ; {
		file, err := files.Next()
		if err != nil {
			return "", err
		}
		// A top-level entry may be metadata that tar added.
		if keg, _, isNested := strings.Cut(path.Clean(file.Name), "/"); isNested && file.Typeflag != tar.TypeXGlobalHeader {
			return keg, nil
		}
	}
}

// getPortableRubyMetadata returns the verified portable Ruby bottles. They are exempt from the minimum age, but from
// no other rule.
func (b *backend) getPortableRubyMetadata(ctx context.Context) (*registry.History, error) {
	objects, err := b.deps.Store.Immutable.List(ctx, rubyPrefix)
	h := &registry.History{Threshold: new(policy.BlockMalware), GetManifest: func(int) registry.Manifest { return registry.Manifest{} }}
	for _, object := range objects {
		var sum archive.Checksum
		if sum.UnmarshalText([]byte(path.Base(object.Key))) == nil {
			h.Files = append(h.Files, registry.FileHistory{
				Name: sum.String(), Version: sum.String()[:12], Digest: sum.ToDigest(), Location: b.formatBlobURL(portableRuby, sum),
				FirstSeen: time.Unix(1, 0).UTC(), ConfirmedAt: b.deps.Now().UTC(), Remark: "brew's source code pins the digest of portable Ruby, so it is not held",
			})
		}
	}
	if err == nil && len(h.Files) == 0 {
		err = registry.NewNotFoundError("no client has downloaded portable Ruby through this mirror")
	}
	return h, err
}
