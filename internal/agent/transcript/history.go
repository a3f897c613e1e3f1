package transcript

import (
	"cmp"
	"hash/maphash"
	"slices"

	"offing/internal/api"
)

// history removes the entries that a request repeats from earlier turns, and assigns each turn to a thread. It keeps
// only hashes, whose seed the sandbox does not know.
type history struct {
	seed                   maphash.Seed
	turnCount, threadCount int
	threadByCallID         map[string]int
	threadByOpening        map[uint64]int
	// counts has the highest number of times that an entry has occurred in one conversation.
	counts map[uint64]int
}

func newHistory() *history {
	return &history{seed: maphash.MakeSeed(), threadByCallID: map[string]int{}, threadByOpening: map[uint64]int{}, counts: map[uint64]int{}}
}

// entryKey identifies an entry. It omits the arguments of a tool call, which clients normalize when they repeat it.
type entryKey struct {
	thread             int
	kind               api.EntryKind
	callID, text, salt string
}

// addTurn returns the new entries of request followed by those of response, with Turn and Thread set. previousID is set
// if the request continues a conversation that the server stores, and so repeats nothing.
func (h *history) addTurn(request, response []api.Entry, previousID string) (added []api.Entry) {
	h.turnCount++
	thread, counts := h.findThread(request), map[uint64]int{}
	for i, entry := range slices.Concat(request, response) {
		key := entryKey{thread, entry.Kind, entry.CallID, entry.Text, previousID}
		switch entry.Kind {
		case api.EntrySystem:
			key.thread, key.salt = 0, ""
		case api.EntryToolCall:
			if entry.CallID != "" {
				key.text, h.threadByCallID[entry.CallID] = "", thread
			}
		}
		hash := maphash.Comparable(h.seed, key)
		if counts[hash]++; counts[hash] > h.counts[hash] || i >= len(request) {
			h.counts[hash] = max(h.counts[hash], counts[hash])
			entry.Turn, entry.Thread = h.turnCount, thread
			added = append(added, entry)
		}
	}
	return added
}

// findThread returns the thread of the newest known tool call in request, or else that of the prompts that open it.
func (h *history) findThread(request []api.Entry) int {
	for _, entry := range slices.Backward(request) {
		if thread := h.threadByCallID[entry.CallID]; thread != 0 {
			return thread
		}
	}
	var opening uint64
	for _, entry := range request {
		if entry.Kind == api.EntryPrompt {
			opening = maphash.Comparable(h.seed, [2]uint64{opening, maphash.String(h.seed, entry.Text)})
		} else if entry.Kind != api.EntrySystem {
			break
		}
	}
	h.threadByOpening[opening] = cmp.Or(h.threadByOpening[opening], h.threadCount+1)
	h.threadCount = max(h.threadCount, h.threadByOpening[opening])
	return h.threadByOpening[opening]
}
