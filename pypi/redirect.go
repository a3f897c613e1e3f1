package pypi

import (
	"archive/zip"
	"bytes"
	"cmp"
	"io"
	"path"
	"strings"

	"offing/internal/ecosystem"
	"offing/internal/lib/ascii"
	"offing/internal/lib/configfile"
	"offing/registry"
)

var redirect = &ecosystem.Redirect{
	ListHosts: func() []string { return ecosystem.ListDefaultRegistryHosts(Protocol.PURLType) },
	Discovery: fileHostDiscovery,
	MapPath:   mapPublicPath,
	// The index host also accepts file paths, so it can replace an unknown file host.
	BuildBaseURL: func(host string, getDiscoveredHost func() string) string {
		return "https://" + cmp.Or(getDiscoveredHost(), host) + "/"
	},
	ProxyOverrides: []string{"PIP_PROXY"},
	TrustVariables: []ecosystem.TrustVariable{{Name: "REQUESTS_CA_BUNDLE"}, {Name: "PIP_CERT", FindConfiguredFile: findPipCertFile}},
}

const pipIndexModule = "pip/_internal/models/index.py"

// fileHostDiscovery finds the host of the public registry's files, which differs from that of its index.
var fileHostDiscovery = &ecosystem.HostDiscovery{
	Executables: []string{"pip", "pip3", "python3", "python", "pip.exe", "python.exe"},
	ProgramFiles: []string{
		"../lib/python3*/*-packages/" + pipIndexModule,
		"../Lib/site-packages/" + pipIndexModule, "Lib/site-packages/" + pipIndexModule, // Windows.
		"../versions/*/lib/python3*/site-packages/" + pipIndexModule,        // pyenv.
		"../installs/python/*/lib/python3*/site-packages/" + pipIndexModule, // asdf and mise.
	},
	Package:           "pip",
	FormatPackagePath: func(version string) string { return "files/pip/pip-" + version + "-py3-none-any.whl" },
	ExtractFile: func(archive []byte) (io.Reader, error) {
		wheel, err := zip.NewReader(bytes.NewReader(archive), int64(len(archive)))
		if err != nil {
			return nil, err
		}
		return wheel.Open(pipIndexModule)
	},
	Patterns: []string{`\nPyPI = PackageIndex\([^)]*file_storage_domain="([\w.-]+)"`},
}

// mapPublicPath maps packages/DIRECTORY/FILE to the download route. Index paths are the same on the mount.
func mapPublicPath(publicPath string) (string, bool) {
	segments := strings.Split(publicPath, "/")
	if segments[0] != "packages" {
		return publicPath, true
	}
	if len(segments) != 5 {
		return "", false
	}
	project, filename := segments[3], segments[4]
	if len(segments[2]) != 1 { // Only packages/TAG/INITIAL/PROJECT/FILE names the project.
		project = parseProjectName(strings.TrimSuffix(filename, sidecarSuffix))
	}
	return "files/" + project + "/" + filename, project != ""
}

// parseProjectName returns the shortest prefix of filename that is followed by a valid version, or "". The project
// name of a source archive may contain hyphens and digits.
func parseProjectName(filename string) string {
	if !isValidFilename(filename) {
		return ""
	}
	for i := range len(filename) {
		if filename[i] != '-' {
			continue
		}
		if project := normalizeName(filename[:i]); newVersionResolver(project, nil).resolveFileVersion(filename) != "" {
			return project
		}
	}
	return ""
}

// publicLinksSuffix ends the IndexFormat.Argument of an index whose links have the public registry's layout.
const publicLinksSuffix = " public"

// selectLinkStyle returns format with public links if r was redirected. A private project keeps the mirror's links,
// because a lockfile with a public URL would later send its name to the public registry.
func (h *handler) selectLinkStyle(r *registry.Request, project string, format registry.IndexFormat) registry.IndexFormat {
	switch {
	case r.MirrorBaseURL == "":
	case h.routes.SelectRoute(Protocol, project).IsPrivate():
		r.BaseURL = r.MirrorBaseURL
	default:
		format.Argument += publicLinksSuffix
	}
	return format
}

// formatPublicDirectory returns the directory of l on the public file host, with a trailing slash. It needs no
// escaping. That is packages/AB/CD/DIGEST/ if upstream's URL has this layout, and otherwise
// packages/TAG/INITIAL/PROJECT/, which the public registry redirects to it.
func (p *projectPage) formatPublicDirectory(l *fileLink) string {
	if _, tail, ok := strings.CutLast(l.Location, "/packages/"); ok {
		directory, _ := path.Split(tail)
		if shards := strings.Split(directory, "/"); len(shards) == 4 && len(shards[0]) == 2 && len(shards[1]) == 2 && ascii.IsToken(directory, "/") {
			return "packages/" + directory
		}
	}
	return "packages/" + getPythonTag(l.Name) + "/" + p.project[:1] + "/" + p.project + "/"
}

// findPipCertFile returns the value of global.cert in the user's pip configuration, or "".
func findPipCertFile(user ecosystem.User, _ ecosystem.Project) string {
	value, _ := user.ReadConfig(getPipConfigPath(user), configfile.INI).GetValue(configfile.Key{"global", "cert"})
	return value.Text
}
