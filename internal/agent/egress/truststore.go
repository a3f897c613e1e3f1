package egress

import (
	"crypto/sha1"
	"encoding/binary"
	"encoding/pem"
	"fmt"
	"iter"
	"os"
	"slices"
	"strconv"
	"strings"

	"offing/internal/ecosystem"
	"offing/internal/lib/textfile"
)

const certificateBlockType = "CERTIFICATE"

// generalTrustVariables are read by OpenSSL, Go, Python and uv; by curl; and by git.
var generalTrustVariables = []ecosystem.TrustVariable{{Name: "SSL_CERT_FILE"}, {Name: "CURL_CA_BUNDLE"}, {Name: "GIT_SSL_CAINFO"}}

// TrustStore has the files that make programs trust an Authority in addition to the CAs that they already trust.
type TrustStore struct {
	// Files maps absolute paths to their content. The caller creates them.
	Files map[string][]byte
	// Env has the NAME=value pairs that select those files.
	Env []string
	// Bundle has the system's CA certificates and the Authority's, in PEM. SystemPath is the file from which the
	// former were read, or empty if there is none.
	Bundle     []byte
	SystemPath string
}

// BuildTrustStore returns the trust files for a, with paths that start with pathPrefix. If user or project has selected
// a file for a variable, that file's certificates take the place of the system's.
func (a *Authority) BuildTrustStore(ecosystems *ecosystem.Set, pathPrefix string, user ecosystem.User, project ecosystem.Project) (*TrustStore, error) {
	systemPath, roots := readSystemRoots()
	store := &TrustStore{Files: map[string][]byte{}, Bundle: slices.Concat(roots, []byte("\n"), a.EncodeCertificate()), SystemPath: systemPath}
	variables := slices.Clone(generalTrustVariables)
	for _, redirect := range ecosystems.ListRedirects() {
		variables = append(variables, redirect.TrustVariables...)
	}
	pathsBySource := map[string]string{}
	for _, variable := range variables {
		source, ok := selectSourceFile(variable, user, project)
		if !ok {
			continue
		}
		if pathsBySource[source] == "" {
			content := store.Bundle
			if source != systemSource {
				certificates, err := readCertificates(source)
				if err != nil {
					return nil, fmt.Errorf("%s: %w", variable.Name, err)
				}
				content = append(certificates, a.EncodeCertificate()...)
			}
			pathsBySource[source] = pathPrefix + "ca-" + strconv.Itoa(len(store.Files)) + ".pem"
			store.Files[pathsBySource[source]] = content
		}
		store.Env = append(store.Env, variable.Name+"="+pathsBySource[source])
	}
	return store, nil
}

// systemSource is the result of selectSourceFile for the system's certificates. It is not a valid path.
const systemSource = "\x00"

// selectSourceFile returns the file whose certificates variable must keep, which is "" if there is none. ok is false if
// the variable must not be set.
func selectSourceFile(variable ecosystem.TrustVariable, user ecosystem.User, project ecosystem.Project) (source string, ok bool) {
	if source = user.Getenv(variable.Name); source == "" && variable.FindConfiguredFile != nil {
		source = variable.FindConfiguredFile(user, project)
	}
	switch {
	case isRegularFile(source):
		return source, true
	case variable.IsOverride || variable.IsAdditive:
		return "", variable.IsAdditive
	case isRegularFile(user.Getenv("SSL_CERT_FILE")):
		return user.Getenv("SSL_CERT_FILE"), true
	}
	return systemSource, true
}

func isRegularFile(path string) bool {
	info, err := os.Stat(path)
	return err == nil && info.Mode().IsRegular()
}

// readCertificates returns the certificates in the PEM file at path, without any other content such as a private key.
// It returns nil if path is empty.
func readCertificates(path string) (certificates []byte, err error) {
	if path == "" {
		return nil, nil
	}
	text, err := textfile.DecodeText(ecosystem.ReadRegularFile(path))
	for block := range iterateCertificates(text) {
		certificates = append(certificates, pem.EncodeToMemory(block)...)
	}
	return certificates, err
}

func iterateCertificates(text []byte) iter.Seq[*pem.Block] {
	return func(yield func(*pem.Block) bool) {
		for block, rest := pem.Decode(text); block != nil; block, rest = pem.Decode(rest) {
			if strings.HasSuffix(block.Type, certificateBlockType) && !yield(block) { // OpenSSL also has TRUSTED CERTIFICATE.
				return
			}
		}
	}
}

// EncodeJavaKeyStore returns s.Bundle in the JKS format, with Java's default password. Every Java release reads that
// format, and encoding PKCS #12 would add several milliseconds to the start of each session.
func (s *TrustStore) EncodeJavaKeyStore() []byte {
	const magic, version, trustedCertificateTag, password = 0xfeedfeed, 2, 2, "changeit"
	order := binary.BigEndian
	appendString := func(data []byte, text string) []byte {
		return append(order.AppendUint16(data, uint16(len(text))), text...)
	}
	data := order.AppendUint32(order.AppendUint32(make([]byte, 0, len(s.Bundle)), magic), version)
	countOffset, entryCount := len(data), 0
	data = order.AppendUint32(data, 0)
	for block := range iterateCertificates(s.Bundle) {
		if block.Type == certificateBlockType {
			entryCount++
			data = appendString(order.AppendUint32(data, trustedCertificateTag), strconv.Itoa(entryCount))
			data = appendString(order.AppendUint64(data, 0), "X.509") // The zero is the creation time.
			data = append(order.AppendUint32(data, uint32(len(block.Bytes))), block.Bytes...)
		}
	}
	order.PutUint32(data[countOffset:], uint32(entryCount))
	checksum := sha1.New()
	for _, char := range password {
		checksum.Write(order.AppendUint16(nil, uint16(char)))
	}
	checksum.Write([]byte("Mighty Aphrodite")) // The format's constant salt.
	checksum.Write(data)
	return checksum.Sum(data)
}
