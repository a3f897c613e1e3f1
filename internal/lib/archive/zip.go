package archive

import (
	"archive/zip"
	"bufio"
	"cmp"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"math"
	"slices"
	"strings"
	"sync"

	"github.com/klauspost/compress/flate"
)

// maxDirectorySize limits the central directory, which is held in memory.
const maxDirectorySize = 16 << 20

// Constants of the ZIP format. A size excludes the variable-length fields of its record.
const (
	localHeaderSignature, centralHeaderSignature = "PK\x03\x04", "PK\x01\x02"
	descriptorSignature, endRecordSignature      = "PK\x07\x08", "PK\x05\x06"
	localHeaderSize, centralHeaderSize           = 30, 46
	endRecordSize, zip64EndRecordsSize           = 22, 56 + 20
	zip64ExtraID, unicodePathExtraID             = 0x0001, 0x7075
	descriptorFlag                               = 1 << 3
)

var flateReaders = sync.Pool{New: func() any { return flate.NewReader(strings.NewReader("")) }}

// zipEntry is an entry of the central directory.
type zipEntry struct {
	*zip.File
	dataOffset int64
}

// walkZip reads the entries that the central directory lists, as pip does. A streaming reader such as uv follows the
// local headers instead, so it also checks that those describe the same entries and leave no gap.
func (w *walker) walkZip(size int64) error {
	directory, err := w.readZipDirectory(size)
	if err != nil {
		return err
	}
	entries, directorySize := make([]zipEntry, len(directory.File)), int64(endRecordSize+len(directory.Comment))
	for i, file := range directory.File {
		if err := w.countEntry(int64(file.UncompressedSize64)); err != nil {
			return err
		}
		offset, err := file.DataOffset()
		if err != nil || offset > size || file.CompressedSize64 > uint64(size-offset) {
			return cmp.Or(err, zip.ErrFormat)
		}
		entries[i] = zipEntry{file, offset}
		directorySize += int64(centralHeaderSize + len(file.Name) + len(file.Extra) + len(file.Comment))
	}
	slices.SortStableFunc(entries, func(a, b zipEntry) int { return cmp.Compare(a.dataOffset, b.dataOffset) })

	var offset int64
	for _, entry := range entries {
		if entry.dataOffset < offset {
			return errors.New("entries overlap") // Otherwise the same bytes could be decompressed any number of times.
		}
		entryPath := w.cleanPath(entry.Name)
		offset = w.checkLocalHeader(entry, entryPath, offset)
		if err := w.readZipEntry(entry, entryPath); err != nil {
			return err
		}
	}
	gapSize := size - offset - directorySize
	if gapSize != 0 && gapSize != zip64EndRecordsSize || strings.Contains(directory.Comment, endRecordSignature) ||
		len(entries) > 0 && string(w.readBytes(offset, 4)) != centralHeaderSignature {
		w.addAmbiguity(unlistedData, "")
	}
	return nil
}

func (w *walker) readZipDirectory(size int64) (*zip.Reader, error) {
	source := &quotaReader{w.source, maxDirectorySize}
	directory, err := zip.NewReader(source, size)
	if source.remainingSize < 0 {
		return nil, fmt.Errorf("%w: the central directory has more than %d bytes", ErrLimit, maxDirectorySize)
	}
	if source.remainingSize = math.MaxInt64; errors.Is(err, zip.ErrInsecurePath) {
		err = nil
	}
	return directory, err
}

// checkLocalHeader compares entry with the local header at offset, and returns the offset of the next record.
func (w *walker) checkLocalHeader(entry zipEntry, entryPath string, offset int64) int64 {
	end := entry.dataOffset + int64(entry.CompressedSize64)
	header := w.readBytes(offset, min(entry.dataOffset-offset, localHeaderSize+2*math.MaxUint16+1))
	getUint16 := func(at int) int { return int(binary.LittleEndian.Uint16(header[at:])) }
	if len(header) < localHeaderSize || string(header[:4]) != localHeaderSignature || localHeaderSize+getUint16(26)+getUint16(28) != len(header) {
		w.addAmbiguity(unlistedData, entryPath)
		return end
	}
	name, extra := header[localHeaderSize:][:getUint16(26)], header[localHeaderSize+getUint16(26):]
	hasDescriptor, zip64Sizes := getUint16(6)&descriptorFlag != 0, findExtraField(extra, zip64ExtraID)
	compressedSize := uint64(binary.LittleEndian.Uint32(header[18:]))
	if compressedSize == math.MaxUint32 && len(zip64Sizes) >= 16 {
		compressedSize = binary.LittleEndian.Uint64(zip64Sizes[8:])
	}
	if string(name) != entry.Name || getUint16(8) != int(entry.Method) || !hasDescriptor && compressedSize != entry.CompressedSize64 ||
		hasSecondName(extra, entry.Name) || hasSecondName(entry.Extra, entry.Name) {
		w.addAmbiguity(headerConflict, entryPath)
	}
	if hasDescriptor {
		// A data descriptor has an optional signature, a checksum, and two sizes of 4 or 8 bytes.
		if string(w.readBytes(end, 4)) == descriptorSignature {
			end += 4
		}
		if end += 12; zip64Sizes != nil || max(entry.CompressedSize64, entry.UncompressedSize64) >= math.MaxUint32 {
			end += 8
		}
	}
	return end
}

// hasSecondName reports whether extra has a Unicode path other than name. Only some readers use that field.
func hasSecondName(extra []byte, name string) bool {
	const nameOffset = 5 // after a version and a checksum
	field := findExtraField(extra, unicodePathExtraID)
	return len(field) > nameOffset && string(field[nameOffset:]) != name
}

// findExtraField returns the data of the last field of extra that has the given ID, or nil.
func findExtraField(extra []byte, id uint16) (data []byte) {
	for len(extra) >= 4 {
		end := min(len(extra), 4+int(binary.LittleEndian.Uint16(extra[2:])))
		if binary.LittleEndian.Uint16(extra) == id {
			data = extra[4:end]
		}
		extra = extra[end:]
	}
	return data
}

// readBytes returns up to length bytes at offset. w.source records any read error.
func (w *walker) readBytes(offset, length int64) []byte {
	data := make([]byte, length)
	n, _ := w.source.ReadAt(data, offset)
	return data[:n]
}

func (w *walker) readZipEntry(entry zipEntry, entryPath string) error {
	compressed := bufferedReaders.Get().(*bufio.Reader)
	defer bufferedReaders.Put(compressed)
	compressed.Reset(io.NewSectionReader(w.source, entry.dataOffset, int64(entry.CompressedSize64)))
	var content io.Reader = compressed
	switch entry.Method {
	case zip.Store:
	case zip.Deflate:
		decompressor := flateReaders.Get().(io.Reader)
		defer flateReaders.Put(decompressor)
		if err := decompressor.(flate.Resetter).Reset(compressed, nil); err != nil {
			return err
		}
		content = decompressor
	default:
		return fmt.Errorf("compression method %d", entry.Method)
	}
	if isDirectory := strings.HasSuffix(entry.Name, "/") && entry.UncompressedSize64 == 0; !isDirectory {
		if err := w.visitFile(entryPath, int64(entry.UncompressedSize64), content); err != nil {
			return err
		}
	}
	// Python stops at the declared size, and a streaming reader at the end of the deflate stream.
	var next [1]byte
	if n, _ := io.ReadFull(content, next[:]); n > 0 {
		w.addAmbiguity(headerConflict, entryPath)
	} else if _, err := compressed.Peek(1); err == nil {
		w.addAmbiguity(unlistedData, entryPath)
	}
	return nil
}

// quotaReader fails once more than remainingSize bytes have been requested from source.
type quotaReader struct {
	source        io.ReaderAt
	remainingSize int64
}

func (r *quotaReader) ReadAt(p []byte, offset int64) (int, error) {
	if r.remainingSize -= int64(len(p)); r.remainingSize < 0 {
		return 0, ErrLimit
	}
	return r.source.ReadAt(p, offset)
}
