package hook

import (
	"cmp"
	"net/url"
	"path"
	"slices"
	"strings"

	"offing/internal/config"
)

// parseLenientURL parses text as download tools do, with http as the default scheme. It returns nil only if text is
// empty.
func parseLenientURL(text string) *url.URL {
	if text == "" {
		return nil
	}
	scheme, remainder, found := strings.Cut(text, "://")
	if !found {
		scheme, remainder = "http", text
	}
	// url.Parse rejects much that these tools accept, such as a bare % in a path.
	authority, name := remainder, ""
	if end := strings.IndexAny(remainder, `/?#\`); end >= 0 {
		authority, name = remainder[:end], remainder[end:]
	}
	if end := strings.IndexAny(name, "?#"); end >= 0 {
		name = name[:end]
	}
	unescape := func(text string) string {
		if unescaped, err := url.PathUnescape(text); err == nil {
			return unescaped
		}
		return text
	}
	host := authority[strings.LastIndexByte(authority, '@')+1:]
	return &url.URL{Scheme: strings.ToLower(scheme[strings.LastIndexByte(scheme, '+')+1:]), Host: strings.ToLower(unescape(host)), Path: unescape(name)}
}

// isMirror reports whether address is one of the mirror's URLs or below one. All loopback hosts are equivalent.
func (e *Evaluator) isMirror(address *url.URL) bool {
	return address != nil && slices.ContainsFunc(e.mirrors, func(mirror *url.URL) bool {
		sameHost := mirror.Hostname() == address.Hostname() || config.IsLoopbackHost(mirror.Hostname()) && config.IsLoopbackHost(address.Hostname())
		return sameHost && getPort(mirror) == getPort(address) && isWithinDir(path.Clean("/"+address.Path), path.Clean("/"+mirror.Path))
	})
}

func getPort(address *url.URL) string {
	if address.Scheme == "https" {
		return cmp.Or(address.Port(), "443")
	}
	return cmp.Or(address.Port(), "80")
}

// isWithinDir reports whether the clean path name is dir or a descendant of it.
func isWithinDir(name, dir string) bool {
	remainder, ok := strings.CutPrefix(name, dir)
	return ok && dir != "" && (remainder == "" || remainder[0] == '/' || dir == "/")
}

// checkDownload evaluates a download from the URL text, and reports whether it bypasses the mirror.
func (e *callEvaluation) checkDownload(text string) bool {
	address := parseLenientURL(text)
	if address == nil || address.Host == "" || e.isMirror(address) || !e.ecosystems.IsPublicURL(address) {
		return false
	}
	e.addFinding(ruleDirectDownload, "this call downloads from the registry at %s, bypassing the mirror", address.Host)
	return true
}
