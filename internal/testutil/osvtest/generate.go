package osvtest

import (
	"fmt"
	"math/rand/v2"
	"strings"
	"time"
)

// GenerateRecords adds n records that are deterministic for seed, with about the distribution and sizes of OSV's
// export: 89% npm, nearly all malware; 10% PyPI, half malware; 1% crates.io. Every package name contains "-gen-", so
// none collides with a test's own.
func (e *Export) GenerateRecords(seed uint64, n int) {
	g := generator{rand.New(rand.NewPCG(seed, 0))} //nolint:gosec // The output must be reproducible.
	start := time.Date(2022, 1, 1, 0, 0, 0, 0, time.UTC)
	for i := range n {
		var r Record
		switch share := g.IntN(1000); {
		case share < 863:
			r = g.generateMalware(i, "npm")
		case share < 890:
			r = g.generateVulnerability(g.generateGHSAID(), "npm", n/80)
		case share < 940:
			r = g.generateMalware(i, "PyPI")
		case share < 990:
			r = g.generateVulnerability(fmt.Sprintf("PYSEC-2020-%d", 100000+i), "PyPI", n/150)
		default:
			r = g.generateVulnerability(fmt.Sprintf("RUSTSEC-2020-%d", 100000+i), "crates.io", n/200)
		}
		r.Published = start.Add(time.Duration(g.Int64N(4*365*86400)) * time.Second)
		r.Modified = r.Published.Add(time.Duration(g.Int64N(1e12)) * time.Microsecond)
		e.AddRecords(r)
	}
}

type generator struct{ *rand.Rand }

func (g generator) generateMalware(i int, ecosystem string) Record {
	name := g.generateWord(3+g.IntN(8)) + "-gen-" + g.generateWord(4+g.IntN(8))
	if ecosystem == "npm" && g.IntN(5) == 0 {
		name = "@" + g.generateWord(8) + "/" + name
	}
	var versions []string
	if g.IntN(100) >= 73 {
		versions = g.generateVersions(1 + g.IntN(5))
	}
	r := NewMalware(fmt.Sprintf("MAL-2020-%d", 100000+i), ecosystem, name, versions...)
	r.DatabaseSpecific = DatabaseSpecific{}
	r.Details = g.generateText(130)
	if ecosystem == "npm" && g.IntN(3) == 0 {
		r.Aliases = []string{g.generateGHSAID()}
	}
	return r
}

func (g generator) generateVulnerability(id, ecosystem string, packages int) Record {
	versions := g.generateVersions(2 + g.IntN(160))
	last := len(versions) - 1
	name := fmt.Sprintf("lib-gen-%d", g.IntN(packages+1))
	r := NewVulnerability(id, ecosystem, name, "0", versions[last], []string{"LOW", "MODERATE", "HIGH", "CRITICAL"}[g.IntN(4)])
	r.Summary, r.Details = g.generateText(10), g.generateText(300)
	r.Aliases = []string{fmt.Sprintf("CVE-2020-%d", 100000+g.IntN(900000))}
	r.Severity = []Score{{Type: "CVSS_V3", Score: "CVSS:3.1/AV:N/AC:L/PR:N/UI:N/S:U/C:H/I:N/A:N"}}
	if ecosystem != "npm" {
		r.Aliases = append(r.Aliases, g.generateGHSAID())
		r.DatabaseSpecific = DatabaseSpecific{}
	}
	if ecosystem == "PyPI" {
		r.Affected[0].Versions = versions[:last]
	}
	return r
}

// generateVersions returns n versions in ascending order.
func (g generator) generateVersions(n int) []string {
	versions := make([]string, n)
	major, minor, patch := g.IntN(3), g.IntN(10), 0
	for i := range versions {
		if patch++; g.IntN(4) == 0 {
			minor, patch = minor+1, 0
		}
		versions[i] = fmt.Sprintf("%d.%d.%d", major, minor, patch)
	}
	return versions
}

func (g generator) generateGHSAID() string {
	return "GHSA-" + g.generateWord(4) + "-" + g.generateWord(4) + "-" + g.generateWord(4)
}

func (g generator) generateWord(n int) string {
	word := make([]byte, n)
	for i := range word {
		word[i] = "etaoinshrdlucmfw"[g.IntN(16)]
	}
	return string(word)
}

func (g generator) generateText(words int) string {
	text := make([]string, words)
	for i := range text {
		text[i] = g.generateWord(2 + g.IntN(9))
	}
	return strings.Join(text, " ")
}
