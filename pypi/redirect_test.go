package pypi

import (
	"slices"
	"strings"
	"testing"
)

func TestMapPublicPath(t *testing.T) {
	const shards = "packages/ab/cd/0123/"
	for publicPath, expected := range map[string]string{
		"simple/lib/":                                   "simple/lib/",
		shards + "Py_Lib-1.0-py3-none-any.whl":          "files/py-lib/Py_Lib-1.0-py3-none-any.whl",
		shards + "py_lib-1.0-py3-none-any.whl.metadata": "files/py-lib/py_lib-1.0-py3-none-any.whl.metadata",
		shards + "python-3parclient-4.2.tar.gz":         "files/python-3parclient/python-3parclient-4.2.tar.gz",
		shards + "lib-2-1.0.zip":                        "files/lib-2/lib-2-1.0.zip",
		shards + "lib-1.0-1.tar.gz":                     "files/lib/lib-1.0-1.tar.gz",
		"packages/source/l/lib-2/lib-2-1.tar.gz":        "files/lib-2/lib-2-1.tar.gz",
		shards + "lib.tar.gz":                           "",
		shards + "-1.0.tar.gz":                          "",
		shards:                                          "",
		"packages/lib-1.0.tar.gz":                       "",
	} {
		if actual, ok := mapPublicPath(publicPath); ok != (expected != "") || ok && actual != expected {
			t.Errorf("mapPublicPath(%q) = %q, %v; expected %q", publicPath, actual, ok, expected)
		}
	}
}

func TestFormatPublicDirectory(t *testing.T) {
	page := &projectPage{project: "lib"}
	for location, expected := range map[string]string{
		"https://proxy.test/api/packages/packages/ab/cd/0123/lib-1.0.tar.gz": "packages/ab/cd/0123/",
		"https://proxy.test/packages/lib/1.0/lib-1.0.tar.gz":                 "packages/source/l/lib/",
		`https://proxy.test/packages/ab/cd/"x/lib-1.0-1-cp315-none-any.whl`:  "packages/cp315/l/lib/",
	} {
		_, name, _ := strings.CutLast(location, "/")
		if actual := page.formatPublicDirectory(&fileLink{Name: name, Location: location}); actual != expected {
			t.Errorf("%s: directory = %q, expected %q", location, actual, expected)
		}
	}
}

func TestReadMetadataField(t *testing.T) {
	const metadata = "Name: lib\r\nRequires-Dist: a\r\nLicense: x\r\n Requires-Dist: no\r\nrequires-dist: b;\r\n  os_name == 'nt'\r\n\r\nRequires-Dist: body\r\n"
	if actual, expected := readMetadataField([]byte(metadata), "Requires-Dist"), []string{"a", "b; os_name == 'nt'"}; !slices.Equal(actual, expected) {
		t.Errorf("values = %q, expected %q", actual, expected)
	}
}
