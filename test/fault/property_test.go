//go:build linux

package fault

import (
	"flag"
	"fmt"
	"net/http"
	"slices"
	"testing"
	"time"

	"pgregory.net/rapid"

	"offing/internal/api"
	"offing/internal/testutil/mirrortest"
	"offing/internal/testutil/osvtest"
	"offing/registry/policy"
)

func TestProperty_IndexListsExactlyDownloadableVersions(t *testing.T) {
	for name, value := range map[string]string{"rapid.seed": "1", "rapid.checks": "15"} {
		if f := flag.Lookup(name); f.Value.String() == f.DefValue {
			assertNoError(t, f.Value.Set(value))
		}
	}
	m, protocols := mirrortest.New(t), newProtocols()
	for _, p := range protocols {
		m.AddUpstream(p.id, p.upstream, p.root)
	}
	m.Start("osv.block = 'high'")
	projects, outcomes := 0, map[int]int{}
	rapid.Check(t, func(t *rapid.T) {
		projects++
		name := fmt.Sprint("lib", projects)
		versions := []string{"0.1.0"}
		for _, p := range protocols {
			p.publish(name, versions[0], m.Clock.Now().Add(-99*day), libBytes)
		}
		for range 2 {
			for range rapid.IntRange(1, 4).Draw(t, "releases") {
				version := fmt.Sprintf("1.%d.0", len(versions))
				versions = append(versions, version)
				at := m.Clock.Now().Add(-rapid.SampledFrom([]time.Duration{30 * day, 8 * day, minAge, minAge - time.Second, day, -day}).Draw(t, "age"))
				if rapid.IntRange(0, 9).Draw(t, "undated") == 9 {
					protocols[0].publish(name, version, time.Time{}, libBytes)
					continue // The other ecosystems would query the publish time, which is limited to one request per second.
				}
				for _, p := range protocols {
					p.publish(name, version, at, libBytes)
				}
			}
			version := rapid.SampledFrom(versions[1:]).Draw(t, "version")
			event := rapid.SampledFrom([]string{"malware", "vulnerable", "block", "allow", "remove", "replace"}).Draw(t, "event")
			for _, p := range protocols {
				switch id := fmt.Sprintf("TEST-%s-%d-%d", p.id, projects, len(versions)); event {
				case "malware":
					m.OSV.AddRecords(osvtest.NewMalware(id, p.osv, p.namePrefix+name, version))
				case "vulnerable":
					m.OSV.AddRecords(osvtest.NewVulnerability(id, p.osv, p.namePrefix+name, "1.0.0", version, "HIGH"))
				case "block":
					target := policy.Target{Ecosystem: p.id, Name: p.namePrefix + name, Range: version}
					if _, err := newAdminClient(m.Client).CreateBlock(t.Context(), api.NewBlock{Targets: []policy.Target{target}, Reason: "a test"}); err != nil {
						t.Fatal(err)
					}
				case "allow": // The request fails for a version that cannot be allowed.
					_, _ = newAdminClient(m.Client).CreateException(t.Context(), api.NewException{Package: p.formatSpec(name, version), Reason: "a test"})
				case "remove":
					p.publish(name, version, m.Clock.Now().Add(-30*day), libBytes)
					p.remove(name, version)
				case "replace":
					p.publish(name, version, m.Clock.Now().Add(-30*day), generateArchive(8, 2000))
				}
			}
			m.AdvanceClock(rapid.SampledFrom([]time.Duration{2 * time.Hour, 6 * day}).Draw(t, "wait"))

			for _, p := range protocols {
				var allowed []string
				for _, version := range versions {
					file := m.Get(p.getFilePath(name, version))
					if outcomes[file.Status]++; file.Status == http.StatusOK {
						allowed = append(allowed, version)
					}
					other := map[string]string{"npm": p.getIndexPath(name) + "/" + version, "pypi": p.getFilePath(name, version) + ".metadata"}[p.id]
					if other != "" && (m.Get(other).Status == http.StatusOK) != (file.Status == http.StatusOK) {
						t.Fatalf("the status of %s is inconsistent with that of its file, %d %s", other, file.Status, file.ReasonPhrase)
					}
				}
				for _, f := range p.formats {
					for _, encoding := range []string{"gzip", "identity"} {
						if resp, listed, err := p.fetchVersions(m.Client, name, f, encoding); err != nil || !slices.Equal(listed, allowed) {
							t.Fatalf("%s as %s returned %d and lists %v (%v); the downloadable versions are %v", p.id, f.accept, resp.Status, listed, err, allowed)
						}
					}
				}
			}
		}
	})
	if outcomes[http.StatusOK] == 0 || outcomes[http.StatusForbidden] == 0 {
		t.Errorf("download statuses = %v, expected both 200 and 403", outcomes)
	}
}
