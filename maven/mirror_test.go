package maven_test

import (
	"fmt"
	"net/http"
	"slices"
	"strings"
	"testing"
	"time"

	"offing/internal/api"
	"offing/internal/testutil/fake"
	"offing/internal/testutil/fakemaven"
	"offing/internal/testutil/mirrortest"
	"offing/internal/testutil/osvtest"
	"offing/registry"
	"offing/registry/policy"
	"offing/storage/digest"
)

func newSpec(name, version string) registry.Spec {
	return registry.Spec{Ecosystem: "maven", Name: name, Version: version}
}

func TestDownload_EachFileHasItsOwnAge(t *testing.T) {
	f := newFixture(t)
	f.repository.PutFile(formatLibPath("1.0", "-linux.jar"), []byte("added later"), f.Clock.Now().Add(-2*day))
	f.repository.PutFile(formatLibPath("1.0", "-undated.jar"), []byte("no Last-Modified"), time.Time{})
	f.Start("")
	f.assertResponse(formatLibPath("1.0", ".jar"), http.StatusOK)
	if count := len(f.upstream.GetRequests()); count != 2 {
		t.Errorf("the first download took %d upstream requests, expected one HEAD and one GET", count)
	}
	f.assertResponse(formatLibPath("1.0", "-linux.jar"), http.StatusForbidden, "held until", "1.0/lib-1.0-linux.jar")
	f.assertResponse(formatLibPath("1.0", "-undated.jar"), http.StatusForbidden, "age unknown")
	for _, suffix := range []string{".jar", ".pom", ".jar.sha1", ".pom.md5"} {
		f.assertResponse(formatLibPath("2.0", suffix), http.StatusForbidden, "maven:org.demo:lib@2.0", "Newest allowed version: 1.0.")
	}
	f.assertResponse(formatLibPath("1.0", "-absent.jar"), http.StatusNotFound)

	f.AdvanceClock(5*day + time.Minute)
	f.assertResponse(formatLibPath("1.0", "-linux.jar"), http.StatusOK, "added later")
	f.assertResponse(formatLibPath("1.0", "-undated.jar"), http.StatusForbidden)
	f.AdvanceClock(2 * day)
	f.assertResponse(formatLibPath("1.0", "-undated.jar"), http.StatusOK)
	f.assertListedVersions(libName, "1.0", "2.0")
	if slices.ContainsFunc(f.upstream.GetRequests(), func(r fake.Request) bool { return strings.HasSuffix(r.Path, "/") }) {
		t.Error("the mirror requested a directory listing")
	}
}

func TestDownload_FileReplacedDuringHold(t *testing.T) {
	f := newFixture(t)
	f.Start("")
	f.assertResponse(formatLibPath("2.0", ".jar"), http.StatusForbidden)
	f.AdvanceClock(5 * day)
	f.repository.PutFile(formatLibPath("2.0", ".jar"), []byte("replaced"), f.Clock.Now())
	f.AdvanceClock(2 * day)
	f.assertResponse(formatLibPath("2.0", ".jar"), http.StatusForbidden, "changed its contents")
	f.AdvanceClock(8 * day)
	f.assertResponse(formatLibPath("2.0", ".jar"), http.StatusOK, "replaced")
}

func TestChecksums_MatchServedBytes(t *testing.T) {
	for _, omitsHeader := range []bool{false, true} {
		t.Run(fmt.Sprint("omits header ", omitsHeader), func(t *testing.T) {
			f := newFixture(t)
			f.repository.OmitsChecksumHeader = omitsHeader
			f.Start("")
			removeFault := f.upstream.InjectFault("/"+formatLibPath("1.0", ".jar"), func(w http.ResponseWriter, r *http.Request, next http.Handler) {
				if strings.HasSuffix(r.URL.Path, ".sha1") {
					next.ServeHTTP(w, r)
				} else {
					fake.CorruptBody(w, r, next)
				}
			})
			f.assertResponse(formatLibPath("1.0", ".jar"), http.StatusBadGateway, "digest mismatch")
			removeFault()
			for _, path := range []string{formatLibPath("1.0", ".jar"), fakemaven.MetadataPath(libName)} {
				checksums := map[string]string{}
				for _, algorithm := range []string{"sha1", "md5", "sha256", "sha512"} {
					checksums[algorithm] = string(f.assertResponse(path+"."+algorithm, http.StatusOK).Body)
				}
				body := f.assertResponse(path, http.StatusOK).Body
				for algorithm, actual := range checksums {
					digester := digest.NewDigester(algorithm)
					digester.Write(body)
					if expected := digester.GetDigest().GetHex(); actual != expected {
						t.Errorf("%s.%s = %q, expected %q", path, algorithm, actual, expected)
					}
				}
				for _, encoding := range []string{"gzip", "identity"} {
					if actual := f.Get("/maven/"+path, "Accept-Encoding", encoding).Header.Get("X-Checksum-Sha1"); actual != checksums["sha1"] {
						t.Errorf("%s in %s: X-Checksum-Sha1 = %q, expected %q", path, encoding, actual, checksums["sha1"])
					}
				}
			}
		})
	}
}

func TestMetadata_IsFilteredAndOrdered(t *testing.T) {
	f := newFixture(t)
	for _, version := range []string{"1.10", "1.10-rc1", "1.9.Final", "3.0-SNAPSHOT"} {
		f.repository.PublishReleases(f.newRelease(libName, version, 20*day))
	}
	f.repository.PublishReleases(f.newRelease("org.demo:new", "1.0", day))
	const plugins = "<metadata><plugins><plugin><name>A &amp; B</name><prefix>ab</prefix><artifactId>ab-plugin</artifactId></plugin></plugins></metadata>"
	f.repository.PutFile("org/demo/maven-metadata.xml", []byte(plugins), time.Time{})
	f.repository.PutFile("demo/maven-metadata.xml", []byte(plugins), time.Time{})
	f.repository.PutFile("org/portal/maven-metadata.xml", []byte("<html>Sign in</html>"), time.Time{})
	f.Start("")
	f.assertListedVersions(libName, "1.0", "1.9.Final", "1.10-rc1", "1.10")
	f.assertResponse(fakemaven.MetadataPath("org.demo:new"), http.StatusForbidden, "held until")
	f.assertResponse("org/demo/maven-metadata.xml", http.StatusOK, "<name>A &amp; B</name>", "<prefix>ab</prefix>")
	f.assertResponse("demo/maven-metadata.xml", http.StatusOK, "<artifactId>ab-plugin</artifactId>")
	f.assertResponse("org/portal/maven-metadata.xml", http.StatusBadGateway, "expected <metadata>")
	f.assertResponse("org/absent/maven-metadata.xml", http.StatusNotFound)

	requestCount := len(f.upstream.GetRequests())
	f.Restart()
	f.assertListedVersions(libName, "1.0", "1.9.Final", "1.10-rc1", "1.10")
	if requests := f.upstream.GetRequests()[requestCount:]; len(requests) > 0 {
		t.Errorf("the publish times were not stored; upstream received %v", requests)
	}
}

func TestHandler_RejectsWithoutContactingUpstream(t *testing.T) {
	f := newFixture(t)
	f.Start("")
	for path, status := range map[string]int{
		"": 404, "org/demo/lib/": 404, "org/demo/lib/1.0/": 404, ".meta/prefixes.txt": 404, "maven-metadata.xml": 404, "lib/1.0/lib-1.0.jar": 404,
		"org.demo/lib/1.0/lib-1.0.jar": 404, "org/demo/lib/1.0/lib-2.0.jar": 404, "org/demo/lib/1.0/lib-1.0.jar%3Fa": 404, "org//lib/1.0/lib-1.0.jar": 400,
		"org/demo/lib/3.0-SNAPSHOT/maven-metadata.xml": 404, formatLibPath("3.0-SNAPSHOT", ".pom"): 404, "org/demo/lib/3.0-SNAPSHOT/lib-3.0-20260101.101010-1.jar": 403,
		"@other.test/repo/" + formatLibPath("1.0", ".jar"): 403,
	} {
		f.assertResponse(path, status)
	}
	if requests := f.upstream.GetRequests(); len(requests) > 0 {
		t.Errorf("upstream received %v", requests)
	}
}

func TestAdvisories_ServeGraphFilesOfVulnerableVersion(t *testing.T) {
	f := newFixture(t)
	for _, version := range []string{"1.1", "1.2", "1.3"} {
		f.repository.PublishReleases(f.newRelease(libName, version, 20*day))
	}
	f.repository.PutFile(formatLibPath("1.1", ".module"), []byte("{}"), f.Clock.Now().Add(-20*day))
	f.OSV.AddRecords(
		osvtest.NewVulnerability("GHSA-high", "Maven", libName, "0", "1.1", "HIGH"),
		osvtest.NewVulnerability("GHSA-critical", "Maven", libName, "1.1.0", "1.2.0", "CRITICAL"),
		osvtest.NewVulnerability("GHSA-held", "Maven", libName, "2", "", "CRITICAL"),
		osvtest.NewMalware("MAL-1", "Maven", libName, "1.2", "1.4"))
	f.Start("")
	f.assertListedVersions(libName, "1.0", "1.3")
	f.assertResponse(formatLibPath("1.0", ".jar"), http.StatusOK)
	f.assertResponse(formatLibPath("1.1", ".pom"), http.StatusOK)
	f.assertResponse(formatLibPath("1.1", ".module.sha256"), http.StatusOK)
	f.assertResponse(formatLibPath("1.1", ".jar"), http.StatusForbidden, "GHSA-critical")
	f.assertResponse(formatLibPath("1.2", ".pom"), http.StatusForbidden, "MAL-1")
	f.assertResponse(formatLibPath("1.4", ".pom"), http.StatusForbidden, "MAL-1") // Upstream has taken it down.
	f.assertResponse(formatLibPath("2.0", ".pom"), http.StatusForbidden, "held until")

	exposure, err := f.NewAPIClient(mirrortest.AdminToken).FindExposure(t.Context(), api.ExposureQuery{Packages: []string{"maven:org.demo:*"}})
	if err != nil || len(exposure.Fetches) != 1 || exposure.Fetches[0].GetSpec() != newSpec(libName, "1.0") {
		t.Errorf("exposure = %+v, error %v; expected only version 1.0", exposure.Fetches, err)
	}
	f.Start("[maven]\nblock = 'high'")
	f.assertResponse(formatLibPath("1.0", ".jar"), http.StatusForbidden, "GHSA-high")
}

func TestRemoval_NeedsTheFileToBeAbsent(t *testing.T) {
	f := newFixture(t)
	unlisted := f.newRelease("org.demo:unlisted", "1.0", 30*day)
	unlisted.IsUnlisted = true
	f.repository.PublishReleases(unlisted, f.newRelease(libName, "1.1", 30*day), f.newRelease(libName, "1.2", 30*day))
	f.Start("")
	paths := []string{fakemaven.FilePath(unlisted.Name, "1.0", ".jar"), formatLibPath("1.0", ".jar"), formatLibPath("1.1", ".jar")}
	for _, path := range paths {
		f.assertResponse(path, http.StatusOK)
	}
	f.assertListedVersions(libName, "1.0", "1.1", "1.2")

	for _, status := range []int{http.StatusForbidden, http.StatusServiceUnavailable} {
		removeFault := f.upstream.InjectFault("/", fake.RespondWithStatus(status))
		f.AdvanceClock(8 * day)
		f.Restart()
		for _, path := range paths {
			f.assertResponse(path, http.StatusOK)
		}
		f.assertListedVersions(libName, "1.0", "1.1", "1.2")
		f.assertResponse(formatLibPath("1.2", ".jar"), http.StatusBadGateway)
		removeFault()
	}

	f.repository.UnlistVersion(libName, "1.0")
	f.repository.RemoveVersion(libName, "1.1")
	f.Restart()
	f.assertResponse(paths[2], http.StatusForbidden, "removed upstream")
	f.assertResponse(paths[1], http.StatusOK)
	f.assertResponse(paths[0], http.StatusOK)
}

func TestRepositories_AreNeverMerged(t *testing.T) {
	f := newFixture(t)
	shadow := f.newRelease(libName, "1.0", 30*day)
	shadow.Jar = []byte("from the further repository")
	further := f.startRepository(shadow, f.newRelease("tools.ui:view", "1.0", 30*day), f.newRelease("org.other:only", "1.0", 30*day), f.newRelease("org.other:only", "2.0", day))
	private := f.startRepository(f.newRelease("com.acme:core", "1.0", 0))
	f.Start(fmt.Sprintf(`anonymous = "default"
[maven]
replaces = ["https://alias.test/maven2"]
[maven.repositories.tools]
upstream = %q
replaces = ["https://Tools.test/m2/"]
names = ["tools.*"]
[[maven.private]]
names = ["com.acme:*"]
upstream = %q
token = "user:password"
min_age = "0s"`, further.URL, private.URL))
	privatePrefix := "@" + strings.TrimPrefix(private.URL, "http://") + "/"

	if body := f.assertResponse("@alias.test/maven2/"+formatLibPath("1.0", ".jar"), http.StatusOK).Body; string(body) == string(shadow.Jar) {
		t.Error("the default repository served the further repository's file")
	}
	for _, prefix := range []string{"@tools/", "@tools.test/m2/", "@" + strings.TrimPrefix(further.URL, "http://") + "/"} {
		f.assertResponse(prefix+formatLibPath("1.0", ".jar"), http.StatusOK, string(shadow.Jar))
	}
	f.assertResponse("@tools/"+formatLibPath("2.0", ".jar"), http.StatusNotFound)
	f.assertResponse(fakemaven.FilePath("org.other:only", "1.0", ".jar"), http.StatusNotFound)
	f.assertResponse("@tools/"+fakemaven.FilePath("org.other:only", "2.0", ".jar"), http.StatusForbidden, "maven:tools/org.other:only@2.0")
	f.assertResponse(fakemaven.FilePath("tools.ui:view", "1.0", ".jar"), http.StatusOK)

	for _, prefix := range []string{"", "@tools/", privatePrefix} {
		f.assertResponse(prefix+fakemaven.FilePath("com.acme:core", "1.0", ".jar"), http.StatusOK)
		f.assertResponse(prefix+fakemaven.FilePath("com.acme:absent", "1.0", ".jar"), http.StatusNotFound)
		f.assertResponse(prefix+"com/acme/maven-metadata.xml", http.StatusNotFound)
	}
	f.assertResponse(privatePrefix+fakemaven.FilePath("com.acme.other:core", "1.0", ".jar"), http.StatusNotFound, "matches no names")
	if f.upstream.CountRequests("/com/")+further.CountRequests("/com/")+f.upstream.CountRequests("/tools/") > 0 {
		t.Error("a private or assigned name reached another upstream")
	}
	if actual := private.GetRequests()[0].Header.Get("Authorization"); actual != "Basic dXNlcjpwYXNzd29yZA==" {
		t.Errorf("Authorization = %q, expected the Basic form of the token", actual)
	}

	admin := f.NewAPIClient(mirrortest.AdminToken)
	_, err := admin.CreateException(t.Context(), api.NewException{Package: "maven:tools/org.other:only@2.0", Reason: "test"})
	requireNoError(t, err)
	f.assertResponse("@tools/"+fakemaven.FilePath("org.other:only", "2.0", ".jar"), http.StatusOK)
	if _, err := admin.ExplainPackage(t.Context(), newSpec("absent/"+libName, "1.0")); err == nil || !strings.Contains(err.Error(), `no repository called "absent"`) {
		t.Errorf("error for an unknown repository = %v", err)
	}
	_, err = admin.CreateBlock(t.Context(), api.NewBlock{Targets: []policy.Target{{Ecosystem: "maven", Name: "org.demo*", Range: "[1,2)"}}, Reason: "test"})
	requireNoError(t, err)
	f.OSV.AddRecords(osvtest.NewMalware("MAL-1", "Maven", "org.other:only", "1.0"))
	f.SyncOSV()
	f.assertResponse("@tools/"+formatLibPath("1.0", ".jar"), http.StatusForbidden, "blocked")
	f.assertResponse("@tools/"+fakemaven.FilePath("org.other:only", "1.0", ".jar"), http.StatusForbidden, "MAL-1")
}

func TestException_CoversParentDependenciesAndExistingClassifiers(t *testing.T) {
	f := newFixture(t)
	app, parent := f.newRelease("org.demo:app", "2.0", day, libName+":${project.version}"), f.newRelease("org.demo:parent", "7", day)
	app.POMContent, parent.IsPOMOnly = "<parent>"+fakemaven.FormatCoordinates("org.demo:parent:7")+"</parent>", true
	f.repository.PublishReleases(app, parent, f.newRelease(libName, "2.1", day))
	f.repository.PutFile(formatLibPath("2.0", "-sources.jar"), []byte("existing"), app.Published)
	f.Start("")
	_, err := f.NewAPIClient(mirrortest.AdminToken).CreateException(t.Context(), api.NewException{Package: "maven:org.demo:app@2.0", Reason: "test"})
	requireNoError(t, err)
	f.AdvanceClock(2 * time.Hour)
	f.repository.PutFile(formatLibPath("2.0", "-later.jar"), []byte("added after the exception"), f.Clock.Now().Add(-time.Hour))
	for path, status := range map[string]int{
		fakemaven.FilePath(app.Name, "2.0", ".jar"): 200, fakemaven.FilePath(parent.Name, "7", ".pom"): 200,
		formatLibPath("2.0", ".jar"): 200, formatLibPath("2.0", "-sources.jar"): 200, formatLibPath("2.0", "-later.jar"): 403, formatLibPath("2.1", ".jar"): 403,
	} {
		f.assertResponse(path, status)
	}
}

func TestQueries_ExplainAndWarm(t *testing.T) {
	f := newFixture(t)
	f.repository.PutFile(formatLibPath("1.0", ".module"), []byte("{}"), f.Clock.Now().Add(-30*day))
	f.Start("")
	client := f.NewAPIClient(mirrortest.AdminToken)
	result, err := client.WarmVersion(t.Context(), api.WarmInput{Spec: newSpec(libName, "1.0")})
	if err != nil || result.FetchedCount != 3 || result.Failure != "" {
		t.Errorf("warm result = %+v, error %v; expected the POM, the jar and the module file", result, err)
	}
	explanation, err := client.ExplainPackage(t.Context(), newSpec("org.demo/lib", ""))
	if err != nil || explanation.Version != "2.0" || explanation.Verdict != policy.Held || explanation.NewestAllowed != "1.0" {
		t.Errorf("explanation = %+v, error %v; expected that 2.0 is held and 1.0 is allowed", explanation, err)
	}
	if results, err := client.CheckVersions(t.Context(), []registry.Spec{newSpec(libName, "1.0.0")}); err != nil || !results[0].Absent {
		t.Errorf("result for another spelling = %+v, error %v; expected it to be absent, because each spelling has its own directory", results, err)
	}
	f.upstream.Close()
	f.Restart()
	for _, suffix := range []string{".pom", ".jar", ".module"} {
		f.assertResponse(formatLibPath("1.0", suffix), http.StatusOK)
	}
}
