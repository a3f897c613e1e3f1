package ringconfig_test

import (
	"os"
	"path/filepath"
	"strings"
	"testing"

	"offing/internal/config"
	"offing/internal/server"
	"offing/internal/testutil/builtin"
	"offing/registry/policy"
)

func loadConfig(t *testing.T, text string) (*server.Config, error) {
	file := filepath.Join(t.TempDir(), "offing.toml")
	if err := os.WriteFile(file, []byte(text), 0o600); err != nil {
		t.Fatal(err)
	}
	cfg := server.NewConfig(builtin.Ecosystems)
	return cfg, config.Load(config.Sources{File: file}, cfg.ListSections()...)
}

func TestOverrides_SelectMinAgeByRing(t *testing.T) {
	cfg, err := loadConfig(t, `
overrides = [
  {packages = ["pypi:Trusted_Lib", "pypi:first"], min_age = "1d"},
  {packages = ["pypi:first", "pypi:risky"], min_age = "30d"},
  {packages = ["pypi:listed"], min_age = "0s", rings = ["agents"]},
  {packages = ["pypi:listed-risky"], min_age = "20d", rings = ["agents"]},
]
rings = {humans = {}, agents = {min_age = "14d"}, night = {parent = "agents"}}`)
	if err != nil {
		t.Fatal(err)
	}
	rings := cfg.GetAllRings()
	for name, expected := range map[string]string{ // The minimum ages in default, humans, agents and night.
		"other":        "7d 7d 14d 14d",
		"trusted-lib":  "1d 1d 14d 14d",
		"first":        "1d 1d 30d 30d",
		"risky":        "30d 30d 30d 30d",
		"listed":       "7d 7d 0s 14d",
		"listed-risky": "7d 7d 20d 20d",
	} {
		pkg := policy.Package{Ecosystem: "pypi", Name: name}
		var minAges []string
		for _, ring := range []string{"default", "humans", "agents", "night"} {
			rules := (&policy.RuleSet{}).SelectRules(rings[ring], pkg, func(pattern policy.Package) bool { return pattern == pkg })
			minAges = append(minAges, policy.FormatDuration(rules.MinAge))
		}
		if actual := strings.Join(minAges, " "); actual != expected {
			t.Errorf("%s has the minimum ages %s, expected %s", name, actual, expected)
		}
	}
}

func TestOverrides_RejectInvalidSections(t *testing.T) {
	for section, expected := range map[string]string{
		`packages = ["npm:a"]`:                                 "needs both packages and min_age",
		`min_age = "1d"`:                                       "needs both packages and min_age",
		`packages = ["a"], min_age = "1d"`:                     "does not name a package",
		`packages = ["npm:a@1"], min_age = "1d"`:               "no version",
		`packages = ["brew:*"], min_age = "1d"`:                "one index for all packages",
		`packages = ["npm:a"], min_age = "1d", rings = ["ci"]`: "no such ring",
	} {
		if _, err := loadConfig(t, "overrides = [{"+section+"}]"); err == nil || !strings.Contains(err.Error(), expected) {
			t.Errorf("%s: error %v, expected %q", section, err, expected)
		}
	}
}

func TestOverrides_AcceptWildcardInEveryEcosystem(t *testing.T) {
	for _, descriptor := range builtin.Ecosystems.ListDescriptors() {
		if _, err := loadConfig(t, "overrides = [{packages = ['"+descriptor.ID+":*'], min_age = '1d'}]"); (err != nil) != descriptor.HasSharedIndex {
			t.Errorf("%s:* gives the error %v", descriptor.ID, err)
		}
	}
}
