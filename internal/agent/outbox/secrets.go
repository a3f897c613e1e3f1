package outbox

import (
	"bufio"
	"context"
	"errors"
	"fmt"
	"io"
	"maps"
	"slices"
	"strings"

	"offing/internal/lib/sanitize"
)

const (
	// Objects are scanned in chunks. A secret that is shorter than chunkOverlap is complete in some chunk.
	chunkSize, chunkOverlap = 64 << 10, 4 << 10
	// maxSecretCount limits the distinct secrets that one scan records.
	maxSecretCount = 1000
	// maxReportedSecrets limits the secrets that a bundle's reason lists.
	maxReportedSecrets = 5
)

// listSecrets describes each secret in a file or a message of any commit in revisionRange, without its value. It omits a
// secret that the same file already has in a commit on the remote from which the bundle descends.
func (v *verification) listSecrets(ctx context.Context, revisionRange []string) (descriptions []string, err error) {
	objects, err := v.git.runIsolated(ctx, v.dir, newLineReader(revisionRange...), "rev-list", "--objects", "--stdin")
	if err != nil {
		return nil, err
	}
	pathsBySecret, err := v.scanObjects(ctx, objects)
	if err != nil || len(pathsBySecret) == 0 {
		return nil, err
	}
	var published []string
	for _, path := range slices.Compact(slices.Sorted(maps.Values(pathsBySecret))) {
		if path == "" {
			continue // A commit message has no published version.
		}
		for base := range v.baseCommits {
			if id, err := v.git.runIsolated(ctx, v.dir, nil, "rev-parse", "--verify", "--quiet", base+":"+path); err == nil {
				published = append(published, id)
			}
		}
	}
	publishedSecrets, err := v.scanObjects(ctx, strings.Join(published, ""))
	for secret, path := range pathsBySecret {
		// If the scan stopped at its limit, it may have skipped a new secret.
		if _, isPublished := publishedSecrets[secret]; !isPublished || len(pathsBySecret) == maxSecretCount {
			if path == "" {
				path = "a commit message"
			}
			descriptions = append(descriptions, fmt.Sprintf("a %s in %s", secret.Kind, path))
		}
	}
	descriptions = slices.Compact(slices.Sorted(slices.Values(descriptions)))
	return descriptions[:min(len(descriptions), maxReportedSecrets)], err
}

// scanObjects returns the secrets in the commits and blobs of objects, which has one "ID [PATH]" line for each, with
// the path of the first object that contains the secret.
func (v *verification) scanObjects(ctx context.Context, objects string) (map[sanitize.Credential]string, error) {
	pathsBySecret, chunk := map[sanitize.Credential]string{}, make([]byte, chunkSize)
	return pathsBySecret, v.git.streamIsolated(ctx, v.dir, strings.NewReader(objects), func(stdout io.Reader) error {
		for r := bufio.NewReader(stdout); ; {
			header, err := r.ReadString('\n')
			if header == "" && errors.Is(err, io.EOF) {
				return nil
			}
			var size int
			if _, err := fmt.Sscanf(header, "%d ", &size); err != nil {
				return errors.New("malformed output from git cat-file")
			}
			_, path, _ := strings.Cut(strings.TrimSuffix(header, "\n"), " ")
			// Each object is followed by a line break.
			for remaining, kept := size+1, 0; remaining > 0; kept = copy(chunk, chunk[chunkSize-chunkOverlap:]) {
				n, err := io.ReadFull(r, chunk[kept:min(chunkSize, kept+remaining)])
				if remaining -= n; err != nil {
					return err
				}
				// Removing NUL bytes makes ASCII text in UTF-16 readable.
				for secret := range sanitize.FindCredentials(strings.ReplaceAll(string(chunk[:kept+n]), "\x00", "")) {
					if _, isKnown := pathsBySecret[secret]; !isKnown && len(pathsBySecret) < maxSecretCount {
						pathsBySecret[sanitize.Credential{Kind: secret.Kind, Value: strings.Clone(secret.Value)}] = path
					}
				}
			}
		}
	}, "cat-file", "--batch=%(objectsize) %(rest)")
}
