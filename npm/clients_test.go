package npm_test

import (
	"fmt"
	"strings"
	"testing"
	"time"

	"offing/internal/testutil/fake"
	"offing/internal/testutil/fakenpm"
	"offing/internal/testutil/mirrortest"
	"offing/internal/testutil/osvtest"
	"offing/internal/testutil/testtool"
)

// packageManager describes an installed npm client.
type packageManager struct {
	program, lockfile string
	frozenInstallArgs []string
	// printsDenialReason is true if the client prints the reason for a 403 as well as the status.
	printsDenialReason bool
	// hasPortableLockfile is true if the client's lockfile does not contain the mirror's URL.
	hasPortableLockfile bool
}

var packageManagers = []packageManager{
	{program: "npm", lockfile: "package-lock.json", frozenInstallArgs: []string{"ci"}, printsDenialReason: true},
	{program: "pnpm", lockfile: "pnpm-lock.yaml", frozenInstallArgs: []string{"install", "--frozen-lockfile"}, hasPortableLockfile: true},
	{program: "yarn", lockfile: "yarn.lock", frozenInstallArgs: []string{"install", "--frozen-lockfile"}},
	{program: "yarn4", lockfile: "yarn.lock", frozenInstallArgs: []string{"install", "--immutable"}, printsDenialReason: true, hasPortableLockfile: true},
	{program: "bun", lockfile: "bun.lock", frozenInstallArgs: []string{"install", "--frozen-lockfile"}},
}

// newProject returns a shell with empty caches, in a project that is configured to use the mirror.
func (f *fixture) newProject(dependencies string) *mirrortest.Shell {
	sh := mirrortest.NewShell(f.t)
	sh.WriteFile("package.json", `{"name":"app","version":"1.0.0","license":"MIT","dependencies":{`+dependencies+`}}`)
	sh.WriteFile(".npmrc", fmt.Sprintf("registry=%s/npm/\nupdate-notifier=false\naudit=false\nfund=false\nfetch-retries=0\n", f.URL))
	sh.WriteFile(".yarnrc", fmt.Sprintf("registry %q\ndisable-self-update-check true\n", f.URL+"/npm/"))
	sh.WriteFile(".yarnrc.yml", fmt.Sprintf("npmRegistryServer: %s/npm/\nunsafeHttpWhitelist: [127.0.0.1]\nnodeLinker: node-modules\nenableTelemetry: false\n", f.URL))
	return sh
}

func assertInstalled(t *testing.T, sh *mirrortest.Shell, name, version string) {
	t.Helper()
	assertContains(t, sh.ReadFile("node_modules/"+name+"/index.js"), `"`+name+"@"+version+`"`)
}

func assertCommandFails(t *testing.T, result mirrortest.Result, substrings ...string) {
	t.Helper()
	if result.Code == 0 {
		t.Fatalf("the command succeeded, expected a failure:\n%s", result.Output)
	}
	// Clients wrap long lines.
	assertContains(t, strings.Join(strings.Fields(result.Output), " "), substrings...)
}

func TestClients_InstallOnlyAllowedVersions(t *testing.T) {
	t.Parallel()
	for _, c := range packageManagers {
		t.Run(c.program, func(t *testing.T) {
			testtool.RequireProgram(t, c.program)
			t.Parallel()
			f := newFixture(t)
			f.publishVersion("@s/lib", "1.0.0", 30*day)
			f.publishVersion("@s/lib", "1.1.0", 20*day)
			// pnpm and Yarn 4 enforce their own minimum age of one day, using the system clock.
			f.publishVersion("@s/lib", "1.2.0", 2*day)
			f.publishVersion("major", "5.7.0", 30*day)
			f.publishVersion("major", "6.0.0", 2*day)

			f.Start(`min_age = "1d"`)
			lockfiles := map[string]string{}
			newPinnedProject := func(version string) *mirrortest.Shell { return f.newProject(`"@s/lib":"` + version + `"`) }
			for _, version := range []string{"1.1.0", "1.2.0"} {
				sh := newPinnedProject(version)
				sh.MustRun(c.program, "install")
				lockfiles[version] = sh.ReadFile(c.lockfile)
			}
			if c.hasPortableLockfile && strings.Contains(lockfiles["1.2.0"], "127.0.0.1") {
				t.Errorf("the lockfile contains the mirror's URL:\n%s", lockfiles["1.2.0"])
			}

			f.OSV.AddRecords(osvtest.NewMalware("MAL-2026-1", "npm", "@s/lib", "1.1.0"))
			f.Start(`min_age = "7d"`)
			f.SyncOSV()
			sh := f.newProject(`"@s/lib":"^1.0.0"`)
			sh.MustRun(c.program, "add", "major")
			assertInstalled(t, sh, "@s/lib", "1.0.0")
			assertInstalled(t, sh, "major", "5.7.0")

			for version, reason := range map[string]string{"1.1.0": "MAL-2026-1", "1.2.0": "held until"} {
				sh := newPinnedProject(version)
				sh.WriteFile(c.lockfile, lockfiles[version])
				expectedOutput := []string{"403", version}
				if c.printsDenialReason {
					expectedOutput = append(expectedOutput, reason)
				}
				assertCommandFails(t, sh.Run(c.program, c.frozenInstallArgs...), expectedOutput...)
			}

			f.AdvanceClock(5*day + time.Second)
			sh = f.newProject(`"@s/lib":"^1.0.0"`)
			sh.MustRun(c.program, "install")
			assertInstalled(t, sh, "@s/lib", "1.2.0")
		})
	}
}

// If no visible version can replace "latest", the tag is omitted. An exact version must still install.
func TestClients_InstallExactVersionWithoutLatestTag(t *testing.T) {
	t.Parallel()
	for _, c := range packageManagers {
		t.Run(c.program, func(t *testing.T) {
			testtool.RequireProgram(t, c.program)
			t.Parallel()
			f := newFixture(t)
			f.publishVersion("lib", "1.0.0-rc.1", 30*day)
			f.publishVersion("lib", "1.0.0", 2*day)
			f.Start("")
			sh := f.newProject(`"lib":"1.0.0-rc.1"`)
			sh.MustRun(c.program, "install")
			assertInstalled(t, sh, "lib", "1.0.0-rc.1")
			if c.program == "npm" {
				assertCommandFails(t, f.newProject("").Run("npm", "install", "lib"), "E403", "held")
			}
		})
	}
}

func TestNpm_PrintsDenialReason(t *testing.T) {
	t.Parallel()
	f := startWithPackage(t, "lib", "")
	f.publishVersion("recent", "1.0.0", time.Hour)
	sh := f.newProject("")
	assertCommandFails(t, sh.Run("npm", "install", "recent"), "E403", "held until")
	assertCommandFails(t, sh.Run("npm", "install", "lib@1.1.0"), "E403", "1.1.0", "held")
	sh.WriteFile(sh.Home+"/.npmrc", strings.TrimPrefix(f.URL, "http:")+"/npm/:_authToken=any\n")
	assertCommandFails(t, sh.Run("npm", "publish"), "read-only mirror")
}

func TestNpm_AuditAndSearch(t *testing.T) {
	t.Parallel()
	f := startWithPackage(t, "lib", "")
	f.registry.AddAdvisory("lib", fakenpm.Advisory{ID: 1, URL: "https://advisories.test/1", Title: "Prototype pollution", Severity: "high", VulnerableVersions: "<=1.0.0"})
	sh := f.newProject(`"lib":"^1.0.0"`)
	sh.MustRun("npm", "install")
	assertCommandFails(t, sh.Run("npm", "audit"), "Prototype pollution")
	assertContains(t, sh.MustRun("npm", "search", "lib", "--json").Output, `"1.0.0"`)
	f.upstream.InjectFault("/-/npm/v1/security", fake.RespondWithStatus(500))
	assertCommandFails(t, sh.Run("npm", "audit"), "audit endpoint returned an error")
}

func TestNpm_InstallsGracePeriodVersionOnlyFromLockfile(t *testing.T) {
	t.Parallel()
	f := newFixture(t)
	f.publishVersion("lib", "1.0.0", 30*day)
	f.publishVersion("lib", "1.1.0", 20*day)
	f.Start("[osv]\ngrace = \"3d\"")
	const dependency = `"lib":"^1.0.0"`
	sh := f.newProject(dependency)
	sh.MustRun("npm", "install", "--omit-lockfile-registry-resolved")
	lockfile := sh.ReadFile("package-lock.json")
	if strings.Contains(lockfile, "resolved") {
		t.Fatalf("the lockfile contains resolved URLs:\n%s", lockfile)
	}
	f.Clock.Advance(time.Minute)
	advisory := osvtest.NewVulnerability("GHSA-test-test-test", "npm", "lib", "1.1.0", "1.1.1", "HIGH")
	f.OSV.AddRecords(advisory)
	f.SyncOSV()

	sh = f.newProject(dependency)
	sh.WriteFile("package-lock.json", lockfile)
	sh.MustRun("npm", "ci")
	assertInstalled(t, sh, "lib", "1.1.0")
	sh = f.newProject(dependency)
	sh.MustRun("npm", "install")
	assertInstalled(t, sh, "lib", "1.0.0")
}
