package maven_test

import (
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"offing/internal/client/doctor"
	"offing/internal/client/setup"
	"offing/internal/ecosystem"
	"offing/internal/testutil/fakemaven"
	"offing/internal/testutil/mirrortest"
	"offing/internal/testutil/osvtest"
	"offing/internal/testutil/testtool"
	"offing/internal/testutil/texttest"
	"offing/maven"
)

// client is a shell whose user has run "offing setup" with a token.
type client struct {
	*mirrortest.Shell
	user ecosystem.User
	// diff is what setup would print.
	diff string
}

// startWithClient starts the mirror, on which libName 0.9 is vulnerable, and configures program. settings is the
// previous content of settings.xml.
func (f *fixture) startWithClient(program, configText, settings string) *client {
	testtool.RequireProgram(f.t, program)
	f.repository.PublishReleases(f.newRelease(libName, "0.9", 40*day), f.newRelease("org.demo:old", "1.0", 30*day, libName+":0.9"))
	f.OSV.AddRecords(osvtest.NewVulnerability("GHSA-critical", "Maven", libName, "0", "1.0", "CRITICAL"))
	f.Start(configText + "\n[rings.devs]\ncan = ['install', 'request']")
	c := &client{Shell: mirrortest.NewShell(f.t)}
	// Java ignores HOME and the proxy variables. Without a name service, it can reach only IP addresses.
	c.Setenv("JAVA_TOOL_OPTIONS", "-XX:TieredStopAtLevel=1 -XX:+UseSerialGC -Djdk.net.hosts.file="+os.DevNull+" -Duser.home="+c.Home)
	c.user = ecosystem.User{Home: c.Home, Getenv: func(string) string { return "" }, HasExecutable: func(name string) bool { return name == program }}
	if settings != "" {
		c.WriteFile(filepath.Join(c.Home, ".m2/settings.xml"), settings)
	}
	for range 2 { // The second run must keep the edits of the first.
		plan, err := setup.PlanSetup(ecosystem.NewSet(maven.New()), c.user, "", ecosystem.Endpoint{Server: f.URL, Token: f.CreateToken(fmt.Sprint("dev", len(c.diff)), "devs")})
		requireNoError(f.t, err)
		requireNoError(f.t, plan.ApplyEdits())
		c.diff += plan.FormatDiff(plan.Edits[0])
	}
	return c
}

// assertCacheFinding flags libName 1.0 as malware, and requires doctor to report only that cached version.
func (f *fixture) assertCacheFinding(c *client) {
	f.OSV.AddRecords(osvtest.NewMalware("MAL-1", "Maven", libName, "1.0"))
	f.SyncOSV()
	report := doctor.RunDiagnostics(f.t.Context(), doctor.Options{Ecosystems: ecosystem.NewSet(maven.New()), User: c.user, Dir: c.Home, API: f.NewAPIClient(mirrortest.AdminToken)})
	if len(report.Findings) != 1 || len(report.Findings[0].Details) != 1 || !strings.Contains(report.Findings[0].Details[0], "MAL-1") || !report.Clients[0].Mirrored {
		f.t.Errorf("expected a mirrored client and one cached malware version, actual report: %+v", report)
	}
}

// Maven resolves the extensions of a build before it needs any plugin.
func TestMaven_ResolvesThroughMirror(t *testing.T) {
	f := newFixture(t)
	f.repository.PublishReleases(f.newRelease("org.demo:extension", "1.0", 30*day, libName+":[1,)", "org.demo:old:1.0"))
	const settings = "<settings>\n  <servers><server><id>corp</id><password>hunter2</password></server></servers>\n" +
		"  <mirrors><mirror><id>corp</id><mirrorOf>central</mirrorOf><url>https://corp.test/</url></mirror></mirrors>\n</settings>\n"
	c := f.startWithClient("mvn", "", settings)
	if strings.Contains(c.diff, "hunter2") || strings.Contains(c.diff, "offing_") {
		t.Errorf("the diff contains a secret:\n%s", c.diff)
	}
	writeProject := func(content string) {
		c.WriteFile("pom.xml", fakemaven.FormatPOM(fakemaven.Release{Name: "org.demo:app", Version: "1", IsPOMOnly: true, POMContent: content}))
	}
	writeProject("<build><extensions><extension>" + fakemaven.FormatCoordinates("org.demo:extension:1.0") + "</extension></extensions></build>")
	c.MustRun("mvn", "--batch-mode", "--strict-checksums", "validate")
	if jars, _ := filepath.Glob(filepath.Join(c.Home, ".m2/repository/org/demo/lib/*/*.jar")); len(jars) != 1 || filepath.Base(jars[0]) != "lib-1.0.jar" {
		t.Errorf("downloaded jars = %v, expected only lib-1.0.jar", jars)
	}
	writeProject("<parent>" + fakemaven.FormatCoordinates(libName+":2.0") + "</parent>")
	texttest.AssertContains(t, c.Run("mvn", "--batch-mode", "validate").Output, "Offing refused maven:org.demo:lib@2.0: it is held until", "offing request")
	f.assertCacheFinding(c)

	plan, err := setup.PlanUndo(c.user, "")
	requireNoError(t, err)
	requireNoError(t, plan.ApplyEdits())
	if actual := c.ReadFile(filepath.Join(c.Home, ".m2/settings.xml")); actual != settings {
		t.Errorf("settings.xml after undo:\n%s", actual)
	}
}

const gradleBuild = `
plugins { id 'org.demo.tool' version '1.0' apply false }
repositories {
    maven { url = 'https://unknown.test/m2' }
    maven {
        url = 'https://tools.test/m2'
        credentials(HttpHeaderCredentials) { name = 'X-Key'; value = 'secret' }
        authentication { header(HttpHeaderAuthentication) }
    }
    mavenCentral()
}
configurations { allowed { resolutionStrategy.activateDependencyLocking() } }
dependencies { allowed 'org.demo:lib:+', 'org.demo:old:1.0', 'tools.ui:view:1.0' }
println 'resolved ' + configurations.allowed.files*.name.sort()
try {
    configurations.detachedConfiguration(dependencies.create('org.demo:lib:2.0')).files
} catch (failure) {
    failure.printStackTrace(System.out)
}
`

func TestGradle_ResolvesThroughMirror(t *testing.T) {
	f := newFixture(t)
	marker := f.newRelease("org.demo.tool:org.demo.tool.gradle.plugin", "1.0", 30*day, "org.demo:tool:1.0")
	marker.IsPOMOnly = true
	portal, tools := f.startRepository(marker, f.newRelease("org.demo:tool", "1.0", 30*day)), f.startRepository(f.newRelease("tools.ui:view", "1.0", 30*day))
	c := f.startWithClient("gradle", fmt.Sprintf(`[maven.repositories]
portal = {upstream = %q, replaces = ["https://portal.test/m2"]}
tools = {upstream = %q, replaces = ["https://tools.test/m2"], names = ["tools.*"]}`, portal.URL, tools.URL), "")
	c.WriteFile("settings.gradle", "")
	c.WriteFile("build.gradle", gradleBuild)
	output := c.MustRun("gradle", "--no-daemon", "--quiet", "--write-locks", "-Dorg.gradle.internal.plugins.portal.url.override=https://portal.test/m2", "help").Output
	texttest.AssertContains(t, output, "resolved [lib-1.0.jar, old-1.0.jar, view-1.0.jar]", "Offing refused maven:org.demo:lib@2.0: it is held until", "Offing has no repository for unknown.test/m2/")
	expected := []string{"org.demo:lib@1.0", "org.demo:old@1.0", "tools.ui:view@1.0"}
	if actual, err := readEntries(c.ResolvePath("gradle.lockfile")); err != nil || !slices.Equal(actual, expected) {
		t.Errorf("entries of Gradle's lockfile = %q, error %v; expected %q", actual, err, expected)
	}
	f.assertCacheFinding(c)
}

func TestInspectMaven_ReportsBypasses(t *testing.T) {
	f := newFixture(t)
	f.Start("")
	formatMirror := func(pattern, url string) string {
		return fmt.Sprintf("<mirror><id>m</id><mirrorOf>%s</mirrorOf><url>%s</url></mirror>", pattern, url)
	}
	ownMirror := formatMirror("external:*", f.URL+"/maven")
	for _, c := range []struct{ mirrors, projectOptions, expectedProblem string }{
		{ownMirror + formatMirror("tools", f.URL+"/maven/@tools/") + formatMirror("*", "https://other.test"), "", ""},
		{ownMirror + formatMirror("central", "https://other.test"), "", "it gets packages from https://other.test"},
		{ownMirror + formatMirror("tools", "https://other.test"), "", "the mirror of tools bypasses"},
		{formatMirror("central", f.URL+"/maven/"), "", "repositories that POMs declare"},
		{ownMirror, "-s\nother.xml", "the public registry"},
		{"<mirror>", "", "XML syntax error"},
	} {
		sh := mirrortest.NewShell(t)
		sh.WriteFile(filepath.Join(sh.Home, ".m2/settings.xml"), "<settings><mirrors>"+c.mirrors+"</mirrors></settings>")
		sh.WriteFile(".mvn/maven.config", c.projectOptions)
		user := ecosystem.User{Home: sh.Home, Getenv: func(string) string { return "" }, HasExecutable: func(name string) bool { return name == "mvn" }}
		findings := doctor.RunDiagnostics(t.Context(), doctor.Options{Ecosystems: ecosystem.NewSet(maven.New()), User: user, Dir: sh.Dir, API: f.NewAPIClient("")}).Findings
		if len(findings) != min(len(c.expectedProblem), 1) || len(findings) > 0 && !strings.Contains(findings[0].Problem, c.expectedProblem) {
			t.Errorf("%s: findings = %+v, expected %q", c.mirrors, findings, c.expectedProblem)
		}
	}
}
