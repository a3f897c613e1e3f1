// Package runs stores the transcripts that runs upload, and raises alerts about runs.
package runs

import (
	"cmp"
	"context"
	"crypto/sha256"
	"encoding/json/jsontext"
	"encoding/json/v2"
	"errors"
	"fmt"
	"io/fs"
	"log/slog"
	"path"
	"slices"
	"sync"
	"time"

	"github.com/klauspost/compress/zstd"
	"golang.org/x/sync/errgroup"
	"golang.org/x/time/rate"

	"offing/internal/api"
	"offing/internal/lib/sanitize"
	"offing/internal/server/alert"
	"offing/internal/server/audit"
	"offing/registry"
	"offing/registry/policy"
	"offing/storage"
)

const (
	prefix = "transcripts/"
	// nameFormat is the last segment of a part's key: the hash of its owner, its offset, whether the run had ended, and
	// its uncompressed size.
	nameFormat = "%16s-%012d-%1d-%d.json.zst"
	// maxTimelineSize limits the uncompressed parts that one timeline reads.
	maxTimelineSize = 32 << 20
	// dailyQuota limits the uncompressed bytes that a token and its children upload to one replica. Each part counts as
	// at least minPartCharge.
	dailyQuota, minPartCharge = 1 << 30, 4 << 10
	// alertBurst alerts can be raised at once for a token and its children, and then one per minute.
	alertBurst = 20
)

// ObjectFormats describes the stored parts.
var ObjectFormats = []storage.ObjectFormat{{
	Kind: "transcript", Pattern: prefix + "*/*.json.zst", RecoveryHint: "the machine that ran the agent has the transcript",
	Verify: func(_ string, data []byte) bool { return decodePart(data, &storedPart{}) == nil },
}}

// Service is safe for concurrent use. Every exported field is required.
type Service struct {
	Store      storage.Bucket
	AuditLog   *audit.Log
	RaiseAlert func(alert.Alert)
	Retention  time.Duration
	// GetRetentionTime returns the time at which the age of a part is measured.
	GetRetentionTime func() time.Time
	Log              *slog.Logger

	limiters sync.Map // of *ownerLimiters, by the name of the root token
}

type ownerLimiters struct{ bytes, alerts *rate.Limiter }

func (s *Service) getLimiters(caller *registry.Caller) *ownerLimiters {
	limiters, _ := s.limiters.LoadOrStore(registry.GetRootTokenName(caller.Name),
		&ownerLimiters{rate.NewLimiter(dailyQuota/(24*60*60), dailyQuota), rate.NewLimiter(rate.Every(time.Minute), alertBurst)})
	return limiters.(*ownerLimiters)
}

// storedPart is the content of one object. Identity and Source are the authenticated uploader and its address.
type storedPart struct {
	api.TranscriptPart
	Identity string `json:"identity"`
	Source   string `json:"source"`
}

// Neither constructor fails with these options.
var (
	getEncoder = sync.OnceValue(func() *zstd.Encoder {
		encoder, _ := zstd.NewWriter(nil, zstd.WithEncoderConcurrency(1))
		return encoder
	})
	getDecoder = sync.OnceValue(func() *zstd.Decoder {
		decoder, _ := zstd.NewReader(nil, zstd.WithDecoderMaxMemory(maxTimelineSize))
		return decoder
	})
)

func decodePart(compressed []byte, part *storedPart) error {
	data, err := getDecoder().DecodeAll(compressed, nil)
	return cmp.Or(err, json.Unmarshal(data, part))
}

// SavePart stores part under the caller's identity. The parts of different identities never replace each other.
func (s *Service) SavePart(ctx context.Context, caller *registry.Caller, part api.TranscriptPart) (none struct{}, err error) {
	data, err := json.Marshal(storedPart{part, caller.Name, caller.RemoteAddress}, jsontext.AllowInvalidUTF8(true))
	if err != nil || !api.IsRunID(part.Run.ID) || part.Offset < 0 || part.Offset >= 1e12 || len(data) > maxTimelineSize {
		return none, registry.NewInvalidInputError("a transcript needs a run ID such as run-k3v7tq2mxa, an offset from 0, and at most %d bytes in one request", maxTimelineSize)
	}
	if !s.getLimiters(caller).bytes.AllowN(time.Now(), max(len(data), minPartCharge)) {
		return none, registry.NewError(registry.ErrQuotaExceeded, "%s has uploaded more than 1 GiB of transcripts in a day; retry later", registry.GetRootTokenName(caller.Name))
	}
	owner, hasEnded := caller.Name, 1
	if owner == registry.Anonymous {
		owner += " " + caller.RemoteAddress
	}
	if part.Run.State == api.RunRunning {
		hasEnded = 0
	}
	name := fmt.Sprintf(nameFormat, fmt.Sprintf("%.8x", sha256.Sum256([]byte(owner))), part.Offset, hasEnded, len(data))
	return none, storage.WriteAll(ctx, s.Store, prefix+part.Run.ID+"/"+name, getEncoder().EncodeAll(data, nil))
}

// listParts returns the keys of the newest parts of the run id that fit into a timeline, oldest first. The run belongs to
// the identity that uploaded first.
func (s *Service) listParts(ctx context.Context, id string) (keys []string, err error) {
	if !api.IsRunID(id) {
		return nil, nil
	}
	objects, err := s.Store.List(ctx, prefix+id+"/")
	if err != nil || len(objects) == 0 {
		return nil, err
	}
	firstName, totalSize := path.Base(slices.MinFunc(objects, func(a, b storage.Object) int { return a.Modified.Compare(b.Modified) }).Key), 0
	for _, object := range slices.Backward(objects) {
		var owner string
		var offset, hasEnded, size int
		if _, err := fmt.Sscanf(path.Base(object.Key), nameFormat, &owner, &offset, &hasEnded, &size); err != nil || owner != fmt.Sprintf("%.16s", firstName) {
			continue
		}
		if totalSize += max(size, minPartCharge); totalSize > maxTimelineSize {
			break
		}
		keys = append(keys, object.Key)
	}
	slices.Reverse(keys)
	return keys, nil
}

func (s *Service) readPart(ctx context.Context, key string, part *storedPart) error {
	data, err := storage.ReadAll(ctx, s.Store, key)
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	if decodePart(data, part) != nil {
		*part = storedPart{} // The timeline reports the missing entries.
	}
	return nil
}

// findReadableParts is listParts, but fails unless caller is the owner or has the audit right.
func (s *Service) findReadableParts(ctx context.Context, caller *registry.Caller, id string) ([]string, error) {
	keys, err := s.listParts(ctx, id)
	var part storedPart
	for i := 0; i < len(keys) && err == nil && part.Identity == ""; i++ {
		err = s.readPart(ctx, keys[i], &part)
	}
	if err == nil && (part.Identity == "" || !s.AuditLog.ViewFor(caller).CanViewCaller(part.Identity, part.Source)) {
		return nil, registry.NewNotFoundError("the mirror has no transcript of %.100q that you may read; a run uploads one only with run.transcripts.upload = true, "+
			"and only its owner and the right %q can read it", id, policy.Audit)
	}
	return keys, err
}

// HasTranscript reports whether GetTimeline would find the run id.
func (s *Service) HasTranscript(ctx context.Context, caller *registry.Caller, id string) bool {
	_, err := s.findReadableParts(ctx, caller, id)
	return err == nil
}

// GetTimeline returns the timeline of the run id, if caller is its owner or has the audit right.
func (s *Service) GetTimeline(ctx context.Context, caller *registry.Caller, id string) (*api.Timeline, error) {
	keys, err := s.findReadableParts(ctx, caller, id)
	if err != nil {
		return nil, err
	}
	parts := make([]storedPart, len(keys))
	group, groupCtx := errgroup.WithContext(ctx)
	group.SetLimit(16)
	for i, key := range keys {
		group.Go(func() error { return s.readPart(groupCtx, key, &parts[i]) })
	}
	if err := group.Wait(); err != nil {
		return nil, err
	}
	var run api.Run
	var entries []api.Entry
	nextOffset, isIncomplete := 0, false
	for _, part := range parts {
		if isIncomplete = isIncomplete || part.Identity == "" || part.Offset > nextOffset; part.Identity == "" {
			continue
		}
		// A repeated upload overlaps the preceding part.
		entries = append(entries, part.Entries[min(max(0, nextOffset-part.Offset), len(part.Entries)):]...)
		run, nextOffset = part.Run, max(nextOffset, part.Offset+len(part.Entries))
	}
	timeline := api.BuildTimeline(run, entries)
	timeline.IsIncomplete = isIncomplete
	return timeline, nil
}

// RaiseDenialAlerts raises an alert for each of events that reports repeated denials in a run of caller.
func (s *Service) RaiseDenialAlerts(caller *registry.Caller, events []api.Event) {
	for _, event := range events {
		if event.Kind != api.EventRun || event.Action != api.RunDenialsAction || !api.IsRunID(event.Session) || !s.getLimiters(caller).alerts.Allow() {
			continue
		}
		owner := registry.GetRootTokenName(caller.Name)
		s.RaiseAlert(alert.Alert{
			Key: "run_denials/" + owner + "/" + event.Session, Kind: "run_denials", ID: event.Session, Identities: []string{caller.Name},
			Text: fmt.Sprintf("The run %s of %s has had %s. To inspect it: offing log --session %[1]s. To end it: offing runs stop %[1]s",
				event.Session, owner, sanitize.SanitizeText(event.Reason, 400)),
		})
	}
}

// Run deletes the expired parts at the start and then every six hours, until ctx is done.
func (s *Service) Run(ctx context.Context) {
	for {
		objects, err := s.Store.List(ctx, prefix)
		for _, object := range objects {
			if s.GetRetentionTime().Sub(object.Modified) > s.Retention && err == nil {
				err = s.Store.Delete(ctx, object.Key)
			}
		}
		if err != nil && ctx.Err() == nil {
			s.Log.Warn("expired transcripts were not deleted", "error", err)
		}
		select {
		case <-ctx.Done():
			return
		case <-time.After(6 * time.Hour):
		}
	}
}
