// Package inspect tests release inspection and new_packages through a complete mirror.
package inspect
