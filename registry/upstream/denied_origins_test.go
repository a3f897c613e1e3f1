package upstream

import (
	"net/url"
	"testing"
)

func TestWithDeniedOrigins(t *testing.T) {
	for _, c := range []struct {
		private, public, address string
		isDenied                 bool
	}{
		{"https://own.corp.test/", "https://index.public.test/", "https://api.public.test/x", true},
		{"https://own.corp.test/", "https://index.public.test/", "https://bucket.cloud.test/x", false},
		{"https://own.corp.test/", "https://proxy.corp.test/", "https://proxy.corp.test/x", true},
		{"https://own.corp.test/", "https://proxy.corp.test/", "https://files.corp.test/x", false},
		{"https://repo.corp.test/own/", "https://repo.corp.test/public/", "https://repo.corp.test/public/x", true},
		{"https://repo.corp.test/own/", "https://repo.corp.test/public/", "https://repo.corp.test/own/x", false},
		{"https://repo.corp.test/own/", "https://repo.corp.test/public/", "https://repo.corp.test/files/x", false},
	} {
		address, _ := url.Parse(c.address)
		if actual := newServer(t, newClient(t, Options{}), c.private, "").WithDeniedOrigins(c.public).isDenied(address); actual != c.isDenied {
			t.Errorf("%+v: isDenied returned %v", c, actual)
		}
	}
}
