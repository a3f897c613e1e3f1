package brew

import (
	"cmp"
	"net/http"
	"strings"

	"offing/brew/archive"
	"offing/brew/syntax"
	"offing/registry"
)

const corePath = "v2/homebrew/core/"

func (b *backend) formatBlobURL(name string, sum archive.Checksum) string {
	return b.bottles.BuildURL(corePath + syntax.FormatImageName(name) + "/blobs/" + string(sum.ToDigest()))
}

// serveBlob serves the bottle with the given digest, subject to the policy.
func (b *backend) serveBlob(w http.ResponseWriter, r *registry.Request, image, digest string) error {
	var sum archive.Checksum
	if text, ok := strings.CutPrefix(digest, "sha256:"); !ok || sum.UnmarshalText([]byte(text)) != nil {
		return registry.NewInvalidInputError("invalid bottle digest: expected sha256: and 64 hex digits")
	}
	if image == portableRuby {
		if err := b.verifyPortableRuby(r.Context(), sum); err != nil {
			return err
		}
		return b.repo.ServeFile(w, r, portableRuby, sum.String())
	}
	name, file := b.archive.FindBottle(image, sum)
	if file == "" {
		b.archive.Reload(r.Context()) // The bottle may be newer than the archive.
		name, file = b.archive.FindBottle(image, sum)
	}
	if file != "" {
		return b.repo.ServeFile(w, r, name, file)
	}
	// The bottle's age is unknown, so it is held.
	b.repo.RecordUnknownFileDenial(r, cmp.Or(b.archive.FindFormula(image), strings.ReplaceAll(image, "/", "@")), sum.ToDigest())
	return registry.NewError(registry.ErrForbidden,
		"Offing refused this bottle of %s: it is in no signed index that the mirror has seen, so its age is unknown. Point HOMEBREW_API_DOMAIN at %sapi and run: brew update", image, r.BaseURL)
}
