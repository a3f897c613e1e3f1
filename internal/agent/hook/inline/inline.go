// Package inline scans the code that an interpreter receives in an argument or on standard input, and reports the
// sensitive functions that it uses. The scan is lexical, so it misses a name that the code computes at run time.
package inline

import (
	"cmp"
	"slices"
	"strings"

	"offing/internal/lib/shell"
)

// Findings is the result of scanning one program.
type Findings struct {
	// EscapeName is the first identifier with which the code starts a process or opens a socket, or "".
	EscapeName string
	// StartsProcess is true if any such identifier starts a process.
	StartsProcess bool
	// Evaluates is true if the code runs a string as code, and Decodes if it decodes data.
	Evaluates, Decodes bool
	// Writes is true if the code may modify a file.
	Writes bool
	// Strings holds the code's string literals.
	Strings []string
}

// networkNames are the escapes, and the modules before the dot of an escape, that can only use the network. Any other
// escape is assumed to start a process.
const networkNames = "fetch XMLHttpRequest WebSocket net tls dgram http https http2 undici axios node-fetch got ws socket socketserver " +
	"urlopen urllib HTTPConnection HTTPSConnection HTTPServer ThreadingHTTPServer open_connection create_connection create_server " +
	"start_server requests httpx urllib3 aiohttp websockets Net TCPSocket TCPServer net/http HTTP curl_init fsockopen"

// addEscape records that the code starts a process or opens a socket with name, unless that is empty.
func (f *Findings) addEscape(name string) {
	module, _, _ := strings.Cut(strings.TrimPrefix(name, "node:"), ".")
	f.EscapeName = cmp.Or(f.EscapeName, name)
	f.StartsProcess = f.StartsProcess || name != "" && !shell.IsOneOf(module, networkNames)
}

// identifierSet lists the identifiers that start a process or open a socket in one language. Each field is
// space-separated.
type identifierSet struct {
	// escapes match at any occurrence, and calls only where they are called.
	escapes, calls string
	// modules match where they are imported by a string literal.
	modules string
	// clients match only if one of methods also occurs in the code.
	clients, methods string
}

func getIdentifierSet(language string) identifierSet {
	switch language {
	case "python":
		const modules = "subprocess pexpect socketserver smtplib ftplib telnetlib poplib imaplib paramiko"
		return identifierSet{
			escapes: modules + " popen posix_spawn posix_spawnp forkpty execl execle execlp execlpe execv execve execvp execvpe " +
				"spawnl spawnlp spawnv spawnve spawnvp startfile create_subprocess_exec create_subprocess_shell urlopen urlretrieve " +
				"build_opener HTTPConnection HTTPSConnection HTTPServer ThreadingHTTPServer open_connection create_connection create_server start_server",
			modules: modules + " socket pty urllib.request http.client requests",
			clients: "socket pty os posix requests httpx urllib3 aiohttp websockets pip",
		}
	case "node":
		return identifierSet{
			escapes: "child_process XMLHttpRequest WebSocket",
			calls:   "fetch",
			modules: "child_process net tls dgram http https http2 cluster undici axios node-fetch got ws execa shelljs",
			clients: "Bun Deno net tls dgram http https",
			methods: "spawn spawnSync $ Command run connect createConnection createServer createSocket listen serve get request",
		}
	case "perl":
		return identifierSet{escapes: "Socket LWP Open2 Open3 readpipe", calls: "system exec fork socket qx",
			modules: "Socket IO::Socket IO::Socket::INET LWP LWP::Simple LWP::UserAgent HTTP::Tiny IPC::Open2 IPC::Open3 Net::FTP",
			clients: "HTTP", methods: "Tiny"}
	case "ruby":
		return identifierSet{escapes: "Open3 PTY TCPSocket TCPServer UDPSocket UNIXSocket popen", calls: "system exec spawn fork",
			modules: "open3 open-uri net/http pty", clients: "Net Socket", methods: "HTTP FTP tcp new"}
	case "php":
		return identifierSet{calls: "system exec shell_exec passthru popen proc_open pcntl_exec fsockopen socket_create " +
			"stream_socket_client stream_socket_server curl_init"}
	case "lua":
		return identifierSet{calls: "execute popen", modules: "socket socket.http"}
	case "awk":
		return identifierSet{calls: "system"}
	case "powershell":
		return identifierSet{escapes: "iex iwr irm webclient tcpclient", clients: "invoke start", methods: "expression webrequest restmethod process"}
	}
	return identifierSet{calls: "system system2 exec run socket socketConnection download", clients: "shell", methods: "script"}
}

// getPythonMethods returns the members of module that start a process or open a socket.
func getPythonMethods(module string) string {
	switch module {
	case "os", "posix":
		return "system fork"
	case "pip":
		return "main"
	case "pty":
		return "spawn fork"
	case "socket":
		return "socketpair connect connect_ex bind sendto AF_INET AF_INET6 AF_UNIX"
	}
	return "get post put patch delete head request stream Session session Client AsyncClient ClientSession PoolManager connect"
}

// ScanCode scans code. language is a value of shell.InlineCode.Language.
func ScanCode(language, code string) Findings {
	if language == "powershell" {
		code = strings.ToLower(code)
	}
	tokens := tokenizeCode(language, code)
	findings := scanTokens(language, tokens)
	if findings.Evaluates {
		for _, text := range findings.Strings {
			findings.addEscape(scanTokens(language, tokenizeCode(language, text)).EscapeName)
		}
	}
	return findings
}

func scanTokens(language string, tokens []token) (findings Findings) {
	identifiers := getIdentifierSet(language)
	at := func(i int) token {
		if i < 0 || i >= len(tokens) {
			return token{tokenSymbol, ""}
		}
		return tokens[i]
	}
	names, clients := map[string]bool{}, map[string]bool{}
	for i, current := range tokens {
		before, after := at(i-1), at(i+1)
		escapes := false
		switch current.kind {
		case tokenBacktick:
			escapes, current.text = true, "`…`"
		case tokenString:
			findings.Strings = append(findings.Strings, current.text)
			loader := before
			if before.text == "(" {
				loader = at(i - 2)
			}
			if loader.kind == tokenIdentifier && shell.IsOneOf(loader.text, "require import from __import__ import_module getBuiltinModule") {
				escapes = shell.IsOneOf(strings.TrimPrefix(current.text, "node:"), identifiers.modules)
				clients[current.text] = clients[current.text] || shell.IsOneOf(current.text, identifiers.clients)
			}
			if at(i-3).text == "getattr" || at(i-4).text == "getattr" {
				names[current.text] = true
			}
			escapes = escapes || opensByName(language, current.text, tokens[max(0, i-4):i], tokens[i+1:min(len(tokens), i+3)])
			findings.Writes = findings.Writes || before.kind == tokenSymbol && shell.IsOneOf(before.text, ", = (") && shell.IsOneOf(current.text, "w a wb ab w+ a+ r+ wt > >>")
			findings.Decodes = findings.Decodes || shell.IsOneOf(current.text, "base64 hex rot13 rot_13")
		case tokenIdentifier:
			variable := before.kind == tokenSymbol && shell.IsOneOf(before.text, "$ @")
			if variable || before.text == "." && at(i-2).text == "platform" {
				continue
			}
			called := after.text == "(" || !shell.IsOneOf(language, "node php lua awk other") &&
				(after.kind != tokenSymbol || shell.IsOneOf(after.text, "$ @ ;") || current.text == "qx")
			escapes = shell.IsOneOf(current.text, identifiers.escapes) || called && shell.IsOneOf(current.text, identifiers.calls) ||
				language == "ruby" && before.text == "%" && current.text == "x" ||
				language == "python" && current.text == "socket" && after.text == "("
			names[current.text] = true
			clients[current.text] = clients[current.text] || shell.IsOneOf(current.text, identifiers.clients)
			findings.Evaluates = findings.Evaluates || shell.IsOneOf(current.text, "eval Function runInThisContext runInNewContext instance_eval loadstring") ||
				language == "python" && current.text == "exec"
			findings.Decodes = findings.Decodes || shell.IsOneOf(current.text,
				"b64decode urlsafe_b64decode b32decode b85decode a85decode decodebytes unhexlify fromhex decompress atob decode_base64 decode64 base64_decode")
			findings.Writes = findings.Writes || shell.IsOneOf(current.text, "write_text write_bytes unlink remove rename rmtree move copy copyfile chmod truncate "+
				"writeFile writeFileSync appendFile appendFileSync createWriteStream unlinkSync rm rmSync renameSync copyFileSync file_put_contents writeTextFileSync") ||
				current.text == "write" && shell.IsOneOf(at(i-2).text, "File IO Bun")
		case tokenSymbol:
			names[current.text] = names[current.text] || before.text == "."
		}
		if escapes {
			findings.addEscape(current.text)
		}
	}
	for client := range strings.FieldsSeq(identifiers.clients) {
		methods := identifiers.methods
		if language == "python" {
			methods = getPythonMethods(client)
		}
		for method := range strings.FieldsSeq(methods) {
			if clients[client] && names[method] {
				findings.addEscape(client + "." + method)
			}
		}
	}
	return findings
}

// opensByName reports whether the string literal text makes a file operation open a pipe or a socket. before and after
// are the adjacent tokens.
func opensByName(language, text string, before, after []token) bool {
	follows := func(names string) bool {
		return slices.ContainsFunc(before, func(t token) bool { return t.kind == tokenIdentifier && shell.IsOneOf(t.text, names) })
	}
	switch text = strings.TrimSpace(text); language {
	case "awk":
		piped := len(before) > 1 && before[len(before)-1] == token{tokenSymbol, "|"} && before[len(before)-2] != token{tokenSymbol, "|"}
		return strings.HasPrefix(text, "/inet") || piped || len(after) == 2 && after[0].text == "|" && after[1].text == "getline"
	case "perl", "ruby":
		return follows("open") && (strings.HasPrefix(text, "|") || strings.HasSuffix(text, "|"))
	case "php":
		return follows("file_get_contents fopen copy readfile include require") && strings.HasPrefix(text, "http") && strings.Contains(text, "://")
	}
	return false
}
