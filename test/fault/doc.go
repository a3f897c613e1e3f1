// Package fault tests complete servers under injected faults and load, including replicas
// that share one bucket. The tests require Linux. Flags make them longer:
//
//	go test ./test/fault -run TestFaults -v -timeout 1h -requests 1000000 -seed 8
//	go test ./test/fault -run Memory_Large -v -full
package fault
