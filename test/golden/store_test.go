package golden

import (
	"bytes"
	"compress/gzip"
	"encoding/binary"
	"fmt"
	"hash/crc32"
	"io"
	"io/fs"
	"maps"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"

	"offing/internal/testutil/wait"

	"github.com/klauspost/compress/zstd"
)

// TestStore_WrittenFormats records the key pattern, encoding and JSON members of every object that a server writes.
func TestStore_WrittenFormats(t *testing.T) {
	f := newServerFixture(t)
	token := f.createToken("agent")
	f.generateTraffic(token)
	for _, path := range []string{
		"/npm/@scope/Name", "/npm/undated", "/npm/absent", "/pypi/simple/tool/", "/pypi/files/tool/tool-1.0-py3-none-any.whl.metadata",
		"/crates/files/part/1.0.0/download", "/brew" + f.bottle.Manifest, "/brew" + f.bottle.Blob,
	} {
		f.sendRequest(adminToken, "GET "+path, "")
	}
	requestID := getString(t, f.mustCallAPI(token, "POST requests", `{"package":"npm:lib@1.2.0","reason":"test"}`), "id")
	f.mustCallAPI(adminToken, "POST requests/approve", fmt.Sprintf(`{"id":%q,"reason":"test"}`, requestID))
	f.mustCallAPI(adminToken, "POST requests/deny", fmt.Sprintf(`{"id":%q,"reason":"test"}`, requestID))
	callID := getString(t, f.mustCallAPI(token, "POST requests/call", toolCallBody), "id")
	f.mustCallAPI(adminToken, "POST requests/approve", fmt.Sprintf(`{"id":%q}`, callID))
	f.mustCallAPI(token, "POST requests/call", toolCallBody)
	f.mustCallAPI(adminToken, "POST rules/adopt", `{"packages":["npm:vulnerable@1.0.0"],"reason":"test"}`)
	f.sendRequest(token, "GET /npm/vulnerable/-/vulnerable-1.0.0.tgz", "")
	f.mustCallAPI(token, "POST events", `{"events":[{"kind":"call","verdict":"deny"},{"kind":"egress","verdict":"deny","subject":"example.test:443"}]}`)
	f.mustCallAPI(adminToken, "POST rules/block", `{"targets":[{"ecosystem":"npm","name":"removed","range":"<2"}],"reason":"test","ring":"agents"}`)
	f.mustCallAPI(adminToken, "POST rules/freeze", `{}`)
	f.mustCallAPI(adminToken, "POST rules/thaw", `{}`)
	f.mustCallAPI(token, "POST tokens/child", `{"name":"job-1"}`)
	f.mustCallAPI(adminToken, "POST tokens/revoke", `{"id":"agent"}`)
	wait.UntilTrue(f.t, "both request alerts are in the audit log", func() bool {
		return bytes.Count(f.mustCallAPI(adminToken, "POST log", `{"kinds":["alert"]}`), []byte(`"alert"`)) == 2
	})
	f.stopServer()
	// The counters of an audit segment depend on when it was flushed.
	f.maskNumbers("lines hour count changes downloads hidden refusals alerts reported denied waived settled")
	f.recordDirectory("store")
}

// TestStore_ChangeSnapshot records the object that replaces the change log once it has more than 200 objects.
func TestStore_ChangeSnapshot(t *testing.T) {
	f := newServerFixture(t)
	for range 201 {
		f.mustCallAPI(adminToken, "POST rules/block", `{"targets":[{"ecosystem":"npm","name":"lib"}],"reason":"test"}`)
	}
	wait.UntilTrue(t, "one snapshot has replaced the changes", func() bool {
		entries, err := os.ReadDir(f.resolvePath("store/changes"))
		return err == nil && len(entries) == 1
	})
	f.stopServer()
	f.recordDirectory("store/changes")
}

// upstreamObjectPattern matches the keys of objects that hold an upstream's bytes. Only their compression is recorded.
var upstreamObjectPattern = regexp.MustCompile(`^blobs/|\.index$|/index\.|^brew/(manifests/|advisories)`)

// recordDirectory records the files below a directory, grouped by their normalized paths.
func (f *fixture) recordDirectory(name string) {
	f.t.Helper()
	root := f.resolvePath(name)
	linesByKey := map[string][]string{}
	assertNoError(f.t, filepath.WalkDir(root, func(path string, entry fs.DirEntry, err error) error {
		if err == nil && entry.Name() == "#reserve" { // Its content is random.
			return fs.SkipDir
		}
		if err != nil || entry.IsDir() {
			return err
		}
		info, err := entry.Info()
		if err != nil {
			return err
		}
		content, err := os.ReadFile(path)
		key := f.normalizeTokens(strings.TrimPrefix(path, root+"/"))
		var lines []string
		if !upstreamObjectPattern.MatchString(key) {
			lines = f.describeContent("", content)
		} else if !strings.HasPrefix(key, "blobs/") {
			encoding, _ := decompressContent(f.t, content)
			lines = []string{encoding + "(upstream bytes)"}
		}
		linesByKey[key] = slices.Concat(linesByKey[key], lines, []string{fmt.Sprintf("(mode %o)", info.Mode().Perm())})
		return err
	}))
	for _, key := range slices.Sorted(maps.Keys(linesByKey)) {
		f.writeHeading("%s", key)
		f.writeSet(linesByKey[key])
	}
}

// decompressContent decodes gzip or zstd content. encoding is "gzip ", "zstd ", or empty for other content.
func decompressContent(t *testing.T, content []byte) (encoding string, decoded []byte) {
	t.Helper()
	switch {
	case bytes.HasPrefix(content, []byte("\x1f\x8b")):
		reader, err := gzip.NewReader(bytes.NewReader(content))
		assertNoError(t, err)
		decoded, err = io.ReadAll(reader)
		assertNoError(t, err)
		return "gzip ", decoded
	case bytes.HasPrefix(content, []byte("\x28\xb5\x2f\xfd")):
		decoder, err := zstd.NewReader(nil)
		assertNoError(t, err)
		defer decoder.Close()
		decoded, err = decoder.DecodeAll(content, nil)
		assertNoError(t, err)
		return "zstd ", decoded
	}
	return "", content
}

// describeContent returns a line for each JSON leaf or text field of a file, prefixed by its encodings.
func (f *fixture) describeContent(prefix string, content []byte) (lines []string) {
	f.t.Helper()
	if bytes.HasPrefix(content, []byte("\x50\x2a\x4d\x18")) { // a zstd skippable frame
		end := 8 + binary.LittleEndian.Uint32(content[4:])
		return append(f.describeContent(prefix+"skippable ", content[8:end]), f.describeContent(prefix, content[end:])...)
	}
	encoding, content := decompressContent(f.t, content)
	prefix += encoding
	if end := len(content) - crc32.Size; end > 0 {
		for name, table := range map[string]*crc32.Table{"crc32 ": crc32.IEEETable, "crc32c ": crc32.MakeTable(crc32.Castagnoli)} {
			if crc32.Checksum(content[:end], table) == binary.LittleEndian.Uint32(content[end:]) {
				return f.describeContent(prefix+name, content[:end])
			}
		}
	}
	switch {
	case len(content) == 0 || string(content) == "[]":
		// An audit segment has empty sections or not, depending on when it was flushed.
	case bytes.ContainsAny(bytes.TrimSpace(content)[:1], "{["):
		f.registerIDs(content)
		for _, value := range decodeJSONStream(f.t, content) {
			lines = append(lines, f.flattenValue(prefix, "", value)...)
		}
	case bytes.HasPrefix(content, []byte("offing osv index")):
		header, _, _ := bytes.Cut(content, []byte("\n"))
		lines = []string{fmt.Sprintf("%s%q (binary body)", prefix, header)}
	default:
		for field := range bytes.FieldsSeq(content) {
			lines = append(lines, fmt.Sprintf("%s%q", prefix, field))
		}
	}
	return lines
}
