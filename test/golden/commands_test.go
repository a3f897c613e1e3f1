package golden

import (
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"testing"
)

var (
	helpCommandPattern = regexp.MustCompile(`(?m)^  ([a-z]+(?: [a-z]+)?)(?:  |$)`)
	helpFlagPattern    = regexp.MustCompile(`(?m)^ {2,6}(-\w, )?(--[a-z-]+)(\[?=)?`)
	helpEnvPattern     = regexp.MustCompile(`\(\$(OFFING_\w+)\)`)
)

// TestCLI_CommandsAndFlags records each command's flags, whether they take a value, and their variables.
func TestCLI_CommandsAndFlags(t *testing.T) {
	f := newFixture(t)
	commands := map[string]bool{"": true, "hook ship": true} // The second is hidden.
	for _, match := range helpCommandPattern.FindAllSubmatch(f.runCommand(invocation{}, "--help").stdout, -1) {
		commands[string(match[1])] = true
	}
	var lines []string
	for command := range commands {
		help := f.runCommand(invocation{}, append(strings.Fields(command), "--help")...).stdout
		prefix := strings.TrimSpace("offing "+command) + ": "
		for _, match := range helpFlagPattern.FindAllSubmatch(help, -1) {
			lines = append(lines, prefix+strings.TrimSpace(string(match[2])+string(match[3])+" "+strings.TrimSuffix(string(match[1]), ", ")))
		}
		for _, match := range helpEnvPattern.FindAllSubmatch(help, -1) {
			lines = append(lines, prefix+"$"+string(match[1]))
		}
	}
	f.writeSet(lines)
}

func TestCLI_Approvals(t *testing.T) {
	f := newServerFixture(t)
	f.recordCommand("token create agent --ring agents --expires 90d --json")
	f.recordCommand("token create --json --from " + f.writeFile("team.csv", "first agents 30d\nsecond default\n"))
	agent := invocation{env: []string{"OFFING_TOKEN=" + f.createToken("requester")}}
	f.recordInvocation(agent, "token", "child", "job-1", "--for", "2h", "--json")
	f.recordCommand("token list --json")
	f.recordCommand("token revoke agent --reason test --json")
	approvedID := getString(t, f.recordInvocation(agent, "request", "npm:recent@1.0.0", "--reason", "test", "--json"), "id")
	deniedID := getString(t, f.recordInvocation(agent, "request", "npm:recent@2.0.0", "--reason", "test", "--json"), "id")
	f.recordCommand("requests --json")
	f.recordInvocation(agent, "approve", approvedID, "--json")
	f.recordCommand("approve --json " + approvedID)
	f.recordCommand("deny --reason test --json " + deniedID)
	f.recordCommand("requests --all --json")
	exception := f.recordCommand("allow npm:vulnerable@1.0.0 --reason test --for 2d --json")
	f.recordCommand("allow npm:lib@1.0.0 --reason test --json")
	f.recordCommand("rules --expiring --json")
	renewed := f.recordCommand("renew --for 10d --json " + getString(t, exception, "id"))
	f.recordCommand("revoke --reason test --json " + getString(t, renewed, "id"))
	f.recordCommand("block npm:lib@<1.1 npm:@scope/* --reason test --ring agents --json")
	f.recordCommand("freeze --at 20d --reason test --json")
	f.recordCommand("rules --json")
	f.recordCommand("thaw --json")
	f.recordCommand("revoke absent --json")
}

const npmLockfile = `{
  "lockfileVersion": 3,
  "packages": {
    "": {"name": "app"},
    "node_modules/lib": {"version": "1.0.0", "resolved": "https://registry.example.test/lib/-/lib-1.0.0.tgz"},
    "node_modules/recent": {"version": "1.0.0"},
    "node_modules/vulnerable": {"version": "1.0.0"},
    "node_modules/absent": {"version": "1.0.0"},
    "node_modules/fork": {"version": "1.0.0", "resolved": "git+https://git.example.test/fork.git"}
  }
}
`

func (f *fixture) writeLockfiles() {
	f.writeFile("work/package-lock.json", npmLockfile)
	f.writeFile("work/requirements.txt", "tool==1.0\nunpinned>=1\n./local\n")
}

func TestCLI_Queries(t *testing.T) {
	f := newServerFixture(t)
	f.generateTraffic(adminToken)
	f.writeLockfiles()
	f.writeFile("invalid/Cargo.lock", "[")
	for _, commandLine := range []string{
		"why --json",
		"log --session job-1 --json",
		"exposure npm:lib --json",
		"explain npm:lib@1.0.0 --json",
		"explain npm:lib --json",
		"explain npm:absent --json",
		"explain --json",
		"check --json",
		"check requirements.txt --strict --format json",
		"check --format sarif",
		"check ../invalid --json",
		"cache warm --json",
		"check package-lock.json --fix-urls mirror --json",
		"check package-lock.json --adopt --reason test --json",
	} {
		f.recordCommand(commandLine)
	}
}

func TestCLI_CacheMaintenance(t *testing.T) {
	f := newServerFixture(t)
	f.generateTraffic(f.createToken("agent"))
	f.stopServer()
	f.env = append(f.env, "OFFING_CONFIG="+f.resolvePath("offing.toml"))
	f.maskNumbers("advisories audit")
	f.recordCommand("cache gc --max-size 1B --dry-run --json")
	f.recordCommand("cache gc --unused-for 90d --json")
	f.recordCommand("cache verify --json")
	for _, pattern := range []string{"store/blobs/*/*/*", "store/changes/*"} {
		paths, err := filepath.Glob(f.resolvePath(pattern))
		if err != nil || len(paths) == 0 {
			t.Fatalf("no object matches %s: %v", pattern, err)
		}
		content, err := os.ReadFile(paths[0])
		assertNoError(t, err)
		f.registerIDs(content)
		assertNoError(t, os.WriteFile(paths[0], []byte("corrupt"), 0o600))
	}
	f.recordCommand("cache verify --json")
}
