package outbox

import (
	"bufio"
	"errors"
	"fmt"
	"slices"
	"strings"
	"unicode"
)

// bundleHeader is the text that precedes a bundle's pack; see gitformat-bundle(5).
type bundleHeader struct {
	// objectFormat is the hash algorithm of object IDs: "sha1" or "sha256".
	objectFormat string
	branch, head string
	// prerequisites are the commits that the pack depends on but does not contain.
	prerequisites []string
}

const maxPrerequisites = 10_000

var errInvalidBundle = errors.New("the file is not a git bundle of exactly one branch; recreate it with `offing outbox put`")

// readHeader parses the header and leaves r at the start of the pack. The header is not passed to git, so that git
// never acts on a ref name from the agent.
func readHeader(r *bufio.Reader) (bundleHeader, error) {
	h, idLength := bundleHeader{objectFormat: "sha1"}, 40
	signature, err := readLine(r)
	if err != nil || signature != "# v2 git bundle" && signature != "# v3 git bundle" {
		return bundleHeader{}, errInvalidBundle
	}
	for {
		line, err := readLine(r)
		if err == nil && line == "" && h.head != "" {
			return h, nil
		}
		id, refName, _ := strings.Cut(line, " ")
		id, isPrerequisite := strings.CutPrefix(id, "-")
		switch atStart := h.head == "" && h.prerequisites == nil; {
		case line == "@object-format=sha1" && atStart && h.objectFormat == "sha1":
		case line == "@object-format=sha256" && atStart:
			h.objectFormat, idLength = "sha256", 64
		case err != nil, len(id) != idLength, !isHex(id), h.head != "", len(h.prerequisites) > maxPrerequisites:
			return bundleHeader{}, errInvalidBundle
		case isPrerequisite:
			h.prerequisites = append(h.prerequisites, id)
		default:
			branch, isBranch := strings.CutPrefix(refName, "refs/heads/")
			if !isBranch {
				return bundleHeader{}, fmt.Errorf("%.100q is not a branch; only branches are pushed", refName)
			}
			if err := validateBranchName(branch); err != nil {
				return bundleHeader{}, err
			}
			h.branch, h.head = branch, id
		}
	}
}

// readLine reads one line and truncates it to r's buffer size. Only the comment of a prerequisite can validly be
// longer.
func readLine(r *bufio.Reader) (string, error) {
	part, err := r.ReadSlice('\n')
	line := strings.TrimSuffix(string(part), "\n")
	for errors.Is(err, bufio.ErrBufferFull) {
		_, err = r.ReadSlice('\n')
	}
	return line, err
}

// validateBranchName is stricter than git, because CI scripts interpolate branch names into shell commands.
func validateBranchName(name string) error {
	isInvalidRune := func(r rune) bool {
		return !unicode.IsLetter(r) && !unicode.IsDigit(r) && !strings.ContainsRune("-_./+@#", r)
	}
	parts := strings.Split(name, "/")
	if len(name) > 200 || strings.ContainsFunc(name, isInvalidRune) || strings.Contains(name, "..") || strings.HasSuffix(name, ".") ||
		slices.Contains([]string{"HEAD", "@", "refs"}, parts[0]) || len(name) >= 40 && isHex(name) ||
		slices.ContainsFunc(parts, func(part string) bool {
			return part == "" || part[0] == '.' || part[0] == '-' || strings.HasSuffix(part, ".lock")
		}) {
		return fmt.Errorf("%.100q is not a valid branch name; use up to 200 bytes of letters, digits and -_./+@#", name)
	}
	return nil
}
