package golden

import (
	"bytes"
	"fmt"
	"net/http"
	"strings"
	"sync/atomic"
	"testing"
)

// configKeys lists every configuration key with a valid TOML value and, for a key that is validated, an invalid value.
// A key in a named section or in an array of tables has no variable.
var configKeys = []struct{ key, valid, invalid string }{
	{"listen", `"127.0.0.1:0"`, "a:b:c"},
	{"public_url", `"https://mirror.test/"`, "ftp://mirror.test"},
	{"storage", `"store"`, "ftp://store.test"},
	{"storage_id", `""`, ""},
	{"state_dir", `"state"`, ""},
	{"min_age", `"1d12h"`, "7"},
	{"refresh", `"5m"`, "0s"},
	{"fast_track", `"12h"`, "7"},
	{"mode", `"report"`, "invalid"},
	{"contact", `"security"`, ""},
	{"anonymous", `"default"`, "absent"},
	{"ca_files", `[]`, ""},
	{"admin_token_file", `"admin-token"`, ""},
	{"tls.cert", `"cert.pem"`, ""},
	{"tls.key", `"key.pem"`, ""},
	{"proxy.trusted", `["127.0.0.0/8"]`, "invalid"},
	{"proxy.user_header", `"X-Forwarded-User"`, ""},
	{"proxy.ring", `"agents"`, "absent"},
	{"osv.source", `"off"`, "ftp://osv.test"},
	{"osv.refresh", `"15m"`, "7"},
	{"osv.max_age", `"7d"`, "7"},
	{"osv.block", `"high"`, "invalid"},
	{"osv.unfixed", `"allow"`, "invalid"},
	{"osv.grace", `"7d"`, "7"},
	{"npm.upstream", `"https://npm.test/"`, "ftp://npm.test"},
	{"npm.token", `"secret"`, ""},
	{"npm.token_file", `""`, ""},
	{"npm.private", `[{names = ["@acme/*"], upstream = "https://private.test/", token = "secret", token_file = "", min_age = "0s"}]`, ""},
	{"pypi.upstream", `"https://pypi.test/simple/"`, "ftp://pypi.test"},
	{"pypi.token", `"secret"`, ""},
	{"pypi.token_file", `""`, ""},
	{"pypi.private", `[{names = ["acme-*"], upstream = "https://private.test/", token = "secret", token_file = "", min_age = "0s"}]`, ""},
	{"crates.upstream", `"https://crates.test/"`, "ftp://crates.test"},
	{"crates.token", `"secret"`, ""},
	{"crates.token_file", `""`, ""},
	{"crates.private", `[{names = ["acme-*"], upstream = "https://private.test/", token = "secret", token_file = "", min_age = "0s"}]`, ""},
	{"maven.upstream", `"https://maven.test/"`, "ftp://maven.test"},
	{"maven.token", `"secret"`, ""},
	{"maven.token_file", `""`, ""},
	{"maven.block", `"high"`, "invalid"},
	{"maven.replaces", `["https://alias.test/"]`, "ftp://alias.test"},
	{"maven.private", `[{names = ["com.acme:*"], upstream = "https://private.test/", token = "secret", token_file = "", min_age = "0s"}]`, ""},
	{"maven.repositories", `{tools = {upstream = "https://tools.test/", token = "secret", token_file = "", replaces = [], names = ["tools.*"]}}`, ""},
	{"s3.endpoint", `"https://s3.test"`, "ftp://s3.test"},
	{"s3.cache_dir", `"cache"`, ""},
	{"limits.index", `"256MiB"`, "invalid"},
	{"limits.file", `"1.5GB"`, "invalid"},
	{"limits.body", `"16MiB"`, "invalid"},
	{"limits.memory", `"256MiB"`, "invalid"},
	{"limits.cache", `"20GiB"`, "invalid"},
	{"limits.requests", `10000`, "invalid"},
	{"limits.fetches", `4000`, "invalid"},
	{"limits.stall", `"2m"`, "7"},
	{"limits.stop_delay", `"0s"`, "7"},
	{"go.upstream", `"https://proxy.test/"`, "ftp://proxy.test"},
	{"go.token", `"secret"`, ""},
	{"go.token_file", `""`, ""},
	{"go.private", `[{names = ["corp.test/*"], upstream = "https://private.test/", token = "secret", token_file = "", min_age = "0s"}]`, ""},
	{"go.index", `"https://feed.test/index"`, "ftp://feed.test"},
	{"go.sumdb", `"off"`, "invalid"},
	{"go.block", `"high"`, "invalid"},
	{"brew.api", `"https://brew.test/api"`, "ftp://brew.test"},
	{"brew.bottles", `"https://bottles.test"`, "https://bottles.test/v2"},
	{"brew.key", `"brew.pem"`, ""},
	{"brew.platforms", `["x86_64_linux"]`, "Invalid!"},
	{"brew.cold_start", `"strict"`, "invalid"},
	{"brew.import", `["archive"]`, ""},
	{"brew.pin", `"2026-01-04"`, "invalid"},
	{"brew.block", `"critical"`, "invalid"},
	{"audit.retention", `"400d"`, "7"},
	{"webhook.url", `"https://webhook.test/"`, "ftp://webhook.test"},
	{"webhook.secret", `"secret"`, ""},
	{"hook.max_command", `"1MiB"`, "invalid"},
	{"hook.timeout", `"5s"`, "7"},
	{"hook.unattended", `true`, "invalid"},
	{"hook.rules.mail", `{ring = "agents", command = "mail", tool = ["mcp__*"], verdict = "review", reason = "test"}`, ""},
	{"review.model", `"local"`, ""},
	{"review.api", `"openai"`, "invalid"},
	{"review.url", `"https://model.test"`, "ftp://model.test"},
	{"review.key_env", `"MODEL_KEY"`, "not-a-name"},
	{"review.key_file", `"model-key"`, ""},
	{"review.instructions", `"test"`, ""},
	{"review.timeout", `"20s"`, "101s"},
	{"run.ring", `"agents"`, ""},
	{"run.read", `["data"]`, ""},
	{"run.write", `["output"]`, ""},
	{"run.env", `["NAME"]`, "not=name"},
	{"run.unix_sockets", `true`, "invalid"},
	{"egress.allow", `["*.example.test", "db.test:5432"]`, "https://example.test"},
	{"egress.routes.tracker", `{upstream = "https://tracker.test", key_env = "KEY", url_env = "URL", header = "X-Key", allow = ["GET /**"]}`, ""},
	{"outbox.remote", `"git@git.test:app.git"`, "origin"},
	{"outbox.branches", `["agent/*"]`, "**"},
	{"outbox.allow_ci", `true`, "invalid"},
	{"outbox.max_size", `"256MiB"`, "invalid"},
	{"outbox.interval", `"2s"`, "7"},
	{"inspect.mode", `"report"`, "warn"},
	{"inspect.max_age", `"30d"`, "0s"},
	{"inspect.popular_names", `""`, ""},
	{"overrides", `[{packages = ["npm:@types/*"], min_age = "1d", rings = ["agents"]}]`, ""},
	{"rings.agents", `{parent = "default", new_packages = "request", min_age = "14d", fast_track = "off", mode = "enforce", contact = "security", ` +
		`can = ["install", "request", "audit", "approve", "admin"], packages = ["npm:@acme/*"], osv = {block = "any", unfixed = "block", grace = "0s"}}`, ""},
}

// TestConfig_KeysAndVariables loads one file that sets every key, and then overrides each key with an invalid value.
// `offing review` loads the whole configuration; with empty input it exits before it sends a request.
func TestConfig_KeysAndVariables(t *testing.T) {
	f := newFixture(t)
	buildConfig := func(overriddenKey, value string) string {
		var config strings.Builder
		for _, entry := range configKeys {
			if entry.key == overriddenKey {
				entry.valid = value
			}
			fmt.Fprintf(&config, "%s = %s\n", entry.key, entry.valid)
		}
		return config.String()
	}
	// isRejected reports whether loading fails with an error that contains source.
	isRejected := func(config, source string, env ...string) bool {
		result := f.runCommand(invocation{env: env}, "review", "--config", f.writeFile("offing.toml", config))
		return result.exitCode == 2 && bytes.Contains(result.stderr, []byte(source))
	}
	validConfig := buildConfig("", "")
	f.writeLine("valid file rejected: %t", isRejected(validConfig, "offing.toml"))
	f.writeLine("unknown key rejected: %t", isRejected(validConfig+"minage = 1\n", "minage"))
	f.writeLine("unknown section rejected: %t", isRejected(validConfig+"absent.key = 1\n", "absent"))
	f.writeLine("OFFING_OSV rejected: %t", isRejected(validConfig, "OFFING_OSV", "OFFING_OSV=ftp://osv.test"))
	f.writeHeading("key, and whether an invalid value is rejected in the file and in the variable")
	for _, entry := range configKeys {
		if entry.invalid == "" {
			f.writeLine("%s", entry.key)
			continue
		}
		variable := "OFFING_" + strings.ToUpper(strings.ReplaceAll(entry.key, ".", "_"))
		f.writeLine("%s %t, %s %t", entry.key, isRejected(buildConfig(entry.key, fmt.Sprintf("%q", entry.invalid)), entry.key),
			variable, isRejected(validConfig, variable, variable+"="+entry.invalid))
	}
}

// TestConfig_FreeTextVariables checks the effect of variables that accept any value.
func TestConfig_FreeTextVariables(t *testing.T) {
	f := newFixture(t)
	f.startUpstreams()
	var authorization atomic.Value
	upstreamURL := f.serveHandler(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		authorization.Store(r.Header.Get("Authorization"))
		http.NotFound(w, r)
	}))
	f.startServer("", "OFFING_CONTACT=security", "OFFING_ANONYMOUS=default", "OFFING_MIN_AGE=36h",
		"OFFING_NPM_UPSTREAM="+upstreamURL, "OFFING_NPM_TOKEN=npm-secret",
		"OFFING_PYPI_UPSTREAM="+upstreamURL+"/simple/", "OFFING_PYPI_TOKEN_FILE="+f.writeFile("pypi-token", "pypi-secret\n"),
		"OFFING_CRATES_UPSTREAM="+upstreamURL, "OFFING_CRATES_TOKEN=crates-secret")
	f.recordAPI("", "GET whoami", "")
	f.writeHeading("Authorization header sent upstream")
	for _, path := range []string{"/npm/lib", "/pypi/simple/tool/", "/crates/pa/rt/part"} {
		f.sendRequest("", "GET "+path, "")
		f.writeLine("%s: %s", path, authorization.Swap(""))
	}
}
