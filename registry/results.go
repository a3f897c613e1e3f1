package registry

// The types in this file are the results of package query. Their JSON fields are part of the public API, and
// ExceptionPlan is also part of the stored format.

import (
	"time"

	"offing/registry/policy"
	"offing/storage/digest"
)

// VersionVerdict is the verdict on one version, which is that of its least restricted file.
type VersionVerdict struct {
	Version   string      `json:"version"`
	Verdict   policy.Kind `json:"verdict"`
	Reason    string      `json:"reason"`
	Published time.Time   `json:"published,omitzero"`
	// Until is when the version leaves quarantine. It is zero unless Verdict is policy.Held.
	Until time.Time `json:"until,omitzero"`
}

// FileVerdict is the verdict on one file.
type FileVerdict struct {
	Name      string      `json:"name"`
	Digest    string      `json:"digest,omitempty"`
	Verdict   policy.Kind `json:"verdict"`
	Reason    string      `json:"reason"`
	Published time.Time   `json:"published,omitzero"`
	Until     time.Time   `json:"until,omitzero"`
}

// Explanation is the verdict on one version with its inputs. A version is allowed if any of its files is.
type Explanation struct {
	Package   string      `json:"package"`
	Version   string      `json:"version"`
	Verdict   policy.Kind `json:"verdict"`
	Reason    string      `json:"reason"`
	Published time.Time   `json:"published,omitzero"`
	// Until is when the version leaves quarantine. It is zero unless Verdict is policy.Held.
	Until time.Time `json:"until,omitzero"`
	// Advisories are the IDs of all advisories that affect the version, including those below the threshold.
	Advisories []string `json:"advisories"`
	// Signals are all results of release inspection, including a single weak signal. InspectionFailure is why they may
	// be incomplete.
	Signals           []policy.Signal `json:"signals"`
	InspectionFailure string          `json:"inspection_failure,omitempty"`
	NewestAllowed     string          `json:"newest_allowed"`
	// MinAge is the minimum age of the package in the caller's ring. Override is the ID of the override that sets it, if any.
	MinAge   string `json:"min_age,omitempty"`
	Override string `json:"override,omitempty"`
	// NextStep is what the caller can do about the denial. It is empty if the version is allowed.
	NextStep string            `json:"next_step,omitempty"`
	Contact  string            `json:"contact,omitempty"`
	Details  []policy.Advisory `json:"details,omitempty"`
	Files    []FileVerdict     `json:"files,omitempty"`
	// Hidden lists the versions with a hidden file, newest first. It is set only if the query named no version.
	Hidden []VersionVerdict `json:"hidden,omitempty"`
}

// CheckResult is the verdict on one pinned version.
type CheckResult struct {
	Spec
	// Verdict is empty if the version could not be evaluated. Reason then gives the cause.
	Verdict policy.Kind `json:"verdict,omitempty"`
	Reason  string      `json:"reason"`
	// Absent is true if upstream has never listed the version. Verdict is then empty unless an advisory denies it.
	Absent bool `json:"absent,omitzero"`
	// Undisclosed is true if the name may be private and was not sent to upstream. Verdict is then empty unless an
	// advisory or a block denies the version.
	Undisclosed bool `json:"undisclosed,omitzero"`
	// Pending is true if the query's context ended before the version was evaluated.
	Pending bool `json:"pending,omitzero"`
	// Waived is true if the version is allowed only by the exception or setting that Reason names.
	Waived bool `json:"waived,omitzero"`
	// AllowedByMode is true if the version is vulnerable, and report mode or a grace period allows it.
	AllowedByMode bool `json:"tolerated,omitzero"`
	// Until is when the version leaves quarantine. It is zero unless Verdict is policy.Held.
	Until time.Time `json:"until,omitzero"`
	// Advisories are the IDs of all advisories that affect the version, including those below the threshold.
	Advisories []string `json:"advisories,omitempty"`
	// Signals is empty unless they make the version suspicious, even if it is allowed.
	Signals []policy.Signal `json:"signals,omitempty"`
	// NearestAllowed is the allowed version to use instead of a denied one, if one exists.
	NearestAllowed string `json:"nearest_allowed,omitempty"`
	// DeniedFiles are the denied files of an allowed version.
	DeniedFiles []FileVerdict `json:"refused_files,omitempty"`
}

// NewestVersion is the highest allowed version in a range.
type NewestVersion struct {
	Package string `json:"package"`
	Range   string `json:"range,omitempty"`
	// Version is empty if no version in the range is allowed. It is a prerelease only if no stable version is allowed.
	Version    string `json:"newest_allowed"`
	Prerelease bool   `json:"prerelease,omitzero"`
	// Hidden are the most recent hidden versions in the range that are higher than Version.
	Hidden []VersionVerdict `json:"hidden,omitempty"`
}

// VersionDependencies lists the dependencies of one version.
type VersionDependencies struct {
	Dependencies []ListedDependency `json:"dependencies,omitempty"`
	// Failure states why the dependencies are unknown.
	Failure string `json:"failure,omitempty"`
}

// ListedDependency is the part of a Dependency that the API reports.
type ListedDependency struct {
	Name  string `json:"name"`
	Range string `json:"range,omitempty"`
	// IsExtra is true for an element of Manifest.Extras.
	IsExtra bool `json:"extra,omitzero"`
}

// VersionLocation has the upstream URLs of one version's files.
type VersionLocation struct {
	Files []FileLocation `json:"files,omitempty"`
	// OmitReason states why Files is empty or has no URLs.
	OmitReason string `json:"withheld,omitempty"`
	Private    bool   `json:"private,omitzero"`
}

// FileLocation is one file of a VersionLocation.
type FileLocation struct {
	// Name is the File.Name.
	Name   string        `json:"name"`
	Digest digest.Digest `json:"digest,omitempty"`
	URL    string        `json:"url,omitempty"`
}

// WarmResult reports which files of one version are in the store. Only an allowed version is fetched.
type WarmResult struct {
	CheckResult
	// FetchedCount is the number of files and sidecars that were downloaded, and PresentCount the number that were
	// already stored.
	FetchedCount int `json:"fetched"`
	PresentCount int `json:"present"`
	// Failure states why an allowed version is not completely stored.
	Failure string `json:"failure,omitempty"`
}

// ExceptionPlan lists the grants that one or more versions need in order to install, for an approver to review.
type ExceptionPlan struct {
	// Versions starts with the requested versions. The others, which have a NeededBy, are their dependencies that are
	// below the minimum age.
	Versions []*PlannedVersion `json:"versions"`
	// Blockers describe the dependencies that the exception cannot allow or that could not be evaluated.
	Blockers []string `json:"obstacles,omitempty"`
}

// ListRequested returns the versions that were requested, without their dependencies.
func (p *ExceptionPlan) ListRequested() (specs []Spec) {
	for _, v := range p.Versions {
		if v.NeededBy == "" {
			specs = append(specs, v.GetSpec())
		}
	}
	return specs
}

// PlannedVersion is one version of an ExceptionPlan.
type PlannedVersion struct {
	// Grant waives every finding that an exception can waive. It has no causes if there are no such findings.
	policy.Grant
	Verdict    policy.Kind       `json:"verdict"`
	Reason     string            `json:"reason"`
	Published  time.Time         `json:"published,omitzero"`
	Advisories []policy.Advisory `json:"advisories,omitempty"`
	// IsDenied is true if some file is currently denied or served only to lockfiles.
	IsDenied bool `json:"refused,omitzero"`
	// IsAllowedByMode is true if report mode or a grace period waives a finding against some file.
	IsAllowedByMode bool `json:"-"`
	// IsDelivered is true if the mirror has delivered the version, and no file has been added or replaced since.
	IsDelivered bool `json:"-"`
	// EligibleAt is when the last file reaches the minimum age in all rings of the plan.
	EligibleAt time.Time `json:"matures"`
	NeededBy   string    `json:"needed_by,omitempty"`
	// IsNewDependency is true if the version before NeededBy did not depend on this package.
	IsNewDependency bool `json:"new,omitzero"`
	// PreviousVersion is the highest allowed version below this one, if any. The following fields compare with it.
	PreviousVersion   string   `json:"previous,omitempty"`
	NewDependencies   []string `json:"new_dependencies,omitempty"`
	InstallScript     bool     `json:"install_script,omitzero"`
	AddsInstallScript bool     `json:"adds_install_script,omitzero"`
}

// GetSpec returns the package and version.
func (v *PlannedVersion) GetSpec() Spec { return Spec{v.Package, v.Version} }
