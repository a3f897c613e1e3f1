package brew

import (
	"context"
	"time"

	"offing/brew/archive"
	"offing/registry"
	"offing/registry/policy"
)

// GetRevision implements registry.RevisionSource.
func (b *backend) GetRevision(ctx context.Context) uint64 { return b.archive.GetRevision(ctx) }

// Reload implements registry.RevisionSource.
func (b *backend) Reload(ctx context.Context) { b.archive.Reload(ctx) }

// ResolveFileURL implements registry.MetadataSource.
func (*backend) ResolveFileURL(_ context.Context, _ string, file registry.File) (string, error) {
	return file.Location, nil
}

// FetchMetadata implements registry.MetadataSource. Homebrew has no index per formula, so it reads the archive.
func (b *backend) FetchMetadata(ctx context.Context, name string, _ registry.FetchOptions) (registry.Metadata, error) {
	history, err := b.buildHistory(ctx, name)
	return registry.Metadata{History: history}, err
}

func (b *backend) buildHistory(ctx context.Context, name string) (*registry.History, error) {
	if name == portableRuby {
		return b.getPortableRubyMetadata(ctx)
	}
	bottles, err := b.archive.ListBottles(name)
	if err != nil {
		return nil, err
	}
	b.advisories.waitIfStale(ctx)
	h := &registry.History{Aliases: bottles[0].ListAliases(name)}
	h.GetManifest = func(file int) registry.Manifest { return archive.BuildManifest(bottles, bottles[file].Version) }
	lookupCtx, cancel := context.WithTimeout(ctx, 2*manifestTimeout)
	defer cancel()
	for _, bottle := range bottles {
		file := registry.FileHistory{
			Name: bottle.FormatFileName(), Version: bottle.Version, Digest: bottle.Digest.ToDigest(), Published: archive.FromUnixSeconds(bottle.FirstListedAt), Location: b.formatBlobURL(name, bottle.Digest),
			FirstSeen: archive.FromUnixSeconds(bottle.FirstListedAt), Removed: archive.FromUnixSeconds(bottle.WithdrawnAt), ConfirmedAt: bottle.ConfirmedAt,
		}
		if bottle.WithdrawnAt > 0 {
			file.Remark = "Homebrew " + bottle.WithdrawalReason
		} else if !bottle.HasSignedDate && !b.setColdStartPublishTime(lookupCtx, name, bottle, &file) {
			h.ExpiresAt = b.deps.Now().Add(time.Second)
		}
		h.Files = append(h.Files, file)
	}
	return h, nil
}

// setColdStartPublishTime sets the publish time of a bottle that was already in the first archived index, and so may
// be much older than that index. It returns false if the lookup failed and should be retried.
func (b *backend) setColdStartPublishTime(ctx context.Context, name string, bottle *archive.MergedBottle, file *registry.FileHistory) (isFinal bool) {
	until := file.FirstSeen.Add(b.archive.GetMaxMinAge())
	inColdStart := bottle.ConfirmedAt.Before(until)
	var created time.Time
	var err error
	if !b.isStrict {
		created, err = b.getCreationTime(ctx, name, bottle.Release, inColdStart)
	}
	basis := "from the first index that lists it"
	if !created.IsZero() && created.Before(file.Published) {
		file.Published, basis = created, "from the bottle's unsigned creation time"
	}
	if inColdStart {
		file.Remark = "the archive is warming up until " + policy.FormatTime(until) + ", so age counts " + basis
	}
	return err == nil
}
