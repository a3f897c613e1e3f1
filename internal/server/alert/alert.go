// Package alert notifies operators through the audit log, the server log, a metric and a signed webhook.
package alert

// KindRule is the kind of a notice of a new or revoked rule. It is only posted, because the audit log has its own event.
const KindRule = "rule"

// Alert is one notification.
type Alert struct {
	// Key deduplicates alerts. Every replica must compute the same Key for the same occurrence.
	Key string `json:"key"`
	// Kind is the category, such as "exposure", "request", "expiring", "store", an ecosystem ID or a failure's kind.
	Kind string `json:"kind"`
	// Text describes the problem and the action to take, in one or two sentences.
	Text string `json:"text"`

	Package    string   `json:"package,omitempty"`
	Version    string   `json:"version,omitempty"`
	Advisories []string `json:"advisories,omitempty"`
	Identities []string `json:"identities,omitempty"`
	// Incomplete is true if the audit log has gaps, so that Identities may be incomplete.
	Incomplete bool `json:"incomplete,omitzero"`
	// ID identifies the related request or rule.
	ID string `json:"id,omitempty"`
}
