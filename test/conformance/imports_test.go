package conformance_test

import (
	"os/exec"
	"slices"
	"strings"
	"testing"

	"offing/internal/testutil/testtool"
)

// depguard checks direct imports against fixed lists. This test covers the two rules that it cannot express.
func TestImports_TransitiveRules(t *testing.T) {
	list := exec.Command(testtool.RequireProgram(t, "go"), "list", "-f", `{{.ImportPath}} {{join .Deps " "}}`, "./...")
	list.Dir = testtool.FindModuleRoot()
	output, err := list.Output()
	if err != nil || !strings.Contains(string(output), "offing/internal/agent/hook ") {
		t.Fatalf("go list returned %.200q, %v", output, err)
	}
	findEcosystem := func(path string) string {
		// Every other top-level directory is an ecosystem.
		coreDirectories := strings.Fields("bench cmd deploy internal registry storage test")
		if segments := strings.Split(path, "/"); segments[0] == "offing" && !slices.Contains(coreDirectories, segments[1]) {
			return segments[1]
		}
		return ""
	}
	for line := range strings.Lines(string(output)) {
		importer, dependencies, _ := strings.Cut(line, " ")
		isClientSide := strings.HasPrefix(importer, "offing/internal/agent/") || strings.HasPrefix(importer, "offing/internal/client/")
		for dependency := range strings.FieldsSeq(dependencies) {
			if isClientSide && strings.HasPrefix(dependency, "github.com/aws/") {
				t.Errorf("%s depends on the AWS SDK through %s", importer, dependency)
			}
			if from, to := findEcosystem(importer), findEcosystem(dependency); from != "" && to != "" && from != to {
				t.Errorf("%s depends on %s, which belongs to another ecosystem", importer, dependency)
			}
		}
	}
}
