package ecosystem_test

import (
	"net/url"
	"regexp"
	"slices"
	"strings"
	"testing"

	"offing/internal/ecosystem"
	"offing/internal/testutil/builtin"
	"offing/internal/testutil/mirrortest"
	"offing/internal/testutil/testtool"
	"offing/npm"
	"offing/registry"
)

func TestNewSet_RejectsIncompleteDescriptor(t *testing.T) {
	for field, removeField := range map[string]func(*ecosystem.Ecosystem){
		"Descriptor.ID":   func(e *ecosystem.Ecosystem) { e.Descriptor = &registry.Descriptor{} },
		"NewConfig":       func(e *ecosystem.Ecosystem) { e.NewConfig = nil },
		"ListPublicHosts": func(e *ecosystem.Ecosystem) { e.ListPublicHosts = nil },
		"IsArtifactPath":  func(e *ecosystem.Ecosystem) { e.IsArtifactPath = nil },
		"Hook":            func(e *ecosystem.Ecosystem) { e.Hook = ecosystem.HookFacts{} },
		"PackageManagers": func(e *ecosystem.Ecosystem) { e.PackageManagers = nil },
		"Files":           func(e *ecosystem.Ecosystem) { e.PackageManagers[0].Files = nil },
		"InspectClient":   func(e *ecosystem.Ecosystem) { e.PackageManagers[0].Inspector.InspectClient = nil },
		"FileNames":       func(e *ecosystem.Ecosystem) { e.LockfileFormats[0].FileNames = nil },
	} {
		e := npm.New()
		removeField(e)
		assertNewSetPanics(t, field, e)
	}
	assertNewSetPanics(t, "registered twice", npm.New(), npm.New())
}

func assertNewSetPanics(t *testing.T, expected string, ecosystems ...*ecosystem.Ecosystem) {
	t.Helper()
	defer func() {
		if message, _ := recover().(string); !strings.Contains(message, expected) {
			t.Errorf("NewSet panicked with %q, expected a message that contains %q", message, expected)
		}
	}()
	ecosystem.NewSet(ecosystems...)
}

// The sandbox write-protects a project's configuration files, so the hook must also ask before a write to them.
func TestListFiles_ProjectFilesAreConfigFiles(t *testing.T) {
	paths := builtin.Ecosystems.ListFiles(ecosystem.ProjectFile)
	if !slices.Contains(paths, ".pnpmfile.cjs") || !slices.Contains(paths, "pdm.toml") {
		t.Errorf("ListFiles(ProjectFile) = %q, expected it to include .pnpmfile.cjs and pdm.toml", paths)
	}
	for _, path := range paths {
		if !builtin.Ecosystems.IsConfigFile("/project/" + path) {
			t.Errorf("IsConfigFile(%q) = false", path)
		}
	}
}

func TestIsPublicHost_MatchesWholeDomain(t *testing.T) {
	for _, descriptor := range builtin.Ecosystems.ListDescriptors() {
		host := ecosystem.GetHostname(descriptor.GetDefaultUpstream())
		for hostname, expected := range map[string]bool{
			host: true, "index." + host: !builtin.Ecosystems.FindEcosystem(descriptor.ID).HasSharedDomain, strings.ToUpper(host) + ".": true,
			host + ".example.test": false, strings.ReplaceAll(host, ".", "x."): false, "": false,
		} {
			if actual := builtin.Ecosystems.IsPublicHost(hostname); actual != expected {
				t.Errorf("%s: IsPublicHost(%q) = %v, expected %v", descriptor.ID, hostname, actual, expected)
			}
		}
	}
}

// The package managers' built-in defaults are independent of the table that ListPublicHosts reads.
func TestIsPublicURL_PackageManagerDefaults(t *testing.T) {
	for program, query := range map[string]struct{ args, pattern string }{
		"npm": {"config get registry", `(https://\S+)`},
		"pip": {"download --help", `\(default\s+(https://[^\s)]+)`},
	} {
		output := mirrortest.NewShell(t).MustRun(testtool.RequireProgram(t, program), strings.Fields(query.args)...).Output
		match := regexp.MustCompile(query.pattern).FindStringSubmatch(output)
		if match == nil {
			t.Fatalf("%s printed no default registry:\n%s", program, output)
		}
		if u, err := url.Parse(match[1]); err != nil || !builtin.Ecosystems.IsPublicURL(u) {
			t.Errorf("the default registry of %s, %s, is not recognized as public", program, match[1])
		}
	}
}

func TestIsPublicURL_ArtifactPaths(t *testing.T) {
	for path, expected := range map[string]bool{
		"/left-pad/-/left-pad-1.3.0.tgz":                true,
		"/@scope%2fname/-/name-1.0.0.tgz?x=1":           true,
		"/a/-//./a-1.0.0.tgz":                           true,
		"/packages/ab/cd/0123/six-1.0-py3-none-any.whl": true,
		"/packages/source/s/six/six-1.0.tar.gz":         true,
		"/crates/serde/serde-1.0.0.crate":               true,
		"/api/v1/crates/serde/1.0.0/download":           true,
		"/v2/homebrew/core/xz/blobs/sha256:00":          true,
		"":                                              false,
		"/owner/repo/archive/v1.tar.gz":                 false,
		"/group/repo/-/archive/main/repo.tgz":           false,
		"/packages/web/src/lib/index.js":                false,
		"/download":                                     false,
		"/v2/library/debian/manifests/latest":           false,
	} {
		u, err := url.Parse("https://files.test" + path)
		if err != nil {
			t.Fatal(err)
		}
		if actual := builtin.Ecosystems.IsPublicURL(u); actual != expected {
			t.Errorf("IsPublicURL(%s) = %v, expected %v", u, actual, expected)
		}
	}
}
