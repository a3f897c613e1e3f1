package rules

import (
	"crypto/sha256"
	"maps"
	"slices"
	"sync"
	"sync/atomic"
	"time"
)

// childIndex holds the child tokens and the exchanged tokens. Any named token can create them, so unlike State it is updated in place, at a
// constant cost for each change. It is safe for concurrent use.
type childIndex struct {
	// byHash maps the SHA-256 of a secret to its *childEntry. Authentication reads it without a lock.
	byHash sync.Map

	mu       sync.Mutex
	byID     map[string]*childEntry
	byParent map[string][]*childEntry
	// cancelledIDs has the ID of everything that was revoked, because a revocation may be applied before the creation.
	cancelledIDs map[string]bool
}

type childEntry struct {
	*Token
	hash      [sha256.Size]byte
	isRevoked atomic.Bool
}

func newChildIndex() *childIndex {
	return &childIndex{byID: map[string]*childEntry{}, byParent: map[string][]*childEntry{}, cancelledIDs: map[string]bool{}}
}

func (x *childIndex) applyChange(c *Change) {
	x.mu.Lock()
	defer x.mu.Unlock()
	for _, id := range c.Cancels {
		x.cancelledIDs[id] = true
		if entry := x.byID[id]; entry != nil {
			entry.isRevoked.Store(true)
		}
	}
	for _, token := range c.Tokens {
		if hash, ok := token.decodeHash(); ok && token.Parent != "" && x.byID[token.ID] == nil {
			entry := &childEntry{Token: token, hash: hash}
			entry.isRevoked.Store(x.cancelledIDs[token.ID])
			x.byID[token.ID], x.byParent[token.Parent] = entry, append(x.byParent[token.Parent], entry)
			x.byHash.Store(hash, entry)
		}
	}
}

// findByHash returns the token whose secret has hash, or nil, and whether it is revoked. It does not allocate.
func (x *childIndex) findByHash(hash [sha256.Size]byte) (token *Token, isRevoked bool) {
	value, _ := x.byHash.Load(hash)
	if entry, ok := value.(*childEntry); ok {
		return entry.Token, entry.isRevoked.Load()
	}
	return nil, false
}

// findByID returns the token with the given id, or nil if it is unknown or revoked.
func (x *childIndex) findByID(id string) *Token {
	x.mu.Lock()
	defer x.mu.Unlock()
	if entry := x.byID[id]; entry != nil && !entry.isRevoked.Load() {
		return entry.Token
	}
	return nil
}

// listExchanged returns the exchanged tokens that are not revoked.
func (x *childIndex) listExchanged() (tokens []*Token) {
	x.mu.Lock()
	defer x.mu.Unlock()
	for _, entry := range x.byID {
		if entry.IsExchanged() && !entry.isRevoked.Load() {
			tokens = append(tokens, entry.Token)
		}
	}
	return tokens
}

func (x *childIndex) hasToken(id string) bool {
	x.mu.Lock()
	defer x.mu.Unlock()
	return x.byID[id] != nil
}

// listEntries returns the children of parentID, including the revoked and expired ones. The caller must not modify them.
func (x *childIndex) listEntries(parentID string) []*childEntry {
	x.mu.Lock()
	defer x.mu.Unlock()
	return x.byParent[parentID]
}

// pruneTokens removes the tokens that expired before cutoff.
func (x *childIndex) pruneTokens(cutoff time.Time) {
	x.mu.Lock()
	defer x.mu.Unlock()
	for id, entry := range x.byID {
		if entry.IsExpired(cutoff) {
			delete(x.byID, id)
			delete(x.cancelledIDs, id)
			x.byHash.Delete(entry.hash)
		}
	}
	for parentID, entries := range x.byParent {
		// Callers of listEntries may still read the old slice.
		x.byParent[parentID] = slices.DeleteFunc(slices.Clone(entries), func(e *childEntry) bool { return e.IsExpired(cutoff) })
	}
	maps.DeleteFunc(x.byParent, func(_ string, entries []*childEntry) bool { return len(entries) == 0 })
}
