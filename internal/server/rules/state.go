package rules

import (
	"cmp"
	"crypto/sha256"
	"slices"
	"time"

	"offing/internal/api"
	"offing/registry/policy"
)

// CallApprovalLifetime is how long the approval or denial of a tool call remains valid.
const CallApprovalLifetime = 24 * time.Hour

// State is the result of applying a set of changes. Neither it nor the values that it returns may be modified,
// except where a method returns copies.
type State struct {
	// Rules are the rules that have not been cancelled, including expired ones, oldest first.
	Rules []*api.Rule
	// changes are those that never expire, oldest first.
	changes []*Change
	// ruleSet omits the rules that clockLimits discards.
	ruleSet *policy.RuleSet

	// tokens and tokensByID have the named tokens that are not revoked. tokensByHash also has the revoked ones.
	tokens       []*Token
	tokensByHash map[[sha256.Size]byte]*Token
	tokensByID   map[string]*Token
	// children is shared by all states of a log, so it may include later changes.
	children *childIndex
	// hadRootToken is true if a root token was ever stored, even if it has been revoked since.
	hadRootToken bool

	requests []*Request // oldest first
	// resolutions and consumeCounts are keyed by request ID.
	resolutions   map[string]*Change
	consumeCounts map[string]int
}

// buildState applies changes. Their order, oldest first, affects only the order of listings. staticToken may be nil.
func buildState(changes []*Change, staticToken *Token) *State {
	s := &State{
		changes:      slices.Clone(changes),
		tokensByHash: map[[sha256.Size]byte]*Token{}, tokensByID: map[string]*Token{},
		resolutions: map[string]*Change{}, consumeCounts: map[string]int{},
	}
	cancelled, opened := map[string]bool{}, map[string]bool{}
	firstToExpire := map[string]*Token{}
	for _, c := range changes {
		for _, token := range c.Tokens {
			if other := firstToExpire[token.ID]; other == nil || !token.Expires.IsZero() && !other.IsExpired(token.Expires) {
				firstToExpire[token.ID] = token
			}
		}
		for _, id := range c.Cancels {
			cancelled[id] = true
		}
		switch {
		case c.Denies != "" && !s.isDenied(c.Denies):
			s.resolutions[c.Denies] = c // A denial overrides an approval.
		case c.Approves != "" && s.resolutions[c.Approves] == nil:
			s.resolutions[c.Approves] = c
		case c.Consumes != "":
			s.consumeCounts[c.Consumes]++
		}
	}
	if staticToken != nil {
		s.addToken(staticToken, false)
	}
	for _, c := range changes {
		if rule := c.Rule; rule != nil && !cancelled[rule.ID] && !s.isDenied(rule.RequestID) {
			s.Rules = append(s.Rules, (*api.Rule)(rule))
		}
		if c.Request != nil && !opened[c.Request.ID] {
			opened[c.Request.ID] = true
			s.requests = append(s.requests, c.Request)
		}
		for _, token := range c.Tokens {
			s.hadRootToken = s.hadRootToken || token.IsRoot
			s.addToken(firstToExpire[token.ID], cancelled[token.ID])
		}
	}
	return s
}

func (s *State) addToken(token *Token, isRevoked bool) {
	hash, ok := token.decodeHash()
	if !ok || token.Parent != "" || s.tokensByID[token.ID] != nil {
		return
	}
	if s.tokensByHash[hash] = token; !isRevoked {
		s.tokens, s.tokensByID[token.ID] = append(s.tokens, token), token
	}
}

// ListChangesSince returns the changes from the time since on, oldest first, without those of child tokens.
func (s *State) ListChangesSince(since time.Time) []*Change {
	i, _ := slices.BinarySearchFunc(s.changes, since, func(c *Change, t time.Time) int { return c.Time.Compare(t) })
	return s.changes[i:]
}

// ListNamedTokens returns the named tokens that are not revoked, oldest first.
func (s *State) ListNamedTokens() []*Token { return s.tokens }

// GetParentToken returns the named or exchanged token with the given id, or nil if there is none or it is revoked.
func (s *State) GetParentToken(id string) *Token {
	if token := s.tokensByID[id]; token != nil {
		return token
	}
	if token := s.children.findByID(id); token != nil && token.IsExchanged() {
		return token
	}
	return nil
}

// GetToken returns the token of any kind with the given id, or nil if there is none or it is revoked.
func (s *State) GetToken(id string) *Token { return cmp.Or(s.tokensByID[id], s.children.findByID(id)) }

// HasCreatedToken reports whether author has ever created a named token called name.
func (s *State) HasCreatedToken(author, name string) bool {
	for _, token := range s.tokensByHash {
		if token.Author == author && token.Name == name {
			return true
		}
	}
	return false
}

// findBySecret returns the token of secret, or nil. isRevoked disregards the token's parent.
func (s *State) findBySecret(secret []byte) (token *Token, isRevoked bool) {
	hash := sha256.Sum256(secret)
	if token = s.tokensByHash[hash]; token != nil {
		return token, s.tokensByID[token.ID] == nil
	}
	return s.children.findByHash(hash)
}

// FindValidTokens returns the tokens that are valid at now and satisfy matches, oldest first.
func (s *State) FindValidTokens(now time.Time, matches func(*Token) bool) (tokens []*Token) {
	for _, token := range slices.Concat(s.tokens, s.children.listExchanged()) {
		if token.IsExpired(now) {
			continue
		}
		if matches(token) {
			tokens = append(tokens, token)
		}
		for _, child := range s.children.listEntries(token.ID) {
			if !child.isRevoked.Load() && !child.IsExpired(now) && matches(child.Token) {
				tokens = append(tokens, child.Token)
			}
		}
	}
	slices.SortStableFunc(tokens, func(a, b *Token) int { return a.Created.Compare(b.Created) })
	return tokens
}

// CountChildTokens returns how many children that author has created under parentID are valid at now, and how many are
// stored, which includes the revoked and expired ones that are not yet pruned.
func (s *State) CountChildTokens(parentID, author string, now time.Time) (valid, stored int) {
	for _, child := range s.children.listEntries(parentID) {
		if child.Author != author {
			continue
		}
		if stored++; !child.isRevoked.Load() && !child.IsExpired(now) {
			valid++
		}
	}
	return valid, stored
}

func (s *State) isDenied(requestID string) bool {
	resolution := s.resolutions[requestID]
	return resolution != nil && resolution.Denies != ""
}

// ResolveRequest returns a new request with the given details, and with its state and resolution at now.
func (s *State) ResolveRequest(details api.RequestDetails, now time.Time) *api.Request {
	r, resolution := &api.Request{RequestDetails: details}, s.resolutions[details.ID]
	if resolution != nil {
		r.ResolvedBy, r.ResolvedAt, r.Resolution = resolution.Author, resolution.Time, resolution.Reason
		if resolution.Rule != nil {
			r.RuleID = resolution.Rule.ID
		}
	}
	switch {
	case s.isDenied(r.ID):
		r.State = api.RequestDenied
	case s.consumeCounts[r.ID] > 0:
		r.State = api.RequestConsumed
	case resolution != nil && r.Call != nil && now.Sub(resolution.Time) > CallApprovalLifetime:
		r.State = api.RequestExpired
	case resolution != nil:
		r.State = api.RequestApproved
	case !r.EligibleAt.IsZero() && !now.Before(r.EligibleAt):
		r.State = api.RequestUnnecessary
	case !now.Before(r.Expires):
		r.State = api.RequestExpired
	default:
		r.State = api.RequestOpen
	}
	return r
}

// FindRequests returns copies of the requests that satisfy matches at now, newest first.
func (s *State) FindRequests(now time.Time, matches func(*api.Request) bool) []*api.Request {
	requests := []*api.Request{}
	for _, stored := range slices.Backward(s.requests) {
		if r := s.ResolveRequest(api.RequestDetails(*stored), now); matches(r) {
			requests = append(requests, r)
		}
	}
	return requests
}

// GetConsumeCount returns the number of changes that consume the approval of a request. It exceeds one only if
// replicas consumed it concurrently.
func (s *State) GetConsumeCount(requestID string) int { return s.consumeCounts[requestID] }
