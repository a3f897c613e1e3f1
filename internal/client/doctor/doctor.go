// Package doctor queries each installed package manager for its registries, and finds what bypasses
// the mirror: settings, environment variables, lockfiles and caches.
package doctor

import (
	"context"
	"errors"
	"fmt"
	"path/filepath"
	"strings"
	"sync"
	"time"

	"offing/internal/api"
	"offing/internal/client/setup"
	"offing/internal/ecosystem"
	"offing/registry/policy"
)

// Report is the result of RunDiagnostics. It contains no credentials.
type Report struct {
	Server   string    `json:"server"`
	Clients  []Client  `json:"clients"`
	Layers   []Layer   `json:"layers"`
	Findings []Finding `json:"findings"`
	// Changes describe what RepairFindings did before the other fields were determined.
	Changes []string `json:"changes,omitempty"`
	// Notes list what was not checked.
	Notes []string `json:"notes"`

	// isMirrorReachable and cacheEvents are for SubmitReport.
	isMirrorReachable bool
	cacheEvents       []api.Event
}

// Client is an installed package manager.
type Client struct {
	Name string `json:"name"`
	// Registry is the default registry's URL. It is empty if the package manager does not report one.
	Registry string `json:"registry,omitempty"`
	Mirrored bool   `json:"mirrored"`
}

// Finding is a bypass of the mirror, or a problem that prevents a package manager from using it.
type Finding struct {
	// Kind is mirror, client, registry, setting, variable, drift, lockfile or cache.
	Kind    string   `json:"kind"`
	Subject string   `json:"subject"`
	Problem string   `json:"problem"`
	Details []string `json:"details,omitempty"`
	Fix     string   `json:"fix"`
}

// Layer is one layer of agent containment. A layer that is off is not a finding,
// because a user who runs no agent needs only the mirror.
type Layer struct {
	// Name is mirror, hook:AGENT, watcher, reviewer or run.
	Name   string `json:"name"`
	On     bool   `json:"on"`
	Detail string `json:"detail,omitempty"`
}

// NewLayer returns a Layer whose Detail is onDetail or offDetail, depending on isOn.
func NewLayer(name string, isOn bool, onDetail, offDetail string) Layer {
	if isOn {
		return Layer{name, true, onDetail}
	}
	return Layer{name, false, offDetail}
}

// Options configure RunDiagnostics. Package managers run with this process's environment.
type Options struct {
	Ecosystems *ecosystem.Set
	User       ecosystem.User
	// Dir is the directory in which package managers run and lockfiles are searched.
	Dir string
	API *api.Client
	// AgentLayers follow the mirror's layer in the report.
	AgentLayers []Layer
}

// mirrorTimeout limits each phase of requests to the mirror.
const mirrorTimeout = 30 * time.Second

// diagnosticRun is the state of one call of RunDiagnostics.
type diagnosticRun struct {
	Options
	// mirrorURLs are the root URLs of the mirror.
	mirrorURLs []string
	clients    []*installedClient
	// identity is nil if the mirror is unreachable or rejects the user.
	identity *api.Identity
	hosts    *ecosystem.HostResolver
	report   Report
}

// RunDiagnostics inspects all installed package managers in parallel and returns the findings.
func RunDiagnostics(ctx context.Context, opts Options) *Report {
	return &runDiagnostics(ctx, opts).report
}

func newDiagnosticRun(opts Options) *diagnosticRun {
	return &diagnosticRun{
		Options: opts, mirrorURLs: []string{opts.API.Server}, hosts: opts.Ecosystems.NewHostResolver(opts.User, opts.Dir), report: Report{Server: opts.API.Server},
	}
}

func runDiagnostics(ctx context.Context, opts Options) *diagnosticRun {
	d := newDiagnosticRun(opts)
	d.clients = d.listInstalledClients(nil)
	var group sync.WaitGroup
	for _, client := range d.clients {
		group.Go(func() {
			if client.inspectConfig(ctx, &opts); client.err == nil && client.inspection.ListCachedPackages != nil {
				client.cachedPackages, client.err = client.inspection.ListCachedPackages(ctx)
			}
		})
	}
	d.checkMirror(ctx)
	d.checkDrift()
	d.checkLockfiles()
	group.Wait()
	for _, client := range d.clients {
		d.checkRegistries(client)
	}
	d.checkCaches(ctx)
	d.report.Layers = append([]Layer{d.getMirrorLayer()}, opts.AgentLayers...)
	return d
}

// FindBypasses inspects the configuration of the installed package managers called managers, or of all if that is nil.
// The report's Findings are their bypasses. A manager that fails or is unused yields only notes.
func FindBypasses(ctx context.Context, opts Options, managers []string) *Report {
	d := newDiagnosticRun(opts)
	clients := d.listInstalledClients(managers)
	var group sync.WaitGroup
	for _, client := range clients {
		group.Go(func() { client.inspectConfig(ctx, &opts) })
	}
	d.checkMirror(ctx)
	group.Wait()
	d.report.Findings, d.report.Notes = nil, nil // Only the mirror's URLs are relevant here.
	for _, client := range clients {
		previousCount := len(d.report.Findings)
		if d.checkRegistries(client); client.err != nil || client.inspection.IsUnused {
			for _, finding := range d.report.Findings[previousCount:] {
				d.addNote("%s: %s. %s", finding.Subject, strings.TrimSuffix(finding.Problem, "."), finding.Fix)
			}
			d.report.Findings = d.report.Findings[:previousCount]
		}
	}
	return &d.report
}

func (d *diagnosticRun) addFinding(finding Finding) {
	d.report.Findings = append(d.report.Findings, finding)
}

func (d *diagnosticRun) addNote(format string, args ...any) {
	d.report.Notes = append(d.report.Notes, fmt.Sprintf(format, args...))
}

// checkMirror sets d.identity and the URL lists, and verifies the package managers' token.
func (d *diagnosticRun) checkMirror(ctx context.Context) {
	const tokenFix = `Run "offing login", or ask an admin for a token and pass it to "offing setup --token-stdin".`
	ctx, cancel := context.WithTimeout(ctx, mirrorTimeout)
	defer cancel()
	identity, err := d.API.GetIdentity(ctx)
	if err != nil {
		fix := `Start the mirror with "offing serve", or select one with --server or OFFING_SERVER.`
		if errors.Is(err, api.ErrNoToken) {
			fix = tokenFix
		}
		d.addFinding(Finding{Kind: "mirror", Subject: "mirror", Problem: err.Error(), Fix: fix})
		return
	}
	d.identity, d.report.isMirrorReachable = &identity, true
	if token := identity.Token; token.Parent == "" && token.IsExpiring(time.Now()) {
		d.addNote("Your token expires at %s. Ask an admin to run: offing token rotate %s", policy.FormatTime(token.Expires), token.Name)
	}
	if locations, err := d.API.LocateVersions(ctx, nil); err == nil {
		d.mirrorURLs = append(d.mirrorURLs, locations.Mirror)
	} else {
		d.addFinding(Finding{Kind: "mirror", Subject: "mirror", Problem: err.Error(), Fix: "Contact the mirror's operator."})
	}
	// The package managers use the token that setup saved, which may differ from this command's.
	if saved, _ := setup.LoadSavedEndpoint(d.User.Home, d.Dir); saved.Server == d.API.Server && saved.Token != d.API.Token {
		if _, err := (&api.Client{Server: saved.Server, Token: saved.Token}).GetIdentity(ctx); errors.Is(err, api.ErrNoToken) {
			d.addFinding(Finding{Kind: "mirror", Subject: "mirror", Problem: "it requires a token, and the one that setup saved is missing or invalid", Fix: tokenFix})
		}
	}
}

func (d *diagnosticRun) checkDrift() {
	driftedFiles, err := setup.DetectDrift(d.User.Home)
	if err != nil {
		d.addFinding(Finding{Kind: "drift", Subject: "settings", Problem: err.Error(), Fix: `Repair the file, then run "offing setup".`})
	}
	for _, file := range driftedFiles {
		d.addFinding(Finding{Kind: "drift", Subject: file.Path, Problem: "settings that setup wrote have changed: " + strings.Join(file.Keys, ", "), Fix: `Run "offing doctor --fix".`})
	}
}

// checkLockfiles reports the lockfiles below d.Dir that are invalid or bypass the mirror.
func (d *diagnosticRun) checkLockfiles() {
	if d.Dir == filepath.Clean(d.User.Home) || d.Dir == filepath.Dir(d.Dir) {
		d.addNote("No lockfile was checked: run this command in a project directory.")
		return
	}
	catalog := d.Ecosystems.NewLockfileCatalog()
	paths, err := catalog.FindFiles(d.Dir)
	if err != nil {
		d.addNote("Some directories were not searched for lockfiles: %v", err)
	}
	for _, path := range paths {
		relativePath, _ := filepath.Rel(d.Dir, path)
		file, err := catalog.ReadFile(path, 0)
		if err != nil {
			d.addFinding(Finding{Kind: "lockfile", Subject: relativePath, Problem: err.Error(), Fix: "Repair the file, or regenerate it with its package manager."})
			continue
		}
		finding := Finding{Kind: "lockfile", Subject: relativePath, Problem: "it has URLs that bypass the mirror", Fix: `Run "offing check --fix-urls=mirror".`}
		isRedirected := false
		for _, entry := range file.Entries {
			if origin := entry.FindBypassOrigin(d.mirrorURLs...); origin != "" && !d.isRedirectedURL(nil, origin) {
				finding.Details = append(finding.Details, fmt.Sprintf("%s from %s", entry.Spec, origin))
				isRedirected = isRedirected || d.hosts.FindEcosystem(ecosystem.GetHostname(origin)) != nil
				if !entry.IsRewritable() {
					finding.Fix = "Remove those URLs and index options from the project, depend on released versions, and regenerate the lockfile."
				}
			}
		}
		if isRedirected {
			finding.Fix = `Install with "offing exec -- COMMAND", which answers the public URLs from the mirror. Alternatively: ` + finding.Fix
		}
		if len(finding.Details) > 0 {
			d.addFinding(finding)
		}
	}
}

func (d *diagnosticRun) getMirrorLayer() Layer {
	if d.identity == nil {
		return Layer{Name: "mirror", Detail: "it is unreachable or rejects your token"}
	}
	var unmirrored []string
	for _, client := range d.report.Clients {
		if !client.Mirrored {
			unmirrored = append(unmirrored, client.Name)
		}
	}
	return NewLayer("mirror", len(unmirrored) == 0,
		fmt.Sprintf("you are %s, in ring %s, with a minimum age of %s", d.identity.Name, d.identity.Ring, d.identity.MinAge),
		"not used by "+strings.Join(unmirrored, ", "))
}
