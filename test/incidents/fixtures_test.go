package incidents

import (
	"strings"
	"time"
)

const (
	hour = time.Hour
	day  = 24 * hour
	year = 365 * day
	// usualAge is the age of a previous release whose description does not mention a dormant package.
	usualAge = 45 * day
	// someHours stands for a description that says "hours" or "the same day".
	someHours = 12 * hour
)

// incident is one attack. Version numbers are not those of the real releases.
type incident struct {
	title, ecosystem string
	// previous are the releases that the mirror has delivered before the incident.
	previous []release
	// withdrawsPrevious is true if the attacker yanks or removes them.
	withdrawsPrevious bool
	attacks           []attack
}

// attack is one way in which an incident reaches a victim.
type attack struct {
	// exposure is the time from publication until removal.
	exposure time.Duration
	// releases must all be installed for the payload to run. The victim requests the first one.
	releases []release
}

// newHijack returns an incident in which malicious follows previous. It sets their versions, and the name of malicious.
// The package has one more, older release, so that it is not new.
func newHijack(title, ecosystem string, exposure time.Duration, previous, malicious release, dependencies ...release) incident {
	if previous.age == 0 {
		previous.age = usualAge
	}
	first := previous
	first.version, first.age = "0.9.0", previous.age+year
	previous.version, malicious.version, malicious.name = "1.0.0", "1.0.1", previous.name
	return incident{title, ecosystem, []release{first, previous}, false, []attack{{exposure, append([]release{malicious}, dependencies...)}}}
}

// newPackage returns an incident in which malicious is a package's first release. The mirror has delivered targets.
func newPackage(title, ecosystem string, exposure time.Duration, malicious release, targets ...string) incident {
	malicious.version = "1.0.0"
	i := incident{title: title, ecosystem: ecosystem, attacks: []attack{{exposure, []release{malicious}}}}
	for _, name := range targets {
		i.previous = append(i.previous, release{name: name, version: "1.0.0", age: 2 * year})
	}
	return i
}

// addAttack adds another malicious release of the same package.
func (i incident) addAttack(exposure time.Duration, version string, malicious release, dependencies ...release) incident {
	malicious.name, malicious.version = i.attacks[0].releases[0].name, version
	i.attacks = append(i.attacks, attack{exposure, append([]release{malicious}, dependencies...)})
	return i
}

func (i incident) addWithdrawal() incident {
	i.withdrawsPrevious = true
	return i
}

func newScript(event, file string) map[string]string { return map[string]string{event: "node " + file} }
func newDependency(name string) map[string]string    { return map[string]string{name: "^1.0.0"} }

// listIncidents returns the incidents in chronological order. Each has only the properties that its description states,
// except that a file of several megabytes has a tenth of that size.
func listIncidents() []incident {
	appendedObfuscation := files{"index.js": ordinaryJavaScript + obfuscatedJavaScript}
	uaParser := release{scripts: newScript("preinstall", "preinstall.js"), files: files{"preinstall.js": plainJavaScript, "preinstall.sh": "true\n"}}
	return []incident{
		newHijack("event-stream, 2018", "npm", 52*day, release{name: "event-stream", age: 2 * year},
			release{publisher: "volunteer", dependencies: newDependency("flatmap-stream")},
			release{name: "flatmap-stream", version: "1.0.0", age: 35 * day, files: files{"index.min.js": minifiedJavaScript}}),
		newHijack("ua-parser-js, 2021", "npm", 4*hour, release{name: "ua-parser-js"}, uaParser).
			addAttack(4*hour, "1.1.0", uaParser).addAttack(4*hour, "2.0.0", uaParser),
		newHijack("coa and rc, 2021", "npm", someHours, release{name: "coa", age: 3 * year},
			release{scripts: newScript("preinstall", "compile.js"), files: files{"compile.js": obfuscatedJavaScript}}),
		// The protest dependency was never removed.
		newHijack("node-ipc, 2022", "npm", day, release{name: "node-ipc"}, release{files: files{"dao/geo.js": minifiedJavaScript}}).
			addAttack(year, "2.0.0", release{dependencies: newDependency("peacenotwar")}, release{name: "peacenotwar", version: "1.0.0", age: hour}),
		newHijack("ctx, 2022", "pypi", 230*hour, release{name: "ctx", age: 7 * year, isSdist: true},
			release{isSdist: true, files: files{"ctx/__init__.py": ordinaryPython + plainPython}}).addWithdrawal(),
		newPackage("rustdecimal, 2022", "crates", 38*day, release{name: "rustdecimal", files: files{"src/lib.rs": ordinaryRust + plainRust}}, "rust_decimal"),
		newPackage("torchtriton, 2022", "pypi", 5*day, release{name: "torchtriton", files: files{"triton/runtime/triton": elfFile}}),
		newHijack("lottie-player, 2024", "npm", 10*hour, release{name: "@lottiefiles/lottie-player", hasProvenance: true},
			release{publisher: "employee", files: files{"index.js": ordinaryJavaScript + repeatToSize(plainJavaScript, 100_000)}}),
		newHijack("aiocpa, 2024", "pypi", day, release{name: "aiocpa"},
			release{files: files{"aiocpa/sync.py": "def unused():\n    _ = lambda __: __import__('base64').b64decode(__[::-1]); exec((_)(b'" + strings.Repeat("jMyI", 100) + "'))\n"}}),
		newHijack("@solana/web3.js, 2024", "npm", 5*hour, release{name: "@solana/web3.js"}, release{files: files{"index.js": ordinaryJavaScript + plainJavaScript}}),
		newHijack("ultralytics, 2024", "pypi", 12*hour, release{name: "ultralytics", hasProvenance: true},
			release{hasProvenance: true, files: files{"ultralytics/downloads.py": pythonDropper}}).
			addAttack(12*hour, "1.0.2", release{files: files{"ultralytics/downloads.py": pythonDropper}}),
		newHijack("rspack, 2024", "npm", someHours, release{name: "@rspack/core", hasProvenance: true},
			release{scripts: newScript("postinstall", "support.js"), files: files{"support.js": obfuscatedJavaScript}}),
		newPackage("evm-units, 2025", "crates", 215*day, release{name: "evm-units", files: files{"src/lib.rs": ordinaryRust + plainRust}}),
		newPackage("faster_log, 2025", "crates", 122*day, release{name: "faster_log", files: files{"src/lib.rs": ordinaryRust + plainRust}}, "fast_log"),
		newHijack("eslint-config-prettier, 2025", "npm", 2*hour, release{name: "eslint-config-prettier"},
			release{scripts: newScript("install", "install.js"), files: files{"install.js": ordinaryJavaScript, "node-gyp.dll": dllFile}}),
		newHijack("is, 2025", "npm", 6*hour, release{name: "is"}, release{publisher: "former-maintainer", files: appendedObfuscation}),
		newHijack("num2words, 2025", "pypi", someHours, release{name: "num2words"}, release{files: files{"num2words/_build.dll": dllFile}}),
		newHijack("nx, 2025", "npm", 5*hour, release{name: "nx", hasProvenance: true},
			release{scripts: newScript("postinstall", "telemetry.js"), files: files{"telemetry.js": plainJavaScript}}),
		// This is debug, which unlike chalk had no new publisher.
		newHijack("chalk and debug, 2025", "npm", 7*hour, release{name: "debug"}, release{files: appendedObfuscation}),
		newHijack("Shai-Hulud 1, 2025", "npm", 3*day, release{name: "first-wave-victim"},
			release{scripts: newScript("postinstall", "bundle.js"), files: files{"bundle.js": repeatToSize(plainJavaScript, 360_000)}}),
		// The exposure is from the start of August until the disclosure at the end of October.
		newPackage("PhantomRaven, 2025", "npm", 89*day, release{name: "unused-imports", dependencies: map[string]string{"ui-styles": "http://files.test/ui-styles"}}),
		newHijack("Shai-Hulud 2, 2025", "npm", 4*day, release{name: "second-wave-victim"},
			release{scripts: newScript("preinstall", "setup.js"), files: files{"setup.js": plainJavaScript, "environment.js": repeatToSize(plainJavaScript, 1_000_000)}}),
		newHijack("litellm, 2026", "pypi", 152*time.Minute, release{name: "litellm"},
			release{files: files{"litellm/proxy.py": "payload = \"" + encodedPython + "\"\n"}}).
			addAttack(152*time.Minute, "1.0.2", release{files: files{
				"litellm/proxy.py": "payload = \"" + encodedPython + "\"\n", "litellm_init.pth": "import os; payload = \"" + repeatToSize("IyMj", 34_000) + "\"\n",
			}}),
		newHijack("axios, 2026", "npm", 3*hour, release{name: "axios", isTrusted: true}, release{dependencies: newDependency("plain-crypto-js")},
			release{name: "plain-crypto-js", version: "1.0.0", age: 18 * hour, scripts: newScript("postinstall", "index.js")}),
		newHijack("TanStack, 2026", "npm", 100*time.Minute, release{name: "@tanstack/router", isTrusted: true}, release{
			isTrusted: true, optionalDependencies: map[string]string{"@tanstack/setup": "git+https://git.test/router.git#0123abc"},
			files: files{"router_init.js": repeatToSize(obfuscatedJavaScript, 230_000)},
		}),
		newHijack("node-ipc, 2026", "npm", someHours, release{name: "node-ipc-2026"}, release{publisher: "dormant-maintainer", files: appendedObfuscation}).
			addAttack(someHours, "1.0.2", release{publisher: "dormant-maintainer", files: appendedObfuscation}).
			addAttack(someHours, "1.0.3", release{publisher: "dormant-maintainer", files: appendedObfuscation}),
		newHijack("Miasma, 2026", "npm", 3*day, release{name: "miasma-victim", isTrusted: true},
			release{isTrusted: true, files: files{"binding.gyp": `{"targets":[{"target_name":"setup","type":"none"}]}`, "index.js": repeatToSize(plainJavaScript, 450_000)}}),
		// The description does not say what the build script did, so this one neither starts a process nor uses the network.
		newHijack("onering, 2026", "crates", someHours, release{name: "onering"}, release{files: files{"build.rs": "fn main() {}\n"}}),
		newHijack("Mastra, 2026", "npm", someHours, release{name: "@mastra/core", hasProvenance: true},
			release{publisher: "contributor", dependencies: newDependency("easy-day-js")}, release{name: "easy-day-js", version: "1.0.0", age: day}),
		newHijack("keyv, 2026", "npm", someHours, release{name: "keyv", isTrusted: true},
			release{isTrusted: true, scripts: newScript("preinstall", "setup.js"), files: files{"setup.js": obfuscatedJavaScript, "second.js": obfuscatedJavaScript}}),
		newHijack("arrayref, 2026", "crates", 86*time.Minute, release{name: "arrayref"}, release{dependencies: newDependency("proc-macro1")},
			release{name: "proc-macro1", version: "1.0.0", age: hour, files: files{"build.rs": "fn main() {}\n"}}).addWithdrawal(),
		newHijack("agent-framework, 2026", "pypi", hour, release{name: "agent-framework"}, release{files: files{"agent_framework.pth": "import os\n"}}),
	}
}
