package maintenance

import (
	"context"
	"slices"
	"strings"

	"offing/internal/ecosystem"
	"offing/internal/server/audit"
	"offing/internal/server/rules"
	"offing/internal/server/runs"
	"offing/registry/metadata"
	"offing/registry/osv"
	"offing/storage"
)

// alertsPrefix contains objects that have no checksum, and therefore no ObjectFormat.
const alertsPrefix = "alerts/"

// ListObjectFormats returns the formats of the server's own objects and of those that ecosystems store.
func ListObjectFormats(ecosystems *ecosystem.Set) []storage.ObjectFormat {
	formats := slices.Concat(metadata.ObjectFormats, osv.ObjectFormats, rules.ObjectFormats, audit.ObjectFormats, runs.ObjectFormats)
	for _, e := range ecosystems.ListEcosystems() {
		formats = append(formats, e.ObjectFormats...)
	}
	return formats
}

// listRecords returns every object except blobs and their usage records: those under alertsPrefix, and under the
// first segment of each pattern in formats.
func listRecords(ctx context.Context, store *storage.Store, formats []storage.ObjectFormat) (records []storage.Object, err error) {
	prefixes := []string{alertsPrefix}
	for _, format := range formats {
		if segment, _, _ := strings.Cut(format.Pattern, "/"); !slices.Contains(prefixes, segment+"/") {
			prefixes = append(prefixes, segment+"/")
		}
	}
	for _, prefix := range prefixes {
		objects, err := store.Objects.List(ctx, prefix)
		if err != nil {
			return nil, err
		}
		records = append(records, objects...)
	}
	return records, nil
}
