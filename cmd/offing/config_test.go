package main

import (
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"offing/internal/agent/egress"
	"offing/internal/config/ringconfig"
	"offing/internal/ecosystem"
	"offing/internal/server"

	"github.com/google/go-cmp/cmp"
	"github.com/google/go-cmp/cmp/cmpopts"
	"golang.org/x/text/encoding/unicode"

	"offing/internal/config"
	"offing/registry/policy"
)

const day = 24 * time.Hour

type env map[string]string

func (e env) getValue(name string) string { return e[name] }

func writeConfigFile(t *testing.T, dir, text string) string {
	t.Helper()
	file := filepath.Join(dir, "offing.toml")
	if err := os.WriteFile(file, []byte(text), 0o600); err != nil {
		t.Fatal(err)
	}
	return file
}

func mustLoad(t *testing.T, sources config.Sources) *appConfig {
	t.Helper()
	cfg, err := loadConfig(sources)
	if err != nil {
		t.Fatal(err)
	}
	return cfg
}

func assertEqual[T any](t *testing.T, actual, expected T) {
	t.Helper()
	if diff := cmp.Diff(expected, actual, cmpopts.IgnoreUnexported(ringconfig.Config{}, server.Config{}, ecosystem.RegistryConfig{}),
		cmpopts.IgnoreFields(server.Config{}, "GetHookSection")); diff != "" {
		t.Errorf("(-expected +actual):\n%s", diff)
	}
}

func TestLoad_DefaultsAreStrict(t *testing.T) {
	cfg := mustLoad(t, config.Sources{})
	assertEqual(t, cfg.Server.GetPolicy(), policy.Settings{MinAge: 7 * day, Block: policy.BlockAny, Inspect: policy.InspectSettings{MaxAge: 90 * day}})
	assertEqual(t, cfg.Server.Listen, "127.0.0.1:7447")
	assertEqual(t, cfg.Server.OSV.Source, "")
	assertEqual(t, filepath.IsAbs(string(cfg.Server.Storage)), true)
}

func TestLoad_DocumentedDefaults(t *testing.T) {
	page, err := os.ReadFile("../../docs/settings.md")
	if err != nil {
		t.Fatal(err)
	}
	_, block, found := strings.Cut(string(page), "```toml")
	block, _, _ = strings.Cut(block, "```")
	assertEqual(t, found, true)
	expected := mustLoad(t, config.Sources{})
	expected.Server.CAFiles = []config.Path{}
	assertEqual(t, mustLoad(t, config.Sources{File: writeConfigFile(t, t.TempDir(), block)}), expected)
}

const allKeysFile = `listen = "0.0.0.0:80"
public_url = "https://mirror.test/tools"
storage = "store"
min_age = "2 weeks"
refresh = "1s"
fast_track = "48h"
mode = "report"
contact = "Sécurité in #security"
anonymous = "default"
ca_files = ["~/ca.pem", "more/ca.pem"]
npm.upstream = "https://user:secret@npm.test"
pypi = { upstream = "https://pypi.test/simple/" }

[osv]
source = "../osv"
refresh = "90s"
max_age = "3d"
block = "high"
unfixed = "allow"
grace = "1d12h"

[crates]
upstream = "sparse+https://crates.test/"

[inspect]
mode = "report"
max_age = "30d"
popular_names = "names.txt"

[s3]
endpoint = "http://s3.test:9000"
cache_dir = "~"

[limits]
requests = 50
fetches = 5
revalidations = 6
stall = "10s"
stop_delay = "0s"
index = "1MiB"
file = "2 GB"
body = "512KiB"
memory = "1.5GiB"
cache = "100B"
`

func TestLoad_EveryKeyInEveryEncoding(t *testing.T) {
	home, dir := t.TempDir(), t.TempDir()
	t.Setenv("HOME", home)
	t.Setenv("USERPROFILE", home)
	expected := mustLoad(t, config.Sources{})
	s := expected.Server
	s.Listen, s.PublicURL, s.Storage = "0.0.0.0:80", "https://mirror.test/tools/", config.Location(filepath.Join(dir, "store"))
	expected.Hook.PublicURL, expected.Hook.Storage = s.PublicURL, s.Storage
	s.MinAge, s.Refresh, s.FastTrack = config.Duration(14*day), config.Interval(time.Second), ringconfig.FastTrack(2*day)
	s.Mode, s.Contact, s.Anonymous = ringconfig.Report, "Sécurité in #security", "default"
	s.CAFiles = []config.Path{config.Path(filepath.Join(home, "ca.pem")), config.Path(filepath.Join(dir, "more", "ca.pem"))}
	s.OSV = ringconfig.OSV{
		Source: config.Source(filepath.Join(dir, "..", "osv")), Refresh: config.Interval(90 * time.Second),
		Block: ringconfig.Block(policy.BlockHigh), Unfixed: ringconfig.AllowUnfixed, Grace: config.Duration(36 * time.Hour), MaxAge: config.Interval(72 * time.Hour),
	}
	for id, upstream := range map[string]config.URL{"npm": "https://user:secret@npm.test", "pypi": "https://pypi.test/simple/", "crates": "https://crates.test/"} {
		s.Backends[id].(*ecosystem.RegistryConfig).Upstream = upstream
	}
	s.Inspect = ringconfig.Inspect{Mode: ringconfig.InspectMode(policy.InspectReport), MaxAge: config.Interval(30 * day), PopularNames: config.Path(filepath.Join(dir, "names.txt"))}
	s.S3 = server.S3Config{Endpoint: "http://s3.test:9000", CacheDir: config.Path(home)}
	s.Limits = server.LimitsConfig{
		Index: 1 << 20, File: 2e9, Body: 512 << 10, Memory: 3 << 29, Cache: 100,
		Requests: 50, Fetches: 5, Revalidations: 6, Stall: config.Interval(10 * time.Second), StopDelay: new(config.Duration),
	}
	assertEqual(t, s.GetPolicy(), policy.Settings{
		MinAge: 14 * day, FastTrack: 2 * day, Report: true, Block: policy.BlockHigh, AllowUnfixed: true, Grace: 36 * time.Hour,
		Inspect: policy.InspectSettings{Mode: policy.InspectReport, MaxAge: 30 * day},
	})

	crlf := strings.ReplaceAll(allKeysFile, "\n", "\r\n")
	little, _ := unicode.UTF16(unicode.LittleEndian, unicode.UseBOM).NewEncoder().String(crlf)
	big, _ := unicode.UTF16(unicode.BigEndian, unicode.UseBOM).NewEncoder().String(allKeysFile)
	for name, text := range map[string]string{"plain": allKeysFile, "CRLF": crlf, "BOM": "\ufeff" + crlf, "UTF-16LE": little, "UTF-16BE": big} {
		t.Run(name, func(t *testing.T) {
			assertEqual(t, mustLoad(t, config.Sources{File: writeConfigFile(t, dir, text)}), expected)
		})
	}
}

func TestLoad_ThresholdNames(t *testing.T) {
	for name, expected := range map[string]policy.Threshold{
		"any": policy.BlockAny, "moderate": policy.BlockModerate, "High": policy.BlockHigh, "critical": policy.BlockCritical, "malware": policy.BlockMalware,
	} {
		assertEqual(t, mustLoad(t, config.Sources{Env: env{"OFFING_OSV_BLOCK": name}.getValue}).Server.GetPolicy().Block, expected)
	}
}

func TestLoad_SourcePrecedence(t *testing.T) {
	vars := env{"OFFING_CONFIG": writeConfigFile(t, t.TempDir(), "min_age = '1d'\nosv.source = 'https://file.test'")}
	check := func(flags serverFlags, age time.Duration, source config.Source) {
		t.Helper()
		cfg := mustLoad(t, config.Sources{Env: vars.getValue, Flags: flags.listOverrides()})
		assertEqual(t, cfg.Server.GetPolicy().MinAge, age)
		assertEqual(t, cfg.Server.OSV.Source, source)
	}
	check(serverFlags{}, day, "https://file.test")
	vars["OFFING_MIN_AGE"], vars["OFFING_OSV"] = "2d", "Off"
	check(serverFlags{}, 2*day, config.SourceOff)
	vars["OFFING_OSV_SOURCE"] = "https://variable.test"
	check(serverFlags{}, 2*day, "https://variable.test")
	check(serverFlags{MinAge: "0s", OSV: "https://flag.test"}, 0, "https://flag.test")
}

func TestLoad_FlagAndVariablePathsUseWorkingDirectory(t *testing.T) {
	dir := t.TempDir()
	t.Chdir(dir)
	cfg := mustLoad(t, config.Sources{
		File:  writeConfigFile(t, t.TempDir(), "ca_files = ['old.pem']"),
		Env:   env{"OFFING_CA_FILES": "a.pem" + string(os.PathListSeparator) + "b.pem"}.getValue,
		Flags: serverFlags{Storage: "here"}.listOverrides(),
	})
	assertEqual(t, string(cfg.Server.Storage), filepath.Join(dir, "here"))
	assertEqual(t, cfg.Server.CAFiles, []config.Path{config.Path(filepath.Join(dir, "a.pem")), config.Path(filepath.Join(dir, "b.pem"))})
}

func TestLoad_ErrorsIncludeSourceValueAndFix(t *testing.T) {
	for _, c := range []struct {
		file     string
		env      env
		flags    serverFlags
		expected string
	}{
		{file: "\n\nminage = '1d'", expected: `offing.toml:3: unknown key "minage"; the nearest known key is "min_age"`},
		{file: "[osv]\nblok = 'any'", expected: `offing.toml:2: unknown key "osv.blok"; the nearest known key is "osv.block"`},
		{file: "[osv]\nmin_age = '1d'", expected: `"min_age", which goes above the first [section]`},
		{file: "#\n[pipy]\nupstream = ''", expected: `offing.toml:2: unknown key "pipy"; the nearest known key is "pypi"`},
		{file: "#\nnpm = { upstraem = 'secret' }", expected: `offing.toml:2: unknown key "npm.upstraem"; the nearest known key is "npm.upstream"`},
		{file: "osv = 'off'", expected: "offing.toml:1: osv is a section; write [osv] and below it any of block,"},
		{file: "min_age = ['1d']", expected: "min_age takes one value"},
		{file: "#\nmin_age = 7d", expected: "offing.toml:2:"},
		{file: "mode = 'report'\nmode = 'enforce'", expected: "offing.toml:2:"},
		{file: "npm.upstream = https://u:secret@npm.test", expected: "in quotes"},
		{file: "min_age = 7", expected: `offing.toml:1: min_age = "7": a duration needs a unit, such as "7d"`},
		{file: "refresh = '0s'", expected: `at least "1s"`},
		{file: "fast_track = true", expected: `or else "off"`},
		{file: "[limits]\nbody = 16", expected: `offing.toml:2: limits.body = "16": a size needs a unit`},
		{file: "limits.file = '1,5GB'", expected: "a positive number and a unit"},
		{file: "anonymous = 'agents'", expected: `no such ring; use "default"`},
		{file: "anonymous = 'a'\nrings.a.can = ['approve']", expected: "granting always needs a token"},
		{file: "[rings.a]\nmin_age = '1d'", expected: `offing.toml:2: rings.a.min_age = "1d": this is looser than the value inherited from "default"`},
		{file: "rings.a.min_age = '9d'\nrings.b = { parent = 'a', min_age = '8d' }", expected: `rings.b.min_age = "8d": this is looser`},
		{file: "rings.a.fast_track = '48h'", expected: "looser"},
		{file: "fast_track = '48h'\nrings.a.fast_track = '1h'", expected: "looser"},
		{file: "rings.a.mode = 'report'", expected: "looser"},
		{file: "rings.a.osv.block = 'high'", expected: `rings.a.osv.block = "high": this is looser`},
		{file: "rings.a.osv.unfixed = 'allow'", expected: "looser"},
		{file: "rings.a.osv.grace = '1d'", expected: "looser"},
		{file: "rings.a.parent = 'b'\nrings.b.parent = 'a'", expected: "cycle"},
		{file: "rings.a.parent = 'b'", expected: `no such ring; use "a", "default"`},
		{file: "rings.a.can = ['grant']", expected: "use any of install, request"},
		{file: "rings.a.packages = ['lodash']", expected: "write npm:NAME"},
		{file: "[rings.a]\nminage = '9d'", expected: `the nearest known key is "rings.a.min_age"`},
		{file: "tls.cert = 'c.pem'", expected: "set tls.key too"},
		{file: "proxy.trusted = ['proxy.test']", expected: "write an address or a range"},
		{file: "proxy.user_header = 'X-User'", expected: "set proxy.trusted"},
		{file: "[[npm.private]]\nnames = ['@acme/*']", expected: "needs names"},
		{file: "[[npm.private]]\nnames = ['@acme']\nupstream = 'https://npm.test'", expected: `for an npm scope, "@acme/*"`},
		{file: "public_url = 'https://u:secret@mirror.test'", expected: "remove the user name and password"},
		{file: "public_url = 'https://mirror.test/a/../b'", expected: `".." segment`},
		{env: env{"OFFING_OSV_BLOCK": "low"}, expected: `OFFING_OSV_BLOCK: osv.block = "low": use one of any, moderate`},
		{env: env{"OFFING_NPM_UPSTREAM": "htps://u:secret@npm.test"}, expected: `npm.upstream = "htps://***@npm.test": write a URL`},
		{env: env{"OFFING_NPM_UPSTREAM": "https://npm.test?token=secret"}, expected: "remove the URL's query"},
		{env: env{"OFFING_NPM_UPSTREAM": "https://npm.test?user=a@b&token=secret"}, expected: "remove the URL's query"},
		{env: env{"OFFING_NPM_UPSTREAM": "https://u:secret?x@npm.test"}, expected: "percent-encoded"},
		{env: env{"OFFING_CONFIG": "absent.toml"}, expected: "check --config or OFFING_CONFIG"},
		{flags: serverFlags{Listen: "7447"}, expected: `--listen: listen = "7447": write a host and a port`},
		{flags: serverFlags{Storage: "s3://key:secret@bucket"}, expected: "write a directory or s3://bucket/prefix"},
		{flags: serverFlags{Storage: "s3:/bucket"}, expected: "write a directory or s3://bucket/prefix"},
		{flags: serverFlags{Storage: "https://s3.test/bucket"}, expected: "s3.endpoint"},
		{flags: serverFlags{OSV: "gs://bucket"}, expected: `--osv: osv.source = "gs://bucket": write a URL`},
	} {
		sources := config.Sources{Env: c.env.getValue, Flags: c.flags.listOverrides()}
		if c.file != "" {
			sources.File = writeConfigFile(t, t.TempDir(), c.file)
		}
		_, err := loadConfig(sources)
		if err == nil || !strings.Contains(err.Error(), c.expected) || strings.Contains(err.Error(), "secret") {
			t.Errorf("%+v: actual error: %v", c, err)
		}
	}
}

func TestLoad_VariableListWithPorts(t *testing.T) {
	cfg := mustLoad(t, config.Sources{Env: env{"OFFING_EGRESS_ALLOW": "db.test:5432, [::1]:8080 *.docs.test,"}.getValue})
	assertEqual(t, cfg.Session.Egress.Allow, []egress.Destination{"db.test:5432", "[::1]:8080", "*.docs.test"})
}

func FuzzLoad(f *testing.F) {
	f.Add("min_age = '7 days'\nlisten = '[::1]:80'\npublic_url = 'https://m.test/a'\n[limits]\nfile = '2 GB'\nstop_delay = '5s'\n[osv]\nblock = 'high'")
	f.Add("anonymous = 'a'\n[rings.a]\nmin_age = '14d'\ncan = ['install']\n[[npm.private]]\nupstream = 'https://p.test/'\nnames = ['@a/*']")
	f.Add("[egress]\nallow = ['*.a.test:443']\n[proxy]\ntrusted = ['10.0.0.0/8']\n[brew]\nplatforms = ['arm64_linux']")
	file := filepath.Join(f.TempDir(), "offing.toml")
	f.Fuzz(func(t *testing.T, text string) {
		if err := os.WriteFile(file, []byte(text), 0o600); err != nil {
			t.Fatal(err)
		}
		cfg, err := loadConfig(config.Sources{File: file})
		if err != nil {
			return
		}
		for name, ring := range cfg.Server.GetAllRings() {
			if ring.MinAge < 0 || cfg.Server.Refresh <= 0 || cfg.Server.Limits.Index <= 0 {
				t.Errorf("ring %s has the minimum age %s; configuration: %+v", name, ring.MinAge, cfg)
			}
		}
	})
}
