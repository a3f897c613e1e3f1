package archive

import (
	"archive/tar"
	"bufio"
	"bytes"
	"cmp"
	"compress/bzip2"
	"errors"
	"io"
	"strconv"
	"strings"
	"sync"

	"github.com/klauspost/compress/gzip"
)

const (
	readBufferSize = 32 << 10
	tarBlockSize   = 512
	// maxUstarSize is the largest size that the octal field of a tar header can hold.
	maxUstarSize = 1<<33 - 1
)

var (
	bufferedReaders = sync.Pool{New: func() any { return bufio.NewReaderSize(nil, readBufferSize) }}
	gzipReaders     = sync.Pool{New: func() any { return new(gzip.Reader) }}
)

func (w *walker) walkTar(size int64) error {
	compressed := bufferedReaders.Get().(*bufio.Reader)
	defer bufferedReaders.Put(compressed)
	compressed.Reset(io.NewSectionReader(w.source, 0, size))
	stream := &tarStream{walker: w, source: compressed}
	switch magic, _ := compressed.Peek(3); string(magic) { // A read error recurs below.
	case "\x1f\x8b\x08":
		decompressor := gzipReaders.Get().(*gzip.Reader)
		defer gzipReaders.Put(decompressor)
		if err := decompressor.Reset(compressed); err != nil {
			return err
		}
		decompressor.Multistream(false) // cargo reads only the first member, so a second one is unlisted data.
		stream.source = decompressor
	case "BZh":
		stream.source = bzip2.NewReader(compressed)
	}
	if err := w.readTarEntries(stream); err != nil {
		return err
	}
	// npm reads on after the end-of-archive marker.
	if err := w.checkZeroPadding(stream); err != nil {
		return err
	}
	stream.source = compressed
	if w.MayBeSniffed {
		if _, err := w.readZipDirectory(size); err == nil || errors.Is(err, ErrLimit) {
			w.addAmbiguity(secondFormat, "")
		}
	}
	return w.checkZeroPadding(stream)
}

func (w *walker) readTarEntries(stream *tarStream) error {
	entries := tar.NewReader(stream)
	for {
		header, err := entries.Next()
		if errors.Is(err, io.EOF) {
			return nil
		} else if err != nil && !errors.Is(err, tar.ErrInsecurePath) {
			return err
		}
		if err := w.countEntry(header.Size); err != nil {
			return err
		}
		if header.Typeflag == tar.TypeXGlobalHeader {
			// Readers differ in whether they apply these records to later entries.
			if header.PAXRecords["path"] != "" || header.PAXRecords["size"] != "" {
				w.addAmbiguity(headerConflict, "")
			}
			continue
		}
		entryPath := w.cleanPath(header.Name)
		if hasHeaderConflict(header, &stream.lastBlock) {
			w.addAmbiguity(headerConflict, entryPath)
		}
		switch header.Typeflag {
		case tar.TypeDir:
		case tar.TypeReg, tar.TypeCont:
			if err := w.visitFile(entryPath, header.Size, entries); err != nil {
				return err
			}
		default:
			w.addAmbiguity(specialEntry, entryPath)
		}
	}
}

// hasHeaderConflict reports whether readers can disagree on the name of an entry, or on where the next one starts.
// block is the entry's own header, without the extended headers that precede it.
func hasHeaderConflict(header *tar.Header, block *[tarBlockSize]byte) bool {
	if extendedName := header.PAXRecords["path"]; extendedName != "" && extendedName != header.Name {
		return true
	}
	if header.Typeflag == tar.TypeDir || strings.HasSuffix(header.Name, "/") {
		return header.Size != 0
	}
	if header.PAXRecords == nil || header.Size > maxUstarSize {
		return false
	}
	ustarSize, err := strconv.ParseInt(cmp.Or(string(bytes.Trim(block[124:136], " \x00")), "0"), 8, 64)
	return err != nil || ustarSize != header.Size
}

// checkZeroPadding consumes stream, and adds an ambiguity if it has a byte other than zero.
func (w *walker) checkZeroPadding(stream io.Reader) error {
	buffer := make([]byte, 8*tarBlockSize)
	for {
		n, err := stream.Read(buffer)
		if bytes.Count(buffer[:n], []byte{0}) < n {
			w.addAmbiguity(unlistedData, "")
		}
		if errors.Is(err, io.EOF) {
			return nil
		} else if err != nil {
			return err
		}
	}
}

// tarStream is a decompressed tar file. It applies the size limit to headers and padding too.
type tarStream struct {
	walker    *walker
	source    io.Reader
	bytesRead int64
	// lastBlock holds the most recently read bytes, which are the header block after tar.Reader.Next.
	lastBlock [tarBlockSize]byte
}

func (s *tarStream) Read(p []byte) (int, error) {
	n, err := s.source.Read(p)
	tail := p[max(0, n-tarBlockSize):n]
	copy(s.lastBlock[copy(s.lastBlock[:], s.lastBlock[len(tail):]):], tail)
	if s.bytesRead += int64(n); s.bytesRead > s.walker.MaxSize {
		return 0, s.walker.newSizeError()
	}
	return n, cmp.Or(err, s.walker.ctx.Err())
}
