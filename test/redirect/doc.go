// Package redirect tests registry redirection in "offing run" and "offing exec" with real package managers. The tests
// run in a network namespace that has only a loopback interface, so no request can reach a public registry.
package redirect
