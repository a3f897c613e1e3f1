package outbox

import (
	"context"
	"fmt"
	"slices"

	"offing/internal/agent/review"
	"offing/internal/lib/sanitize"
)

const (
	// reviewPartSize leaves room in review.MaxActionSize for the line that introduces each part.
	reviewPartSize = review.MaxActionSize - 1<<10
	maxReviewParts = 16
)

// reviewPatch sends the bundle's patch to the reviewer in parts, with secrets masked. It returns the reason to hold the
// bundle, or "" if the reviewer finds every part safe.
func (v *verification) reviewPatch(ctx context.Context) string {
	parts := slices.Collect(slices.Chunk([]byte(sanitize.MaskSecrets(v.patch)), reviewPartSize))
	if len(parts) > maxReviewParts {
		return "the patch is too large for the model review; push fewer changes at a time"
	}
	for i, part := range parts {
		action := fmt.Sprintf("Push these commits to the branch %s (part %d of %d):\n%s", v.header.branch, i+1, len(parts), part)
		if result := v.opts.Reviewer.ReviewAction(ctx, review.Request{Action: action}); !result.Safe {
			return "the model review found the bundle unsafe: " + result.Reasoning
		}
	}
	return ""
}
