package rules

import (
	"fmt"
	"strings"
	"time"

	"offing/internal/api"
	"offing/internal/lib/sanitize"
)

// Receipt is evidence that a change was stored. It is written after the change, under another prefix, so a receipt
// whose change is absent proves a loss. No change depends on an earlier one, so replicas need no lock.
type Receipt struct {
	// ID, Time, Author and Cancels are those of the change.
	ID      string    `json:"id"`
	Time    time.Time `json:"time"`
	Author  string    `json:"author"`
	Cancels []string  `json:"cancels,omitempty"`
	// Summary tells the operator what to do again if the change is lost.
	Summary string `json:"summary"`
	// Expires is set if the change only revokes child tokens. It is their latest expiry.
	Expires time.Time `json:"expires,omitzero"`
	// IsLost records that an operator has accepted the absence of the change.
	IsLost bool `json:"lost,omitzero"`
	// Change is set only in the state directory, whose receipts are also a backup of the log.
	Change *Change `json:"change,omitempty"`
}

// lostSuffix distinguishes the key of a receipt with IsLost from that of the original receipt.
const lostSuffix = "/lost"

func (r *Receipt) isValid() bool {
	return r != nil && r.ID != "" && (r.Change == nil || r.Change.isValid())
}

func (r *Receipt) getKey() string {
	if r.IsLost {
		return r.ID + lostSuffix
	}
	return r.ID
}

func (r *Receipt) getExpiry() time.Time { return r.Expires }

func newReceipt(c *Change) *Receipt {
	const maxSummaryLength = 1000
	return &Receipt{
		ID: c.ID, Time: c.Time, Author: c.Author, Cancels: c.Cancels, Expires: c.getExpiry(),
		Summary: sanitize.SanitizeText(c.formatSummary(), maxSummaryLength),
	}
}

// needsReceipt is false for a change that only creates child tokens. Losing one invalidates a short-lived token, and
// loosens nothing.
func (c *Change) needsReceipt() bool { return len(c.Cancels) > 0 || c.getExpiry().IsZero() }

func (c *Change) formatSummary() string {
	switch {
	case c.Rule != nil && c.Rule.Ring != "":
		return fmt.Sprintf("%s %s for ring %s", c.Rule.Action, (*api.Rule)(c.Rule).FormatSubjects(), c.Rule.Ring)
	case c.Rule != nil:
		return fmt.Sprintf("%s %s", c.Rule.Action, (*api.Rule)(c.Rule).FormatSubjects())
	case len(c.Cancels) > 0:
		return "revoke " + strings.Join(c.Cancels, ", ")
	case len(c.Tokens) > 0:
		names := make([]string, len(c.Tokens))
		for i, token := range c.Tokens {
			names[i] = token.Name
		}
		return "create token " + strings.Join(names, ", ")
	case c.Request != nil:
		return "open request " + c.Request.ID
	case c.Denies != "":
		return "deny request " + c.Denies
	case c.Approves != "":
		return "approve request " + c.Approves
	default:
		return "consume the approval of request " + c.Consumes
	}
}
