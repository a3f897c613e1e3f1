package osv

import (
	"slices"
	"strings"
	"testing"

	"offing/internal/testutil/testtool"
	"offing/registry/policy"
)

func TestMatchVersion_RealAdvisories(t *testing.T) {
	dir := testtool.RequireOSVSample(t)
	feed := New(Options{Source: dir, Ecosystems: testEcosystems})
	assertNoError(t, feed.Sync(t.Context()))
	match := func(ecosystem, name, version string) []policy.Advisory {
		index, _, err := feed.GetIndex(ecosystem)
		assertNoError(t, err)
		return index.GetRecords(name).MatchVersion(version)
	}

	for subject, expected := range map[string]string{
		"npm axios 1.14.1":                   "MAL-2026-2307",
		"npm axios 0.30.4":                   "MAL-2026-2307",
		"npm axios 1.14.0":                   "",
		"npm plain-crypto-js 4.2.1":          "MAL-2026-2306",
		"npm @tanstack/react-router 1.169.5": "MAL-2026-3465",
		"npm @tanstack/react-router 1.169.6": "",
		"npm chalk 5.6.1":                    "MAL-2025-46969",
		"npm chalk 5.6.2":                    "",
		"npm debug 4.4.2":                    "GHSA-4x49-vf9v-38px MAL-2025-46974",
		"npm event-stream 3.3.6":             "GHSA-mh6f-8j2x-4483",
		"npm flatmap-stream 0.1.1":           "GHSA-mh6f-8j2x-4483",
		"npm ua-parser-js 0.7.29":            "GHSA-pjwm-rvh2-c87w",
		"npm ua-parser-js 0.7.30":            "",
		"npm fsevents 1.2.9":                 "GHSA-8r6j-v8pm-fqw3 MAL-2023-462",
		"npm lodash 4.17.20":                 "GHSA-29mw-wpgm-hmr9 GHSA-35jh-r3h4-6jhm",
		"npm minimist 1.2.5":                 "GHSA-xvch-5gv4-984h",
		"npm minimist 1.2.6":                 "",
		"npm request 2.88.2":                 "GHSA-p8p7-x288-28g6",
		"npm react-spa 35.0.0":               "",
		"PyPI litellm 1.82.8":                "MAL-2026-2144 PYSEC-2026-2 PYSEC-2026-2597 PYSEC-2026-2598 PYSEC-2026-2599 PYSEC-2026-2600 PYSEC-2026-2601 PYSEC-2026-2602 PYSEC-2026-3476 PYSEC-2026-3477 PYSEC-2026-3479 PYSEC-2026-388 PYSEC-2026-390 PYSEC-2026-391",
		"PyPI ultralytics 8.3.41":            "PYSEC-2024-154",
		"PyPI ultralytics 8.3.40":            "",
		"PyPI ctx 0.2.6":                     "PYSEC-2022-199",
		"PyPI fastapi 0.136.3":               "",
		"PyPI Requests 2.31.0":               "PYSEC-2026-1872 PYSEC-2026-1873 PYSEC-2026-2275",
		"PyPI urllib3 2.5.0":                 "PYSEC-2026-141 PYSEC-2026-1994 PYSEC-2026-1996 PYSEC-2026-1998",
		"PyPI ecdsa 0.19.1":                  "PYSEC-2026-1325 PYSEC-2026-2467",
		"crates.io rustdecimal 1.23.1":       "MAL-2022-1 RUSTSEC-2022-0042",
		"crates.io append-only-vec 0.1.9":    "MAL-2026-14333 RUSTSEC-2026-0262",
		"crates.io arrayref 0.3.10":          "RUSTSEC-2026-0260",
		"crates.io arrayref 0.3.9":           "",
		"crates.io time 0.1.45":              "GHSA-wcg3-cvx6-7396 RUSTSEC-2020-0071",
		"crates.io time 0.2.1":               "",
		"crates.io smallvec 1.6.0":           "GHSA-43w2-9j62-hq99 RUSTSEC-2021-0003",
		"crates.io smallvec 1.6.1":           "",
		"crates.io paste 1.0.15":             "RUSTSEC-2024-0436",
	} {
		f := strings.Fields(subject)
		if actual := joinIDs(match(f[0], f[1], f[2])); actual != expected {
			t.Errorf("%s: matched %q, expected %q", subject, actual, expected)
		}
	}

	if actual := joinIDs(match("PyPI", "httplib2", "0.0.1")); !strings.Contains(actual, "PYSEC-2020-46") {
		t.Errorf("a range that follows a GIT range did not match: %q", actual)
	}
	for subject, expected := range map[string]string{
		"npm axios 1.14.1":           "MAL-2026-2307",
		"npm event-stream 3.3.6":     "GHSA-mh6f-8j2x-4483",
		"npm ua-parser-js 0.7.29":    "GHSA-pjwm-rvh2-c87w",
		"npm lodash 4.17.20":         "",
		"PyPI litellm 1.82.8":        "MAL-2026-2144 PYSEC-2026-2",
		"PyPI ultralytics 8.3.41":    "PYSEC-2024-154",
		"PyPI ctx 0.2.6":             "PYSEC-2022-199",
		"crates.io arrayref 0.3.10":  "RUSTSEC-2026-0260",
		"crates.io smallvec 1.6.0":   "",
		"crates.io paste 1.0.15":     "",
		"crates.io rustdecimal 1.23": "MAL-2022-1 RUSTSEC-2022-0042",
	} {
		f := strings.Fields(subject)
		if actual := joinIDs(slices.DeleteFunc(match(f[0], f[1], f[2]), func(a policy.Advisory) bool { return !a.Malware })); actual != expected {
			t.Errorf("malware of %s: matched %q, expected %q", subject, actual, expected)
		}
	}
	if a := match("crates.io", "paste", "1.0.15")[0]; a.Notice != "unmaintained" {
		t.Errorf("paste matched %+v, expected an unmaintained notice", a)
	}
	if a := match("npm", "minimist", "1.2.5")[0]; a.Severity != policy.Critical || a.Fixed != "1.2.6" || !a.HasID("CVE-2021-44906") {
		t.Errorf("minimist matched %+v, expected the critical CVE-2021-44906, fixed in 1.2.6", a)
	}
}
