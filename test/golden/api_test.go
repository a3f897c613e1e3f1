package golden

import (
	"fmt"
	"strings"
	"testing"
	"time"
)

const versionListBody = `{"versions":[` +
	`{"ecosystem":"npm","name":"lib","version":"1.0.0"},{"ecosystem":"npm","name":"lib","version":"1.2.0"},` +
	`{"ecosystem":"npm","name":"lib","version":"9.0.0"},{"ecosystem":"npm","name":"absent","version":"1.0.0"},` +
	`{"ecosystem":"npm","name":"vulnerable","version":"1.0.0"},{"ecosystem":"npm","name":"malicious","version":"1.0.0"},` +
	`{"ecosystem":"pypi","name":"tool","version":"1.0"},{"ecosystem":"crates","name":"part","version":"1.0.0"},` +
	`{"ecosystem":"unknown","name":"lib","version":"1.0.0"}]}`

func TestAPI_Queries(t *testing.T) {
	f := newServerFixture(t)
	for spec := range strings.FieldsSeq(`npm:lib npm:lib@1.0.0 npm:lib@1.2.0 npm:undated@1.0.0 npm:malicious@1.0.0 npm:vulnerable@1.0.0
		pypi:tool@1.0 pypi:Tool crates:part@1.1.0 pkg:npm/lib@1.0.0 brew:xz brew:lzma@5.0 npm:lib@9.0.0 npm:absent brew:absent unknown:lib lib`) {
		f.recordAPI(adminToken, "GET explain?package="+spec, "")
	}
	f.recordAPI(adminToken, "GET explain", "")
	f.recordAPI(f.createToken("agent"), "GET explain?package=npm:lib@1.1.0", "")
	for spec := range strings.FieldsSeq("npm:lib npm:lib@~1.0.0 npm:recent npm:prerelease pypi:tool crates:part npm:absent npm:lib@!! lib") {
		f.recordAPI(adminToken, "GET newest?package="+spec, "")
	}
	f.recordAPI(adminToken, "POST check", versionListBody)
	f.recordAPI(adminToken, "POST locate", versionListBody)
	for _, body := range []string{
		`{"ecosystem":"npm","name":"lib","version":"1.0.0"}`,
		`{"ecosystem":"npm","name":"lib","version":"1.0.0"}`,
		`{"ecosystem":"npm","name":"lib","version":"1.2.0"}`,
		`{"ecosystem":"npm","name":"absent","version":"1.0.0"}`,
		`{"ecosystem":"pypi","name":"tool","version":"1.0","wheels":["x86_64"]}`,
	} {
		f.recordAPI(adminToken, "POST cache/warm", body)
	}
}

func TestAPI_Dependencies(t *testing.T) {
	f := newServerFixture(t)
	for spec := range strings.FieldsSeq("npm:lib npm:recent npm:absent lib") {
		f.recordAPI(adminToken, "GET versions?package="+spec, "")
	}
	f.recordAPI(adminToken, "POST dependencies", versionListBody)
}

func TestAPI_Tokens(t *testing.T) {
	f := newServerFixture(t)
	f.recordAPI(adminToken, "GET whoami", "")
	token := getString(t, f.recordAPI(adminToken, "POST tokens", `[{"name":"agent","ring":"agents","for":"720h"},{"name":"developer","ring":"default"}]`), 0, "token")
	f.recordAPI(token, "GET whoami", "")
	child := getString(t, f.recordAPI(token, "POST tokens/child", `{"name":"job-1","for":"2h"}`), "token")
	f.recordAPI(child, "GET whoami", "")
	f.recordAPI(child, "POST tokens/child", `{"name":"grandchild"}`)
	f.recordAPI(adminToken, "GET tokens", "")
	f.recordAPI(adminToken, "POST tokens", `[{"name":"agent","ring":"agents"}]`)
	f.recordAPI(adminToken, "POST tokens", `[{"name":"other","ring":"absent"}]`)
	f.recordAPI(token, "POST tokens/revoke", `{"id":"developer"}`)
	f.recordAPI(adminToken, "POST tokens/revoke", `{"id":"absent"}`)
	f.recordAPI(adminToken, "POST tokens/revoke", `{"id":"agent","reason":"test"}`)
	f.recordAPI(child, "GET whoami", "")
	f.recordAPI(adminToken, "POST log", `{"kinds":["token"],"identity":"agent"}`)
}

func TestAPI_Rules(t *testing.T) {
	f := newServerFixture(t)
	f.recordAPI(adminToken, "GET rules", "")
	preview := f.recordAPI(adminToken, "GET offer?package=npm:lib@1.2.0&ring=agents", "")
	f.recordAPI(adminToken, "GET offer?package=npm:malicious@1.0.0", "")
	f.recordAPI(adminToken, "GET offer?package=npm:absent@1.0.0", "")
	f.recordAPI(adminToken, "POST rules/allow", `{"package":"npm:lib@1.2.0","reason":"test","seen":"stale"}`)
	f.recordAPI(adminToken, "POST rules/allow", fmt.Sprintf(`{"package":"npm:lib@1.2.0","reason":"test","ring":"agents","seen":%q}`, getString(t, preview, "seen")))
	f.recordAPI(adminToken, "POST rules/allow", `{"package":"npm:lib@1.0.0","reason":"test"}`)
	f.recordAPI(adminToken, "POST rules/allow", `{"package":"npm:recent@1.0.0"}`)
	f.recordAPI(adminToken, "POST rules/allow", `{"package":"npm:malicious@1.0.0","reason":"test"}`)
	exception := f.recordAPI(adminToken, "POST rules/allow", `{"package":"npm:malicious@1.0.0","reason":"test","for":"48h","advisories":["MAL-2026-1"]}`)
	f.recordAPI(adminToken, "GET rules?expiring=true", "")
	renewed := f.recordAPI(adminToken, "POST rules/renew", fmt.Sprintf(`{"id":%q,"for":"240h","reason":"test"}`, getString(t, exception, "id")))
	f.recordAPI(adminToken, "POST rules/adopt", `{"packages":["npm:vulnerable@1.0.0","npm:recent@1.0.0","npm:lib@1.0.0"],"reason":"test","for":"240h"}`)
	f.recordAPI(adminToken, "POST check", versionListBody)
	f.recordAPI(adminToken, "POST rules/revoke", fmt.Sprintf(`{"id":%q,"reason":"test"}`, getString(t, renewed, "id")))
	f.recordAPI(adminToken, "POST rules/revoke", `{"id":"absent"}`)
	f.recordAPI(adminToken, "POST rules/renew", `{"id":"absent"}`)
	f.recordAPI(adminToken, "POST rules/block", `{"targets":[{"ecosystem":"npm","name":"@scope/*"},{"ecosystem":"pypi","name":"Tool","range":"<2"}],"reason":"test"}`)
	f.recordAPI(adminToken, "POST rules/block", `{"targets":[],"reason":"test"}`)
	f.recordAPI(adminToken, "GET explain?package=npm:@scope/Name@1.0.0", "")
	f.recordAPI(adminToken, "GET offer?package=npm:@scope/Name@1.0.0", "")
	f.recordAPI(adminToken, "POST rules/freeze", fmt.Sprintf(`{"at":%q,"reason":"test"}`, f.startTime.Add(-20*day).Format(time.RFC3339)))
	f.recordAPI(adminToken, "GET explain?package=npm:lib@1.1.0", "")
	f.recordAPI(adminToken, "GET rules", "")
	f.recordAPI(adminToken, "POST rules/thaw", `{"reason":"test"}`)
	f.recordAPI(adminToken, "POST rules/thaw", `{}`)
	f.recordAPI(adminToken, "POST log", `{"kinds":["rule"]}`)
}

var toolCallBody = fmt.Sprintf(`{"tool":"Bash","summary":"true","digest":%q,"reason":"test"}`, strings.Repeat("a", 64))

func TestAPI_Requests(t *testing.T) {
	f := newServerFixture(t)
	token := f.createToken("agent")
	f.recordAPI(token, "GET requests", "")
	approvedID := getString(t, f.recordAPI(token, "POST requests", `{"package":"npm:lib@1.2.0","reason":"test"}`), "id")
	deniedID := getString(t, f.recordAPI(token, "POST requests", `{"package":"npm:recent@1.0.0","reason":"test"}`), "id")
	f.recordAPI(token, "POST requests", `{"package":"npm:lib@1.0.0","reason":"test"}`)
	f.recordAPI(token, "POST requests", `{"package":"npm:malicious@1.0.0","reason":"test"}`)
	f.recordAPI(token, "POST requests", `{"package":"npm:lib","reason":"test"}`)
	f.recordAPI(token, "GET requests/absent", "")
	f.recordAPI(adminToken, "POST requests/approve", fmt.Sprintf(`{"id":%q,"reason":"test","everyone":true,"for":"48h"}`, approvedID))
	f.recordAPI(adminToken, "POST requests/deny", fmt.Sprintf(`{"id":%q,"reason":"test"}`, deniedID))
	f.recordAPI(adminToken, "POST requests/approve", fmt.Sprintf(`{"id":%q}`, deniedID))
	f.recordAPI(token, "GET requests/"+deniedID, "")
	ownID := getString(t, f.mustCallAPI(adminToken, "POST requests", `{"package":"npm:recent@2.0.0","reason":"test"}`), "id")
	f.recordAPI(adminToken, "POST requests/approve", fmt.Sprintf(`{"id":%q}`, ownID))
	callID := getString(t, f.recordAPI(token, "POST requests/call", toolCallBody), "id")
	f.recordAPI(adminToken, "POST requests/approve", fmt.Sprintf(`{"id":%q}`, callID))
	f.recordAPI(token, "POST requests/call", toolCallBody)
	f.recordAPI(token, "POST requests/call", `{}`)
	f.recordAPI(adminToken, "GET requests?all=true", "")
	f.recordAPI(adminToken, "POST log", `{"kinds":["request"]}`)
}

func TestAPI_AuditLog(t *testing.T) {
	f := newServerFixture(t)
	token := f.createToken("agent")
	f.generateTraffic(token)
	f.recordAPI(token, "POST events", `{"events":[{"kind":"call","session":"job-1","verdict":"deny","action":"Bash","id":"grant","subject":"true","reason":"test"}]}`)
	f.recordAPI(token, "POST events", `{"events":[{"kind":"download"}]}`)
	f.recordAPI(token, "GET why?since=1h", "")
	f.recordAPI(token, "GET why?since=invalid", "")
	f.mustCallAPI(adminToken, "POST rules/allow", `{"package":"npm:vulnerable@1.0.0","reason":"test","ring":"agents"}`)
	f.sendRequest(token, "GET /npm/vulnerable/-/vulnerable-1.0.0.tgz", "")
	f.recordAPI(adminToken, "POST log", `{"session":"job-1"}`)
	f.recordAPI(adminToken, "POST log", `{"identity":"agent","ring":"agents","package":"npm:vulnerable","verdict":"allowed","waived":true,"limit":1,"since":"2020-01-01T00:00:00Z","until":"2200-01-01T00:00:00Z"}`)
	f.recordAPI(adminToken, "POST log", `{"kinds":["absent"]}`)
	f.recordAPI(adminToken, "POST log/follow", `{"kinds":["refusal"],"after":{}}`)
	f.recordAPI(adminToken, "POST exposure", `{"packages":["npm:lib"]}`)
	f.recordAPI(adminToken, "POST exposure", `{"advisories":["CVE-2026-0001"]}`)
	f.recordAPI(adminToken, "POST exposure", `{"advisories":["CVE-2026-9999"]}`)
	f.recordAPI(adminToken, "POST exposure", `{"packages":["npm:absent"]}`)
}

// TestAPI_Errors records the status of every route for each kind of invalid request.
func TestAPI_Errors(t *testing.T) {
	f := newServerFixture(t)
	token := f.createToken("agent")
	f.writeHeading("status with no token, an unprivileged token, an unknown body member, and the method PUT (with Allow)")
	for route := range strings.SplitSeq("GET explain,POST check,POST locate,GET newest,POST cache/warm,GET whoami,GET tokens,POST tokens,"+
		"POST tokens/child,POST tokens/revoke,GET rules,GET offer,POST rules/allow,POST rules/adopt,POST rules/block,POST rules/freeze,"+
		"POST rules/thaw,POST rules/renew,POST rules/revoke,GET requests,GET requests/absent,POST requests,POST requests/call,"+
		"POST requests/approve,POST requests/deny,POST events,POST log,POST log/follow,GET why,POST exposure", ",") {
		method, path, _ := strings.Cut(route, " ")
		emptyBody, invalidBody := "", ""
		if method == "POST" {
			emptyBody, invalidBody = "{}", `{"unknown":1}`
		}
		wrongMethod := f.callAPI(adminToken, "PUT "+path, "")
		f.writeLine("%-22s %d %d %d %d (%s)", route, f.callAPI("", route, emptyBody).status, f.callAPI(token, route, emptyBody).status,
			f.callAPI(adminToken, route, invalidBody).status, wrongMethod.status, wrongMethod.header.Get("Allow"))
	}
	f.recordAPI("", "GET whoami", "")
	f.recordAPI(token, "POST rules/thaw", "{}")
	f.recordAPI(adminToken, "GET absent", "")
	f.recordAPI(adminToken, "DELETE rules", "")
	f.recordAPI(adminToken, "POST check", "{")
}
