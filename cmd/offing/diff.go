package main

import (
	"context"
	"fmt"
	"strings"

	"github.com/dustin/go-humanize"

	"offing/internal/api"
	"offing/registry"
)

type diffCommand struct {
	clientFlags
	Package  string `arg:"" help:"Release, such as npm:axios@1.14.1, pypi:requests or crates:serde@1.0.0. The default version is the newest."`
	Baseline string `placeholder:"VERSION" help:"Compare with this version (default: the baseline of release inspection)."`
	File     string `placeholder:"NAME" help:"Compare this wheel or sdist of a PyPI release (default: a typical wheel)."`
	Path     string `placeholder:"PATTERN" help:"Show only the paths in the archive that match, such as 'lib/*'."`
}

func (c *diffCommand) Run(ctx context.Context, term *console) error {
	spec, err := registry.ParseSpec(ecosystems.ListDescriptors(), c.Package)
	if err != nil {
		return err
	}
	return callAndPrint(&c.clientFlags, term, func(client *api.Client) (*registry.ReleaseDiff, error) {
		return client.DiffRelease(ctx, registry.DiffRequest{Spec: spec, BaselineVersion: c.Baseline, File: c.File, PathPattern: c.Path})
	}, printReleaseDiff)
}

func printReleaseDiff(t *table, diff *registry.ReleaseDiff) {
	t.writeRow(fmt.Sprintf("%s@%s is %s", diff.Package, diff.Version, diff.Reason))
	if diff.File != diff.Version {
		t.writeField("File", diff.File)
	}
	if t.writeField("Baseline", diff.BaselineFile); diff.BaselineFile == "" {
		t.writeField("Baseline", "none, so every file counts as added")
	}
	for _, warning := range diff.Warnings {
		t.writeField("Warning", warning)
	}
	if len(diff.Signals) > 0 {
		t.writeHeading("Signals")
	}
	for _, signal := range diff.Signals {
		t.writeRow("  " + formatSignal(signal))
	}

	t.writeHeading("Changed files")
	if len(diff.Changes) == 0 {
		t.writeRow("  none")
	}
	for _, change := range diff.Changes {
		t.writeRow("  "+change.Status, formatSizeChange(change), change.Path, change.OmitReason)
	}
	for _, change := range diff.Changes {
		if change.Patch == "" {
			continue
		}
		t.writeHeading("--- a/" + change.Path)
		t.writeRow("+++ b/" + change.Path)
		for line := range strings.SplitSeq(strings.TrimSuffix(change.Patch, "\n"), "\n") {
			t.writeRow(line)
		}
		if change.OmitReason != "" {
			t.writeRow("The rest is " + change.OmitReason + ".")
		}
	}
}

func formatSizeChange(change registry.FileChange) string {
	size, baselineSize := humanize.Bytes(uint64(change.Size)), humanize.Bytes(uint64(change.BaselineSize))
	switch change.Status {
	case registry.FileAdded:
		return size
	case registry.FileRemoved:
		return baselineSize
	default:
		return baselineSize + " to " + size
	}
}
