package sandbox

import (
	"fmt"
	"strings"
)

// seatbeltBase allows what every program needs on macOS. It excludes the keychain, the pasteboard, DNS and launchd.
// The denied ioctl is TIOCSTI (0x80017472), whose name is unbound in the profile language of macOS 13 and 14.2.
const seatbeltBase = `(version 1)
(deny default)
(allow process-exec process-fork sysctl-read ipc-posix-sem ipc-posix-shm pseudo-tty)
(allow signal process-info* (target same-sandbox))
(allow file-read-metadata)
(allow file-read* (literal "/") (subpath "/System") (subpath "/Library/Developer") (subpath "/Library/Frameworks")
  (subpath "/Applications/Xcode.app") (subpath "/private/var/db/timezone") (subpath "/private/var/select")
  (literal "/dev/random") (literal "/dev/urandom"))
(allow file-read* file-write* file-ioctl (literal "/dev/null") (literal "/dev/zero") (literal "/dev/tty") (literal "/dev/ptmx")
  (literal "/dev/dtracehelper") (subpath "/dev/fd"))
(allow file-ioctl (regex #"^/dev/ttys"))
(deny file-ioctl (ioctl-command 2147578994))
(allow mach-lookup (global-name "com.apple.system.opendirectoryd.libinfo") (global-name "com.apple.system.notification_center")
  (global-name "com.apple.bsd.dirhelper") (global-name "com.apple.trustd.agent"))
`

// FormatSeatbeltProfile returns the macOS sandbox profile for entries and the loopback ports. It has not been tested on
// macOS. Seatbelt cannot remap paths: each Source must equal its Path, and a Generated entry is write-protected but not
// created.
func FormatSeatbeltProfile(entries []Entry, ports []int) string {
	var profile strings.Builder
	profile.WriteString(seatbeltBase)
	quote := strings.NewReplacer(`\`, `\\`, `"`, `\"`)
	rule := func(action, filter, name string) {
		fmt.Fprintf(&profile, "(%s (%s \"%s\"))\n", action, filter, quote.Replace(name))
	}
	// The last matching rule takes precedence, so children must follow their parents.
	normalized := normalizeEntries(entries, false)
	for _, e := range normalized {
		switch {
		case e.Kind == Link:
		case e.Kind == Hidden:
			rule("deny file-read* file-write*", "subpath", e.Path)
		case e.Kind == Writable || e.Kind == Scratch:
			rule("allow file-read* file-write*", "subpath", e.Path)
		case e.Kind == ReadOnly && e.Source != "":
			rule("allow file-read*", "subpath", e.Path)
			fallthrough
		default:
			rule("deny file-write*", "subpath", e.Path)
		}
	}
	for _, e := range normalized {
		if e.Kind == Writable {
			rule("deny file-write-unlink", "literal", e.Path)
		}
	}
	for _, port := range ports {
		fmt.Fprintf(&profile, "(allow network-outbound (remote ip \"localhost:%d\"))\n", port)
	}
	return profile.String()
}
