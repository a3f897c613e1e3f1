package osv

import (
	"bytes"
	"encoding/binary"
	"errors"
	"fmt"
	"hash/crc32"
	"hash/maphash"
	"iter"
	"maps"
	"math/bits"
	"slices"
	"sort"
	"sync/atomic"

	"golang.org/x/sync/errgroup"
)

// Ecosystem describes how to interpret the records of one ecosystem.
type Ecosystem struct {
	// ID is the name of the ecosystem in commands, such as "pypi". Default: Name.
	ID string
	// Name is OSV's name for the ecosystem, such as "PyPI".
	Name string
	// IsOptional delays the first sync until Feed.ActivateEcosystem is called or the store has the ecosystem's advisories.
	IsOptional bool
	// NormalizeName maps every spelling of a package name to the same string. If it is nil, names must match exactly.
	NormalizeName func(name string) string
	// CompareVersions orders versions. If it is nil, osv-scalibr's order for Name applies.
	CompareVersions func(a, b string) int
}

func (e Ecosystem) normalizeName(name string) string {
	if e.NormalizeName == nil {
		return name
	}
	return e.NormalizeName(name)
}

const (
	// indexMagic ends with the format version. Increment it when the layout changes.
	indexMagic = "offing osv index 2\n"
	// Increment parserRevision when a record would be encoded differently. A stored index then stays in effect until
	// the archive has been read again.
	parserRevision = 1
	// maxIndexSize is more than ten times the size of npm's index.
	maxIndexSize = 256 << 20
)

var errCorruptObject = errors.New("corrupt, or written in another format")

// Index holds the advisories of one ecosystem. It is immutable and safe for concurrent use. A nil Index is empty.
type Index struct {
	ecosystem    Ecosystem
	versionOrder versionOrder
	// data is also the stored format: indexMagic, the ecosystem name, the length-prefixed entries sorted by ID, and a
	// CRC-32 of everything before it.
	data      []byte
	offsets   []uint32 // the position in data of each entry's length
	byName    hashIndex
	byAlias   hashIndex
	liveCount int
}

// entryBudget limits the total size of the entries that are read for one index. It is safe for concurrent use.
type entryBudget struct{ usedBytes atomic.Int64 }

func (b *entryBudget) addEntry(e entry) error {
	const sliceHeaderSize = 24
	if b.usedBytes.Add(int64(len(e))+sliceHeaderSize) > maxIndexSize {
		return fmt.Errorf("%w: the records exceed %d MiB", errTooLarge, maxIndexSize>>20)
	}
	return nil
}

// CompileIndex builds an index from the raw OSV records that readFeed passes to addRecord, for a feed that OSV does not
// export. addRecord does not retain raw, and fails if it is unreadable.
func CompileIndex(ecosystem Ecosystem, readFeed func(addRecord func(raw []byte) error) error) (*Index, error) {
	var entries []entry
	var budget entryBudget
	err := readFeed(func(raw []byte) error {
		r, err := readRecord(ecosystem, raw)
		if err != nil {
			return fmt.Errorf("%s advisory %d: %w", ecosystem.Name, len(entries)+1, err)
		}
		entries = append(entries, r.encodeEntry(ecosystem.Name))
		return budget.addEntry(entries[len(entries)-1])
	})
	if err != nil {
		return nil, err
	}
	return openIndex(ecosystem, encodeIndex(ecosystem.Name, deduplicateByID(entries), entry.getSince))
}

// encodeIndex returns the stored format of entries, which must be sorted by ID. Each entry's since field is set to the
// result of since.
func encodeIndex(ecosystem string, entries []entry, since func(entry) int64) []byte {
	header := appendString([]byte(indexMagic), ecosystem)
	size := len(header) + crc32.Size
	var scratch [binary.MaxVarintLen64]byte
	for _, e := range entries {
		size += len(appendCount(scratch[:0], len(e))) + len(e)
	}
	data := append(make([]byte, 0, size), header...)
	for _, e := range entries {
		data = append(appendCount(data, len(e)), e[:sinceOffset]...)
		data = append(appendInt64(data, since(e)), e[flagsOffset:]...)
	}
	return appendChecksum(data)
}

// openIndex validates data and builds the lookup tables. The Index retains data.
func openIndex(ecosystem Ecosystem, data []byte) (*Index, error) {
	if len(data) > maxIndexSize {
		return nil, fmt.Errorf("the %s advisories exceed %d MiB", ecosystem.Name, maxIndexSize>>20)
	}
	header := appendString([]byte(indexMagic), ecosystem.Name)
	body, ok := verifyChecksum(data)
	if !ok || !bytes.HasPrefix(body, header) {
		return nil, errCorruptObject
	}
	x := &Index{ecosystem: ecosystem, versionOrder: versionOrder{ecosystem.Name, ecosystem.CompareVersions}, data: data}
	const typicalEntrySize = 64
	x.offsets = make([]uint32, 0, len(body)/typicalEntrySize)
	for c := (entryReader{remaining: body[len(header):]}); len(c.remaining) > 0; {
		x.offsets = append(x.offsets, uint32(len(body)-len(c.remaining))) //nolint:gosec // Below maxIndexSize.
		if len(c.readBytes()) <= idOffset {
			return nil, errCorruptObject
		}
	}
	// The two tables are built concurrently, because they are most of the time of a restart.
	var group errgroup.Group
	group.Go(x.buildAliasTable)
	x.buildNameTable()
	if err := group.Wait(); err != nil {
		return nil, err
	}
	return x, nil
}

// buildAliasTable sets x.byAlias. It fails if an entry's keys are malformed, or the IDs are not in ascending order.
func (x *Index) buildAliasTable() error {
	x.byAlias = hashIndex{seed: maphash.MakeSeed()}
	var previous []byte
	for i := range x.offsets {
		e := x.getEntry(i)
		tail, id := e.visitKeys(func(alias []byte) { x.byAlias.addKey(string(alias), i) }, ignoreKey), e.getID()
		if tail.failed || bytes.Compare(previous, id) >= 0 {
			return errCorruptObject
		}
		previous = id
	}
	x.byAlias.sortRows()
	return nil
}

// buildNameTable sets x.byName and x.liveCount.
func (x *Index) buildNameTable() {
	table := hashIndex{seed: maphash.MakeSeed()}
	liveCount := 0
	for i := range x.offsets {
		isLive := false
		// A stored index may contain names that are not normalized.
		x.getEntry(i).visitKeys(ignoreKey, func(name []byte) {
			table.addKey(x.ecosystem.normalizeName(string(name)), i)
			isLive = true
		})
		if isLive {
			liveCount++
		}
	}
	table.sortRows()
	x.byName, x.liveCount = table, liveCount
}

// Len returns the number of records, excluding withdrawn ones.
func (x *Index) Len() int {
	if x == nil {
		return 0
	}
	return x.liveCount
}

// ListAffectedPackages returns the sorted names of the packages that the record id or any of its transitive aliases
// affects. Compare the names through Ecosystem.NormalizeName.
func (x *Index) ListAffectedPackages(id string) []string {
	if x == nil {
		return nil
	}
	names := map[string]bool{}
	seen := map[string]bool{}
	var queue []string
	visit := func(id []byte) {
		if !seen[string(id)] {
			seen[string(id)] = true
			queue = append(queue, string(id))
		}
	}
	visit([]byte(id))
	for ; len(queue) > 0; queue = queue[1:] {
		for _, e := range x.findByIDOrAlias(queue[0]) {
			visit(e.getID())
			e.visitKeys(visit, func(name []byte) { names[string(name)] = true })
		}
	}
	return slices.Sorted(maps.Keys(names))
}

// findByIDOrAlias returns the entries that have id as their ID or as an alias.
func (x *Index) findByIDOrAlias(id string) []entry {
	var found []entry
	if e := x.findEntry([]byte(id)); e != nil {
		found = append(found, e)
	}
	for i := range x.byAlias.findCandidates(id) {
		x.getEntry(i).visitKeys(func(alias []byte) {
			if string(alias) == id {
				found = append(found, x.getEntry(i))
			}
		}, ignoreKey)
	}
	return found
}

func (x *Index) getEntry(i int) entry {
	c := entryReader{remaining: x.data[x.offsets[i]:]}
	return c.readBytes()
}

// listEntries returns every entry, including withdrawn ones, sorted by ID.
func (x *Index) listEntries() []entry {
	if x == nil {
		return nil
	}
	entries := make([]entry, len(x.offsets))
	for i := range entries {
		entries[i] = x.getEntry(i)
	}
	return entries
}

// findEntry returns the entry with the given ID, or nil.
func (x *Index) findEntry(id []byte) entry {
	if x == nil {
		return nil
	}
	i, found := sort.Find(len(x.offsets), func(i int) int { return bytes.Compare(id, x.getEntry(i).getID()) })
	if !found {
		return nil
	}
	return x.getEntry(i)
}

// listChangedPackages returns the packages whose matches may differ between two indexes.
func listChangedPackages(before, after *Index) []string {
	names := map[string]bool{}
	addName := func(name []byte) { names[string(name)] = true }
	for i, j := 0, 0; i < len(before.offsets) || j < len(after.offsets); {
		var a, b entry
		if i < len(before.offsets) {
			a = before.getEntry(i)
		}
		if j < len(after.offsets) {
			b = after.getEntry(j)
		}
		var changed entry
		switch {
		case bytes.Equal(a, b):
			i, j = i+1, j+1
			continue
		case b == nil || a != nil && bytes.Compare(a.getID(), b.getID()) <= 0:
			changed, i = a, i+1
		default:
			changed, j = b, j+1
		}
		changed.visitKeys(ignoreKey, addName)
		// The existence of a malware record affects the records that list it as an alias.
		for _, e := range after.findByIDOrAlias(string(changed.getID())) {
			e.visitKeys(ignoreKey, addName)
		}
	}
	return slices.Sorted(maps.Keys(names))
}

// hashIndex maps keys to entry numbers without storing the keys. Each row is the high 32 bits of a key's hash and the
// entry number, so the garbage collector has no pointers to scan.
type hashIndex struct {
	seed maphash.Seed
	rows []uint64
	// unsortedRows holds the added rows until sortRows. Chunks of one size allocate less than a growing slice does.
	unsortedRows [][]uint64
}

const low32Mask = 1<<32 - 1

func (h *hashIndex) addKey(key string, entry int) {
	const chunkSize = 1024
	if count := len(h.unsortedRows); count == 0 || len(h.unsortedRows[count-1]) == chunkSize {
		h.unsortedRows = append(h.unsortedRows, make([]uint64, 0, chunkSize))
	}
	chunk := &h.unsortedRows[len(h.unsortedRows)-1]
	*chunk = append(*chunk, maphash.String(h.seed, key)&^low32Mask|uint64(entry)) //nolint:gosec // Never negative.
}

func (h *hashIndex) sortRows() {
	// The hashes are uniform, so distributing the rows by their high bits leaves a few to sort in each bucket. One
	// comparison sort of all rows would be the largest part of a restart.
	rowCount := 0
	for _, chunk := range h.unsortedRows {
		rowCount += len(chunk)
	}
	bucketBits := bits.Len(uint(rowCount) / 8)
	getBucket := func(row uint64) uint64 { return row >> (64 - bucketBits) }
	offsets := make([]int, 1<<bucketBits+1)
	for _, chunk := range h.unsortedRows {
		for _, row := range chunk {
			offsets[getBucket(row)+1]++
		}
	}
	for i := 1; i < len(offsets); i++ {
		offsets[i] += offsets[i-1]
	}
	sorted := make([]uint64, rowCount)
	for _, chunk := range h.unsortedRows {
		for _, row := range chunk {
			sorted[offsets[getBucket(row)]] = row
			offsets[getBucket(row)]++
		}
	}
	start := 0
	for _, end := range offsets {
		slices.Sort(sorted[start:end])
		start = end
	}
	h.rows, h.unsortedRows = slices.Compact(sorted), nil
}

// findCandidates yields, in ascending order, the numbers of the entries that may have key.
func (h *hashIndex) findCandidates(key string) iter.Seq[int] {
	return func(yield func(int) bool) {
		hash := maphash.String(h.seed, key) &^ low32Mask
		i, _ := slices.BinarySearch(h.rows, hash)
		for i < len(h.rows) && h.rows[i]&^low32Mask == hash && yield(int(h.rows[i]&low32Mask)) {
			i++
		}
	}
}

func (x *Index) getEncoded() []byte {
	if x == nil {
		return nil
	}
	return x.data
}

func (x *Index) isEqual(other *Index) bool {
	return x == other || bytes.Equal(x.getEncoded(), other.getEncoded())
}
