package crates

import (
	"bytes"
	"iter"
	"slices"

	"offing/internal/lib/ascii"
	"offing/registry"
	"offing/registry/policy"
)

// rustSource is what inspection retains of a Rust file.
type rustSource struct {
	// findings apply only if the file is compiled into a build script or a procedural macro.
	findings []registry.ArchiveFinding
	// references are the names in "mod NAME;", and the string literals that end in ".rs".
	references []string
}

// maxReferenceCount limits the references of all files together, and maxReferenceLength one of them.
const maxReferenceCount, maxReferenceLength = 100_000, 255

// capabilities are what build-time code can do beyond generating files, with the text that shows each.
var capabilities = []struct {
	kind    string
	markers []string
}{
	{"adds build-time code that starts a process", []string{"Command::new", "Command as ", "libc::system", "libc::exec", "duct::", "xshell::"}},
	{"adds build-time code that uses the network", []string{"TcpStream", "UdpSocket", "reqwest::", "ureq::", "curl::", "attohttpc::", "minreq::", "isahc::", `"curl"`, `"wget"`}},
}

// parseRustSource searches the text of a Rust file. It does not expand macros or resolve imports.
func parseRustSource(filePath string, content []byte) (source rustSource) {
	for _, capability := range capabilities {
		if offset := findFirstMarker(content, capability.markers); offset >= 0 {
			line, _, _ := bytes.Cut(content[offset:min(len(content), offset+maxReferenceLength)], []byte("\n"))
			source.findings = append(source.findings, registry.ArchiveFinding{
				SignalID: policy.SignalBuildScript, Kind: capability.kind, Excerpt: string(line),
				File: filePath, Line: 1 + bytes.Count(content[:offset], []byte("\n")),
			})
		}
	}
	for offset := range iterateOffsets(content, "mod ") {
		declaration := content[offset+len("mod "):]
		name, _, ok := bytes.Cut(declaration[:min(len(declaration), maxReferenceLength)], []byte(";"))
		if name = bytes.TrimPrefix(bytes.TrimSpace(name), []byte("r#")); ok && !bytes.ContainsFunc(name, isNotIdentifier) && len(source.references) <= maxReferenceCount {
			source.references = append(source.references, string(name))
		}
	}
	for offset := range iterateOffsets(content, `.rs"`) {
		if _, name, ok := bytes.CutLast(content[max(0, offset-maxReferenceLength):offset+len(".rs")], []byte(`"`)); ok && len(source.references) <= maxReferenceCount {
			source.references = append(source.references, string(name))
		}
	}
	return source
}

func isNotIdentifier(r rune) bool { return r > 0x7f || r != '_' && !ascii.IsAlphanumeric(byte(r)) }

// findFirstMarker returns the offset of an occurrence of one of markers that is neither on a comment line nor a
// call of the compiler, or -1.
func findFirstMarker(content []byte, markers []string) int {
	for _, marker := range markers {
		for offset := range iterateOffsets(content, marker) {
			before := content[max(0, offset-maxReferenceLength):offset]
			if !bytes.HasPrefix(bytes.TrimSpace(before[bytes.LastIndexByte(before, '\n')+1:]), []byte("//")) && !isCompilerCall(content[offset:]) {
				return offset
			}
		}
	}
	return -1
}

// isCompilerCall reports whether text starts with a Command::new whose argument is named after rustc or its wrapper.
// Many build scripts run the compiler to learn its version.
func isCompilerCall(text []byte) bool {
	argument, isCall := bytes.CutPrefix(text[:min(len(text), maxReferenceLength)], []byte("Command::new("))
	argument, _, _ = bytes.Cut(argument, []byte(")"))
	return isCall && slices.ContainsFunc([]string{"rustc", "RUSTC", "wrapper"}, func(name string) bool { return bytes.Contains(argument, []byte(name)) })
}

// iterateOffsets yields the offset of each occurrence of text in content.
func iterateOffsets(content []byte, text string) iter.Seq[int] {
	return func(yield func(int) bool) {
		for offset := 0; ; offset += len(text) {
			index := bytes.Index(content[offset:], []byte(text))
			if offset += index; index < 0 || !yield(offset) {
				return
			}
		}
	}
}
