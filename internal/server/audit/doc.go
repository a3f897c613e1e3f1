// Package audit stores the audit log and answers queries on it. Events are JSON lines, grouped into immutable,
// compressed segments in the object store. Each replica writes its own segments, and any replica may merge them.
package audit
