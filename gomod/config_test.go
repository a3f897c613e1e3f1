package gomod_test

import (
	"fmt"
	"os"
	"path/filepath"
	"testing"
	"time"

	"offing/gomod"
	"offing/internal/agent/hook"
	"offing/internal/agent/integration"
	"offing/internal/config"
	"offing/internal/ecosystem"
	"offing/internal/server"
	"offing/internal/testutil/fakego"
	"offing/internal/testutil/texttest"
	"offing/registry"
	"offing/registry/policy"
)

func TestConfig_Validation(t *testing.T) {
	key := fakego.New(time.Now).VerifierKey
	for text, expected := range map[string]string{
		"":                               "<nil>", // The default verifier key matches the derived name.
		"index = 'OFF'\nsumdb = 'off'":   "<nil>",
		"index = 'feed.test'":            "go.index",
		"sumdb = 'sum.test'":             "VERIFIER-KEY URL",
		"sumdb = '" + key + "'":          "cannot date the records of another checksum database",
		"sumdb = '" + key + " sum.test'": "https://",
		"block = 'severe'":               "critical",
		"private = [{names = ['no space.test/*'], upstream = 'https://proxy.test'}]": "go.private.names",
	} {
		path := filepath.Join(t.TempDir(), "offing.toml")
		requireNoError(t, os.WriteFile(path, []byte("[go]\n"+text), 0o600))
		err := config.Load(config.Sources{File: path, Env: func(string) string { return "" }}, server.NewConfig(ecosystem.NewSet(gomod.New())).ListSections()...)
		texttest.AssertContains(t, fmt.Sprint(err), expected)
	}
}

func TestParseRange_Syntax(t *testing.T) {
	for _, c := range []struct{ text, inside, outside string }{
		{"v1.2.3", "v1.2.3", "v1.2.3-rc.1"},
		{"2.0.0", "v2.0.0+incompatible", "v2.0.1+incompatible"},
		{"v1.2", "v1.2.9", "v1.3.0"},
		{oldPseudoVersion, oldPseudoVersion, newPseudoVersion},
		{"<v1.0.0", oldPseudoVersion, "v1.0.0"},
		{">=v1.2.0, <v1.4.0", "v1.3.1-0.20200101000000-aaaaaaaaaaaa", "v1.4.0"},
	} {
		if matches, err := gomod.Protocol.ParseRange(c.text); err != nil || !matches(c.inside) || matches(c.outside) {
			t.Errorf("%q: expected a range with %s and without %s; error: %v", c.text, c.inside, c.outside, err)
		}
	}
	for _, text := range []string{"main", "v1.0.0, v1.0.1"} {
		if _, err := registry.ParseTarget([]*registry.Descriptor{gomod.Protocol}, "go:"+demo+"@"+text); err == nil {
			t.Errorf("%q was accepted as a range", text)
		}
	}
}

func TestHook_ProxySettings(t *testing.T) {
	const mirror = "http://mirror.test:7447"
	set := ecosystem.NewSet(gomod.New())
	evaluator, err := hook.NewEvaluator(hook.NewConfig(&server.NewConfig(set).Config), set, policy.DefaultRing, mirror, hook.GetProtectedPaths(""))
	requireNoError(t, err)
	for expected, commands := range map[string][]string{
		"": {"go get example.test/lib@main", "go env GOPROXY", "go env -w CGO_ENABLED=0", "GOPROXY=off go build", "GOPROXY=" + mirror + "/go go build", "GONOPROXY=none go build"},
		"other-registry": {
			"GOPROXY=direct go get x", "GOPROXY=" + mirror + "/go,direct go get x", "export GOPROXY='" + mirror + "/go|https://other.test'", "unset GOPROXY",
			"GOPRIVATE='*' go get x", "GOENV=off go get x", "go env -w GOPROXY=direct", "go env -u GOPROXY", "go -C dir env -w=true GONOPROXY=x.test",
		},
		"package-settings": {"GOENV=./env go get x", "go env -w GOSUMDB=off", "go env -w GOPROXY=" + mirror + "/go", "echo >> ~/.config/go/env"},
	} {
		for _, command := range commands {
			if verdict := evaluator.EvaluateCall(integration.Call{Tool: integration.ShellTool, Command: command, Dir: t.TempDir()}); verdict.Rule != expected {
				t.Errorf("the verdict on %q is %+v, expected rule %q", command, verdict, expected)
			}
		}
	}
}
