package npm

import (
	"context"
	"strings"

	"offing/registry"
	"offing/registry/upstream"
)

// source reads one upstream npm registry.
type source struct{ server *upstream.Server }

// FetchMetadata requests the full packument, because the abbreviated format has no publish times.
func (s source) FetchMetadata(ctx context.Context, name string, options registry.FetchOptions) (registry.Metadata, error) {
	return s.server.FetchIndex(ctx, escapeName(name), jsonType, options)
}

// ResolveFileURL returns the upstream tarball URL. An empty file.Location means the conventional path.
func (s source) ResolveFileURL(_ context.Context, name string, file registry.File) (string, error) {
	if file.Location == "" {
		return s.server.BuildURL(formatTarballPrefix(name) + file.Version + tarballSuffix), nil
	}
	// Some proxies return the public registry's URLs unchanged, and old manifests use http. npm rewrites both to the
	// configured registry, so this does the same.
	httpsURL := strings.Replace(file.Location, "http://", "https://", 1)
	for _, root := range []string{s.server.BuildURL(""), getDefaultUpstream() + "/"} {
		if path, ok := strings.CutPrefix(httpsURL, root); ok {
			return s.server.BuildURL(path), nil
		}
	}
	return file.Location, nil
}
