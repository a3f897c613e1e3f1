package sandbox

import (
	"fmt"
	"strings"
	"testing"
)

func TestFormatSeatbeltProfile_InnerRulesLast(t *testing.T) {
	profile := FormatSeatbeltProfile([]Entry{
		{Path: `/w"x/.git/config`},
		{Path: `/w"x`, Source: `/w"x`, Kind: Writable},
		{Path: `/w"x/secret`, Kind: Hidden},
		{Path: "/usr", Source: "/usr"},
	}, []int{5000})
	expected := `(allow file-read* (subpath "/usr"))
(deny file-write* (subpath "/usr"))
(allow file-read* file-write* (subpath "/w\"x"))
(allow file-read* file-write* (subpath "/w\"x/.git"))
(deny file-write* (subpath "/w\"x/.git/config"))
(deny file-read* file-write* (subpath "/w\"x/secret"))
(deny file-write-unlink (literal "/w\"x"))
(deny file-write-unlink (literal "/w\"x/.git"))
(allow network-outbound (remote ip "localhost:5000"))
`
	if actual := strings.TrimPrefix(profile, seatbeltBase); actual != expected {
		t.Errorf("rules:\n%s\nexpected:\n%s", actual, expected)
	}
}

// macOS 13 and 14.2 reject a profile that uses the name TIOCSTI, which is _IOW('t', 114, char).
func TestFormatSeatbeltProfile_NumericIoctl(t *testing.T) {
	expected := fmt.Sprintf("(deny file-ioctl (ioctl-command %d))", uint32(0x80000000|1<<16|'t'<<8|114))
	if profile := FormatSeatbeltProfile(nil, nil); !strings.Contains(profile, expected) || strings.Contains(profile, "TIOCSTI") {
		t.Errorf("expected %s in:\n%s", expected, profile)
	}
}
