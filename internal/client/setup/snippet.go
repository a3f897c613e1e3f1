package setup

import (
	"fmt"
	"strings"

	"offing/internal/ecosystem"
)

// FormatSnippet returns the instructions for target, which is "shell",
// "dockerfile", "ci", or the name of a package manager that has a system-wide
// configuration. ok is false for any other target. serverURL must satisfy
// Endpoint.Validate, because it is not escaped. No snippet contains a token.
func FormatSnippet(ecosystems *ecosystem.Set, target, serverURL string) (snippet string, ok bool) {
	switch target {
	case "shell":
		return formatShellSnippet(ecosystems, serverURL), true
	case "dockerfile":
		return formatDockerfileSnippet(ecosystems, serverURL), true
	case "ci":
		return formatCISnippet(serverURL), true
	}
	for _, manager := range ecosystems.ListPackageManagers() {
		if manager.Name == target && manager.Configurer != nil && manager.Configurer.BuildSnippets != nil {
			snippet = manager.Configurer.BuildSnippets(ecosystem.Endpoint{Server: serverURL}).System
		}
	}
	return snippet, snippet != ""
}

// formatShellSnippet returns commands for a POSIX shell.
func formatShellSnippet(ecosystems *ecosystem.Set, serverURL string) string {
	var output strings.Builder
	fmt.Fprintf(&output, "# If the mirror requires a token, run \"offing setup --token-stdin\" instead.\nexport OFFING_SERVER='%s'\n", serverURL)
	for _, envVar := range ecosystems.BuildEnvVars(serverURL) {
		name, value, _ := strings.Cut(envVar, "=")
		fmt.Fprintf(&output, "export %s='%s'\n", name, value)
	}
	return output.String() + ecosystems.BuildSnippets(serverURL).Shell + "# When an install fails, run: offing why\n"
}

func formatDockerfileSnippet(ecosystems *ecosystem.Set, serverURL string) string {
	var output strings.Builder
	fmt.Fprintf(&output, "ENV OFFING_SERVER=%q", serverURL)
	for _, envVar := range ecosystems.BuildEnvVars(serverURL) {
		name, value, _ := strings.Cut(envVar, "=")
		fmt.Fprintf(&output, " \\\n    %s=%q", name, value)
	}
	fmt.Fprintf(&output, `
%s
# If the image contains offing, a denied install can print the reason:
#   RUN npm ci || { offing why; exit 1; }
# If the mirror requires a token, use only this instruction, which stores the token in no layer:
#   RUN --mount=type=secret,id=offing offing setup --server %s --token-stdin < /run/secrets/offing \
#       && npm ci && offing setup --undo
`, ecosystems.BuildSnippets(serverURL).Dockerfile, serverURL)
	return output.String()
}

// formatCISnippet returns the GitHub Actions steps that precede and follow a job's installs.
func formatCISnippet(serverURL string) string {
	return fmt.Sprintf(`# If the mirror has an [[oidc]] section for GitHub, the job needs no secret: add "permissions: id-token: write",
# and leave OFFING_TOKEN unset.
env:
  OFFING_SERVER: %q
steps:
  # Put this after the steps that install offing and your package managers. It fails if one of them still
  # bypasses the mirror; add --no-verify if that is intended, as for a private scope's own registry.
  - name: Use the mirror
    env:
      OFFING_TOKEN: ${{ secrets.OFFING_TOKEN }}
    run: |
      if [ -n "$OFFING_TOKEN" ]; then printenv OFFING_TOKEN | offing setup --token-stdin; else offing setup; fi
  # Your installs go here. If a lockfile has the public registry's URLs, as those of uv and Yarn 1 do, the
  # package manager ignores the configuration above. Prefix that install with "offing exec --":
  #   - run: offing exec -- uv sync --frozen
  - name: Show what the mirror denied
    if: failure()
    env:
      OFFING_TOKEN: ${{ secrets.OFFING_TOKEN }}
    run: offing why
`, serverURL)
}

// FormatAgentInstructions returns a paragraph for a coding agent's instructions. minAge, contact and
// canRequest describe the agent's ring, and rules are sentences that describe the hook's rules.
func FormatAgentInstructions(ecosystems *ecosystem.Set, minAge, contact string, canRequest bool, rules []string) string {
	var ids []string
	for _, descriptor := range ecosystems.ListDescriptors() {
		ids = append(ids, descriptor.ID)
	}
	sentences := []string{
		fmt.Sprintf("Packages come from an Offing mirror, which hides and denies versions that are younger than %s or have known advisories.", minAge),
		"If an install fails, run `offing why` or `offing explain ECOSYSTEM:NAME@VERSION` (ECOSYSTEM is one of " + strings.Join(ids, ", ") + "), and use the newest allowed version.",
	}
	if canRequest {
		sentences = append(sentences, "If a denied version is required, run `offing request PACKAGE@VERSION --reason WHY` and wait for an approver to grant the request.")
	} else {
		sentences = append(sentences, "If a denied version is required, stop and tell the user.")
	}
	if contact != "" {
		sentences = append(sentences, "Questions go to "+contact+".")
	}
	return strings.Join(append(sentences, rules...), " ")
}
