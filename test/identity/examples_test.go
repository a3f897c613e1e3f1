package identity

import (
	"crypto/sha256"
	"fmt"
	"maps"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"go.yaml.in/yaml/v4"

	"offing/internal/testutil/fakeoidc"
	"offing/internal/testutil/mirrortest"
	"offing/internal/testutil/testtool"
)

// These tests run the commands of the examples in deploy/, with the variables and tokens that each platform documents.

func readDeployFile(name string) string {
	return string(requireResult(os.ReadFile(filepath.Join(testtool.FindModuleRoot(), "deploy", name))))
}

// startExample starts the mirror with the rings and rules of the Kubernetes overlay, of which the issuer at host is the
// fake one. It decodes the example called name into document, and returns a shell in a project that depends on lib.
func (f *fixture) startExample(host, name string, document any) *mirrortest.Shell {
	_, configText, _ := strings.Cut(readDeployFile("kubernetes-oidc/offing.toml"), "require_second_person = true")
	sections := strings.Split(configText, "[[oidc]]")
	for _, section := range sections[1:] {
		if strings.Contains(section, host) {
			f.Start(sections[0] + "[[oidc]]" + strings.Replace(section, "https://"+host, f.issuer.URL, 1))
		}
	}
	requireResult(0, yaml.Unmarshal([]byte(strings.ReplaceAll(readDeployFile(name), "https://mirror.test", f.URL)), document))
	shell := mirrortest.NewShell(f.t)
	shell.WriteFile("package.json", `{"dependencies": {"lib": "^1.0.0"}}`)
	// Only npm is on PATH, because setup queries every package manager that it finds.
	directory := f.t.TempDir()
	for _, program := range []string{"npm", "node", "sh", "curl", "mktemp", "sha256sum", "chmod"} {
		requireResult(0, os.Symlink(testtool.RequireProgram(f.t, program), filepath.Join(directory, program)))
	}
	requireResult(0, os.Symlink(mirrortest.GetBinary(f.t), filepath.Join(directory, "offing")))
	shell.Setenv("PATH", directory)
	shell.Setenv("npm_config_audit", "false")
	return shell
}

func TestExample_GitHubActions(t *testing.T) {
	type step struct {
		Run       string
		Env, With map[string]string
	}
	var workflow struct {
		Jobs struct{ Build struct{ Steps []step } }
	}
	var action struct {
		Inputs map[string]struct{ Default string }
		Runs   struct{ Steps []step }
	}
	f := newFixture(t)
	shell := f.startExample("github-issuer.test", "ci/github.yaml", &workflow)
	requireResult(0, yaml.Unmarshal([]byte(readDeployFile("github-action/action.yml")), &action))
	binary := requireResult(os.ReadFile(mirrortest.GetBinary(t)))
	runner := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if r.URL.Path == "/offing" {
			w.Write(binary)
		} else if r.Header.Get("Authorization") == "Bearer request-token" && r.FormValue("api-version") == "2.0" {
			claims := fakeoidc.Claims{"aud": r.FormValue("audience"), "repository": "acme/web", "repository_owner_id": "4242", "run_id": "17"}
			fmt.Fprintf(w, `{"count": 1, "value": %q}`, f.issuer.SignToken(claims))
		}
	}))
	defer runner.Close()

	steps := workflow.Jobs.Build.Steps
	inputs := map[string]string{}
	for name, input := range action.Inputs {
		inputs[name] = input.Default
	}
	maps.Copy(inputs, steps[1].With)
	inputs["binary-url"] = runner.URL + "/offing"
	runAction := func(expectedCode int, expectedText string) {
		t.Helper()
		for name, expression := range action.Runs.Steps[0].Env {
			shell.Setenv(name, inputs[regexp.MustCompile(`inputs\.([\w-]+)`).FindStringSubmatch(expression)[1]])
		}
		if result := shell.Run("bash", "-eo", "pipefail", "-c", action.Runs.Steps[0].Run); result.Code != expectedCode || !strings.Contains(result.Output, expectedText) {
			t.Fatalf("exit code %d, expected %d and %q in:\n%s", result.Code, expectedCode, expectedText, result.Output)
		}
	}
	shell.Setenv("RUNNER_TEMP", t.TempDir())
	shell.Setenv("GITHUB_PATH", shell.ResolvePath("github-path"))
	runAction(1, "id-token: write")
	shell.Setenv("ACTIONS_ID_TOKEN_REQUEST_URL", runner.URL+"/token?api-version=2.0")
	shell.Setenv("ACTIONS_ID_TOKEN_REQUEST_TOKEN", "request-token")
	runAction(1, "differs from the input")
	inputs["binary-sha256"], inputs["audience"] = fmt.Sprintf("%x", sha256.Sum256(binary)), "other"
	runAction(2, "rejected the OIDC token")
	inputs["audience"] = action.Inputs["audience"].Default
	runAction(0, "Signed in as acme/web/17")

	shell.MustRun("sh", "-c", steps[2].Run)
	f.waitForDownload("acme/web/17")
	if output := shell.MustRun("sh", "-c", steps[3].Run).Output; !strings.Contains(output, "npm:lib@1.1.0") {
		t.Errorf("offing why does not name the held version:\n%s", output)
	}
}

func TestExample_GitLab(t *testing.T) {
	var pipeline struct {
		Build struct {
			IDTokens  map[string]struct{ Aud string } `yaml:"id_tokens"`
			Variables map[string]string
			Script    []string
		}
	}
	f := newFixture(t)
	shell := f.startExample("gitlab.test", "ci/gitlab.yaml", &pipeline)
	for name, token := range pipeline.Build.IDTokens {
		shell.Setenv(name, f.issuer.SignToken(fakeoidc.Claims{"aud": token.Aud, "project_path": "acme/tools/cli", "job_id": "88"}))
	}
	for name, value := range pipeline.Build.Variables {
		shell.Setenv(name, value)
	}
	shell.MustRun("sh", "-ec", strings.Join(pipeline.Build.Script, "\n"))
	f.waitForDownload("acme/tools/cli/88")
}

func TestExample_Kubernetes(t *testing.T) {
	var job struct {
		Spec struct {
			Template struct {
				Spec struct {
					Containers []struct {
						Command []string
						Env     []struct{ Name, Value string }
					}
				}
			}
		}
	}
	f := newFixture(t)
	shell := f.startExample("cluster-issuer.test", "ci/kubernetes.yaml", &job)
	shell.WriteFile("token", f.issuer.SignToken(fakeoidc.Claims{"aud": []string{"offing"}, "kubernetes.io": fakeoidc.Claims{
		"namespace": "builds", "pod": fakeoidc.Claims{"name": "build-x7"}, "serviceaccount": fakeoidc.Claims{"name": "default"},
	}}))
	container := job.Spec.Template.Spec.Containers[0]
	for _, variable := range container.Env {
		shell.Setenv(variable.Name, strings.Replace(variable.Value, "/var/run/offing", shell.Dir, 1))
	}
	shell.MustRun("sh", "-c", strings.Join(container.Command, " "))
	f.waitForDownload("builds/default/build-x7/exec-")
}
