package crates

import (
	"runtime"
	"strings"

	"github.com/git-pkgs/purl"

	"offing/internal/ecosystem"
)

var redirect = &ecosystem.Redirect{
	ListHosts: func() []string {
		config := buildPublicIndexConfig()
		return []string{ecosystem.GetHostname(Protocol.GetDefaultUpstream()), ecosystem.GetHostname(config.Download), ecosystem.GetHostname(config.API)}
	},
	MapPath:        mapPublicPath,
	ProxyOverrides: []string{"CARGO_HTTP_PROXY"},
	TrustVariables: []ecosystem.TrustVariable{{Name: "CARGO_HTTP_CAINFO"}},
	ListDefaultVariables: func() []string {
		if runtime.GOOS == "windows" { // Schannel rejects a certificate that names no revocation list.
			return []string{"CARGO_HTTP_CHECK_REVOKE=false"}
		}
		return nil
	},
}

// buildPublicIndexConfig returns the public registry's config.json. A redirected request receives it, because cargo
// caches the file and keeps using it after the redirection has ended.
func buildPublicIndexConfig() indexConfig {
	apiURL := purl.DefaultRegistry(Protocol.PURLType)
	return indexConfig{Download: strings.Replace(apiURL, "://", "://static.", 1) + "/crates", API: apiURL}
}

// mapPublicPath maps [api/v1/]crates/NAME/VERSION/download and crates/NAME/NAME-VERSION.crate to the download route.
// The index and the search have the same paths on the mount, and the rest of the API has no equivalent.
func mapPublicPath(publicPath string) (string, bool) {
	file, isFile := strings.CutPrefix(strings.TrimPrefix(publicPath, "api/v1/"), "crates/")
	if !isFile {
		return publicPath, publicPath == searchPath || !strings.HasPrefix(publicPath, "api/")
	}
	name, remainder, _ := strings.Cut(file, "/")
	if stem, ok := strings.CutSuffix(remainder, ".crate"); ok {
		remainder = strings.TrimPrefix(stem, name+"-") + "/download"
	}
	return "files/" + name + "/" + remainder, strings.HasSuffix(remainder, "/download")
}
