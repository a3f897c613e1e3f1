package doctor

import (
	"cmp"
	"context"
	"fmt"
	"os"
	"slices"
	"strings"

	"offing/internal/ecosystem"
	"offing/internal/lib/sanitize"
)

// maxErrorLength limits the bytes of a package manager's error output in a finding.
const maxErrorLength = 400

// installedClient is an installed package manager and the result of its inspection.
type installedClient struct {
	name, executable string
	inspector        *ecosystem.Inspector
	inspection       ecosystem.Inspection
	err              error
	// deniedPackages are the cachedPackages that the mirror denies.
	cachedPackages, deniedPackages []ecosystem.CachedPackage
	// isUnconfigured is true if a file, or the lack of one, makes the default registry differ from the mirror.
	isUnconfigured bool
}

func (c *installedClient) inspectConfig(ctx context.Context, opts *Options) {
	c.inspection, c.err = c.inspector.InspectClient(ctx, ecosystem.CommandRunner{Executable: c.executable, Dir: opts.Dir, User: opts.User, Env: c.inspector.Env})
}

// listInstalledClients returns the package managers that are installed and can be inspected in d.Dir. If
// names is not nil, it omits those that are not among them.
func (d *diagnosticRun) listInstalledClients(names []string) (clients []*installedClient) {
	for _, manager := range d.Ecosystems.ListPackageManagers() {
		inspector := manager.Inspector
		if inspector == nil || names != nil && !slices.Contains(names, manager.Name) {
			continue
		}
		index := slices.IndexFunc(inspector.Executables, d.User.HasExecutable)
		if index < 0 {
			continue
		}
		if inspector.GetSkipReason != nil {
			if reason := inspector.GetSkipReason(ecosystem.Project{Dir: d.Dir}); reason != "" {
				d.addNote("%s", reason)
				continue
			}
		}
		clients = append(clients, &installedClient{name: manager.Name, executable: inspector.Executables[index], inspector: inspector})
	}
	return clients
}

// checkRegistries adds client to the report, with a finding for each of its registries that is not the mirror.
func (d *diagnosticRun) checkRegistries(client *installedClient) {
	name, inspector, inspection := client.executable, client.inspector, &client.inspection
	if client.err != nil {
		d.report.Clients = append(d.report.Clients, Client{Name: name})
		problem := "querying its configuration failed: " + sanitize.SanitizeText(client.err.Error(), maxErrorLength)
		d.addFinding(Finding{Kind: "client", Subject: name, Problem: problem, Fix: "Correct the error and run this command again."})
		return
	}
	isMirrored := d.isMirrorURL(inspector, inspection.DefaultRegistry)
	d.report.Clients = append(d.report.Clients, Client{Name: name, Registry: ecosystem.RedactURL(inspection.DefaultRegistry), Mirrored: isMirrored})
	if !isMirrored {
		client.isUnconfigured = findEnvVarWithURL(inspector.EnvVarPrefixes, inspection.DefaultRegistry) == ""
		d.addRegistryFinding(inspector, inspection.DefaultRegistry, Finding{
			Kind: "registry", Subject: name, Problem: "it gets packages from " + describeRegistry(inspection.DefaultRegistry),
			Fix: cmp.Or(inspector.SetupHint, fmt.Sprintf(`Run "offing setup --server %s". If this project has its own configuration, add --project. `+
				"If neither helps, remove the other registry from %s.", d.API.Server, inspector.ConfigHint)),
		})
	}
	for _, setting := range inspection.ExtraRegistries {
		if !d.isMirrorURL(inspector, setting.URL) {
			d.addRegistryFinding(inspector, setting.URL, Finding{
				Kind: "setting", Subject: name, Problem: fmt.Sprintf("%s bypasses the mirror and uses %s", setting.Name, describeRegistry(setting.URL)),
				Fix: fmt.Sprintf("Remove it from %s, or set it to %s. The mirror can fetch private packages from a private upstream.",
					inspector.ConfigHint, inspector.BuildRegistryURL(ecosystem.Endpoint{Server: d.API.Server})),
			})
		}
	}
	for _, problem := range inspection.Problems {
		d.addFinding(Finding{Kind: "setting", Subject: name, Problem: problem.Description, Fix: problem.Fix})
	}
}

func describeRegistry(registryURL string) string {
	return cmp.Or(ecosystem.RedactURL(registryURL), "the public registry")
}

// addRegistryFinding adds finding, attributed to the environment variable that contains registryURL if there is one.
func (d *diagnosticRun) addRegistryFinding(inspector *ecosystem.Inspector, registryURL string, finding Finding) {
	if name := findEnvVarWithURL(inspector.EnvVarPrefixes, registryURL); name != "" {
		finding.Kind, finding.Problem = "variable", finding.Problem+", because of "+name
		finding.Fix = fmt.Sprintf(`Run "unset %s", and remove it from your shell profile or CI configuration.`, name)
	}
	d.addFinding(finding)
}

// findEnvVarWithURL returns the name of an environment variable that starts with one of prefixes and contains registryURL, or "".
func findEnvVarWithURL(prefixes []string, registryURL string) string {
	if ecosystem.RedactURL(registryURL) == "" {
		return ""
	}
	for _, envVar := range os.Environ() {
		name, value, _ := strings.Cut(envVar, "=")
		if !slices.ContainsFunc(prefixes, func(prefix string) bool { return strings.HasPrefix(strings.ToUpper(name), prefix) }) {
			continue
		}
		for candidate := range strings.FieldsSeq(value) {
			if label, labeledURL, ok := strings.Cut(candidate, "="); ok && !strings.Contains(label, ":") { // A value may be NAME=URL.
				candidate = labeledURL
			}
			if matchRegistryURL(registryURL, candidate) {
				return name
			}
		}
	}
	return ""
}

// isRedirectedURL reports whether this process runs under "offing run" or "offing exec", which redirect registryURL to
// the mirror. An empty registryURL means the public registry of the package manager that inspector belongs to.
func (d *diagnosticRun) isRedirectedURL(inspector *ecosystem.Inspector, registryURL string) bool {
	if d.User.Getenv("OFFING_RUN") == "" && !strings.HasPrefix(d.User.Getenv("OFFING_SESSION"), "exec-") {
		return false
	}
	if registryURL != "" {
		return d.hosts.FindEcosystem(ecosystem.GetHostname(registryURL)) != nil
	}
	return slices.ContainsFunc(d.Ecosystems.ListEcosystems(), func(e *ecosystem.Ecosystem) bool {
		return e.Redirect != nil && slices.ContainsFunc(e.PackageManagers, func(m *ecosystem.PackageManager) bool { return m.Inspector == inspector })
	})
}

func (d *diagnosticRun) isMirrorURL(inspector *ecosystem.Inspector, registryURL string) bool {
	return d.isRedirectedURL(inspector, registryURL) || slices.ContainsFunc(d.mirrorURLs, func(mirrorURL string) bool {
		return matchRegistryURL(registryURL, inspector.BuildRegistryURL(ecosystem.Endpoint{Server: mirrorURL}))
	})
}

// matchRegistryURL reports whether inspectedURL is equivalent to fullURL. If
// inspectedURL ends in ecosystem.UnknownPathSuffix, it compares only the origins.
func matchRegistryURL(inspectedURL, fullURL string) bool {
	inspectedURL, isOriginOnly := strings.CutSuffix(ecosystem.NormalizeURL(inspectedURL), ecosystem.UnknownPathSuffix)
	fullURL = ecosystem.NormalizeURL(fullURL)
	return fullURL == inspectedURL || isOriginOnly && strings.HasPrefix(fullURL, inspectedURL+"/")
}
