package config_test

import (
	"os"
	"path/filepath"
	"reflect"
	"slices"
	"strings"
	"testing"
	"time"

	"offing/internal/config"
)

type teamConfig struct {
	Wait *config.Duration `toml:"wait"`
	Note string           `toml:"note"`
}

type testConfig struct {
	Size    config.Size           `toml:"size"`
	Enabled config.Bool           `toml:"enabled" reload:"true"`
	Teams   map[string]teamConfig `toml:"teams"`
}

func (c *testConfig) Validate() error {
	if _, ok := c.Teams["reserved"]; ok {
		return config.NewKeyError("app.teams.reserved.note", "https://user:secret@app.test", "the name is reserved")
	}
	return nil
}

func (c *testConfig) listSections() []config.Section { return []config.Section{{Key: "app", Value: c}} }

func loadText(t *testing.T, text string) (*testConfig, error) {
	file := filepath.Join(t.TempDir(), "f.toml")
	if err := os.WriteFile(file, []byte(text), 0o600); err != nil {
		t.Fatal(err)
	}
	cfg := &testConfig{}
	return cfg, config.Load(config.Sources{File: file}, cfg.listSections()...)
}

func TestLoad_NamedSections(t *testing.T) {
	cfg, err := loadText(t, "[app.teams.a]\r\nwait = '1m'\r\n[app.teams.b]\r\nnote = '''x\r\ny'''")
	expected := map[string]teamConfig{"a": {Wait: new(config.Duration(time.Minute))}, "b": {Note: "x\ny"}}
	if err != nil || !reflect.DeepEqual(cfg.Teams, expected) {
		t.Errorf("teams = %+v, %v; expected %+v", cfg.Teams, err, expected)
	}
}

func TestLoad_ErrorsIncludePosition(t *testing.T) {
	for text, expected := range map[string]string{
		"[app.teams.a]\nwiat = '1m'": `f.toml:2: unknown key "app.teams.a.wiat"; the nearest known key is "app.teams.a.wait"`,
		"app.teams = 'a'":            "write [app.teams.NAME]",
		"\n[app.teams.reserved]":     `f.toml:2: app.teams.reserved.note = "https://***@app.test": the name is reserved`,
	} {
		if _, err := loadText(t, text); err == nil || !strings.Contains(err.Error(), expected) {
			t.Errorf("%q: error = %v, expected it to contain %q", text, err, expected)
		}
	}
}

func TestMarshalSections_RoundTrip(t *testing.T) {
	expected := &testConfig{Size: 1500, Enabled: true, Teams: map[string]teamConfig{"a.b": {Wait: new(config.Duration(90 * time.Second))}, "c": {Note: "x\n'y'"}}}
	text, err := config.MarshalSections(expected.listSections()...)
	if err != nil {
		t.Fatal(err)
	}
	if actual, err := loadText(t, string(text)); err != nil || !reflect.DeepEqual(actual, expected) {
		t.Errorf("%s loads as %+v, %v", text, actual, err)
	}
}

func TestListRestartKeys_IgnoresReloadableFields(t *testing.T) {
	for next, expected := range map[*testConfig][]string{{Enabled: true}: nil, {Size: 1}: {"app"}} {
		if actual := config.ListRestartKeys(new(testConfig).listSections(), next.listSections()); !slices.Equal(actual, expected) {
			t.Errorf("%+v: keys = %q, expected %q", next, actual, expected)
		}
	}
}
