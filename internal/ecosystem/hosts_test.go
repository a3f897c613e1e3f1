package ecosystem_test

import (
	"os"
	"path/filepath"
	"testing"

	"offing/internal/ecosystem"
	"offing/internal/testutil/builtin"
)

func TestHostResolver_DiscoversHosts(t *testing.T) {
	root := t.TempDir()
	writeFile := func(name, text string) {
		path := filepath.Join(root, name)
		if os.MkdirAll(filepath.Dir(path), 0o755) != nil || os.WriteFile(path, []byte(text), 0o644) != nil {
			t.Fatalf("cannot write %s", path)
		}
	}
	// The project's own client comes first on PATH, and an agent could have written it.
	for dir, host := range map[string]string{"project/tools": "project.test", "[prefix]": "yarn.test"} {
		writeFile(dir+"/bin/yarn", "")
		writeFile(dir+"/lib/cli.js", "var YARN_REGISTRY = exports.YARN_REGISTRY = 'https://"+host+"';")
	}
	writeFile("project/.git/HEAD", "")
	writeFile("project/app/package.json", "")
	searchPath := filepath.Join(root, "project", "tools", "bin") + string(filepath.ListSeparator) + filepath.Join(root, "[prefix]", "bin")
	hosts := builtin.Ecosystems.NewHostResolver(ecosystem.User{Home: root, Getenv: func(string) string { return searchPath }}, filepath.Join(root, "project", "app"))
	assertEcosystem := func(host, expected string) {
		t.Helper()
		actual := ""
		if e := hosts.FindEcosystem(host); e != nil {
			actual = e.Descriptor.ID
		}
		if actual != expected {
			t.Errorf("the ecosystem of %q is %q, expected %q", host, actual, expected)
		}
	}
	assertEcosystem("private.test", "")
	assertEcosystem("", "")
	assertEcosystem("project.test", "")
	assertEcosystem("yarn.test", "npm")
	assertEcosystem("sub.yarn.test", "")
}
