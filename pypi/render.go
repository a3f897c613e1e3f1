package pypi

import (
	"bufio"
	"encoding/json/jsontext"
	"html"
	"iter"
	"net/url"
	"strconv"
	"strings"
	"time"

	"offing/registry"
	"offing/storage/digest"
)

// The index formats.
var (
	jsonFormat       = registry.IndexFormat{Name: "json", ContentType: "application/vnd.pypi.simple.v1+json"}
	htmlFormat       = registry.IndexFormat{Name: "html", ContentType: "application/vnd.pypi.simple.v1+html"}
	legacyHTMLFormat = registry.IndexFormat{Name: "legacy-html", ContentType: "text/html; charset=utf-8"}
)

const lockfileOnlyReason = "Offing serves this version only to projects that already pin it; see `offing explain`"

// RenderIndex implements registry.Document.
func (p *projectPage) RenderIndex(w *bufio.Writer, format registry.IndexFormat, view *registry.View) error {
	version, hasPublicLinks := strings.CutSuffix(format.Argument, publicLinksSuffix)
	switch format.Name {
	case releaseFormatName:
		return p.writeRelease(w, view, version, hasPublicLinks)
	case jsonFormat.Name:
		p.writeJSON(w, view, hasPublicLinks)
	default:
		p.writeHTML(w, view, hasPublicLinks)
	}
	return nil
}

// iterateVisibleLinks yields each link as view presents it. Denied files are omitted instead of yanked, because
// installers accept a yanked file if its version is pinned.
func (p *projectPage) iterateVisibleLinks(view *registry.View) iter.Seq[*fileLink] {
	return func(yield func(*fileLink) bool) {
		var l fileLink
		for i, file := range view.Files {
			if file.Visibility == registry.Denied {
				continue
			}
			l = p.links[i]
			l.Published = file.Published
			// A resolver selects the highest version in its range, so only a yank keeps it from preferring such an adopted one.
			outranksAllowed := file.IsAdopted && compareVersions(l.Version, view.GetNewestAllowed()) > 0
			if (file.Visibility == registry.LockfileOnly || outranksAllowed) && !l.Yanked {
				l.Yanked, l.yankReason = true, lockfileOnlyReason
			}
			if !yield(&l) {
				return
			}
		}
	}
}

// getAPIVersion returns the simple API version that the page conforms to. Versions from 1.1 require a size for every
// file.
func (p *projectPage) getAPIVersion() string {
	for i := range p.links {
		if p.links[i].size < 0 {
			return "1.0"
		}
	}
	return "1.4"
}

func (p *projectPage) formatFilesURL(view *registry.View) string {
	return view.BaseURL + "files/" + p.project + "/"
}

// outputBuffer accumulates rendered output.
type outputBuffer []byte

func (b outputBuffer) appendStrings(parts ...string) outputBuffer {
	for _, part := range parts {
		b = append(b, part...)
	}
	return b
}

// appendQuoted appends prefix, and value as a JSON string.
func (b outputBuffer) appendQuoted(prefix, value string) outputBuffer {
	b, _ = jsontext.AppendQuote(b.appendStrings(prefix), value) // The only possible error is invalid UTF-8, which AppendQuote replaces.
	return b
}

func (b outputBuffer) appendHashes(digest digest.Digest) outputBuffer {
	if digest == "" {
		return b.appendStrings("{}")
	}
	return b.appendStrings(`{"`, digest.GetAlgorithm(), `":"`, digest.GetHex(), `"}`)
}

// appendTime appends timestamp with zero or six fractional digits, because Python before 3.11 rejects most other
// lengths.
func (b outputBuffer) appendTime(timestamp time.Time) outputBuffer {
	layout := time.RFC3339
	if timestamp.Nanosecond() != 0 {
		layout = "2006-01-02T15:04:05.000000Z"
	}
	return timestamp.UTC().AppendFormat(b, layout)
}

// flushTo writes b to w, which retains any error, and returns b truncated to zero length.
func (b outputBuffer) flushTo(w *bufio.Writer) outputBuffer {
	_, _ = w.Write(b)
	return b[:0]
}

func (p *projectPage) writeJSON(w *bufio.Writer, view *registry.View, hasPublicLinks bool) {
	out := make(outputBuffer, 0, 1024).appendStrings(`{"meta":{"api-version":"`, p.getAPIVersion(), `"`)
	if view.Notice != "" {
		out = out.appendQuoted(`,"_notice":`, view.Notice)
	}
	out = out.appendQuoted(`},"name":`, p.project)
	if p.status != "" {
		out = out.appendQuoted(`,"project-status":{"status":`, p.status)
		if p.statusReason != "" {
			out = out.appendQuoted(`,"reason":`, p.statusReason)
		}
		out = out.appendStrings("}")
	}
	out = out.appendStrings(`,"files":[`)

	urlPrefix := outputBuffer(nil).appendQuoted(`","url":`, p.formatFilesURL(view))
	urlPrefix = urlPrefix[:len(urlPrefix)-1]
	var versions outputBuffer
	var comma string
	seen := map[string]bool{}
	for l := range p.iterateVisibleLinks(view) {
		if !seen[l.Version] {
			seen[l.Version] = true
			versions = versions.appendQuoted(comma, l.Version)
		}
		if hasPublicLinks {
			urlPrefix = urlPrefix[:0].appendStrings(`","url":"`, view.BaseURL, p.formatPublicDirectory(l))
		}
		out = append(out.appendStrings(comma, `{"filename":"`, l.Name), urlPrefix...)
		out = out.appendStrings(url.QueryEscape(l.Name), `","hashes":`).appendHashes(l.Digest)
		out, comma = l.appendJSONFields(out).appendStrings("}").flushTo(w), ","
	}
	append(out.appendStrings(`],"versions":[`), versions...).appendStrings("]}\n").flushTo(w)
}

func (l *fileLink) appendJSONFields(out outputBuffer) outputBuffer {
	if l.requiresPython != "" {
		out = out.appendQuoted(`,"requires-python":`, l.requiresPython)
	}
	if l.SidecarDigest != "" {
		out = out.appendStrings(`,"core-metadata":`).appendHashes(l.SidecarDigest)
	} else if l.Sidecar != "" {
		out = out.appendStrings(`,"core-metadata":true`)
	}
	if l.size >= 0 {
		out = strconv.AppendInt(out.appendStrings(`,"size":`), l.size, 10)
	}
	if !l.Published.IsZero() {
		out = out.appendStrings(`,"upload-time":"`).appendTime(l.Published).appendStrings(`"`)
	}
	if l.provenance != "" {
		out = out.appendQuoted(`,"provenance":`, l.provenance)
	}
	if l.yankReason != "" {
		return out.appendQuoted(`,"yanked":`, l.yankReason)
	}
	return strconv.AppendBool(out.appendStrings(`,"yanked":`), l.Yanked)
}

func (p *projectPage) writeHTML(w *bufio.Writer, view *registry.View, hasPublicLinks bool) {
	out := make(outputBuffer, 0, 1024).appendStrings("<!DOCTYPE html>\n<html lang=\"en\">\n<head>\n<meta charset=\"utf-8\">\n")
	for _, meta := range [][2]string{{"repository-version", p.getAPIVersion()}, {"project-status", p.status}, {"project-status-reason", p.statusReason}} {
		if meta[1] != "" {
			out = out.appendStrings(`<meta name="pypi:`, meta[0], `" content="`, html.EscapeString(meta[1]), "\">\n")
		}
	}
	out = out.appendStrings("<title>Links for ", p.project, "</title>\n</head>\n<body>\n<h1>Links for ", p.project, "</h1>\n")
	if view.Notice != "" {
		out = out.appendStrings("<p>", html.EscapeString(view.Notice), "</p>\n")
	}
	files := html.EscapeString(p.formatFilesURL(view))
	var python, escapedPython string
	for l := range p.iterateVisibleLinks(view) {
		if hasPublicLinks {
			files = view.BaseURL + p.formatPublicDirectory(l)
		}
		out = out.appendStrings(`<a href="`, files, url.QueryEscape(l.Name))
		if l.Digest != "" {
			out = out.appendStrings("#", l.Digest.GetAlgorithm(), "=", l.Digest.GetHex())
		}
		if l.requiresPython != python {
			python, escapedPython = l.requiresPython, html.EscapeString(l.requiresPython)
		}
		if python != "" {
			out = out.appendStrings(`" data-requires-python="`, escapedPython)
		}
		out = l.appendHTMLAttributes(out).appendStrings(`">`, l.Name, "</a><br>\n").flushTo(w)
	}
	out.appendStrings("</body>\n</html>\n").flushTo(w)
}

// appendHTMLAttributes appends the optional attributes of l. Both out and the result end inside an open attribute
// value.
func (l *fileLink) appendHTMLAttributes(out outputBuffer) outputBuffer {
	if l.SidecarDigest != "" {
		out = out.appendStrings(`" data-core-metadata="`, l.SidecarDigest.GetAlgorithm(), "=", l.SidecarDigest.GetHex())
	} else if l.Sidecar != "" {
		out = out.appendStrings(`" data-core-metadata="true`)
	}
	if !l.Published.IsZero() {
		out = out.appendStrings(`" data-upload-time="`).appendTime(l.Published)
	}
	if l.provenance != "" {
		out = out.appendStrings(`" data-provenance="`, html.EscapeString(l.provenance))
	}
	if l.Yanked {
		out = out.appendStrings(`" data-yanked="`, html.EscapeString(l.yankReason))
	}
	return out
}
