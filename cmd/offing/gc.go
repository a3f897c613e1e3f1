package main

import (
	"os"
	"runtime"
	"runtime/debug"
	"runtime/metrics"
)

const (
	// gcPercent replaces Go's default of 100. Most of a mirror's heap is advisories, indexes and files, which have no
	// pointers, so a collection is cheap and need not wait until the heap has doubled.
	gcPercent = 55
	// minGCPercent bounds the collector's share of the CPU time for a large limits.memory.
	minGCPercent = 15
	// minHeapGrowth keeps a small heap from being collected many times a second.
	minHeapGrowth = 28 << 20
	// maxHeapGrowth keeps the process close to limits.memory when the caches are full.
	maxHeapGrowth = 48 << 20
	// minHeapSize is the size that the runtime assumes for a smaller heap.
	minHeapSize = 4 << 20
)

// tuneGarbageCollector lets the heap grow by gcPercent between collections, within minHeapGrowth and
// maxHeapGrowth. It calls itself after each collection. It does nothing if GOGC is set.
func tuneGarbageCollector() {
	if os.Getenv("GOGC") != "" {
		return
	}
	liveHeap := []metrics.Sample{{Name: "/gc/heap/live:bytes"}}
	metrics.Read(liveHeap)
	size := max(liveHeap[0].Value.Uint64(), minHeapSize)
	debug.SetGCPercent(int(max(min(gcPercent, 100*maxHeapGrowth/size), 100*minHeapGrowth/size, minGCPercent)))
	runtime.AddCleanup(new(*byte), func(struct{}) { tuneGarbageCollector() }, struct{}{})
}
