package config

import (
	"errors"
	"fmt"
	"net"
	"net/netip"
	"net/url"
	"os"
	"path"
	"path/filepath"
	"strconv"
	"strings"
)

// Address is a host and port to listen on.
type Address string

// UnmarshalText implements encoding.TextUnmarshaler.
func (a *Address) UnmarshalText(text []byte) error {
	_, port, err := net.SplitHostPort(string(text))
	if err == nil {
		_, err = strconv.ParseUint(port, 10, 16)
	}
	if err != nil {
		return fmt.Errorf("write a host and a port, such as %q", DefaultListen)
	}
	*a = Address(text)
	return nil
}

// IsLoopback reports whether the host of the address is a loopback host.
func (a Address) IsLoopback() bool {
	host, _, _ := net.SplitHostPort(string(a))
	return IsLoopbackHost(host)
}

// IsLoopbackHost reports whether host, which has no port or brackets, is a loopback IP address or "localhost". It does
// not query DNS.
func IsLoopbackHost(host string) bool {
	addr, err := netip.ParseAddr(host)
	return err == nil && addr.Unmap().IsLoopback() || strings.EqualFold(host, "localhost")
}

// URL is an http or https base URL with no query or fragment. It may contain credentials, so print it only through
// RedactURL.
type URL string

// UnmarshalText implements encoding.TextUnmarshaler.
func (u *URL) UnmarshalText(text []byte) error {
	// Accept a URL that was copied from Cargo's configuration, where a sparse index has this prefix.
	address := strings.TrimPrefix(string(text), "sparse+")
	parsed, err := url.Parse(address)
	if err != nil || parsed.Hostname() == "" || parsed.Scheme != "http" && parsed.Scheme != "https" {
		return errors.New("write a URL that starts with https:// or http://, with any password percent-encoded")
	}
	if strings.ContainsAny(address, "?#") {
		return errors.New("remove the URL's query and fragment")
	}
	*u = URL(parsed.String())
	return nil
}

// PublicURL is the base URL at which clients reach the mirror. It is empty or ends in a slash.
type PublicURL string

// UnmarshalText implements encoding.TextUnmarshaler.
func (p *PublicURL) UnmarshalText(text []byte) error {
	var baseURL URL
	if err := baseURL.UnmarshalText(text); err != nil {
		return err
	}
	parsed, err := url.Parse(strings.TrimRight(string(baseURL), "/"))
	switch {
	case err != nil || parsed.Path != "" && parsed.Path != path.Clean(parsed.Path):
		return errors.New(`write the path with no empty, "." or ".." segment`)
	case parsed.User != nil:
		return errors.New("remove the user name and password, because this URL is sent to every client")
	}
	*p = PublicURL(parsed.String() + "/")
	return nil
}

// Path is a file system path. Load makes it absolute.
type Path string

func (p *Path) resolvePath(baseDirectory string) error {
	resolved, err := expandPath(baseDirectory, string(*p))
	*p = Path(resolved)
	return err
}

// expandPath expands a leading ~ in name, and resolves a relative name against baseDirectory.
func expandPath(baseDirectory, name string) (string, error) {
	if remainder, ok := strings.CutPrefix(name, "~"); ok && (remainder == "" || os.IsPathSeparator(remainder[0])) {
		home, err := os.UserHomeDir()
		if err != nil {
			return "", fmt.Errorf("%w; write an absolute path", err)
		}
		return filepath.Join(home, remainder), nil
	}
	if !filepath.IsAbs(name) {
		name = filepath.Join(baseDirectory, name)
	}
	return filepath.Abs(name)
}

// Location is the location of an object store: an absolute directory path or s3://bucket/prefix.
type Location string

func (l *Location) resolvePath(baseDirectory string) error {
	scheme, remainder, isURL := strings.Cut(string(*l), ":/")
	if !isURL || len(scheme) == 1 { // A one-letter scheme is a Windows drive.
		return (*Path)(l).resolvePath(baseDirectory)
	}
	remainder, ok := strings.CutPrefix(remainder, "/")
	if bucket, _, _ := strings.Cut(remainder, "/"); !ok || scheme != "s3" || bucket == "" || strings.ContainsAny(bucket, ":@?") {
		return errors.New("write a directory or s3://bucket/prefix; set the URL of an S3 server in s3.endpoint")
	}
	return nil
}

// Source is the origin of a data feed: a URL, an absolute directory path, SourceOff, or empty for the default.
type Source string

// SourceOff disables the feed.
const SourceOff Source = Off

func (s *Source) resolvePath(baseDirectory string) error {
	switch {
	case strings.EqualFold(string(*s), Off):
		*s = SourceOff
		return nil
	case strings.Contains(string(*s), "://"):
		return (*URL)(s).UnmarshalText([]byte(*s))
	default:
		return (*Path)(s).resolvePath(baseDirectory)
	}
}
