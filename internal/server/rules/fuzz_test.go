package rules

import (
	"testing"

	"offing/internal/testutil/alloctest"
)

// maxAllocationFactor allows for the smallest element of a list, "{},", which decodes to a struct of several hundred
// bytes. Only an object with a valid checksum is decoded, and whoever can write one is an admin.
const maxAllocationFactor = 300

func FuzzDecodeChanges(f *testing.F) {
	f.Add([]byte(`[{"id":"a","rule":{"id":"a","action":"block","targets":[{"ecosystem":"npm","name":"x"}]}},{"id":"b","cancels":["a"]}]`))
	f.Add([]byte(`[{"id":"a","tokens":[{"id":"t","name":"n","ring":"default"}]},{"id":"r","request":{"id":"r"}},{"id":"c","approves":"r"}]`))
	f.Add([]byte(`[{"id":"a","tokens":[null]}]`))
	f.Add([]byte(`[{"id":"a"}`))
	f.Add([]byte(alloctest.RepeatElement(`[`, `{},`, `{}]`)))
	f.Add([]byte(alloctest.RepeatElement(`[`, `{"id":"#"},`, `{"id":"a"}]`)))
	f.Add([]byte(alloctest.RepeatElement(`[{"id":"a","tokens":[`, `{},`, `{}]}]`)))
	f.Fuzz(func(t *testing.T, data []byte) {
		var changes []*Change
		alloctest.AssertProportional(t, len(data), maxAllocationFactor, func() { changes, _ = decodeRecords[*Change](formatChecksumSuffix(data), data) })
		children := newChildIndex()
		for _, change := range changes {
			newReceipt(change)
			children.applyChange(change)
		}
		if rules := buildState(changes, nil).Rules; len(rules) > len(changes) {
			t.Errorf("%d changes produced %d rules", len(changes), len(rules))
		}
	})
}

func FuzzDecodeReceipts(f *testing.F) {
	f.Add([]byte(`[{"id":"a","cancels":["b"],"lost":true},{"id":"c","change":{"id":"c","tokens":[null]}}]`))
	f.Add([]byte(alloctest.RepeatElement(`[`, `{"id":"#","change":{"id":"#"}},`, `{"id":"a"}]`)))
	f.Fuzz(func(t *testing.T, data []byte) {
		var receipts []*Receipt
		alloctest.AssertProportional(t, len(data), maxAllocationFactor, func() { receipts, _ = decodeRecords[*Receipt](formatChecksumSuffix(data), data) })
		for _, receipt := range receipts {
			if receipt.Change != nil {
				newReceipt(receipt.Change)
			}
		}
	})
}
