package gomod

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"sync/atomic"
	"time"

	"golang.org/x/mod/sumdb/note"
	"golang.org/x/mod/sumdb/tlog"
	"golang.org/x/sync/errgroup"

	"offing/internal/lib/flight"
	"offing/internal/lib/memcache"
	"offing/registry/upstream"
)

const (
	latestPath   = "latest"
	lookupPrefix = "lookup/"
	// tileHeight is the height of the tiles that the go command requests.
	tileHeight = 8
	// maxResponseSize limits one response of the checksum database, and cacheSize each of its two caches, in bytes.
	maxResponseSize = 1 << 20
	cacheSize       = 8 << 20
	// fetchTimeout limits a request that several callers share.
	fetchTimeout = time.Minute
)

// checksumDB is a client of a checksum database that verifies every record against the signed tree. sumdb.Client does
// not return record numbers, and caches results and errors without limit. It is safe for concurrent use.
type checksumDB struct {
	verifier note.Verifier
	// direct is the database itself. proxy, unless it is nil, is used instead if it relays the database.
	direct, proxy *upstream.Server
	usesProxy     atomic.Pointer[bool]
	now           func() time.Time

	// tree is the largest verified tree. Every other tree must be consistent with it.
	tree atomic.Pointer[tlog.Tree]
	// records and tiles hold only verified responses, by path.
	records *memcache.Cache[string, *checksumRecord]
	tiles   *memcache.Cache[string, []byte]
	fetches flight.Map[string, document]
}

// checksumRecord is the verified record of one version. It is immutable.
type checksumRecord struct {
	// number is the record's position in the append-only log.
	number           int64
	zipHash, modHash string
	// earliestSeenAt and seenAt bound the time at which the response was generated.
	earliestSeenAt, seenAt time.Time
	response               []byte
}

func newChecksumDB(verifier note.Verifier, direct, proxy *upstream.Server, now func() time.Time) *checksumDB {
	pool := &memcache.Pool{}
	db := &checksumDB{
		verifier: verifier, direct: direct, proxy: proxy, now: now,
		records: memcache.New[string, *checksumRecord](pool, cacheSize), tiles: memcache.New[string, []byte](pool, cacheSize),
	}
	db.tree.Store(&tlog.Tree{})
	return db
}

// fetchResponse requests path once for all concurrent callers.
func (db *checksumDB) fetchResponse(ctx context.Context, path string) (document, error) {
	return db.fetches.JoinOrStart(path, func() (document, error) {
		ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), fetchTimeout)
		defer cancel()
		server, prefix, err := db.selectServer(ctx)
		if err != nil {
			return document{}, err
		}
		return fetchDocument(ctx, server, prefix+path, maxResponseSize, db.now().UTC())
	}).Wait(ctx)
}

// selectServer returns the server and the path prefix of the database. Like the go command, it prefers the proxy.
func (db *checksumDB) selectServer(ctx context.Context) (_ *upstream.Server, prefix string, err error) {
	prefix = "sumdb/" + db.verifier.Name() + "/"
	if db.proxy != nil && db.usesProxy.Load() == nil {
		if _, err = fetchDocument(ctx, db.proxy, prefix+"supported", maxResponseSize, time.Time{}); err != nil && !upstream.IsNotFound(err) {
			return nil, "", err
		}
		db.usesProxy.Store(new(err == nil))
	}
	if db.proxy != nil && *db.usesProxy.Load() {
		return db.proxy, prefix, nil
	}
	return db.direct, "", nil
}

// readResponse returns a verified tile from the cache, or else the unverified response to path.
func (db *checksumDB) readResponse(ctx context.Context, path string) ([]byte, error) {
	if data, ok := db.tiles.GetValue(path); ok {
		return data, nil
	}
	response, err := db.fetchResponse(ctx, path)
	return response.body, err
}

// lookUpRecord returns the record of a version. The database appends a record for a version that it has not seen. The
// error satisfies upstream.IsNotFound only if the version does not exist.
func (db *checksumDB) lookUpRecord(ctx context.Context, name, version string) (*checksumRecord, error) {
	key, err := escapeVersionPath(name, "@", version)
	if err != nil {
		return nil, err
	}
	return db.records.GetOrBuild(ctx, key, func() (*checksumRecord, int64, error) {
		ctx := context.WithoutCancel(ctx)
		response, err := db.fetchResponse(ctx, lookupPrefix+key)
		if err != nil {
			return nil, 0, fmt.Errorf("checksum database: %w", err)
		}
		record, err := db.verifyRecord(ctx, name, version, response)
		if upstream.IsNotFound(err) {
			err = errors.New("a tile is missing")
		}
		if err != nil {
			return nil, 0, fmt.Errorf("cannot verify the checksum database's record of %s@%s: %w", name, version, err)
		}
		return record, int64(cap(record.response)), nil
	})
}

func (db *checksumDB) verifyRecord(ctx context.Context, name, version string, response document) (*checksumRecord, error) {
	number, text, signedTree, err := tlog.ParseRecord(response.body)
	if err != nil {
		return nil, err
	}
	tree, err := db.parseSignedTree(signedTree)
	if err != nil {
		return nil, err
	}
	if tree, err = db.mergeTree(ctx, tree); err != nil {
		return nil, err
	}
	if number < 0 || number >= tree.N {
		return nil, fmt.Errorf("record %d is outside the signed tree of size %d", number, tree.N)
	}
	hashes, err := tlog.TileHashReader(tree, tileReader{ctx, db}).ReadHashes([]int64{tlog.StoredHashIndex(0, number)})
	if err != nil {
		return nil, err
	}
	if hashes[0] != tlog.RecordHash(text) {
		return nil, fmt.Errorf("record %d does not match the signed tree", number)
	}
	record := &checksumRecord{number: number, earliestSeenAt: response.earliest, seenAt: response.latest, response: response.body}
	for line := range strings.Lines(string(text)) {
		if hash, ok := strings.CutPrefix(line, name+" "+version+" h1:"); ok {
			record.zipHash = "h1:" + strings.TrimSpace(hash)
		} else if hash, ok := strings.CutPrefix(line, name+" "+version+"/go.mod h1:"); ok {
			record.modHash = "h1:" + strings.TrimSpace(hash)
		}
	}
	if record.zipHash == "" || record.modHash == "" {
		return nil, fmt.Errorf("record %d lacks the version's hashes", number)
	}
	return record, nil
}

func (db *checksumDB) parseSignedTree(signedTree []byte) (tlog.Tree, error) {
	opened, err := note.Open(signedTree, note.VerifierList(db.verifier))
	if err != nil {
		return tlog.Tree{}, fmt.Errorf("the tree is not signed with the key in go.sumdb: %w", err)
	}
	return tlog.ParseTree([]byte(opened.Text))
}

// fetchTreeSize returns the number of records in the latest signed tree, which may lag the log by some minutes.
func (db *checksumDB) fetchTreeSize(ctx context.Context) (int64, error) {
	response, err := db.fetchResponse(ctx, latestPath)
	if err != nil {
		return 0, err
	}
	tree, err := db.parseSignedTree(response.body)
	return tree.N, err
}

// mergeTree verifies that tree and db.tree are states of one log, and makes the larger one db.tree and returns it.
func (db *checksumDB) mergeTree(ctx context.Context, tree tlog.Tree) (tlog.Tree, error) {
	for {
		known := db.tree.Load()
		smaller, larger := tree, *known
		if smaller.N > larger.N {
			smaller, larger = larger, smaller
		}
		if smaller.N > 0 && smaller != larger {
			hash, err := tlog.TreeHash(smaller.N, tlog.TileHashReader(larger, tileReader{ctx, db}))
			if err != nil {
				return larger, err
			}
			if hash != smaller.Hash {
				return larger, fmt.Errorf("the database has signed inconsistent trees of sizes %d and %d", smaller.N, larger.N)
			}
		}
		if larger == *known || db.tree.CompareAndSwap(known, &larger) {
			return larger, nil
		}
	}
}

// tileReader implements tlog.TileReader for one request.
type tileReader struct {
	ctx context.Context
	db  *checksumDB
}

func (tileReader) Height() int { return tileHeight }

func (r tileReader) ReadTiles(tiles []tlog.Tile) ([][]byte, error) {
	data := make([][]byte, len(tiles))
	var group errgroup.Group
	for i, tile := range tiles {
		group.Go(func() (err error) {
			data[i], err = r.db.readResponse(r.ctx, tile.Path())
			// A server may delete a partial tile once the full tile exists.
			if size := tile.W * tlog.HashSize; upstream.IsNotFound(err) && tile.W < 1<<tile.H {
				tile.W = 1 << tile.H
				data[i], err = r.db.readResponse(r.ctx, tile.Path())
				data[i] = data[i][:min(size, len(data[i]))]
			}
			return err
		})
	}
	return data, group.Wait()
}

func (r tileReader) SaveTiles(tiles []tlog.Tile, data [][]byte) {
	for i, tile := range tiles {
		r.db.tiles.SetValue(tile.Path(), data[i], int64(cap(data[i])))
	}
}
