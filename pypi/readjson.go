package pypi

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
	"strconv"

	"offing/internal/lib/jsonscan"
	"offing/registry"
)

// pageScanner reads a JSON project page.
type pageScanner struct {
	jsonscan.Scanner
	// requiresPython is the previous file's value. Most files repeat it, so reusing it avoids an allocation.
	requiresPython string
}

// readJSON parses a PEP 691 page.
func (p *projectPage) readJSON(body []byte) error {
	// Only the fields that are parsed here are rendered, so a duplicate member cannot expose a hidden file.
	var s pageScanner
	s.Reset(body)
	var meta struct {
		APIVersion string `json:"api-version"`
		Status     string `json:"project-status"`
	}
	var status struct {
		Status string `json:"status"`
		Reason string `json:"reason"`
	}
	name := p.project
	// The list only selects the spelling of a version, so an excess of versions without files is ignored.
	addVersion := jsonscan.ElementVisitor[string](func(version *string) error {
		if len(p.versions) < registry.GetMaxEntryCount(len(body)) && len(*version) <= registry.MaxVersionLength {
			p.versions = append(p.versions, *version)
		}
		return nil
	})
	for s.ExpectToken('{'); s.HasNext(); {
		switch string(s.ReadString()) {
		case "meta":
			s.DecodeValue(&meta)
		case "name":
			s.DecodeValue(&name)
		case "versions":
			p.versions = p.versions[:0]
			s.DecodeValue(&addVersion)
		case "project-status":
			s.DecodeValue(&status)
		case "files":
			const typicalEntrySize = 512 // bytes
			p.links = slices.Grow(p.links[:0], len(body)/typicalEntrySize+1)
			for s.ExpectToken('['); s.HasNext(); {
				s.SetError(p.addLink(s.readLink()))
			}
		default:
			s.ReadValue()
		}
	}
	if err := s.Finish(); err != nil {
		return err
	}
	if p.links == nil {
		return errors.New(`the response has no "files" array`)
	}
	if normalizeName(name) != p.project {
		return fmt.Errorf("unexpected project name %.300q", name)
	}
	p.status, p.statusReason = cmp.Or(status.Status, meta.Status), status.Reason
	return checkAPIVersion(meta.APIVersion)
}

func (s *pageScanner) readLink() fileLink {
	l := fileLink{size: -1}
	for s.ExpectToken('{'); s.HasNext(); {
		switch string(s.ReadString()) {
		case "filename":
			l.Name = string(s.ReadString())
		case "url":
			l.Location = string(s.ReadString())
		case "hashes":
			s.readHashes(func(algorithm, sum []byte) { l.updateDigest(&l.Digest, algorithm, sum) })
		case "core-metadata", "dist-info-metadata", "data-dist-info-metadata":
			if kind := s.PeekKind(); kind == '{' || kind == 't' {
				l.Sidecar = sidecarSuffix
			}
			s.readHashes(func(algorithm, sum []byte) { l.updateDigest(&l.SidecarDigest, algorithm, sum) })
		case "requires-python":
			if text := s.ReadString(); string(text) != s.requiresPython {
				s.requiresPython = string(text)
			}
			l.requiresPython = s.requiresPython
		case "size":
			if size, err := strconv.ParseInt(string(s.ReadValue()), 10, 64); err == nil {
				l.size = size
			}
		case "upload-time":
			l.Published = parseTime(s.ReadString())
		case "yanked":
			isTrue := s.PeekKind() == 't'
			l.yankReason = string(s.ReadString())
			l.Yanked = isTrue || l.yankReason != ""
		case "provenance":
			l.provenance = string(s.ReadString())
		default:
			s.ReadValue()
		}
	}
	return l
}

// readHashes calls visit for each member of a "hashes" object. It skips a value of any other kind.
func (s *pageScanner) readHashes(visit func(algorithm, sum []byte)) {
	if s.EnterObject() {
		for s.HasNext() {
			visit(s.ReadString(), s.ReadString())
		}
	}
}
