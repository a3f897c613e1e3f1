package pypi

import (
	"os"
	"path/filepath"
	"slices"
	"testing"

	"offing/internal/ecosystem/lockfile"
)

func TestReadProjectRequirements(t *testing.T) {
	dir := t.TempDir()
	for name, text := range map[string]string{
		"pyproject.toml": `[dependency-groups]
dev = ["Group_Dep[x] >=1 ; os_name == 'nt'", {include-group = "other"}]
[tool.poetry.dependencies]
caret = "^1.2"
zero = { version = "^0.0.3" }
[tool.poetry.group.test.dependencies]
tilde = "~1.2.3"
compatible = "~=1.2"
`,
		"tool.py": "# /// script\n# dependencies = [\n#   'inline<2',\n# ]\n# ///\nprint('x')\n",
	} {
		if err := os.WriteFile(filepath.Join(dir, name), []byte(text), 0o644); err != nil {
			t.Fatal(err)
		}
	}
	for name, expected := range map[string][]string{
		"poetry.lock":  {"group-dep >=1", "caret >=1.2,<2", "zero >=0.0.3,<0.0.4", "compatible ~=1.2", "tilde >=1.2.3,<1.3"},
		"tool.py.lock": {"inline <2"},
	} {
		var actual []string
		for _, requirement := range readProjectRequirements(&lockfile.File{Path: filepath.Join(dir, name)}) {
			actual = append(actual, requirement.Name+" "+requirement.Range)
		}
		if !slices.Equal(actual, expected) {
			t.Errorf("%s: got %q, expected %q", name, actual, expected)
		}
	}
}
