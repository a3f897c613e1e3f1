package session

import (
	"errors"
	"fmt"
	"net"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"offing/internal/agent/egress"
	"offing/internal/ecosystem"
)

const javaOptionsName = "offing-java.options"

// formatJavaOptions returns the JVM options that select the trust store at storePath and the proxy at proxyAddress.
func formatJavaOptions(ecosystems *ecosystem.Set, storePath, proxyAddress string) string {
	host, port, _ := net.SplitHostPort(proxyAddress) // The address is that of a listener.
	options := []string{fmt.Sprintf(`-Djavax.net.ssl.trustStore="%s" -Dhttp.proxyHost=%s -Dhttp.proxyPort=%s -Dhttps.proxyHost=%[2]s -Dhttps.proxyPort=%[3]s`, storePath, host, port)}
	for _, redirect := range ecosystems.ListRedirects() {
		options = append(options, redirect.JavaOptions...)
	}
	return strings.Join(options, " ")
}

// writeJavaOptions writes a trust store and a file of JVM options to dir, and returns the Redirect.JavaVariables that
// select that file. The variables end up on a command line, which other users can read, so they do not contain password.
func writeJavaOptions(ecosystems *ecosystem.Set, store *egress.TrustStore, dir, proxyAddress, password string) (env []string, err error) {
	storePath, optionsPath := filepath.Join(dir, "ca.jks"), filepath.Join(dir, javaOptionsName)
	for _, redirect := range ecosystems.ListRedirects() {
		for _, name := range redirect.JavaVariables {
			// A JVM accepts one options file, so that of an enclosing "offing exec" is removed.
			inherited := slices.DeleteFunc(strings.Split(os.Getenv(name), " "), func(option string) bool { return strings.HasSuffix(option, javaOptionsName) })
			env = append(env, name+"="+strings.TrimSpace(strings.Join(inherited, " ")+" -XX:VMOptionsFile="+optionsPath))
		}
	}
	if env == nil {
		return nil, nil
	}
	options := fmt.Sprintf("%s -Dhttp.proxyUser=offing -Dhttp.proxyPassword=%s -Dhttps.proxyUser=offing -Dhttps.proxyPassword=%[2]s\n",
		formatJavaOptions(ecosystems, storePath, proxyAddress), password)
	return env, errors.Join(os.WriteFile(storePath, store.EncodeJavaKeyStore(), 0o644), os.WriteFile(optionsPath, []byte(options), 0o600))
}
