package server_test

import (
	"os"
	"path/filepath"
	"strings"
	"testing"

	"offing/internal/config"
	"offing/internal/server"
	"offing/internal/testutil/builtin"
)

func TestNew_RejectsInvalidPopularNames(t *testing.T) {
	t.Parallel()
	for content, expected := range map[string]string{
		"react\nreact,1200\n": `names.txt:2: "react,1200" is not the name`,
		"\n\nbrew:wget\n":     `names.txt:3: "brew:wget" is not the name`,
		"# Empty\n":           "has no names",
		"":                    "inspect.popular_names: ", // The file does not exist.
	} {
		path, cfg := filepath.Join(t.TempDir(), "names.txt"), server.NewConfig(builtin.Ecosystems)
		if content != "" {
			if err := os.WriteFile(path, []byte(content), 0o644); err != nil {
				t.Fatal(err)
			}
		}
		cfg.Inspect.PopularNames, cfg.Storage, cfg.StateDir = config.Path(path), config.Location(t.TempDir()), config.Path(t.TempDir())
		if _, err := server.New(t.Context(), server.Options{Config: cfg, IsEmbedded: true}); err == nil || !strings.Contains(err.Error(), expected) {
			t.Errorf("%q: got %v, expected %q", content, err, expected)
		}
	}
}
