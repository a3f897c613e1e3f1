package archive

import (
	"bufio"
	"bytes"
	"crypto"
	"crypto/rsa"
	"crypto/sha512"
	"crypto/x509"
	_ "embed" // for HomebrewKey
	"encoding/base64"
	"encoding/json/jsontext"
	"encoding/json/v2"
	"encoding/pem"
	"errors"
	"fmt"
	"io"
	"slices"
	"strings"

	"offing/internal/lib/jsonscan"
)

// HomebrewKey is the public key that brew ships, as PEM.
//
//go:embed homebrew-1.pem
var HomebrewKey []byte

const (
	keyID = "homebrew-1"
	// maxEnvelopeSize limits the size of a signed index, excluding its payload.
	maxEnvelopeSize   = 64 << 10
	maxSignatureCount = 64
	// maxChunkSize limits the distance between two commas in the payload.
	maxChunkSize = 4 << 20
)

var errSignature = errors.New("the signature does not match the key")

// ParseKey parses a PEM-encoded RSA public key.
func ParseKey(text []byte) (*rsa.PublicKey, error) {
	if block, _ := pem.Decode(text); block != nil {
		parsed, _ := x509.ParsePKIXPublicKey(block.Bytes)
		if key, ok := parsed.(*rsa.PublicKey); ok {
			return key, nil
		}
	}
	return nil, errors.New(`no RSA public key found; expected a PEM block that starts with "-----BEGIN PUBLIC KEY-----"`)
}

// envelope is the JWS JSON serialisation of an index, without its payload.
type envelope struct {
	Signatures []signature `json:"signatures"`
}

type signature struct {
	Protected string `json:"protected"`
	Header    struct {
		KeyID string `json:"kid"`
	} `json:"header"`
	Signature string `json:"signature"`
}

// verifySignature verifies a signed index as brew does, and returns a reader of its payload. The payload is a single
// JSON string of about 16 MB, so it is streamed instead of held in memory.
func verifySignature(file *io.SectionReader, key *rsa.PublicKey) (io.Reader, error) {
	text, start, end, err := splitEnvelope(io.NewSectionReader(file, 0, file.Size()))
	var f envelope
	if err == nil {
		err = jsonscan.CheckElementCount(text, maxSignatureCount)
	}
	if err == nil {
		// Unmarshal rejects a duplicate "payload" member, which brew would read instead of the first.
		err = json.Unmarshal(text, &f)
	}
	if err != nil {
		return nil, fmt.Errorf("the document is not a signed index: %w", err)
	}
	i := slices.IndexFunc(f.Signatures, func(s signature) bool { return s.Header.KeyID == keyID })
	if i < 0 {
		return nil, fmt.Errorf("the index has no signature with key ID %s", keyID)
	}
	signed := f.Signatures[i]
	header := struct {
		Algorithm string `json:"alg"`
		Encoded   bool   `json:"b64"`
	}{Encoded: true}
	if json.Unmarshal(decodeBase64(signed.Protected), &header) != nil || header.Algorithm != "PS512" || header.Encoded {
		return nil, errors.New("the signature is not PS512 over an unencoded payload")
	}
	payload := func() io.Reader { return newUnquoter(io.NewSectionReader(file, start, end-start)) }
	hash := sha512.New()
	if _, err := io.Copy(hash, io.MultiReader(strings.NewReader(signed.Protected+"."), payload())); err != nil {
		return nil, fmt.Errorf("read the payload: %w", err)
	}
	options := &rsa.PSSOptions{SaltLength: rsa.PSSSaltLengthEqualsHash}
	if rsa.VerifyPSS(key, crypto.SHA512, hash.Sum(nil), decodeBase64(signed.Signature), options) != nil {
		return nil, errSignature
	}
	return payload(), nil
}

// decodeBase64 decodes base64url with or without padding. It returns nil if text is invalid.
func decodeBase64(text string) []byte {
	data, err := base64.RawURLEncoding.DecodeString(strings.TrimRight(text, "="))
	if err != nil {
		return nil
	}
	return data
}

// splitEnvelope returns the JSON text of r with an empty payload string, and the offsets of the payload between its
// quotes.
func splitEnvelope(r io.Reader) (text []byte, start, end int64, err error) {
	in := bufio.NewReaderSize(r, 64<<10)
	var depth int
	var quoted, escaped, inPayload bool
	for offset := int64(0); len(text) < maxEnvelopeSize; offset++ {
		c, err := in.ReadByte()
		switch {
		case err == io.EOF && end > 0:
			return text, start, end, nil
		case err == io.EOF:
			return nil, 0, 0, errors.New("the payload is missing or truncated")
		case err != nil:
			return nil, 0, 0, err
		case escaped:
			escaped = false
		case quoted && c == '\\':
			escaped = true
		case quoted && c == '"':
			if quoted = false; inPayload {
				inPayload, end = false, offset
			}
		case quoted:
		case c == '"':
			if quoted = true; depth == 1 && endsInPayloadKey(text) {
				if start > 0 {
					return nil, 0, 0, errors.New("the payload is duplicated")
				}
				text, inPayload, start = append(text, c), true, offset+1
			}
		case c == '{' || c == '[':
			depth++
		case c == '}' || c == ']':
			depth--
		}
		if !inPayload {
			text = append(text, c)
		}
	}
	return nil, 0, 0, errors.New("the envelope is too large")
}

func endsInPayloadKey(text []byte) bool {
	const space = " \t\r\n"
	text, isValue := bytes.CutSuffix(bytes.TrimRight(text, space), []byte(":"))
	text, hasKey := bytes.CutSuffix(bytes.TrimRight(text, space), []byte(`"payload"`))
	return isValue && hasKey && !bytes.HasSuffix(text, []byte(`\`))
}

// unquoter streams the decoded content of a JSON string. It splits the input at commas, which never occur inside an
// escape sequence or a multi-byte character.
type unquoter struct {
	chunks        *bufio.Scanner
	quoted, plain []byte
	offset        int
}

func newUnquoter(r io.Reader) *unquoter {
	chunks := bufio.NewScanner(r)
	chunks.Buffer(make([]byte, 64<<10), maxChunkSize)
	chunks.Split(func(data []byte, atEOF bool) (int, []byte, error) {
		end := bytes.LastIndexByte(data, ',') + 1
		if atEOF {
			end = len(data)
		}
		if end == 0 {
			return 0, nil, nil
		}
		return end, data[:end], nil
	})
	return &unquoter{chunks: chunks}
}

func (u *unquoter) Read(p []byte) (n int, err error) {
	if u.offset == len(u.plain) {
		if !u.chunks.Scan() {
			if err := u.chunks.Err(); err != nil {
				return 0, err
			}
			return 0, io.EOF
		}
		u.quoted = append(append(append(u.quoted[:0], '"'), u.chunks.Bytes()...), '"')
		u.offset = 0
		if u.plain, err = jsontext.AppendUnquote(u.plain[:0], u.quoted); err != nil {
			return 0, err
		}
	}
	n = copy(p, u.plain[u.offset:])
	u.offset += n
	return n, nil
}
