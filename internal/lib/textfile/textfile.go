// Package textfile decodes text files in the encodings that editors produce: UTF-8 with or without a
// byte order mark, and UTF-16 with one.
package textfile

import (
	"bytes"
	"os"

	"golang.org/x/text/encoding"
	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"
)

// DetectEncoding returns the encoding that the BOM of data declares, or encoding.Nop if data has no BOM. The
// encoding's decoder removes the BOM and its encoder restores it.
func DetectEncoding(data []byte) encoding.Encoding {
	switch {
	case bytes.HasPrefix(data, []byte("\xef\xbb\xbf")):
		return unicode.UTF8BOM
	case bytes.HasPrefix(data, []byte("\xff\xfe")):
		return unicode.UTF16(unicode.LittleEndian, unicode.UseBOM)
	case bytes.HasPrefix(data, []byte("\xfe\xff")):
		return unicode.UTF16(unicode.BigEndian, unicode.UseBOM)
	}
	return encoding.Nop
}

// TrimUTF8BOM returns data without a leading UTF-8 BOM. Unlike DecodeText it does not copy, so use it for large
// documents whose format requires UTF-8.
func TrimUTF8BOM(data []byte) []byte { return bytes.TrimPrefix(data, []byte("\ufeff")) }

// DecodeText returns data as UTF-8 without a byte order mark. It detects UTF-16 by its byte order
// mark, and does not change line endings.
func DecodeText(data []byte) ([]byte, error) {
	text, _, err := transform.Bytes(unicode.BOMOverride(transform.Nop), data)
	return text, err
}

// ReadText returns the content of the file at path, decoded by DecodeText.
func ReadText(path string) ([]byte, error) {
	data, err := os.ReadFile(path)
	if err != nil {
		return nil, err
	}
	return DecodeText(data)
}
