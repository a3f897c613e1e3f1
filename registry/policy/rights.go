package policy

import (
	"fmt"
	"slices"
	"strings"
)

// Rights is a bit set of a caller's permissions.
type Rights uint8

// The rights.
const (
	// Install permits reading indexes, files and verdicts.
	Install Rights = 1 << iota
	// Request permits opening approval requests.
	Request
	// Audit permits reading other callers' activity.
	Audit
	// Approve permits managing exceptions, blocks and freezes.
	Approve
	// Admin permits managing tokens.
	Admin

	// Granting is the set of rights with which a caller can relax the policy.
	Granting  = Approve | Admin
	AllRights = Install | Request | Audit | Granting
)

var rightNames = []string{"install", "request", "audit", "approve", "admin"}

// HasAll reports whether r includes every right in required.
func (r Rights) HasAll(required Rights) bool { return r&required == required }

func (r Rights) String() string {
	var names []string
	for i, name := range rightNames {
		if r.HasAll(1 << i) {
			names = append(names, name)
		}
	}
	return strings.Join(names, ",")
}

// MarshalText implements encoding.TextMarshaler.
func (r Rights) MarshalText() ([]byte, error) { return []byte(r.String()), nil }

// UnmarshalText parses a comma-separated list of right names.
func (r *Rights) UnmarshalText(text []byte) error {
	*r = 0
	for name := range strings.FieldsSeq(strings.ReplaceAll(strings.ToLower(string(text)), ",", " ")) {
		i := slices.Index(rightNames, name)
		if i < 0 {
			return fmt.Errorf("use any of %s", strings.Join(rightNames, ", "))
		}
		*r |= 1 << i
	}
	return nil
}
