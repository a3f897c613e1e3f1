package pypi

import (
	"bytes"
	"errors"
	"fmt"
	"net/url"
	"slices"
	"strconv"
	"strings"

	"offing/registry"

	"golang.org/x/net/html"
)

// maxTokenSize limits one tag or text, because the tokenizer allocates tens of bytes for each attribute of a tag.
const maxTokenSize = 128 << 10

// readHTML parses a PEP 503 page and returns the base URL of its links. Any text is valid HTML, so it checks that the
// page is complete and belongs to p.project. A fragment with no html or body element has no closing tag, and counts as
// complete if it ends outside any tag or link.
func (p *projectPage) readHTML(body []byte, baseURL *url.URL) (*url.URL, error) {
	var opened, closed, hasLinks, inLink, isSimplePage, hasBase bool
	p.links = make([]fileLink, 0, min(bytes.Count(body, []byte("href")), registry.GetMaxEntryCount(len(body))))
	tokens := html.NewTokenizer(bytes.NewReader(body))
	tokens.SetMaxBuf(maxTokenSize)
	for kind := tokens.Next(); kind != html.ErrorToken; kind = tokens.Next() {
		if kind == html.TextToken && !hasLinks {
			title, ok := strings.CutPrefix(normalizeName(strings.TrimSpace(string(tokens.Text()))), "links for ")
			isSimplePage = isSimplePage || ok && title == p.project
			continue
		}
		tag, _ := tokens.TagName()
		if kind == html.EndTagToken {
			closed = closed || string(tag) == "body" || string(tag) == "html"
			inLink = inLink && string(tag) != "a"
			continue
		}
		switch string(tag) {
		case "html", "body":
			opened = true
		case "a":
			closed, hasLinks, inLink = false, true, true
			if err := p.addLink(readAnchor(tokens)); err != nil {
				return nil, err
			}
		case "base":
			if href, _ := readAttributes(tokens, "href", ""); href != "" && !hasBase {
				if base, err := baseURL.Parse(href); err == nil {
					baseURL, hasBase = base, true
				}
			}
		case "meta":
			switch name, content := readAttributes(tokens, "name", "content"); name {
			case "pypi:repository-version":
				if err := checkAPIVersion(content); err != nil {
					return nil, err
				}
				isSimplePage = true
			case "pypi:project-status":
				p.status = content
			case "pypi:project-status-reason":
				p.statusReason = content
			}
		}
	}
	if errors.Is(tokens.Err(), html.ErrBufferExceeded) {
		return nil, fmt.Errorf("a tag or a text is longer than %d bytes", maxTokenSize)
	}
	isCompleteFragment := !opened && !inLink && hasLinks && bytes.HasSuffix(bytes.TrimSpace(body), []byte(">"))
	if !closed && !isCompleteFragment {
		return nil, errors.New("the response is truncated or is not a simple index page: no </body> or </html> follows the links")
	}
	isProjectFile := func(l fileLink) bool {
		remainder, ok := cutProjectPrefix(l.Name, p.project)
		return ok && (strings.HasSuffix(remainder, ".whl") || strings.HasSuffix(remainder, ".egg") || archiveSuffixPattern().MatchString(remainder))
	}
	if empty := isSimplePage && !hasLinks; !empty && !slices.ContainsFunc(p.links, isProjectFile) {
		return nil, errors.New("the response is not a simple index page: it links to none of the project's files")
	}
	return baseURL, nil
}

// readAttributes returns the values of two attributes of the current tag.
func readAttributes(tokens *html.Tokenizer, firstKey, secondKey string) (first, second string) {
	for key, value, _ := tokens.TagAttr(); key != nil; key, value, _ = tokens.TagAttr() {
		switch string(key) {
		case firstKey:
			first = string(value)
		case secondKey:
			second = string(value)
		}
	}
	return first, second
}

// readAnchor parses the attributes of an <a> element. Like pip and uv, it takes the file name from href.
func readAnchor(tokens *html.Tokenizer) fileLink {
	l := fileLink{size: -1}
	for key, value, _ := tokens.TagAttr(); key != nil; key, value, _ = tokens.TagAttr() {
		switch string(key) {
		case "href":
			location, fragment, _ := bytes.Cut(bytes.TrimSpace(value), []byte("#"))
			l.Location = string(location)
			path, _, _ := strings.Cut(l.Location, "?")
			l.Name, _ = url.PathUnescape(path[strings.LastIndexByte(path, '/')+1:]) // On error the name is empty, and resolveLinks drops the link.
			for pair := range bytes.SplitSeq(fragment, []byte("&")) {
				algorithm, sum, _ := bytes.Cut(pair, []byte("="))
				l.updateDigest(&l.Digest, algorithm, sum)
			}
		case "data-core-metadata", "data-dist-info-metadata":
			if string(value) != "false" {
				l.Sidecar = sidecarSuffix
				algorithm, sum, _ := bytes.Cut(value, []byte("="))
				l.updateDigest(&l.SidecarDigest, algorithm, sum)
			}
		case "data-requires-python":
			l.requiresPython = string(value)
		case "data-yanked":
			l.Yanked, l.yankReason = true, string(value)
		case "data-upload-time":
			l.Published = parseTime(value)
		case "data-size":
			if size, err := strconv.ParseInt(string(value), 10, 64); err == nil {
				l.size = size
			}
		case "data-provenance":
			l.provenance = string(value)
		}
	}
	return l
}
