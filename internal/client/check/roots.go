package check

import (
	"cmp"
	"context"
	"fmt"
	"os"
	"slices"
	"strings"

	"offing/internal/api"
	"offing/internal/ecosystem"
	"offing/internal/ecosystem/lockfile"
	"offing/registry"
	"offing/registry/policy"
	"offing/storage/digest"
)

// registryRoots has the root URLs of the mirror and of the public upstreams, to classify the URLs in a lockfile.
type registryRoots struct {
	mirror, public []string
	// publicHosts are Options.PublicHosts.
	publicHosts []string
	// hosts identifies the public registries' other hosts, which "offing exec" redirects. It may be nil.
	hosts *ecosystem.HostResolver
	// digestMismatches marks the third-party entries whose digest differs from that of upstream's file of the same name.
	digestMismatches map[*lockfile.Entry]bool
}

// classifyEntries sets the ThirdPartySource of each entry of files, and returns the roots that it used.
func classifyEntries(ctx context.Context, client *api.Client, ecosystems *ecosystem.Set, publicHosts []string, files []*lockfile.File) (*registryRoots, error) {
	r := &registryRoots{mirror: []string{client.Server}}
	for _, host := range publicHosts {
		r.publicHosts = append(r.publicHosts, strings.ToLower(cmp.Or(ecosystem.GetHostname(host), ecosystem.GetHostname("//"+host))))
	}
	isElsewhere := func(e lockfile.Entry) bool { return len(e.Sources) > 0 || e.FindBypassOrigin(r.mirror...) != "" }
	if !slices.ContainsFunc(files, func(f *lockfile.File) bool { return slices.ContainsFunc(f.Entries, isElsewhere) }) {
		return r, nil
	}
	locations, err := client.LocateVersions(ctx, nil)
	if err != nil {
		return nil, err
	}
	r.mirror = append(r.mirror, locations.Mirror)
	for _, descriptor := range ecosystems.ListDescriptors() {
		r.public = append(r.public, descriptor.GetDefaultUpstream(), locations.Upstreams[descriptor.ID])
	}
	r.public = slices.DeleteFunc(r.public, func(root string) bool { return root == "" })
	user, _ := ecosystem.GetCurrentUser() // Without these directories, discovery uses its other sources.
	dir, _ := os.Getwd()
	r.hosts = ecosystems.NewHostResolver(user, dir)
	r.markThirdPartyEntries(files)
	return r, nil
}

// markThirdPartyEntries sets the ThirdPartySource of each entry of files.
func (r *registryRoots) markThirdPartyEntries(files []*lockfile.File) {
	for _, f := range files {
		anySource := ""
		for i := range f.Entries {
			e := &f.Entries[i]
			sources := slices.Concat(e.Indexes, e.Sources)
			if len(e.Indexes) == 0 && e.FindBypassOrigin(r.mirror...) != "" {
				sources = append(sources, e.URL)
			}
			if index := slices.IndexFunc(sources, r.isThirdPartySource); index >= 0 {
				e.ThirdPartySource, anySource = sources[index], sources[index]
			}
		}
		for i := range f.Entries {
			if f.Entries[i].IsBundled { // The archive that bundles it may be private.
				f.Entries[i].ThirdPartySource = cmp.Or(f.Entries[i].ThirdPartySource, anySource)
			}
		}
	}
}

// isThirdPartySource reports whether source is a URL of neither the mirror nor a public registry.
func (r *registryRoots) isThirdPartySource(source string) bool {
	if lockfile.HasURLPrefix(source, r.public...) || lockfile.HasURLPrefix(source, r.mirror...) {
		return false
	}
	host := strings.ToLower(ecosystem.GetHostname(source))
	return host == "" || !slices.Contains(r.publicHosts, host) && (r.hosts == nil || r.hosts.FindEcosystem(host) == nil)
}

// isOtherRegistry reports whether e may have other bytes than upstream's file of the same name.
func (r *registryRoots) isOtherRegistry(e *lockfile.Entry) bool {
	return e.ThirdPartySource != "" || slices.ContainsFunc(slices.Concat(e.Indexes, e.Sources, []string{e.URL}), func(source string) bool {
		return len(r.publicHosts) > 0 && slices.Contains(r.publicHosts, strings.ToLower(ecosystem.GetHostname(source)))
	})
}

// findDigestMismatches sets r.digestMismatches.
func (r *registryRoots) findDigestMismatches(ctx context.Context, client *api.Client, files []*lockfile.File, results *entryResults) error {
	isCandidate := func(e *lockfile.Entry) bool {
		return len(e.Artifacts) > 0 && r.isOtherRegistry(e) && results.getResult(e.Spec).Verdict == policy.Allowed
	}
	specs, specIndexes := collectSpecs(files, isCandidate)
	if len(specs) == 0 {
		return nil
	}
	locations, err := client.LocateVersions(ctx, specs)
	if err != nil {
		return err
	}
	r.digestMismatches = map[*lockfile.Entry]bool{}
	for _, f := range files {
		for i := range f.Entries {
			if e := &f.Entries[i]; isCandidate(e) {
				r.digestMismatches[e] = slices.ContainsFunc(locations.Versions[specIndexes[e.Spec]].Files, func(file registry.FileLocation) bool {
					return slices.ContainsFunc(e.Artifacts, func(artifact lockfile.Artifact) bool {
						return artifact.Name == file.Name && hasDigestMismatch(artifact, file)
					})
				})
			}
		}
	}
	return nil
}

// hasDigestMismatch reports whether artifact records a digest with file's algorithm and none that equals file's.
func hasDigestMismatch(artifact lockfile.Artifact, file registry.FileLocation) bool {
	return slices.ContainsFunc(artifact.Digests, func(d digest.Digest) bool { return d.GetAlgorithm() == file.Digest.GetAlgorithm() }) &&
		!slices.Contains(artifact.Digests, file.Digest)
}

// resolveEntryVerdict adjusts result, the mirror's result for a version, to the source and files of the entry e.
func (r *registryRoots) resolveEntryVerdict(result registry.CheckResult, e *lockfile.Entry) registry.CheckResult {
	switch {
	case result.Verdict != "":
		if result.Absent {
			result.Reason += "; upstream does not list this version"
		}
	case result.Undisclosed:
		result.Verdict, result.Reason = Skipped, "no advisory or block denies it, and its age is unknown: "+describeUndisclosed(e)
	case result.Absent && e.IsBundled:
		result.Verdict, result.Reason, result.NearestAllowed = Skipped, "it is bundled in another package, and upstream does not list it", ""
	case result.Absent && r.isOtherRegistry(e):
		result.Verdict, result.Reason, result.NearestAllowed = Skipped, "it comes from another registry, and upstream does not list it", ""
	case result.Absent:
		result.Verdict = Absent
	default:
		result.Verdict = Failed
	}
	matchesDigest := func(artifact lockfile.Artifact, file registry.FileVerdict) bool {
		return slices.Contains(artifact.Digests, digest.Digest(file.Digest))
	}
	// pip accepts any file that matches one of a requirement's hashes, so a denied hash matters only if all are denied.
	allDigestsDenied := !slices.ContainsFunc(e.Artifacts, func(artifact lockfile.Artifact) bool {
		return !slices.ContainsFunc(result.DeniedFiles, func(file registry.FileVerdict) bool { return matchesDigest(artifact, file) })
	})
	for _, file := range result.DeniedFiles {
		isLocked := func(artifact lockfile.Artifact) bool {
			return artifact.Name == file.Name || allDigestsDenied && matchesDigest(artifact, file)
		}
		if file.Verdict.Compare(result.Verdict) < 0 && slices.ContainsFunc(e.Artifacts, isLocked) {
			result.Verdict, result.Reason, result.Until = file.Verdict, "its file "+file.Name+" is "+file.Reason, file.Until
		}
	}
	if result.Verdict == policy.Vulnerable && e.HasOnlyGraphFiles() {
		result.Verdict, result.Reason = Skipped, "only its dependency metadata is used, which the mirror serves although it is "+result.Reason
	}
	if result.Verdict == policy.Allowed && r.digestMismatches[e] {
		result.Verdict, result.Reason = Skipped, "it comes from another registry, and its digest differs from that of upstream's file"
	}
	return result
}

// describeUndisclosed explains why the name of e was not sent to upstream, and how to permit that.
func describeUndisclosed(e *lockfile.Entry) string {
	if host := ecosystem.GetHostname(e.ThirdPartySource); host != "" && !e.IsBundled {
		return fmt.Sprintf("its name may be private to %s; if that host has only public packages, add --public-host %[1]s", host)
	}
	return "it does not come from a public registry, so its name may be private"
}

// findBypasses returns one finding for each origin, other than the mirror, that f makes the package manager contact.
func (r *registryRoots) findBypasses(f *lockfile.File) []Finding {
	var origins []string
	entriesByOrigin := map[string][]*lockfile.Entry{}
	for i := range f.Entries {
		if origin := f.Entries[i].FindBypassOrigin(r.mirror...); origin != "" {
			if entriesByOrigin[origin] == nil {
				origins = append(origins, origin)
			}
			entriesByOrigin[origin] = append(entriesByOrigin[origin], &f.Entries[i])
		}
	}
	var findings []Finding
	for _, origin := range origins {
		first, fix := entriesByOrigin[origin][0], cmp.Or(f.Format.BypassHint, "configure the project to use the mirror, and regenerate the lockfile")
		if first.IsRewritable() {
			fix = `run "offing check --fix-urls=mirror"`
		}
		if r.hosts != nil && r.hosts.FindEcosystem(ecosystem.GetHostname(origin)) != nil {
			fix = `install with "offing exec -- COMMAND", or ` + fix
		}
		findings = append(findings, Finding{
			File: first.Path, Line: first.Line, Verdict: Bypass,
			Reason: fmt.Sprintf("%s would come from %s, bypassing the mirror; %s", formatEntryCount(len(entriesByOrigin[origin])), origin, fix),
		})
	}
	return findings
}
