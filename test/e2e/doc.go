// Package e2e tests the offing binary as a process, configured through its environment as an operator would.
package e2e
