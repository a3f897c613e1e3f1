package audit

import (
	"bufio"
	"bytes"
	"encoding/binary"
	"encoding/json/jsontext"
	"encoding/json/v2"
	"errors"
	"fmt"
	"io"
	"maps"
	"slices"
	"strings"
	"sync"

	"offing/internal/api"

	"github.com/klauspost/compress/zstd"
)

// A segment is a zstd file of JSON lines. It starts with a summary, stored in skippable frames that any zstd decoder
// ignores. The content of each skippable frame (a "part") is itself compressed.
//
//	header      JSON: the list of frames, and the hourly counts
//	directory   text: one line for each block, with its package names separated by tabs
//	block...    JSON: the identities that downloaded each file of those packages
//	frame...    the events, in zstd frames that can be decompressed independently
const (
	skippableMagic = 0x184D2A50
	// A frame ends after frameBytes uncompressed bytes, and a block after blockRows rows.
	frameBytes = 1 << 20
	blockRows  = 256
	// The content of a zstd frame is at most maxFrameBytes plus maxCompressionRatio times its compressed size, and at
	// most maxPartBytes. Event frames compress without limit but are small; summaries have no repeated rows.
	maxFrameBytes       = 2 * frameBytes
	maxCompressionRatio = 1024
	maxPartBytes        = 256 << 20
	// maxUndeclaredBytes exceeds the size of the largest frame for which the encoder omits the content size.
	maxUndeclaredBytes = 512
)

var errCorrupt = errors.New("corrupt")

var (
	getCompressor = sync.OnceValue(func() *zstd.Encoder {
		enc, _ := zstd.NewWriter(nil, zstd.WithEncoderLevel(zstd.SpeedFastest), zstd.WithWindowSize(frameBytes), zstd.WithEncoderConcurrency(2), zstd.WithZeroFrames(true))
		return enc // The options are valid.
	})
	getDecompressor = sync.OnceValue(func() *zstd.Decoder {
		dec, _ := zstd.NewReader(nil, zstd.WithDecoderMaxMemory(maxPartBytes), zstd.WithDecodeAllCapLimit(true))
		return dec // The options are valid.
	})
	rawBuffers = sync.Pool{New: func() any { return new([]byte) }}
)

type segmentHeader struct {
	Frames       []frame         `json:"frames"`
	HourlyCounts []*hourlyCounts `json:"tallies"`
}

// frame is one zstd frame of events. Size is its compressed size and Raw its uncompressed size, in bytes.
type frame struct {
	Lines int64 `json:"lines"`
	Size  int   `json:"size"`
	Raw   int   `json:"raw"`
	timeRange
	Filter frameFilter `json:"filter,omitzero"`
	data   []byte
	// isExcluded is true if the current query need not decompress the frame.
	isExcluded bool
}

// segmentBuilder builds one segment.
type segmentBuilder struct {
	summary    *summary
	eventCount int64
	span       timeRange
	frames     []frame
	// raw holds the uncompressed lines of current, the frame that is being filled.
	raw     []byte
	current frame
	pooled  *[]byte
}

func newSegmentBuilder() *segmentBuilder {
	pooled := rawBuffers.Get().(*[]byte)
	return &segmentBuilder{summary: newSummary(), pooled: pooled, raw: (*pooled)[:0]}
}

// recordAppended updates the counts after events were appended to raw, and ends the frame if it is full.
func (b *segmentBuilder) recordAppended(eventCount int64, span timeRange) {
	b.eventCount += eventCount
	b.current.Lines += eventCount
	b.current.extendRange(span)
	if len(b.raw) >= frameBytes {
		b.endFrame()
	}
}

func (b *segmentBuilder) endFrame() {
	if b.current.Lines == 0 {
		return
	}
	b.current.data = getCompressor().EncodeAll(b.raw, make([]byte, 0, len(b.raw)/16))
	b.current.Size, b.current.Raw, b.current.Filter = len(b.current.data), len(b.raw), newFrameFilter(b.raw)
	b.span.extendRange(b.current.timeRange)
	b.frames, b.current, b.raw = append(b.frames, b.current), frame{}, b.raw[:0]
}

// addFrame appends a frame of another segment. Small frames are combined and recompressed; large frames are copied
// unchanged. Both are decompressed, so that a damaged frame does not spread to the merged segment.
func (b *segmentBuilder) addFrame(f frame) (err error) {
	pendingSize := len(b.raw)
	if b.raw, err = decompressData(f.data, b.raw); err != nil {
		return err
	}
	if f.Raw < frameBytes/8 {
		b.recordAppended(f.Lines, f.timeRange)
		return nil
	}
	b.raw = b.raw[:pendingSize]
	b.endFrame()
	b.eventCount += f.Lines
	b.span.extendRange(f.timeRange)
	b.frames = append(b.frames, f)
	return nil
}

// finishSegment returns the segment, whose first event has the sequence number first. b must not be used afterwards.
func (b *segmentBuilder) finishSegment(writer string, first int64) segment {
	b.endFrame()
	*b.pooled = b.raw
	rawBuffers.Put(b.pooled)

	data := appendPart(nil, marshalJSON(segmentHeader{b.frames, slices.Collect(maps.Values(b.summary.hourlyCounts))}))
	directory, blocks := b.summary.encodeBlocks()
	data = append(appendPart(data, directory), blocks...)
	for _, f := range b.frames {
		data = append(data, f.data...)
	}
	return segment{writer: writer, first: first, end: first + b.eventCount, span: b.span, size: int64(len(data)), data: data}
}

func (s *summary) encodeBlocks() (directory, blocks []byte) {
	byPackage := map[string][]*fetchedFile{}
	for _, f := range s.files {
		byPackage[f.Package] = append(byPackage[f.Package], f)
	}
	var block []*fetchedFile
	names, rows := slices.Sorted(maps.Keys(s.packages)), 0
	for i, name := range names {
		for _, f := range byPackage[name] {
			block, rows = append(block, f), rows+len(f.By)
		}
		directory = append(append(directory, name...), '\t')
		if rows >= blockRows || i == len(names)-1 {
			directory[len(directory)-1] = '\n'
			blocks = appendPart(blocks, marshalJSON(block))
			block, rows = block[:0], 0
		}
	}
	return directory, blocks
}

func appendPart(data, content []byte) []byte {
	data = append(binary.LittleEndian.AppendUint32(data, skippableMagic), 0, 0, 0, 0)
	start := len(data)
	data = getCompressor().EncodeAll(content, data)
	binary.LittleEndian.PutUint32(data[start-4:], uint32(len(data)-start))
	return data
}

// decompressData appends the content of the zstd frame in data to destination. It validates the size that the frame
// declares before it allocates.
func decompressData(data, destination []byte) ([]byte, error) {
	var header zstd.Header
	if err := header.Decode(data); err != nil {
		return nil, fmt.Errorf("%w: %w", errCorrupt, err)
	}
	if header.FrameContentSize > min(maxFrameBytes+maxCompressionRatio*uint64(len(data)), maxPartBytes) {
		return nil, fmt.Errorf("%w: a frame of %d bytes declares a content size of %d", errCorrupt, len(data), header.FrameContentSize)
	}
	out, err := getDecompressor().DecodeAll(data, slices.Grow(destination, int(header.FrameContentSize)+maxUndeclaredBytes))
	if err != nil {
		return nil, fmt.Errorf("%w: %w", errCorrupt, err)
	}
	return out, nil
}

func unmarshalJSON(data []byte, value any) error {
	if err := json.Unmarshal(data, value, jsontext.AllowInvalidUTF8(true)); err != nil {
		return fmt.Errorf("%w: %w", errCorrupt, err)
	}
	return nil
}

// segmentReader reads a segment sequentially. Call readHeader or skipPart, then readDirectory, readBlocks and
// readFrames, in that order. The caller may stop after any of them.
type segmentReader struct {
	*bufio.Reader
	// unallocated is the segment's size minus the bytes that readBytes has allocated.
	unallocated *int64
}

func newSegmentReader(r io.Reader, size int64) segmentReader {
	return segmentReader{bufio.NewReaderSize(r, 32<<10), &size}
}

func wrapTruncation(err error) error {
	if !isStoreUnavailable(err) && (errors.Is(err, io.EOF) || errors.Is(err, io.ErrUnexpectedEOF)) {
		return fmt.Errorf("%w: the data is truncated", errCorrupt)
	}
	return err
}

func (r segmentReader) readPartSize() (int, error) {
	var header [8]byte
	if _, err := io.ReadFull(r, header[:]); err != nil {
		return 0, wrapTruncation(err)
	}
	size := binary.LittleEndian.Uint32(header[4:])
	if binary.LittleEndian.Uint32(header[:]) != skippableMagic || size > maxPartBytes {
		return 0, fmt.Errorf("%w: invalid summary frame header", errCorrupt)
	}
	return int(size), nil
}

func (r segmentReader) readBytes(size int) ([]byte, error) {
	if size < 0 || int64(size) > *r.unallocated {
		return nil, wrapTruncation(io.ErrUnexpectedEOF)
	}
	*r.unallocated -= int64(size)
	data := make([]byte, size)
	_, err := io.ReadFull(r, data)
	return data, wrapTruncation(err)
}

func (r segmentReader) skipPart() error {
	size, err := r.readPartSize()
	if err == nil {
		_, err = r.Discard(size)
	}
	return wrapTruncation(err)
}

func (r segmentReader) readPart() ([]byte, error) {
	size, err := r.readPartSize()
	if err != nil {
		return nil, err
	}
	data, err := r.readBytes(size)
	if err != nil {
		return nil, err
	}
	return decompressData(data, nil)
}

func (r segmentReader) readHeader() (header segmentHeader, err error) {
	data, err := r.readPart()
	if err == nil {
		err = unmarshalJSON(data, &header)
	}
	if err == nil && slices.Contains(header.HourlyCounts, nil) {
		err = fmt.Errorf("%w: an hourly count is null", errCorrupt)
	}
	return header, err
}

// readDirectory returns, for each block, whether isSelected accepted any of its packages. It calls isSelected for every
// package.
func (r segmentReader) readDirectory(isSelected func(pkg string) bool) (blocks []bool, err error) {
	data, err := r.readPart()
	for line := range strings.Lines(string(data)) {
		found := false
		for name := range strings.SplitSeq(strings.TrimSuffix(line, "\n"), "\t") {
			found = isSelected(name) || found
		}
		blocks = append(blocks, found)
	}
	return blocks, err
}

// readBlocks reads the next len(selectedBlocks) blocks, and calls visit for each file in the selected ones.
func (r segmentReader) readBlocks(selectedBlocks []bool, visit func(*fetchedFile)) error {
	for _, isSelected := range selectedBlocks {
		if !isSelected {
			if err := r.skipPart(); err != nil {
				return err
			}
			continue
		}
		var files []fetchedFile
		data, err := r.readPart()
		if err == nil {
			err = unmarshalJSON(data, &files)
		}
		if err != nil {
			return err
		}
		for i := range files {
			visit(&files[i])
		}
	}
	return nil
}

// readFrames reads the compressed data of frames, which come from the segment's header.
func (r segmentReader) readFrames(frames []frame) (err error) {
	for i := range frames {
		if frames[i].data, err = r.readBytes(frames[i].Size); err != nil {
			return err
		}
	}
	return nil
}

// addSegment appends the summary and the events of the segment that r reads.
func (b *segmentBuilder) addSegment(r segmentReader) error {
	header, err := r.readHeader()
	if err != nil {
		return err
	}
	b.summary.addHourlyCounts(header.HourlyCounts)
	all, err := r.readDirectory(func(pkg string) bool { b.summary.packages[pkg] = true; return true })
	if err == nil {
		err = r.readBlocks(all, b.summary.addFile)
	}
	if err == nil {
		err = r.readFrames(header.Frames)
	}
	for i := 0; err == nil && i < len(header.Frames); i++ {
		err = b.addFrame(header.Frames[i])
	}
	return err
}

// dropLeadingEvents returns the segment that r reads, re-encoded without its first eventCount events.
func dropLeadingEvents(r segmentReader, eventCount int64) ([]byte, error) {
	header, err := r.readHeader()
	if err != nil {
		return nil, err
	}
	blocks, err := r.readDirectory(func(string) bool { return false })
	if err == nil {
		err = r.readBlocks(blocks, nil)
	}
	if err == nil {
		err = r.readFrames(header.Frames)
	}
	b := newSegmentBuilder()
	var lines []byte
	for i := 0; err == nil && i < len(header.Frames); i++ {
		lines, err = decompressData(header.Frames[i].data, lines[:0])
		for line := range bytes.Lines(lines) {
			if eventCount--; eventCount >= 0 {
				continue
			}
			if err := b.addLine(line); err != nil {
				return nil, err
			}
		}
	}
	return b.finishSegment("", 0).data, err
}

// addLine appends an event that is already encoded.
func (b *segmentBuilder) addLine(line []byte) error {
	var e api.Event
	if err := unmarshalJSON(line, &e); err != nil {
		return err
	}
	at := e.Time.UnixMicro()
	b.summary.countEvent(at, &e, &e)
	b.raw = append(b.raw, line...)
	b.recordAppended(1, timeRange{at, at})
	return nil
}
