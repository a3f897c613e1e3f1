package osvtest

import (
	"bytes"
	"cmp"
	"encoding/base64"
	"encoding/binary"
	"encoding/json/v2"
	"fmt"
	"hash/crc32"
	"maps"
	"net/http"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/google/renameio/v2/maybe"
	"github.com/klauspost/compress/zip"
)

// Ecosystems lists the ecosystems that an Export serves even without records. Over HTTP it also serves any other that has one.
var Ecosystems = []string{"npm", "PyPI", "crates.io"}

// optionalEcosystems are served like Ecosystems, but WriteDir omits them.
var optionalEcosystems = []string{"Go", "Maven"}

// Fault is a failure mode of an Export's HTTP handler.
type Fault int

// The faults. Each applies to every request.
const (
	Healthy   Fault = iota
	Down            // respond with 503
	Corrupt         // send valid headers and a body with a flipped bit
	Truncated       // send valid headers and half of the body
	Empty           // serve a valid export that has no records
)

const (
	archiveName = "all.zip"
	listName    = "modified_id.csv"
	// heartbeatID is a withdrawn crates.io record that is modified every day, which keeps the export within osv.max_age.
	heartbeatID = "TEST-HEARTBEAT"
)

// Export serves records in the layout of OSV's export. It is safe for concurrent use.
type Export struct {
	mu            sync.Mutex
	records       map[string]Record
	files         map[string][]byte // rendered archives and lists; cleared on each change
	now           func() time.Time
	lastTimestamp time.Time
	fault         Fault
	requests      []string
}

// NewExport returns a valid and current export with no live records.
func NewExport() *Export {
	return &Export{records: map[string]Record{}, files: map[string][]byte{}, now: time.Now}
}

// SetClock replaces the clock that dates the records. For an old export, set a clock that is in the past.
func (e *Export) SetClock(now func() time.Time) {
	e.mu.Lock()
	defer e.mu.Unlock()
	e.now = now
}

// AddRecords adds records, replacing any with the same id.
func (e *Export) AddRecords(records ...Record) {
	e.mu.Lock()
	defer e.mu.Unlock()
	for _, r := range records {
		e.putRecord(r)
	}
}

// WithdrawRecord marks a record as withdrawn. It panics if there is none with the id.
func (e *Export) WithdrawRecord(id string) {
	e.mu.Lock()
	defer e.mu.Unlock()
	r, ok := e.records[id]
	if !ok {
		panic("osvtest: no record " + id)
	}
	r.Modified = e.nextTimestamp()
	r.Withdrawn = r.Modified
	e.putRecord(r)
}

// RemoveRecord deletes a record without marking it as withdrawn.
func (e *Export) RemoveRecord(id string) {
	e.mu.Lock()
	defer e.mu.Unlock()
	delete(e.records, id)
	clear(e.files)
}

// SetFault applies f to all later requests. Healthy ends a fault.
func (e *Export) SetFault(f Fault) {
	e.mu.Lock()
	defer e.mu.Unlock()
	e.fault = f
	clear(e.files)
}

// DrainRequests returns the requests since the last call, as "GET /npm/all.zip".
func (e *Export) DrainRequests() []string {
	e.mu.Lock()
	defer e.mu.Unlock()
	requests := e.requests
	e.requests = nil
	return requests
}

func (e *Export) putRecord(r Record) {
	if r.Modified.IsZero() {
		r.Modified = e.nextTimestamp()
	}
	if r.Published.IsZero() {
		r.Published = r.Modified
	}
	e.records[r.ID] = r
	clear(e.files)
}

// nextTimestamp returns the current time, adjusted to be strictly increasing.
func (e *Export) nextTimestamp() time.Time {
	e.lastTimestamp = time.UnixMicro(max(e.now().UnixMicro(), e.lastTimestamp.UnixMicro()+1)).UTC()
	return e.lastTimestamp
}

// ServeHTTP serves /ECOSYSTEM/all.zip, modified_id.csv and ID.json, with an
// ETag and an X-Goog-Hash.
func (e *Export) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	ecosystem, name, _ := strings.Cut(strings.TrimPrefix(r.URL.Path, "/"), "/")
	e.mu.Lock()
	e.requests = append(e.requests, r.Method+" "+r.URL.Path)
	fault := e.fault
	body, err := e.getFile(ecosystem, name)
	e.mu.Unlock()
	switch {
	case fault == Down:
		http.Error(w, "the export is down", http.StatusServiceUnavailable)
		return
	case os.IsNotExist(err):
		http.NotFound(w, r)
		return
	case err != nil:
		http.Error(w, err.Error(), http.StatusInternalServerError)
		return
	}
	sum := binary.BigEndian.AppendUint32(nil, crc32.Checksum(body, crc32.MakeTable(crc32.Castagnoli)))
	w.Header().Set("ETag", fmt.Sprintf(`"%x-%d"`, sum, len(body)))
	w.Header().Set("X-Goog-Hash", "crc32c="+base64.StdEncoding.EncodeToString(sum))
	switch {
	case fault == Truncated:
		w.Header().Set("Content-Length", fmt.Sprint(len(body)))
		_, _ = w.Write(body[:len(body)/2])
		return
	case fault == Corrupt && len(body) > 0:
		body = bytes.Clone(body)
		body[len(body)/2] ^= 1
	}
	http.ServeContent(w, r, name, time.Time{}, bytes.NewReader(body))
}

// WriteDir writes each ecosystem's all.zip and modified_id.csv under dir,
// replacing those that are there.
func (e *Export) WriteDir(dir string) error {
	e.mu.Lock()
	defer e.mu.Unlock()
	for _, ecosystem := range Ecosystems {
		if err := os.MkdirAll(filepath.Join(dir, ecosystem), 0o750); err != nil {
			return err
		}
		for _, name := range []string{archiveName, listName} {
			body, err := e.getFile(ecosystem, name)
			if err != nil {
				return err
			}
			if err := maybe.WriteFile(filepath.Join(dir, ecosystem, name), body, 0o644); err != nil {
				return err
			}
		}
	}
	return nil
}

func (e *Export) getFile(ecosystem, name string) ([]byte, error) {
	if now := e.now(); now.Sub(e.records[heartbeatID].Modified) > 24*time.Hour {
		heartbeat := NewMalware(heartbeatID, "crates.io", "heartbeat")
		heartbeat.Modified, heartbeat.Withdrawn = now.UTC(), now.UTC()
		e.putRecord(heartbeat)
	}
	hasRecord := func(r Record) bool { return r.isInEcosystem(ecosystem) }
	if !slices.Contains(slices.Concat(Ecosystems, optionalEcosystems), ecosystem) && !slices.ContainsFunc(slices.Collect(maps.Values(e.records)), hasRecord) {
		return nil, os.ErrNotExist
	}
	if name != archiveName && name != listName {
		id, isRecord := strings.CutSuffix(name, ".json")
		if r := e.records[id]; isRecord && r.isInEcosystem(ecosystem) && e.fault != Empty {
			return json.Marshal(r)
		}
		return nil, os.ErrNotExist
	}
	if _, ok := e.files[ecosystem+name]; !ok {
		if err := e.renderFiles(ecosystem); err != nil {
			return nil, err
		}
	}
	return e.files[ecosystem+name], nil
}

func (r Record) isInEcosystem(ecosystem string) bool {
	return slices.ContainsFunc(r.Affected, func(a Affected) bool { return a.Package.Ecosystem == ecosystem })
}

func (e *Export) renderFiles(ecosystem string) error {
	records := slices.DeleteFunc(slices.Collect(maps.Values(e.records)), func(r Record) bool { return !r.isInEcosystem(ecosystem) || e.fault == Empty })
	slices.SortFunc(records, func(a, b Record) int {
		return cmp.Or(b.Modified.Compare(a.Modified), cmp.Compare(a.ID, b.ID))
	})
	var archive, list bytes.Buffer
	zw := zip.NewWriter(&archive)
	for _, r := range records {
		fmt.Fprintf(&list, "%s,%s\n", r.Modified.UTC().Format(time.RFC3339Nano), r.ID)
		w, err := zw.Create(r.ID + ".json")
		if err != nil {
			return err
		}
		if err := json.MarshalWrite(w, r); err != nil {
			return err
		}
	}
	if err := zw.Close(); err != nil {
		return err
	}
	e.files[ecosystem+archiveName], e.files[ecosystem+listName] = archive.Bytes(), list.Bytes()
	return nil
}
