package check_test

import (
	"archive/zip"
	"encoding/json/v2"
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"offing/internal/testutil/builtin"

	"offing/crates"
	"offing/internal/client/check"
	"offing/internal/testutil/fakecrates"
	"offing/internal/testutil/fakenpm"
	"offing/internal/testutil/fakepypi"
	"offing/internal/testutil/mirrortest"
	"offing/internal/testutil/osvtest"
	"offing/internal/testutil/testtool"
	"offing/npm"
	"offing/pypi"
	"offing/registry"
)

type pinnedVersion struct{ name, version string }

// readSample returns the versions at the range boundaries of one ecosystem's real advisories.
func readSample(t *testing.T, p *registry.Descriptor) []pinnedVersion {
	archive, err := zip.OpenReader(filepath.Join(testtool.RequireOSVSample(t), p.OSVEcosystem, "all.zip"))
	if err != nil {
		t.Fatal(err)
	}
	defer archive.Close()
	pins := map[pinnedVersion]bool{}
	for n, file := range archive.File {
		// Malware records are nearly identical and PYSEC has many records, so only a fraction is sampled.
		step := map[string]int{"MAL": 200, "PYS": 40, "RUS": 10}[file.Name[:3]]
		if step > 0 && n%step != 0 && file.Name != "PYSEC-2020-46.json" {
			continue
		}
		for _, affected := range readRecord(t, archive, file.Name).Affected {
			name, err := p.CanonicalizeName(affected.Package.Name)
			// TensorFlow has hundreds of records for each version, which osv-scanner prints in full.
			if err != nil || affected.Package.Ecosystem != p.OSVEcosystem || strings.HasPrefix(name, "tensorflow") {
				continue
			}
			if p != pypi.Protocol {
				name = affected.Package.Name
			}
			versions := append([]string{"0.0.1"}, affected.Versions[:min(len(affected.Versions), 1)]...)
			for _, r := range affected.Ranges {
				for _, event := range r.Events {
					versions = append(versions, event.Introduced+event.Fixed+event.LastAffected)
				}
			}
			for _, version := range versions {
				if strings.Count(version, ".") == 2 && strings.Trim(version, "0123456789.") == "" {
					pins[pinnedVersion{name, version}] = true
				}
			}
		}
	}
	return slices.SortedFunc(maps.Keys(pins), func(a, b pinnedVersion) int { return strings.Compare(a.name+" "+a.version, b.name+" "+b.version) })
}

func readRecord(t *testing.T, archive fs.FS, name string) (r osvtest.Record) {
	data, err := fs.ReadFile(archive, name)
	if err = errors.Join(err, json.Unmarshal(data, &r)); err != nil {
		t.Fatal(err)
	}
	return r
}

// lockfileTemplates has a header, an entry format that takes a name and a version, and a footer for each lockfile.
var lockfileTemplates = map[string]map[string][3]string{
	"npm": {
		"package-lock.json": {`{"lockfileVersion": 3, "packages": {`, `"node_modules/%[2]s/node_modules/%[1]s": {"version": "%[2]s"},`, `"": {}}}`},
		"pnpm-lock.yaml":    {"lockfileVersion: '6.0'\npackages:", "  /%s@%s:\n    resolution: {integrity: sha512-AA==}", ""},
		"yarn.lock":         {"# yarn lockfile v1", "\"%s@%s\":\n  version \"%[2]s\"", ""},
		"bun.lock":          {`{"lockfileVersion": 1, "packages": {`, `"%[2]s/%[1]s": ["%[1]s@%[2]s", "", {}, ""],`, "}}"},
	},
	"pypi": {
		"requirements.txt": {"", "%s==%s", ""},
		"uv.lock":          {"version = 1", "[[package]]\nname = '%s'\nversion = '%s'\nsource = { registry = 'https://index.test/simple' }", ""},
		"poetry.lock":      {"", "[[package]]\nname = '%s'\nversion = '%s'", "[metadata]\ncontent-hash = 'a'"},
		"pylock.toml":      {"lock-version = '1.0'", "[[packages]]\nname = '%s'\nversion = '%s'", ""},
	},
	"crates": {"Cargo.lock": {"version = 4", "[[package]]\nname = '%s'\nversion = '%s'\nsource = 'sparse+https://index.test/'", ""}},
}

// advisoryMatch is an advisory that affects one entry of one file.
type advisoryMatch struct{ file, name, version, advisory string }

func TestCheck_FindsAllOSVScannerMatches(t *testing.T) {
	testtool.RequireProgram(t, "osv-scanner")
	source, _ := filepath.Abs(testtool.RequireOSVSample(t))
	t.Parallel()
	m, sh := mirrortest.New(t), mirrortest.NewShell(t)
	npmUp, pypiUp, cratesUp := fakenpm.New(), fakepypi.New(), fakecrates.New()
	m.AddUpstream("npm", npmUp, "/")
	m.AddUpstream("pypi", pypiUp, "/simple/")
	m.AddUpstream("crates", cratesUp, "/index/")
	old, content := m.Clock.Now().Add(-120*day), []byte("unused")
	for _, p := range []*registry.Descriptor{npm.Protocol, pypi.Protocol, crates.Protocol} {
		pins := readSample(t, p)
		files := map[string]string{}
		names := slices.Sorted(maps.Keys(lockfileTemplates[p.ID]))
		for i, pin := range pins {
			switch p.ID {
			case "npm":
				npmUp.PublishReleases(fakenpm.Release{Name: pin.name, Version: pin.version, Published: old, Tarball: content})
			case "pypi":
				pypiUp.PublishFile(fakepypi.File{Project: pin.name, Version: pin.version, Published: old, Content: content})
			case "crates":
				cratesUp.PublishCrate(fakecrates.Crate{Name: pin.name, Version: pin.version, Published: old, Content: content})
			}
			n := i % len(names)
			files[names[n]] += fmt.Sprintf(lockfileTemplates[p.ID][names[n]][1]+"\n", pin.name, pin.version)
		}
		for name, entries := range files {
			sh.WriteFile("project/"+name, lockfileTemplates[p.ID][name][0]+"\n"+entries+lockfileTemplates[p.ID][name][2])
		}
		data, err := os.ReadFile(filepath.Join(source, p.OSVEcosystem, "all.zip"))
		if err != nil {
			t.Fatal(err)
		}
		sh.WriteFile("cache/osv-scalibr/"+p.OSVEcosystem+"/all.zip", string(data))
	}
	m.Start(fmt.Sprintf("[osv]\nsource = %q", source))

	report, err := check.CheckLockfiles(t.Context(), m.NewAPIClient(""), check.Options{Ecosystems: builtin.Ecosystems, PublicHosts: []string{"index.test"}, Paths: []string{sh.ResolvePath("project")}})
	if err != nil || report.JoinErrors() != nil || report.Summary.Skipped > 0 {
		t.Fatalf("%v, %+v", err, report)
	}
	checkMatches := map[advisoryMatch]bool{}
	for _, f := range slices.Concat(report.Findings, report.Notes) {
		_, name, _ := strings.Cut(f.Package, ":")
		for _, id := range f.Advisories {
			checkMatches[advisoryMatch{filepath.Base(f.File), strings.ToLower(name), f.Version, id}] = true
		}
	}

	scannerMatches, files := runOSVScanner(t, sh), map[string]bool{}
	for found := range scannerMatches {
		if files[found.file] = true; !checkMatches[found] {
			t.Errorf("only osv-scanner reports %v", found)
		}
	}
	if len(files) != len(report.Files) {
		t.Errorf("osv-scanner has findings in %v, and check read %v", files, report.Files)
	}
	archive, err := zip.OpenReader(filepath.Join(source, "PyPI", "all.zip"))
	if err != nil {
		t.Fatal(err)
	}
	defer archive.Close()
	extras := map[string]int{}
	for found := range checkMatches {
		if !scannerMatches[found] {
			reason := explainExtraMatch(t, archive, found)
			if extras[reason]++; reason == "" {
				t.Errorf("only check reports %v, and no known osv-scanner limitation explains it", found)
			}
		}
	}
	t.Logf("%d entries; osv-scanner finds %d matches and check %d; extras: %v", report.Summary.Entries, len(scannerMatches), len(checkMatches), extras)
}

func runOSVScanner(t *testing.T, sh *mirrortest.Shell) map[advisoryMatch]bool {
	sh.Setenv("OSV_SCANNER_LOCAL_DB_CACHE_DIRECTORY", sh.ResolvePath("cache"))
	result := sh.Run("osv-scanner", "scan", "source", "--offline", "--no-resolve", "--all-vulns", "--format", "json", "--output-file", "scan.json", "project")
	if result.Code != 1 {
		t.Fatalf("osv-scanner exited with %d:\n%s", result.Code, result.Output)
	}
	var scanned struct {
		Results []struct {
			Source   struct{ Path string }
			Packages []struct {
				Package         struct{ Name, Version string }
				Vulnerabilities []struct{ ID string }
			}
		}
	}
	if err := json.Unmarshal([]byte(sh.ReadFile("scan.json")), &scanned, json.MatchCaseInsensitiveNames(true)); err != nil {
		t.Fatal(err)
	}
	found := map[advisoryMatch]bool{}
	for _, file := range scanned.Results {
		for _, p := range file.Packages {
			for _, v := range p.Vulnerabilities {
				found[advisoryMatch{filepath.Base(file.Source.Path), strings.ToLower(p.Package.Name), p.Package.Version, v.ID}] = true
			}
		}
	}
	return found
}

// explainExtraMatch returns the known reason for which osv-scanner misses found, or "" if there is none.
func explainExtraMatch(t *testing.T, archive fs.FS, found advisoryMatch) string {
	if _, python := lockfileTemplates["pypi"][found.file]; !python {
		return ""
	}
	for _, affected := range readRecord(t, archive, found.advisory+".json").Affected {
		switch {
		case pypi.Protocol.FoldName(affected.Package.Name) != found.name:
		case len(affected.Ranges) > 1 && affected.Ranges[0].Type == "GIT":
			return "osv-scanner stops reading a record at its first Git range"
		case slices.ContainsFunc(affected.Ranges, endsOutsidePEP440):
			return "osv-scanner sorts a bound such as 2.6.0-NA below every version, so that the range is empty"
		}
	}
	return ""
}

func endsOutsidePEP440(r osvtest.Range) bool {
	return slices.ContainsFunc(r.Events, func(e osvtest.Event) bool {
		bound := e.Fixed + e.LastAffected
		// CompareVersions sorts an invalid version before the lowest valid one.
		return r.Type != "GIT" && bound != "" && pypi.Protocol.CompareVersions(bound, "0.dev0") < 0
	})
}
