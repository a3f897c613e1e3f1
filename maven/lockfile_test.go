package maven_test

import (
	"net/http"
	"slices"
	"strings"
	"testing"

	"offing/internal/client/check"
	"offing/internal/ecosystem"
	"offing/internal/testutil/fakemaven"
	"offing/internal/testutil/mirrortest"
	"offing/internal/testutil/osvtest"
	"offing/maven"
	"offing/registry/policy"
)

// readEntries returns NAME@VERSION for each entry, or NAME and the first words of the reason why it is skipped.
func readEntries(path string) (entries []string, err error) {
	file, err := ecosystem.NewSet(maven.New()).NewLockfileCatalog().ReadFile(path, 0)
	if err != nil {
		return nil, err
	}
	for _, e := range file.Entries {
		if words := strings.Fields(e.SkipReason); len(words) > 0 {
			entries = append(entries, e.Spec.Name+" "+strings.Join(words[:4], " "))
		} else {
			entries = append(entries, e.Spec.Name+"@"+e.Spec.Version)
		}
	}
	return entries, nil
}

const parentPOM = `<project><groupId>com.acme</groupId><artifactId>parent</artifactId><version>${revision}</version>
<modules><module>app</module><module>core</module></modules>
<properties><revision>1.0</revision><lib.version>1.0</lib.version></properties>
<dependencyManagement><dependencies>
<dependency><groupId>org.demo</groupId><artifactId>managed</artifactId><version>${lib.version}</version></dependency>
</dependencies></dependencyManagement></project>`

const parentElement = `<parent><groupId>com.acme</groupId><artifactId>parent</artifactId><version>${revision}</version></parent>`

const modulePOM = `<?xml version="1.0" encoding="ISO-8859-1"?>
<project xmlns="urn:pom">
` + parentElement + `<artifactId>app</artifactId>
<properties><lib.version>2.0</lib.version><cycle>${cycle}</cycle></properties>
<dependencies>
<dependency><groupId>org.demo</groupId><artifactId>managed</artifactId></dependency>
<dependency><groupId>${project.groupId}</groupId><artifactId>core</artifactId><version>${project.version}</version></dependency>
<dependency><groupId>org.demo</groupId><artifactId>named</artifactId><version>[r09]</version></dependency>
<!-- <dependency><groupId>org.demo</groupId><artifactId>comment</artifactId><version>1</version></dependency> -->
<dependency><groupId>org.demo</groupId><artifactId>range</artifactId><version>[1,2)</version></dependency>
<dependency><groupId>org.demo</groupId><artifactId>inherited</artifactId></dependency>
<dependency><groupId>org.demo</groupId><artifactId>cycle</artifactId><version>${cycle}</version></dependency>
<dependency><groupId>org.demo</groupId><artifactId>snapshot</artifactId><version>1-SNAPSHOT</version></dependency>
</dependencies>
<profiles><profile><build><plugins>
<plugin><artifactId>maven-demo-plugin</artifactId><version>3</version><dependencies>
<dependency><groupId>org.demo</groupId><artifactId>tool</artifactId><version>4</version></dependency>
</dependencies></plugin></plugins></build></profile></profiles></project>`

func TestLockfile_POMStatesOnlyDirectVersions(t *testing.T) {
	t.Parallel()
	sh := mirrortest.NewShell(t)
	sh.WriteFile("pom.xml", parentPOM)
	sh.WriteFile("app/pom.xml", modulePOM)
	sh.WriteFile("core/pom.xml", "<project>"+parentElement+"<artifactId>core</artifactId></project>")
	sh.WriteFile("core/target/classes/META-INF/maven/pom.xml", "")
	expected := []string{
		"com.acme:app pom.xml does not list", "com.acme:parent it is a member", "org.demo:managed@2.0", "com.acme:core it is a member", "org.demo:named@r09",
		"org.demo:range it is not pinned", "org.demo:inherited its version is inherited,", "org.demo:cycle its version is inherited,",
		"org.demo:snapshot it is a snapshot,", "org.apache.maven.plugins:maven-demo-plugin@3", "org.demo:tool@4",
	}
	if actual, err := readEntries(sh.ResolvePath("app/pom.xml")); err != nil || !slices.Equal(actual, expected) {
		t.Errorf("entries = %q, error %v\nexpected %q", actual, err, expected)
	}
	if paths, err := ecosystem.NewSet(maven.New()).NewLockfileCatalog().FindFiles(sh.Dir); err != nil || len(paths) != 3 {
		t.Errorf("found %q, error %v; expected the three POMs of the project", paths, err)
	}
}

func TestLockfile_RejectsInvalidFiles(t *testing.T) {
	t.Parallel()
	sh := mirrortest.NewShell(t)
	for _, c := range [][3]string{
		{"gradle.lockfile", "a:b:1=x\n", "truncated"}, {"gradle.lockfile", "# c\na:b=x\nempty=\n", "line 2"},
		{"verification-metadata.xml", "<verification-metadata><components>", "unexpected EOF"}, {"verification-metadata.xml", "<html/>", "root element"},
		{"pom.xml", "", "no root element"}, {"pom.xml", "<settings/>", "expected <project>"},
	} {
		sh.WriteFile(c[0], c[1])
		if _, err := readEntries(sh.ResolvePath(c[0])); err == nil || !strings.Contains(err.Error(), c[2]) {
			t.Errorf("%s with %q: error = %v, expected %q", c[0], c[1], err, c[2])
		}
	}
}

func TestCheck_KeepsNamesOfOtherRepositoriesFromUpstream(t *testing.T) {
	f := newFixture(t)
	f.Start("")
	sh := mirrortest.NewShell(t)
	sh.WriteFile("a/pom.xml", fakemaven.FormatPOM(fakemaven.Release{
		Name: "com.acme:app", Version: "1", Dependencies: []string{"com.acme:core:1"},
		POMContent: "<repositories><repository><url>https://corp.test/m2</url></repository></repositories>",
	}))
	sh.WriteFile("b/settings.gradle.kts", `dependencyResolutionManagement { repositories { maven("https://corp.test/m2") } }`)
	sh.WriteFile("b/app/gradle.lockfile", "com.acme:other:1=runtimeClasspath\nempty=\n")
	report, err := check.CheckLockfiles(t.Context(), f.NewAPIClient(""), check.Options{Ecosystems: ecosystem.NewSet(maven.New()), Paths: []string{sh.Dir}})
	if requests := f.upstream.GetRequests(); err != nil || report.Summary.Skipped != 3 || len(requests) > 0 {
		t.Errorf("report = %+v, error %v; upstream received %v", report, err, requests)
	}
}

func TestCheck_VerificationMetadataSelectsFiles(t *testing.T) {
	f := newFixture(t)
	f.repository.PublishReleases(f.newRelease(libName, "0.8", 40*day), f.newRelease(libName, "0.9", 40*day))
	f.repository.PutFile(formatLibPath("1.0", "-linux.jar"), []byte("added later"), f.Clock.Now())
	f.OSV.AddRecords(osvtest.NewVulnerability("GHSA-critical", "Maven", libName, "0", "1.0", "CRITICAL"))
	f.Start("")
	f.assertResponse(fakemaven.FilePath(libName, "1.0", "-linux.jar"), http.StatusForbidden)
	text := "<verification-metadata><components>\n"
	for _, file := range [][2]string{{"0.8", ".pom"}, {"0.9", ".jar"}, {"1.0", "-linux.jar"}} {
		text += `<component group="org.demo" name="lib" version="` + file[0] + `"><artifact name="lib-` + file[0] + file[1] + `"><sha256 value="00"/></artifact></component>` + "\n"
	}
	sh := mirrortest.NewShell(t)
	sh.WriteFile("gradle/verification-metadata.xml", text+"</components></verification-metadata>")
	report, err := check.CheckLockfiles(t.Context(), f.NewAPIClient(""), check.Options{Ecosystems: ecosystem.NewSet(maven.New()), Paths: []string{sh.Dir}})
	requireNoError(t, err)
	if findings := report.Findings; len(findings) != 2 || findings[0].Line != 3 || findings[0].Verdict != policy.Vulnerable || findings[1].Verdict != policy.Held {
		t.Errorf("findings = %+v, expected the vulnerable jar and the held classifier, but not the vulnerable POM", findings)
	}
}
