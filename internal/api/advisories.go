package api

import "context"

// AcceptAdvisoriesPath is relative to Root.
const AcceptAdvisoriesPath = "advisories/accept"

// AdvisoryAcceptance accepts the export of one ecosystem, which the mirror has rejected as smaller or older.
type AdvisoryAcceptance struct {
	Ecosystem string `json:"ecosystem"`
	Reason    string `json:"reason"`
}

// AcceptedAdvisories has the number of advisories before and after an AdvisoryAcceptance.
type AcceptedAdvisories struct {
	Ecosystem     string `json:"ecosystem"`
	PreviousCount int    `json:"previous_count"`
	Count         int    `json:"count"`
}

// AcceptAdvisories removes the advisories that the rejected export lacks.
func (c *Client) AcceptAdvisories(ctx context.Context, in AdvisoryAcceptance) (AcceptedAdvisories, error) {
	return postJSON[AcceptedAdvisories](ctx, c, AcceptAdvisoriesPath, in)
}
