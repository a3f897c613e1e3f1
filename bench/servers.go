package main

import (
	"errors"
	"fmt"
	"log"
	"slices"
	"strconv"
	"strings"
)

// A server is an HTTP server under measurement.
type server struct {
	name  string
	roots map[string]string // base URL by ecosystem ID, with a trailing slash
	token string
	pid   processID
	// isPeer marks a third-party mirror. Its failure omits it from a row, whereas any other failure fails the row.
	isPeer bool
	// ageOnly is set for a mirror that is not required to hide flagged versions.
	ageOnly bool
}

// peerFlag is the value of -peer: mirrors that the user has started.
type peerFlag []*server

func (*peerFlag) String() string { return "" }

func (f *peerFlag) Set(text string) error {
	name, setting, _ := strings.Cut(text, ":")
	key, value, _ := strings.Cut(setting, "=")
	index := slices.IndexFunc(*f, func(s *server) bool { return s.name == name })
	if index < 0 {
		index, *f = len(*f), append(*f, &server{name: name, roots: map[string]string{}, isPeer: true, ageOnly: true})
	}
	if id, err := strconv.Atoi(value); key == "pid" && err == nil {
		(*f)[index].pid = processID(id)
	} else if defaultAccept[key] != "" && strings.HasPrefix(value, "http") {
		(*f)[index].roots[key] = strings.TrimSuffix(value, "/") + "/"
	} else {
		return errors.New("expected NAME:npm=URL, NAME:pypi=URL, NAME:crates=URL or NAME:pid=NUMBER")
	}
	return nil
}

// getMirrors returns the shared Offing server, followed by every peer that serves ecosystem.
func (b *benchmark) getMirrors(ecosystem string) ([]*server, error) {
	o, err := b.getSharedOffing()
	if err != nil {
		return nil, err
	}
	all := []*server{o.server}
	if ecosystem == npm && !b.noVerdaccio {
		verdaccio, err := memoize(b, "verdaccio", func() (*server, error) {
			started, _, err := b.startVerdaccio()
			return started, err
		})
		if err != nil {
			return nil, fmt.Errorf("%w\nuse -no-verdaccio to skip Verdaccio", err)
		}
		all = append(all, verdaccio)
	}
	for _, peer := range b.peers {
		if peer.roots[ecosystem] != "" {
			all = append(all, peer)
		}
	}
	return all, nil
}

// ignorePeerError logs err and returns nil if s is a peer. Otherwise it returns err with the server's name.
func (s *server) ignorePeerError(err error) error {
	if err == nil {
		return nil
	}
	if err = fmt.Errorf("%s: %w", s.name, err); !s.isPeer {
		return err
	}
	log.Print(err)
	return nil
}

// runInterleaved calls measure once for each server in each round, rotating the order so that drift affects all servers
// equally. It returns the samples by server; a failed peer has none. prepare, if not nil, runs before each round.
func runInterleaved[T any](rounds int, servers []*server, prepare func() error, measure func(*server) (T, error)) (map[*server][]T, error) {
	samples, failed := map[*server][]T{}, map[*server]bool{}
	for round := range rounds {
		if prepare != nil {
			if err := prepare(); err != nil {
				return nil, err
			}
		}
		for i := range servers {
			s := servers[(i+round)%len(servers)]
			if failed[s] {
				continue
			}
			sample, err := measure(s)
			if samples[s] = append(samples[s], sample); err != nil {
				samples[s], failed[s] = nil, true
			}
			if err := s.ignorePeerError(err); err != nil {
				return nil, err
			}
		}
	}
	return samples, nil
}

// addServerCells adds a cell to r for each server, with its samples formatted by format.
func addServerCells[T any](r *result, servers []*server, samples map[*server][]T, format func([]T) string) {
	for _, s := range servers {
		if samples[s] == nil {
			r.addCell(s.name, "failed")
		} else {
			r.addCell(s.name, format(samples[s]))
		}
	}
}
