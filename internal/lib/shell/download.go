package shell

import (
	"cmp"
	"path"
	"slices"
	"strings"
)

// traceDownloader handles programs that download from the network, and reports whether c is one.
func (t *tracer) traceDownloader(c *Command) bool {
	var parsed Arguments
	var outputs []string
	dir, body, keepsName := "", "", false
	switch c.Name {
	case "curl":
		parsed = Grammar{Short: "AbcCdDeEFHKmoPQrtTuUwxXyYz", Long: "output output-dir url header data data-raw data-binary " +
			"data-urlencode json form user user-agent referer request proxy noproxy cookie cookie-jar dump-header write-out " +
			"upload-file max-time connect-timeout retry retry-delay cacert cert key config proto resolve range"}.ParseArgs(c.Args)
		parsed.Operands = append(parsed.Operands, parsed.GetValues("--url")...)
		outputs, dir = parsed.GetValues("-o --output"), parsed.GetValue("--output-dir")
		keepsName = parsed.HasOption("-O --remote-name --remote-name-all")
		for _, sent := range parsed.GetValues("-H -K --header") {
			t.recordAccess(sent[strings.LastIndexAny(sent, "@<")+1:], Read)
		}
		for _, sent := range parsed.GetValues("-d -F -T --data --data-raw --data-binary --data-urlencode --json --form --upload-file") {
			name, _, _ := strings.Cut(sent[strings.LastIndexAny(sent, "@<")+1:], ";") // A form field may end in ";type=…".
			body = deriveOutput(body, sent, t.readFile(name))
		}
	case "wget", "wget2":
		parsed = Grammar{Short: "OoaPiUtTweQlARDB", Long: "output-document output-file directory-prefix input-file header " +
			"user-agent referer post-data post-file body-data body-file tries timeout user password"}.ParseArgs(c.Args)
		outputs = parsed.GetValues("-O --output-document")
		if keepsName = len(outputs) == 0; keepsName {
			dir = parsed.GetValue("-P --directory-prefix")
		}
		t.accessFiles(parsed.GetValues("-i --input-file"), Read)
		body = t.accessFiles(parsed.GetValues("--post-file --body-file"), Read) + parsed.GetValue("--post-data --body-data")
	case "aria2c", "axel", "fetch", "lwp-download", "wcurl":
		parsed = Grammar{Short: "odxsn", Long: "out output dir"}.ParseArgs(c.Args)
		outputs, dir = parsed.GetValues("-o --out --output"), parsed.GetValue("-d --dir")
		keepsName = len(outputs) == 0
	case "http", "https", "xh", "xhs", "curlie", "httpx", "lwp-request", "get", "lynx", "w3m", "links", "elinks":
		parsed = Grammar{Short: "oa", Long: "output auth"}.ParseArgs(c.Args)
		outputs = parsed.GetValues("-o --output")
		keepsName, body = len(outputs) == 0 && parsed.HasOption("--download"), c.Stdin
	case "nc", "ncat", "netcat", "socat", "telnet":
		parsed = Grammar{Short: "ecpwsiqxX", Long: "exec sh-exec"}.ParseArgs(c.Args)
		if body = c.Stdin; parsed.HasOption("-e --exec --sh-exec") || IsOneOf(NormalizeProgramName(parsed.GetValue("-c")), shells) || slices.ContainsFunc(parsed.Operands, runsShell) {
			t.recordUntrustedRun(c.Name)
		}
	case "gh", "aws", "gsutil":
		if HasAnyOf(c.Args[:min(2, len(c.Args))], "api gist cat") || getLastWord(c.Args) == "-" {
			t.writeStdout(Downloaded)
		}
		return false
	default:
		return false
	}

	t.Downloads = append(t.Downloads, parsed.Operands...)
	if body != "" {
		t.Uploads = append(t.Uploads, Upload{parsed.Operands, body})
	}
	if keepsName {
		for _, address := range parsed.Operands {
			address, _, _ = strings.Cut(address, "?")
			outputs = append(outputs, path.Base(address))
		}
	}
	for _, output := range outputs {
		if output == "-" || output == "/dev/stdout" {
			t.writeStdout(Downloaded)
		} else {
			t.writeFile(ResolvePath(c.ResolvePath(dir), output), Downloaded)
		}
	}
	if len(outputs) < len(parsed.Operands) || len(outputs) == 0 {
		t.writeStdout(Downloaded)
	}
	return true
}

// runsShell reports whether address, a socat address, starts a shell.
func runsShell(address string) bool {
	kind, program, _ := strings.Cut(strings.ToLower(address), ":")
	program, _, _ = strings.Cut(strings.ReplaceAll(program, ",", " "), " ")
	return IsOneOf(kind, "exec system") && IsOneOf(NormalizeProgramName(program), shells)
}

// traceDecoder handles programs that decode, decrypt or decompress, since their output may be obfuscated code. It
// reports whether c does so.
func (t *tracer) traceDecoder(c *Command) bool {
	parsed := Grammar{Short: "o", Long: "output"}.ParseArgs(c.Args)
	output, decodes := parsed.GetValue("-o --output"), false
	switch c.Name {
	case "base64", "base32", "basenc", "gbase64", "gpg", "age":
		decodes = parsed.HasOption("-d -D --decode --decrypt")
	case "xxd":
		decodes, output = parsed.HasOption("-r"), parsed.GetOperand(1)
	case "openssl":
		decodes, output = HasAnyOf(c.Args, "-d -decrypt s_client"), ""
		if i := slices.Index(c.Args, "-out"); i >= 0 && i+1 < len(c.Args) {
			output = c.Args[i+1]
		}
	case "uudecode", "rev", "zcat", "gzcat", "bzcat", "xzcat", "zstdcat":
		decodes = true
	case "tr":
		decodes = slices.ContainsFunc(c.Args, func(arg string) bool { return strings.Contains(strings.ToLower(arg), "n-za-m") })
	case "gzip", "gunzip", "bzip2", "bunzip2", "xz", "unxz", "zstd", "unzstd":
		decodes = parsed.HasOption("-d --decompress") || strings.Contains(c.Name, "un")
		if decodes && len(parsed.Operands) > 0 && !parsed.HasOption("-c --stdout") {
			for _, name := range parsed.Operands {
				t.writeFile(cmp.Or(output, strings.TrimSuffix(name, path.Ext(name))), deriveOutput(t.readFile(name)))
			}
			return true
		}
	}
	if !decodes {
		return false
	}
	if text := t.accessFiles(parsed.Operands, Read) + Decoded; output == "" || output == "-" || output == "/dev/stdout" {
		t.writeStdout(text)
	} else {
		t.writeFile(output, text)
	}
	return true
}
