package deploy

import (
	"net/http"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"testing"
	"time"

	"offing/internal/api"
	"offing/internal/server"

	"go.yaml.in/yaml/v4"

	"offing/internal/config"
	"offing/internal/testutil/builtin"
	"offing/internal/testutil/mirrortest"
	"offing/internal/testutil/testtool"
)

// findSubmatches returns all submatches of pattern in file, and fails the test if there are none.
func findSubmatches(t *testing.T, file, pattern string) [][]string {
	t.Helper()
	text, err := os.ReadFile(file)
	matches := regexp.MustCompile(pattern).FindAllStringSubmatch(string(text), -1)
	if len(matches) == 0 {
		t.Fatalf("%s has no match for %s: %v", file, pattern, err)
	}
	return matches
}

func TestConfigs_LoadAndAllowGracefulShutdown(t *testing.T) {
	var compose struct {
		Services map[string]struct{ Environment map[string]string }
	}
	if err := yaml.Unmarshal([]byte(findSubmatches(t, "compose/compose.yaml", `(?s).+`)[0][0]), &compose); err != nil {
		t.Fatal(err)
	}
	variables := compose.Services["offing"].Environment
	variables["OFFING_LISTEN"] = findSubmatches(t, "../Dockerfile", `OFFING_LISTEN=(\S+)`)[0][1]
	read := map[string]bool{"OFFING_ADMIN_TOKEN": true}

	for file, sources := range map[string]config.Sources{
		"compose/compose.yaml":                      {Env: func(name string) string { read[name] = true; return variables[name] }},
		"systemd/offing.service":                    {File: "systemd/offing.toml"},
		"kubernetes/mirror.yaml":                    {File: "kubernetes/offing.toml"},
		"kubernetes-oidc/../kubernetes/mirror.yaml": {File: "kubernetes-oidc/offing.toml"},
	} {
		cfg := server.NewConfig(builtin.Ecosystems)
		err := config.Load(sources, cfg.ListSections()...)
		if err != nil {
			t.Fatalf("%s: %v", file, err)
		}
		grace, _ := time.ParseDuration(findSubmatches(t, file, `(?:stop_grace_period: |TimeoutStopSec=|terminationGracePeriodSeconds: )(\d+)`)[0][1] + "s")
		if grace <= cfg.GetStopDelay()+time.Minute {
			t.Errorf("%s kills the mirror after %v, which is less than its maximum shutdown time", file, grace)
		}
	}
	for name := range variables {
		if strings.HasPrefix(name, "OFFING_") && !read[name] {
			t.Errorf("the mirror does not read %s", name)
		}
	}
}

func TestManifests_MatchSchemas(t *testing.T) {
	t.Parallel()
	shell, root := mirrortest.NewShell(t), filepath.Join(testtool.FindModuleRoot(), "deploy")
	rendered := shell.MustRun("kustomize", "build", filepath.Join(root, "kubernetes-oidc")).Output
	if !strings.Contains(rendered, "[[oidc.rules]]") || len(regexp.MustCompile(`name: offing-\w{10}\n`).FindAllString(rendered, -1)) != 2 {
		t.Errorf("the Deployment does not refer to the overlay's configuration:\n%s", rendered)
	}
	shell.WriteFile("rendered.yaml", rendered)
	shell.MustRun("kubernetes-validate", "--strict", "rendered.yaml", filepath.Join(root, "kubernetes/build-pods.yaml"), filepath.Join(root, "ci/kubernetes.yaml"))
	shell.WriteFile("invalid.yaml", strings.Replace(rendered, "readinessProbe", "readynessProbe", 1))
	if shell.Run("kubernetes-validate", "--strict", "invalid.yaml").Code == 0 {
		t.Error("the validator accepts an unknown field")
	}

	shell.WriteFile(".git/HEAD", "")
	shell.WriteFile(".github/workflows/build.yaml", findSubmatches(t, "ci/github.yaml", `(?s).+`)[0][0])
	shell.WriteFile(".github/actions/offing/action.yml", findSubmatches(t, "github-action/action.yml", `(?s).+`)[0][0])
	shell.MustRun("actionlint")
}

func TestMetricsAndProbes_ExistOnServer(t *testing.T) {
	m := mirrortest.New(t)
	m.Start("public_url = 'https://mirror.test/'")
	for _, probe := range findSubmatches(t, "kubernetes/mirror.yaml", `path: (/\w+)`) {
		if status := m.Get(probe[1]).Status; status != http.StatusOK {
			t.Errorf("GET %s without a token: status = %d, expected 200", probe[1], status)
		}
	}
	// offing_failures has a series only while a failure is active. The use of a revoked token is one.
	revoked := m.CreateToken("revoked", "default")
	if _, err := m.NewAPIClient(mirrortest.AdminToken).RevokeToken(t.Context(), api.Revocation{ID: "revoked", Reason: "test"}); err != nil {
		t.Fatal(err)
	}
	m.Get("/metrics", "Authorization", "Bearer "+revoked)
	metrics := m.Get("/metrics", "Authorization", "Bearer "+m.CreateToken("prometheus", "default")).Body
	for _, file := range []string{"prometheus/alerts.yaml", "../docs/operations.md"} {
		for _, used := range findSubmatches(t, file, `\b(offing_[a-z_]+)(?:\{(\w+="[^"]*")\})?`) {
			if !regexp.MustCompile(`(?m)^` + used[1] + `\b.*` + regexp.QuoteMeta(used[2])).Match(metrics) {
				t.Errorf("%s refers to the metric %s, which the mirror does not export", file, used[0])
			}
		}
	}
}
