package conformance_test

import (
	"bufio"
	"context"
	"crypto/sha256"
	"fmt"
	"net/http"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"offing/internal/testutil/osvtest"

	"offing/internal/ecosystem"
	"offing/internal/ecosystem/lockfile"
	"offing/internal/lib/ascii"
	"offing/internal/lib/configfile"
	"offing/internal/lib/shell"
	"offing/internal/testutil/ecosystemtest"
	"offing/internal/testutil/mirrortest"
	"offing/registry"
	"offing/registry/upstream"
	"offing/storage/digest"
)

// This file is a complete ecosystem that no other package refers to, and the template for adding one.
//
// The toy registry serves a package's index at /NAME, with one line "VERSION TIME DIGEST" per version, and each
// file at /NAME/VERSION.toy. Its client, toy, reads "registry=URL" from .toyrc and records "NAME VERSION" lines in toy.lock.

const toyHost = "registry.toy.test"

var toyDescriptor = &registry.Descriptor{
	ID:                 "toy",
	OSVEcosystem:       "Toy",
	PURLType:           "toy",
	GetDefaultUpstream: func() string { return "https://" + toyHost + "/" },
	CanonicalizeName: func(name string) (string, error) {
		if !ascii.IsIdentifier(name, "-") {
			return "", fmt.Errorf("%q is not a toy package name", name)
		}
		return strings.ToLower(name), nil
	},
	FoldName:        strings.ToLower,
	CompareVersions: strings.Compare,
	IsPrerelease:    func(string) bool { return false },
	ParseRange: func(text string) (func(string) bool, error) {
		return func(version string) bool { return text == "" || version == text }, nil
	},
}

func newToyEcosystem() *ecosystem.Ecosystem {
	return &ecosystem.Ecosystem{
		Descriptor: toyDescriptor,
		NewConfig: ecosystem.RegistryProtocol{
			Descriptor:          toyDescriptor,
			NewSource:           func(server *upstream.Server) registry.MetadataSource { return toySource{server} },
			NewHandler:          func(repo registry.Repository, _ *upstream.RouteTable) registry.Handler { return toyHandler{repo} },
			FormatAuthorization: func(token string) string { return "Bearer " + token },
		}.NewConfig,
		ListPublicHosts: func() []string { return []string{toyHost} },
		Redirect:        &ecosystem.Redirect{ListHosts: func() []string { return []string{toyHost} }},
		IsArtifactPath:  func(urlPath string) bool { return strings.HasSuffix(urlPath, ".toy") },
		PackageManagers: []*ecosystem.PackageManager{newToyManager()},
		LockfileFormats: []*lockfile.Format{{Descriptor: toyDescriptor, FileNames: []string{"toy.lock"}, ParseFile: parseToyLock}},
		Hook: ecosystem.HookFacts{
			Executables: "toy",
			AnalyzeCommand: func(a *ecosystem.CommandAnalysis, c *shell.Command) {
				a.ReportRegistryOptions(c, shell.Grammar{Long: "registry"}.ParseArgs(c.Args), "--registry")
			},
			ClassifyVariable: func(name string) ecosystem.VariableKind {
				if name == "TOY_REGISTRY" {
					return ecosystem.RegistryVariable
				}
				return ecosystem.UnrelatedVariable
			},
		},
	}
}

func newToyManager() *ecosystem.PackageManager {
	buildRegistryURL := func(endpoint ecosystem.Endpoint) string { return endpoint.BuildURL("toy/") }
	return &ecosystem.PackageManager{
		Name:  "toy",
		Files: []ecosystem.File{{Path: ".toyrc", Roles: ecosystem.ConfigFile | ecosystem.ProjectFile}},
		Configurer: &ecosystem.Configurer{
			Executables: []string{"toy"},
			BuildUserEdits: func(user ecosystem.User, endpoint ecosystem.Endpoint) []ecosystem.ConfigEdit {
				return ecosystem.NewConfigEdits(filepath.Join(user.Home, ".toyrc"), configfile.Env, configfile.NewStringSetting(buildRegistryURL(endpoint), "registry"))
			},
			BuildEnvVars: func(endpoint ecosystem.Endpoint) []string {
				return []string{"TOY_REGISTRY=" + buildRegistryURL(endpoint)}
			},
		},
		Inspector: &ecosystem.Inspector{
			Executables:      []string{"toy"},
			BuildRegistryURL: buildRegistryURL,
			InspectClient: func(ctx context.Context, runner ecosystem.CommandRunner) (ecosystem.Inspection, error) {
				registryURL, err := runner.RunForLine(ctx, "get-registry")
				return ecosystem.Inspection{DefaultRegistry: registryURL}, err
			},
			EnvVarPrefixes: []string{"TOY_"},
			ConfigHint:     ".toyrc",
		},
	}
}

func parseToyLock(reader *lockfile.Reader) error {
	for i, line := range strings.Split(strings.TrimSpace(string(reader.Text)), "\n") {
		name, version, _ := strings.Cut(line, " ")
		reader.AddEntry(i+1, name, version, lockfile.Entry{})
	}
	return nil
}

type toySource struct{ server *upstream.Server }

func (s toySource) FetchMetadata(ctx context.Context, name string, options registry.FetchOptions) (registry.Metadata, error) {
	return s.server.FetchIndex(ctx, name, "text/plain", options)
}

func (s toySource) ResolveFileURL(_ context.Context, name string, file registry.File) (string, error) {
	return s.server.BuildURL(name + "/" + file.Version + ".toy"), nil
}

func (toySource) ParseIndex(_ string, raw registry.RawIndex) (*registry.Index, error) {
	var files []registry.File
	var document toyDocument
	for line := range strings.Lines(string(raw.Body)) {
		fields := strings.Fields(line)
		if len(fields) != 3 {
			return nil, fmt.Errorf("index line %q does not have three fields", line)
		}
		fileDigest, err := digest.Parse(fields[2])
		if err != nil {
			return nil, err
		}
		published, _ := time.Parse(time.RFC3339, fields[1]) // With a zero time, the mirror uses the first-seen time.
		files = append(files, registry.File{Name: fields[0], Version: fields[0], Published: published, Digest: fileDigest})
		document = append(document, line)
	}
	return &registry.Index{Files: files, Document: document}, nil
}

// toyDocument has the index line of each file.
type toyDocument []string

func (d toyDocument) RenderIndex(w *bufio.Writer, _ registry.IndexFormat, view *registry.View) error {
	for i, line := range d {
		if view.Files[i].Visibility == registry.Visible {
			_, _ = w.WriteString(line) // The caller checks w for write errors.
		}
	}
	return nil
}

func (toyDocument) GetManifest(int) registry.Manifest { return registry.Manifest{} }

type toyHandler struct{ repo registry.Repository }

func (h toyHandler) ServeRequest(w http.ResponseWriter, r *registry.Request) error {
	if name, fileName, isFile := strings.Cut(r.Path, "/"); isFile {
		return h.repo.ServeFile(w, r, name, strings.TrimSuffix(fileName, ".toy"))
	}
	return h.repo.ServeIndex(w, r, r.Path, registry.IndexFormat{Name: "index", ContentType: "text/plain"})
}

func (toyHandler) FormatError(err *registry.HTTPError, _ *registry.Request, _ http.Header) []byte {
	return []byte(err.FormatText())
}

func TestConformance_Toy(t *testing.T) {
	ecosystemtest.RunSuite(t, ecosystemtest.Fixture{
		Ecosystem: newToyEcosystem(),
		StartMirror: func(_ *testing.T, m *mirrortest.Mirror) ecosystemtest.Routes {
			routes, index := http.NewServeMux(), ""
			for version, published := range listPublishTimes(m) {
				index += fmt.Sprintf("%s %s sha256:%x\n", version, published.Format(time.RFC3339), sha256.Sum256([]byte(version)))
				routes.HandleFunc("/demo/"+version+".toy", func(w http.ResponseWriter, _ *http.Request) { fmt.Fprint(w, version) })
			}
			routes.HandleFunc("/demo", func(w http.ResponseWriter, _ *http.Request) { fmt.Fprint(w, index) })
			m.AddUpstream("toy", routes, "/")
			m.OSV.AddRecords(osvtest.NewMalware("MAL-2026-1", toyDescriptor.OSVEcosystem, "other", "1.0.0"))
			m.Start("")
			return newRoutes("/toy/demo", "/toy/demo/%s.toy")
		},
		IndexEntryPattern: `(?m)^%s `,
		Executable:        "toy",
		Script:            `cat "$HOME/.toyrc" 2> /dev/null | sed 's/^registry=//'`,
		InstallCommand:    "toy install --registry %s demo",
		LockfileName:      "toy.lock",
		LockfileText:      "demo %s\n",
		PublicFilePath:    "/demo/1.0.0.toy",
		PublicIndexPath:   "/demo",
	})
}
