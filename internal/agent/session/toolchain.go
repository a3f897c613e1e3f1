package session

import (
	"cmp"
	"encoding/xml"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/adrg/xdg"

	"offing/internal/agent/sandbox"
	"offing/internal/ecosystem"
)

// systemPaths are exposed read-only. Most of /etc is omitted, because package managers and services store
// credentials there.
const systemPaths = `/usr /bin /sbin /lib /lib32 /lib64 /opt /nix/store /gnu/store /sys/devices/system/cpu
	/etc/alternatives /etc/ld.so.cache /etc/ld.so.conf /etc/ld.so.conf.d /etc/localtime /etc/os-release /etc/debian_version
	/etc/ssl/certs /etc/ssl/cert.pem /etc/ssl/openssl.cnf /etc/pki/tls/certs /etc/pki/tls/openssl.cnf /etc/pki/ca-trust /etc/ca-certificates /etc/crypto-policies
	/etc/protocols /etc/services /etc/mime.types /etc/terminfo /etc/inputrc /etc/fonts
	/etc/chromium /etc/chromium.d /etc/maven/m2.conf /etc/maven/logging`

// chromiumFlagsFile is a shell script that Debian's launcher of Chromium reads.
const chromiumFlagsFile = "/etc/chromium.d/default-flags"

// systemPrefixes are the name prefixes of additional /etc directories that language runtimes need.
const systemPrefixes = "java python3 perl"

// installationPatterns match the installations in the directory of a version manager.
const installationPatterns = "versions/* versions/node/* installs/*/* candidates/*/*"

// toolchainRoots and toolchainMarkers supplement those of the ecosystems with tools that belong to no ecosystem.
var (
	toolchainRoots = []ecosystem.ToolchainRoot{
		{Variable: "RBENV_ROOT", HomeDir: ".rbenv"}, {Variable: "ASDF_DATA_DIR", HomeDir: ".asdf"},
		{Variable: "MISE_DATA_DIR", DataDir: "mise"}, {Variable: "GOROOT"}, {Variable: "JAVA_HOME"},
		{Variable: "NVM_DIR", HomeDir: ".nvm"}, {Variable: "SDKMAN_DIR", HomeDir: ".sdkman"},
	}
	toolchainMarkers = []string{"go.env", "lib/modules", "lib/ruby", "bin/m2.conf"}
)

func (m *mountPlan) exposeSystemPaths() {
	for path := range strings.FieldsSeq(systemPaths) {
		m.exposePath(path)
	}
	if etc, err := os.Open("/etc"); err == nil {
		defer etc.Close()
		names, _ := etc.Readdirnames(0) // Entries that cannot be listed are not exposed.
		for _, name := range names {
			if slices.ContainsFunc(strings.Fields(systemPrefixes), func(prefix string) bool { return strings.HasPrefix(name, prefix) }) {
				m.exposePath("/etc/" + name)
			}
		}
	}
	// Chromium's own sandbox cannot be nested, and without this flag it exits.
	if text := readSmallFile(chromiumFlagsFile); text != nil && sandbox.CanRemapPaths {
		text = append(text, "\nexport CHROMIUM_FLAGS=\"$CHROMIUM_FLAGS --no-sandbox\"\n"...)
		m.overlays = append(m.overlays, sandbox.Entry{Path: resolveSymlinks(chromiumFlagsFile), Kind: sandbox.Generated, Content: text})
	}
	m.hideCredentials("/usr")
	m.hideCredentials("/usr/local")
}

// exposePath mounts path read-only and returns its resolved target. It returns false if path does not exist, is
// already writable, or would expose private files.
func (m *mountPlan) exposePath(path string) (string, bool) {
	if !filepath.IsAbs(path) || !pathExists(path) {
		return "", false
	}
	target, err := m.resolvePath(path)
	if err != nil || isWithinAny(target, m.writable) || sandbox.IsWithin(m.home, target) || isWithinAny(target, []string{"/proc", "/dev"}) ||
		slices.Contains([]string{"/tmp", "/var/tmp", "/var", "/etc", "/run", "/home"}, target) ||
		slices.ContainsFunc(m.private, func(p sensitivePath) bool { return sandbox.IsWithin(target, p.path) }) {
		return "", false
	}
	m.readOnly = append(m.readOnly, target)
	return target, true
}

func (m *mountPlan) hideCredentials(dir string) {
	for _, name := range append(m.ecosystems.ListFiles(ecosystem.ToolchainCredentials), ".env") {
		if path := filepath.Join(dir, name); pathExists(path) {
			m.private = append(m.private, sensitivePath{path: resolveSymlinks(path)})
		}
	}
	// Maven rejects an empty settings file, so one with credentials is replaced instead.
	var settings struct {
		Servers []struct{} `xml:"servers>server"`
		Proxies []struct{} `xml:"proxies>proxy"`
	}
	path := filepath.Join(dir, "conf", "settings.xml")
	if text := readSmallFile(path); text != nil && (xml.Unmarshal(text, &settings) != nil || len(settings.Servers)+len(settings.Proxies) > 0) {
		m.overlays = append(m.overlays, sandbox.Entry{Path: resolveSymlinks(path), Kind: sandbox.Generated, Content: []byte("<settings/>\n")})
	}
}

// exposeToolchains exposes the programs on PATH, the command, and the installations that they depend on.
func (m *mountPlan) exposeToolchains(command string) {
	for _, dir := range filepath.SplitList(os.Getenv("PATH")) {
		m.exposeBinDir(dir)
	}
	if path, err := filepath.Abs(command); err == nil && strings.Contains(command, "/") {
		m.exposeExecutable(path)
	}
	roots := slices.Clone(toolchainRoots)
	for _, e := range m.ecosystems.ListEcosystems() {
		roots = append(roots, e.Sandbox.ToolchainRoots...)
	}
	for _, root := range roots {
		var defaultDir string
		if root.HomeDir != "" {
			defaultDir = filepath.Join(m.home, root.HomeDir)
		} else if root.DataDir != "" {
			defaultDir = filepath.Join(xdg.DataHome, root.DataDir)
		}
		if dir, ok := m.exposePath(cmp.Or(os.Getenv(root.Variable), defaultDir)); ok {
			m.env = append(m.env, root.Variable+"="+dir)
			m.hideCredentials(dir)
			for pattern := range strings.FieldsSeq(installationPatterns) {
				names, _ := fs.Glob(os.DirFS(dir), pattern) // The patterns are valid.
				for _, name := range names {
					m.hideCredentials(filepath.Join(dir, name))
				}
			}
			if root.HomeDir != "" {
				m.homeLinks[root.HomeDir] = dir // For scripts such as `. ~/.nvm/nvm.sh`.
			}
		}
	}
}

// exposeBinDir exposes a directory of executables, its installation prefix, and the targets of its symbolic links.
func (m *mountPlan) exposeBinDir(path string) {
	dir, ok := m.exposePath(path)
	// System directories are large, and their links point to paths that are already exposed.
	if !ok || m.scanned[dir] || sandbox.IsWithin(dir, "/usr") && dir != "/usr/local/bin" || isWithinAny(dir, []string{"/bin", "/sbin", "/nix/store"}) {
		return
	}
	m.scanned[dir] = true
	m.exposeInstallation(dir)
	programs, _ := os.ReadDir(dir) // Entries that cannot be listed are not exposed.
	for _, program := range programs {
		if program.Type() != fs.ModeSymlink {
			continue
		}
		// Most links point into the same directory or into a path that is already exposed.
		content, _ := os.Readlink(filepath.Join(dir, program.Name()))
		if !filepath.IsAbs(content) {
			content = filepath.Join(dir, content)
		}
		if !isWithinAny(content, m.readOnly) {
			m.exposeExecutable(filepath.Join(dir, program.Name()))
		}
	}
}

func (m *mountPlan) exposeExecutable(path string) {
	if info, err := os.Stat(path); err != nil || !info.Mode().IsRegular() || info.Mode()&0o111 == 0 {
		return
	}
	file, ok := m.exposePath(path)
	if !ok {
		return
	}
	dir := filepath.Dir(file)
	switch parent, _, inModules := strings.Cut(file, "/node_modules/"); {
	case inModules:
		m.exposePath(parent + "/node_modules")
	case filepath.Base(dir) == "bin":
		m.exposeBinDir(dir)
	case sandbox.IsWithin(filepath.Dir(filepath.Dir(dir)), xdg.DataHome): // A versioned application directory below XDG_DATA_HOME.
		m.exposePath(dir)
	}
}

// exposeInstallation exposes the whole parent directory of binDir only if a marker identifies it as a toolchain.
// Otherwise it exposes only the library directories, because ~/.cargo, ~/go and ~/.local also contain private data.
func (m *mountPlan) exposeInstallation(binDir string) {
	prefix := filepath.Dir(binDir)
	if filepath.Base(binDir) != "bin" || prefix == m.home {
		return
	}
	m.hideCredentials(prefix)
	markers := slices.Clone(toolchainMarkers)
	for _, e := range m.ecosystems.ListEcosystems() {
		markers = append(markers, e.Sandbox.ToolchainMarkers...)
	}
	if prefix == filepath.Join(m.home, ".local") || !slices.ContainsFunc(markers, func(name string) bool { return pathExists(filepath.Join(prefix, name)) }) {
		for _, name := range []string{"lib", "lib64", "libexec", "include"} {
			m.exposePath(filepath.Join(prefix, name))
		}
		return
	}
	m.exposePath(prefix)
}
