package policy

import (
	"fmt"
	"slices"
	"strings"
)

// SignalID names one kind of evidence that a release is hijacked or malicious.
type SignalID = string

// The strong signals, each of which makes a release suspicious.
const (
	SignalInstallScript    SignalID = "install-script"
	SignalRemoteDependency SignalID = "remote-dependency"
	SignalYoungDependency  SignalID = "young-dependency"
	SignalProvenanceLost   SignalID = "provenance-lost"
	SignalConfusableName   SignalID = "confusable-name"
	SignalManifestMismatch SignalID = "manifest-mismatch"
	SignalStartupCode      SignalID = "startup-code"
	SignalBuildScript      SignalID = "build-script"
	SignalObfuscation      SignalID = "obfuscation"
	SignalAmbiguousArchive SignalID = "ambiguous-archive"
	SignalIncompleteScan   SignalID = "incomplete-scan"
)

// The weak signals, any two of which make a release suspicious.
const (
	SignalNewPackage        SignalID = "new-package"
	SignalNewPublisher      SignalID = "new-publisher"
	SignalDormantPackage    SignalID = "dormant-package"
	SignalRepositoryChanged SignalID = "repository-changed"
	SignalScriptChanged     SignalID = "script-changed"
	SignalSourceOnly        SignalID = "source-only"
	SignalYoungSibling      SignalID = "young-sibling"
	SignalYankedVersions    SignalID = "yanked-versions"
	SignalSizeJump          SignalID = "size-jump"
	SignalNativeExecutable  SignalID = "native-executable"
)

var weakSignals = []SignalID{
	SignalNewPackage, SignalNewPublisher, SignalDormantPackage, SignalRepositoryChanged, SignalScriptChanged, SignalSourceOnly,
	SignalYoungSibling, SignalYankedVersions, SignalSizeJump, SignalNativeExecutable,
}

// Signal is one piece of evidence against a release. It is part of the public API and of the stored format. Detail and
// File may contain text from the package.
type Signal struct {
	ID SignalID `json:"id"`
	// Detail is a clause whose subject is the release, such as "adds a postinstall script".
	Detail string `json:"detail"`
	// File is a path in the archive, and Line a line number in that file. Both are optional.
	File string `json:"file,omitempty"`
	Line int    `json:"line,omitzero"`
}

// IsStrong reports whether the signal makes a release suspicious by itself.
func (s Signal) IsStrong() bool { return !slices.Contains(weakSignals, s.ID) }

// String returns the ID, the detail and the location.
func (s Signal) String() string {
	switch {
	case s.File == "":
		return s.ID + ": " + s.Detail
	case s.Line == 0:
		return fmt.Sprintf("%s: %s, in %s", s.ID, s.Detail, s.File)
	default:
		return fmt.Sprintf("%s: %s, at %s:%d", s.ID, s.Detail, s.File, s.Line)
	}
}

// IsSuspicious reports whether signals include a strong signal, or two weak signals with different IDs.
func IsSuspicious(signals []Signal) bool {
	return slices.ContainsFunc(signals, func(s Signal) bool { return s.IsStrong() || s.ID != signals[0].ID })
}

// joinSignalIDs returns the distinct IDs of signals, sorted and separated by commas.
func joinSignalIDs(signals []Signal) string {
	ids := make([]string, len(signals))
	for i, signal := range signals {
		ids[i] = signal.ID
	}
	slices.Sort(ids)
	return strings.Join(slices.Compact(ids), ",")
}
