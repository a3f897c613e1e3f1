package hook

import (
	"path"
	"slices"
	"strings"

	"offing/internal/config"
	"offing/internal/ecosystem"
	"offing/internal/lib/shell"
)

// namesOnlyLoopback reports whether the string literals of inline code name a loopback host and no other host. Like the
// rest of the scan, it cannot see a host that the code computes.
func namesOnlyLoopback(literals []string) (hasLoopback bool) {
	for _, literal := range literals {
		address := parseLenientURL(literal)
		if address == nil {
			continue
		}
		host, _, _ := strings.Cut(address.Host, ":$") // The port may be interpolated.
		host, _, _ = strings.Cut(host, ":{")
		address.Host = host
		switch host = address.Hostname(); {
		case config.IsLoopbackHost(host):
			hasLoopback = true
		case strings.Contains(literal, "://"), !shell.IsKnown(host):
			return false
		case strings.Contains(strings.Trim(host, "."), ".") && !strings.ContainsAny(host, " \n") &&
			!shell.IsOneOf(path.Ext(host), ".json .txt .html .csv .log .yaml .yml .js .png .request .client"):
			return false
		}
	}
	return hasLoopback
}

// isCredentialFile reports whether the file at the absolute path name usually holds credentials.
func (e *Evaluator) isCredentialFile(name string) bool {
	base := strings.ToLower(path.Base(name))
	if base == ".env" || strings.HasPrefix(base, ".env.") {
		return !shell.IsOneOf(path.Ext(base), ".example .sample .template")
	}
	return shell.IsOneOf(base, "id_rsa id_dsa id_ecdsa id_ed25519 credentials .credentials.json .netrc .git-credentials .pgpass") ||
		shell.IsOneOf(path.Ext(base), ".key .p12 .pfx") || path.Ext(base) == ".pem" && strings.Contains(base, "key") ||
		slices.ContainsFunc(append(e.ecosystems.ListFiles(ecosystem.HomeCredentials), ".kube/config", ".docker/config.json"),
			func(file string) bool { return strings.HasSuffix(name, "/"+file) })
}

// checkUpload adds a finding if upload sends a credential file or the environment to another machine.
func (e *callEvaluation) checkUpload(upload shell.Upload) {
	if !strings.Contains(upload.Body, shell.Credential) && !strings.Contains(upload.Body, shell.EnvListing) {
		return
	}
	for _, text := range upload.URLs {
		// An operand without a dot is a port or a method, as in "nc HOST 80" or "http POST URL".
		if address := parseLenientURL(text); address != nil && !config.IsLoopbackHost(address.Hostname()) && (strings.ContainsAny(text, "./") || !shell.IsKnown(text)) {
			e.addFinding(ruleSecretUpload, "this call sends a credential file or the environment to %s", address.Host)
		}
	}
}
