package maven

import (
	"bufio"
	"bytes"
	"errors"
	"slices"
	"strings"
	"testing"

	"offing/internal/ecosystem"
	"offing/internal/testutil/alloctest"
	"offing/registry"
)

func TestCompareVersions_FollowsMavenOrder(t *testing.T) {
	versions := strings.Fields("1-alpha1 1-beta 1-M2 1-rc1 1 1-sp1 1-jre 1.0.1 1.9.Final 1.10")
	if !slices.IsSortedFunc(versions, compareVersions) || compareVersions("1", "1.0.0-ga") != 0 {
		t.Errorf("%q is not in ascending order, or 1 differs from 1.0.0-ga", versions)
	}
	for i, version := range versions {
		if expected := i < 4; isPrerelease(version) != expected {
			t.Errorf("isPrerelease(%q) = %t", version, !expected)
		}
	}
}

func TestParseRange(t *testing.T) {
	versions := strings.Fields("1.0 1.5 2.0-rc1 2 3")
	for text, expected := range map[string]string{
		"1": "1.0", "[2.0]": "2", "[1.0, 2.0)": "1.0 1.5 2.0-rc1", "(1,2]": "1.5 2.0-rc1 2", "(,1.0],[3,)": "1.0 3", "*": "1.0 1.5 2.0-rc1 2 3",
	} {
		isInRange, err := parseRange(text)
		if err != nil {
			t.Fatal(err)
		}
		if actual := strings.Join(slices.DeleteFunc(slices.Clone(versions), func(v string) bool { return !isInRange(v) }), " "); actual != expected {
			t.Errorf("%s matches %q, expected %q", text, actual, expected)
		}
	}
	for _, text := range []string{"1.+", ">=1", "1 2", "[1", "]", "[]", "(1)", "[2,1]", "[1,2,3]", "[1],x", "LATEST"} {
		if _, err := parseRange(text); err == nil {
			t.Errorf("parseRange accepted %q", text)
		}
	}
}

func TestParseTarget_NamesAndPatterns(t *testing.T) {
	for text, expectedName := range map[string]string{
		"maven:org.Demo:lib_2.13@1.0": "org.Demo:lib_2.13", "pkg:maven/org.demo/lib@1.0": "org.demo:lib", "maven:tools/a:b@(,2)": "tools/a:b",
		"maven:*": "*", "maven:org.demo*": "org.demo*", "maven:org.demo:*": "org.demo:*", "maven:*:lib": "*:lib",
		"maven:lib": "", "maven:a:b:1.0": "", "maven:a..b:c": "", "maven:a:..": "", "maven:a:b/c": "", "maven:/a:b": "", "maven:tools/*": "", "maven:a:b:*": "",
	} {
		if target, err := registry.ParseTarget([]*registry.Descriptor{Protocol}, text); (err != nil) != (expectedName == "") || err == nil && target.Name != expectedName {
			t.Errorf("%s: name %q, error %v; expected %q", text, target.Name, err, expectedName)
		}
	}
}

func TestReplacesConfig(t *testing.T) {
	for command, expected := range map[string]bool{
		"mvn -s other.xml verify": true, "mvnw --settings=other.xml": true, "mvn -s./other.xml": true, "mvn -D user.home=/tmp": true,
		"gradlew -g /tmp build": true, "gradle --init-script=a.gradle": true, "gradle -Dgradle.user.home=/tmp": true,
		"mvn -q -DskipTests --show-version site": false, "gradlew -s --info test": false,
	} {
		if args := strings.Fields(command); replacesConfig(args[0], args[1:]) != expected {
			t.Errorf("%s: replacesConfig = %t", command, !expected)
		}
	}
}

func TestPublicHost_ExcludesRestOfDomain(t *testing.T) {
	set, host := ecosystem.NewSet(New()), New().ListPublicHosts()[0]
	if _, parent, _ := strings.Cut(host, "."); !set.IsPublicHost(strings.ToUpper(host)+".") || set.IsPublicHost(parent) {
		t.Errorf("expected %s to be public, and its parent domain not", host)
	}
	for path, expected := range map[string]bool{"/m2/org/Demo/1.0/Demo-1.0-all.jar": true, "/dist/demo/1.0/demo-1.0.tar.gz": false, "/a/b/1.0/other.jar": false} {
		if set.IsArtifactPath(path) != expected {
			t.Errorf("IsArtifactPath(%q) = %t", path, !expected)
		}
	}
}

// FuzzPath requires that the mirror asks upstream for exactly the path that the client requested.
func FuzzPath(f *testing.F) {
	for _, seed := range []string{"org/demo/lib/1.0-jre/lib-1.0-jre-sources.jar", "a/b/c/maven-metadata.xml", "a.b/c/1/c-1.pom", "a/b:c/1/b:c-1.pom"} {
		f.Add(seed)
	}
	f.Fuzz(func(t *testing.T, path string) {
		res, isValid := parsePath(path)
		name, isValidName := formatName(res.directory)
		if _, err := canonicalizeName(name); err != nil || !isValid || !isValidName || res.file == "" || res.checksumAlgorithm != "" {
			return
		}
		if actual, err := (&source{}).formatPath(name, res.file); err != nil || actual != path {
			t.Errorf("%q is fetched as %q, error %v", path, actual, err)
		}
	})
}

func FuzzDocuments(f *testing.F) {
	f.Add([]byte("<metadata><versioning><versions><version>1</version><version>1-a</version></versions></versioning><plugins><plugin/></plugins></metadata>"))
	f.Add([]byte("<project><properties><a>${a}${a}</a></properties><parent><groupId>g</groupId><artifactId>a</artifactId><version>${a}</version></parent></project>"))
	f.Add([]byte(alloctest.RepeatElement("<metadata>", "<a/>", "</metadata>")))
	f.Fuzz(func(t *testing.T, text []byte) {
		parseManifest(text)
		index, err := parseMetadata("a:b", text)
		if err != nil {
			return
		}
		var rendered bytes.Buffer
		w, view := bufio.NewWriter(&rendered), &registry.View{Files: slices.Repeat([]registry.FileView{{Visibility: registry.Visible}}, len(index.Files))}
		if err := errors.Join(index.Document.RenderIndex(w, metadataFormat, view), w.Flush()); err != nil {
			t.Fatal(err)
		}
		if reparsed, err := parseMetadata("a:b", rendered.Bytes()); err != nil || len(reparsed.Files) != len(index.Files) {
			t.Errorf("the rendered metadata does not parse to the same versions: %v\n%s", err, &rendered)
		}
	})
}
