package integration

import (
	"context"
	"fmt"
	"os/exec"
	"strings"
	"sync"
	"time"

	"github.com/Masterminds/semver/v3"
)

const (
	versionTimeout = 5 * time.Second
	// versionCacheTTL limits how often the watchdog starts an agent to read its version.
	versionCacheTTL = time.Minute
)

// versionCache maps the path of an agent's executable to its cachedVersion.
var versionCache sync.Map

type cachedVersion struct {
	version *semver.Version
	expires time.Time
}

// findVersionBlocker returns a description of the problem if the agent on PATH is older than its minUserHookVersion.
// Otherwise, or if the version is unknown, it returns "".
func (a *CodingAgent) findVersionBlocker() string {
	if a.minUserHookVersion == "" {
		return ""
	}
	program, err := exec.LookPath(string(a.Name))
	if err != nil {
		return ""
	}
	// A build from source reports 0.0.0.
	version := readVersion(program)
	if version == nil || version.String() == "0.0.0" || !version.LessThan(semver.MustParse(a.minUserHookVersion)) {
		return ""
	}
	return fmt.Sprintf("%s is %s %s, which skips the hook; upgrade it to %s or later", program, a.Title, version, a.minUserHookVersion)
}

// readVersion returns the first version number that `program --version` prints, or nil.
func readVersion(program string) (version *semver.Version) {
	if cached, ok := versionCache.Load(program); ok && time.Now().Before(cached.(cachedVersion).expires) {
		return cached.(cachedVersion).version
	}
	ctx, cancel := context.WithTimeout(context.Background(), versionTimeout)
	defer cancel()
	cmd := exec.CommandContext(ctx, program, "--version")
	cmd.WaitDelay = time.Second
	output, _ := cmd.Output() // After a failure, the output has no version.
	for word := range strings.FieldsSeq(string(output)) {
		if version, _ = semver.StrictNewVersion(word); version != nil {
			break
		}
	}
	versionCache.Store(program, cachedVersion{version, time.Now().Add(versionCacheTTL)})
	return version
}
