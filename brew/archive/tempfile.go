package archive

import (
	"bytes"
	"crypto/sha256"
	"errors"
	"fmt"
	"io"
	"net/http"
	"time"

	"github.com/dustin/go-humanize"
	"github.com/klauspost/compress/gzip"

	"offing/storage"
)

// tempFile is a local file that Close deletes.
type tempFile struct {
	*storage.Upload
	size int64
	sum  Checksum
}

func (f *tempFile) newReader() *io.SectionReader { return io.NewSectionReader(f.Upload, 0, f.size) }

// copyToTempFile copies an index to disk, so that it is never held in memory.
func (s *sharedState) copyToTempFile(r io.Reader) (*tempFile, error) {
	return s.writeTempFile(func(w io.Writer) error { return s.copyIndex(w, r) })
}

func (s *sharedState) copyIndex(w io.Writer, r io.Reader) error {
	size, err := io.Copy(w, io.LimitReader(r, s.opts.MaxIndexSize+1))
	if size > s.opts.MaxIndexSize {
		return fmt.Errorf("the index exceeds the limit of %s; raise limits.index if this size is expected", humanize.IBytes(uint64(s.opts.MaxIndexSize)))
	}
	return err
}

func (s *sharedState) compressTempFile(file *tempFile) (*tempFile, error) {
	s.parseMu.Lock()
	defer s.parseMu.Unlock()
	return s.writeTempFile(func(w io.Writer) error {
		compressor, _ := gzip.NewWriterLevel(w, 7) // NewWriterLevel fails only for an invalid level.
		_, err := io.Copy(compressor, file.newReader())
		return errors.Join(err, compressor.Close())
	})
}

func (s *sharedState) writeTempFile(write func(io.Writer) error) (*tempFile, error) {
	upload, err := s.opts.Store.Blobs.CreateUpload("")
	if err != nil {
		return nil, err
	}
	file, hash := &tempFile{Upload: upload}, sha256.New()
	if err := write(io.MultiWriter(file, hash)); err != nil {
		return nil, errors.Join(err, upload.Close())
	}
	file.sum = Checksum(hash.Sum(nil))
	return file, nil
}

func (f *tempFile) Write(p []byte) (int, error) {
	n, err := f.Upload.Write(p)
	f.size += int64(n)
	return n, err
}

// verifyAndParse verifies the signature of an index, and returns its platform and history.
func (s *sharedState) verifyAndParse(file *tempFile) (string, *bottleHistory, error) {
	s.parseMu.Lock()
	defer s.parseMu.Unlock()
	payload, err := verifySignature(file.newReader(), s.opts.Key)
	if err != nil {
		return "", nil, err
	}
	name, history, err := parsePayload(payload)
	if err == nil {
		history.Head.Sum, history.Head.SeenAt = file.sum, s.getTime()
	}
	return name, history, err
}

// DecodeBody returns the body of resp, decompressed if upstream honoured "Accept-Encoding: gzip".
func DecodeBody(resp *http.Response) (io.Reader, error) {
	if resp.Header.Get("Content-Encoding") == "gzip" {
		return gzip.NewReader(resp.Body)
	}
	return resp.Body, nil
}

// CompressGzip returns the output of write as a gzip stream whose header has modTime.
func CompressGzip(modTime time.Time, write func(io.Writer) error) ([]byte, error) {
	var out bytes.Buffer
	w := gzip.NewWriter(&out)
	w.ModTime = modTime
	err := errors.Join(write(w), w.Close())
	return out.Bytes(), err
}
