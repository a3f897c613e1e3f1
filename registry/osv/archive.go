package osv

import (
	"bufio"
	"bytes"
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"hash/crc32"
	"io"
	"path"
	"runtime"
	"strings"
	"sync"

	"github.com/klauspost/compress/flate"
	"golang.org/x/sync/errgroup"
)

// Limits on an export. Each is far above the size of OSV's real export.
const (
	maxArchiveSize      = 4 << 30
	maxRecordSize       = 32 << 20
	maxRecords          = 5_000_000
	maxUnreadable       = 1000
	maxMemberNameLength = 512
	// maxDeflateRatio is the highest compression ratio that the deflate format can reach.
	maxDeflateRatio = 1032
	// Records above largeRecordSize are parsed one at a time.
	largeRecordSize = 1 << 20
	// An archive may decompress to maxRecordSize plus maxExpansion times its own size.
	maxExpansion = 100
)

var (
	errCorrupt  = errors.New("truncated or corrupt")
	errTooLarge = errors.New("too large")
)

// archiveContents is the result of readArchive.
type archiveContents struct {
	entries    []entry          // sorted by ID
	unreadable map[string]error // keyed by the ID in the file name
}

// readArchive parses every record of an all.zip in parallel. It calls progress with the number of archive bytes
// processed.
func readArchive(ctx context.Context, ecosystem Ecosystem, archive *io.SectionReader, progress func(done int64)) (archiveContents, error) {
	group, ctx := errgroup.WithContext(ctx)
	batches := make(chan []zipMember, 4)
	group.Go(func() error {
		defer close(batches)
		return listRecords(archive, func(batch []zipMember) error {
			select {
			case batches <- batch:
				progress(batch[0].offset)
				return nil
			case <-ctx.Done():
				return ctx.Err()
			}
		})
	})
	all := archiveContents{unreadable: map[string]error{}}
	var budget entryBudget
	var resultMu, largeRecordMu sync.Mutex
	addMember := func(reader *memberReader, m zipMember) error {
		if max(m.size, m.compressedSize) > largeRecordSize {
			largeRecordMu.Lock()
			defer largeRecordMu.Unlock()
			reader = &memberReader{archive: archive} // Its buffers are not reused.
		}
		raw, err := reader.readMember(m)
		if err != nil {
			return fmt.Errorf("%q is %w: %w", m.name, errCorrupt, err)
		}
		r, err := readRecord(ecosystem, raw)
		e := r.encodeEntry(ecosystem.Name)
		resultMu.Lock()
		defer resultMu.Unlock()
		if err == nil {
			all.entries = append(all.entries, e)
			return budget.addEntry(e)
		}
		// The JSON error is dropped, because it can retain the whole record.
		err = fmt.Errorf("%.200s", err.Error())
		if all.unreadable[strings.TrimSuffix(path.Base(m.name), path.Ext(m.name))] = err; len(all.unreadable) > maxUnreadable {
			return fmt.Errorf("%w: more than %d records are unreadable, such as %q: %w", errCorrupt, maxUnreadable, m.name, err)
		}
		return nil
	}
	for range min(runtime.GOMAXPROCS(0), 8) {
		group.Go(func() error {
			reader := &memberReader{archive: archive}
			for batch := range batches {
				for _, m := range batch {
					if err := addMember(reader, m); err != nil {
						return err
					}
				}
			}
			return nil
		})
	}
	if err := group.Wait(); err != nil {
		return archiveContents{}, err
	}
	all.entries = deduplicateByID(all.entries)
	return all, nil
}

// listRecords calls emit with batches of the archive's record files, and enforces the size and count limits.
func listRecords(archive *io.SectionReader, emit func([]zipMember) error) error {
	var batch []zipMember
	remainingBytes := maxRecordSize + maxExpansion*archive.Size()
	records, others := 0, 0
	err := walkZip(archive, func(m zipMember) error {
		// Skip directories, and the dot files that macOS adds when it compresses a directory.
		if strings.HasSuffix(m.name, "/") || strings.HasPrefix(path.Base(m.name), ".") {
			return nil
		}
		if !strings.EqualFold(path.Ext(m.name), ".json") {
			others++
			return nil
		}
		records++
		if remainingBytes -= max(m.size, m.compressedSize); m.size > maxRecordSize || m.compressedSize > 2*maxRecordSize || remainingBytes < 0 || records > maxRecords {
			return fmt.Errorf("%w after decompression, at %q", errTooLarge, m.name)
		}
		if batch = append(batch, m); len(batch) < 256 {
			return nil
		}
		full := batch
		batch = make([]zipMember, 0, len(full))
		return emit(full)
	})
	switch {
	case err != nil:
		return err
	case records == 0 && others > 0:
		return errors.New("the archive contains files but no .json records")
	case len(batch) > 0:
		return emit(batch)
	}
	return nil
}

// zipMember is one file of a zip archive.
type zipMember struct {
	name                         string
	method                       uint16
	crc                          uint32
	offset, compressedSize, size int64
}

// walkZip calls visit for each member of the archive's central directory (PKWARE APPNOTE, 4.3). archive/zip would load
// the whole directory, which for 250,000 records takes several times the memory of the finished index.
func walkZip(archive *io.SectionReader, visit func(zipMember) error) error {
	le := binary.LittleEndian
	start, size, count, err := findCentralDirectory(archive)
	if err != nil {
		return err
	}
	directory := bufio.NewReaderSize(io.NewSectionReader(archive, start, size), int(min(size, 64<<10)))
	head, tail := make([]byte, 46), make([]byte, min(size, 3<<16))
	for range count {
		if _, err := io.ReadFull(directory, head); err != nil || string(head[:4]) != "PK\x01\x02" {
			return errCorrupt
		}
		nameSize, extraSize, commentSize := int(le.Uint16(head[28:])), int(le.Uint16(head[30:])), int(le.Uint16(head[32:]))
		tailSize := nameSize + extraSize + commentSize
		if nameSize > maxMemberNameLength || tailSize > len(tail) {
			return errCorrupt
		}
		if _, err := io.ReadFull(directory, tail[:tailSize]); err != nil {
			return errCorrupt
		}
		m := zipMember{
			name: string(tail[:nameSize]), method: le.Uint16(head[10:]), crc: le.Uint32(head[16:]),
			compressedSize: int64(le.Uint32(head[20:])), size: int64(le.Uint32(head[24:])), offset: int64(le.Uint32(head[42:])),
		}
		m.applyZip64Extra(tail[nameSize : nameSize+extraSize])
		// No checksum covers a name, and a corrupt name could hide a record. So compare it with the name in the local
		// header: here for a file that will be skipped, and otherwise in readMember.
		if m.size < 0 || m.compressedSize < 0 || m.offset < 0 || !m.isRecordFile() && !m.hasLocalName(archive) {
			return errCorrupt
		}
		if err := visit(m); err != nil {
			return err
		}
	}
	if _, err := directory.ReadByte(); err == nil {
		return errCorrupt
	}
	return nil
}

func (m zipMember) isRecordFile() bool {
	return strings.HasSuffix(m.name, ".json") && !strings.HasPrefix(path.Base(m.name), ".")
}

const localHeaderSize = 30

func (m zipMember) hasLocalName(archive io.ReaderAt) bool {
	name := make([]byte, len(m.name))
	_, err := archive.ReadAt(name, m.offset+localHeaderSize)
	return err == nil && string(name) == m.name
}

// applyZip64Extra reads the fields that overflowed 32 bits from the zip64 extra field.
func (m *zipMember) applyZip64Extra(extra []byte) {
	le := binary.LittleEndian
	for len(extra) >= 4 {
		tag, body := le.Uint16(extra), extra[4:min(len(extra), 4+int(le.Uint16(extra[2:])))]
		extra = extra[4+len(body):]
		for _, field := range []*int64{&m.size, &m.compressedSize, &m.offset} {
			if tag == 1 && *field == low32Mask && len(body) >= 8 {
				*field, body = readInt64(body), body[8:]
			}
		}
	}
}

func findCentralDirectory(archive *io.SectionReader) (start, size, count int64, err error) {
	const endSize, locatorSize, end64Size = 22, 20, 56
	le := binary.LittleEndian
	tail := make([]byte, min(archive.Size(), locatorSize+endSize+1<<16))
	tailAt := archive.Size() - int64(len(tail))
	if _, err := io.ReadFull(io.NewSectionReader(archive, tailAt, int64(len(tail))), tail); err != nil {
		return 0, 0, 0, err
	}
	i := bytes.LastIndex(tail, []byte("PK\x05\x06"))
	if i < 0 || len(tail)-i < endSize {
		return 0, 0, 0, fmt.Errorf("not a zip archive, or %w", errCorrupt)
	}
	end := tailAt + int64(i)
	count, size, start = int64(le.Uint16(tail[i+10:])), int64(le.Uint32(tail[i+12:])), int64(le.Uint32(tail[i+16:]))
	if locator := tail[max(0, i-locatorSize):i]; len(locator) == locatorSize && string(locator[:4]) == "PK\x06\x07" {
		end = readInt64(locator[8:])
		end64 := make([]byte, end64Size)
		if _, err := archive.ReadAt(end64, end); err != nil || string(end64[:4]) != "PK\x06\x06" {
			return 0, 0, 0, errCorrupt
		}
		count, size, start = readInt64(end64[32:]), readInt64(end64[40:]), readInt64(end64[48:])
	}
	if start < 0 || size < 0 || size > archive.Size() || start+size != end {
		return 0, 0, 0, errCorrupt
	}
	return start, size, count, nil
}

// memberReader decompresses members sequentially and reuses its buffers.
type memberReader struct {
	archive    *io.SectionReader
	inflater   io.ReadCloser
	compressed bytes.Reader
	in, out    []byte
}

// readMember returns the content of m after verifying its CRC. The result is valid until the next call.
func (r *memberReader) readMember(m zipMember) ([]byte, error) {
	if m.compressedSize > r.archive.Size() || m.size > maxDeflateRatio*m.compressedSize {
		return nil, errors.New("the declared size is impossible")
	}
	le := binary.LittleEndian
	header := resizeBuffer(&r.in, int64(localHeaderSize+len(m.name)))
	if _, err := r.archive.ReadAt(header, m.offset); err != nil {
		return nil, err
	}
	if string(header[:4]) != "PK\x03\x04" || string(header[localHeaderSize:]) != m.name {
		return nil, errors.New("the local header does not match the central directory")
	}
	at := m.offset + localHeaderSize + int64(le.Uint16(header[26:])) + int64(le.Uint16(header[28:]))
	raw := resizeBuffer(&r.in, m.compressedSize)
	if _, err := r.archive.ReadAt(raw, at); err != nil {
		return nil, err
	}
	switch m.method {
	case 0: // stored
	case 8: // deflated
		r.compressed.Reset(raw)
		if r.inflater == nil {
			r.inflater = flate.NewReader(&r.compressed)
		}
		if err := r.inflater.(flate.Resetter).Reset(&r.compressed, nil); err != nil {
			return nil, err
		}
		raw = resizeBuffer(&r.out, m.size)
		if _, err := io.ReadFull(r.inflater, raw); err != nil {
			return nil, err
		}
	default:
		return nil, fmt.Errorf("compression method %d is not deflate", m.method)
	}
	if crc32.ChecksumIEEE(raw) != m.crc {
		return nil, errors.New("the CRC-32 does not match")
	}
	return raw, nil
}

func resizeBuffer(buffer *[]byte, size int64) []byte {
	if int64(cap(*buffer)) < size {
		*buffer = make([]byte, size)
	}
	return (*buffer)[:size]
}
