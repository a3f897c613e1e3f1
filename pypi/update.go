package pypi

import (
	"context"
	"fmt"
	"path/filepath"
	"strings"

	"offing/internal/ecosystem"
	"offing/internal/ecosystem/lockfile"
)

// findUpdater implements ecosystem.Ecosystem.FindUpdater.
func findUpdater(file *lockfile.File) *ecosystem.Updater {
	updater := &ecosystem.Updater{
		ReadRequirements: readProjectRequirements, ExactOperator: "==",
		GetConflictKey: func(string) string { return "" },
		IsSourceArchive: func(urlPath string) bool {
			return strings.Contains(urlPath, "/"+Protocol.ID+"/files/") && !strings.HasSuffix(urlPath, ".whl") && !strings.HasSuffix(urlPath, sidecarSuffix)
		},
	}
	switch name := filepath.Base(file.Path); {
	case name == "uv.lock" || strings.HasSuffix(name, scriptLockSuffix):
		updater.Name, updater.UpdateLockfile = "uv", updateUVLock
		updater.FormatOverride = func(name, version string) (string, string) {
			return projectFile, fmt.Sprintf(`override-dependencies = ["%s==%s"]  # in [tool.uv]`, name, version)
		}
	case name == "poetry.lock":
		updater.Name, updater.UpdateLockfile = "poetry", updatePoetryLock
		updater.BuildSourceStub = buildPoetryStub
	case file.Format.IsHandwritten:
		updater.Name, updater.UpdateLockfile, updater.ReadRequirements = "pip", updateRequirementsFile, readPinnedRequirements
	default:
		return nil
	}
	return updater
}

// getRecordedIndex returns u.RegistryURL as the lockfile spells it. uv treats another spelling as another index.
func getRecordedIndex(u *ecosystem.Update) string {
	for _, e := range u.File.Entries {
		if len(e.Indexes) > 0 && ecosystem.NormalizeURL(e.Indexes[0]) == ecosystem.NormalizeURL(u.RegistryURL) {
			return e.Indexes[0]
		}
	}
	return u.RegistryURL
}

func updateUVLock(ctx context.Context, u *ecosystem.Update) error {
	args := []string{"lock", "--no-build", "--no-progress", "--default-index", getRecordedIndex(u), "--cache-dir", u.GetTempPath("cache")}
	if name := filepath.Base(u.File.Path); name != "uv.lock" {
		args = append(args, "--script="+strings.TrimSuffix(name, ".lock"))
	}
	for _, name := range u.ListMovedNames() {
		args = append(args, "--upgrade-package", name)
	}
	stubbed := readLockedPackages(u.File, func(p lockedPackage) bool {
		return len(p.Wheels) == 0 && p.Source.Registry != "" && !u.IsMoved(p.Name, p.Version)
	})
	for _, p := range stubbed {
		if err := p.writeStubWheel(u.GetTempPath("stubs")); err != nil {
			return err
		}
	}
	if len(stubbed) > 0 {
		args = append(args, "--find-links", u.GetTempPath("stubs"))
	}
	if _, err := u.RunCommand(ctx, []string{"UV_FROZEN=0", "UV_LOCKED=0", "UV_OFFLINE=0"}, "uv", args...); err != nil {
		return err
	}
	return restoreStubbedPackages(u, stubbed, lockedPackage.restoreUVSource)
}

// restoreStubbedPackages replaces the table of each package in stubbed by the result of restore.
func restoreStubbedPackages(u *ecosystem.Update, stubbed map[string]lockedPackage, restore func(updated, original lockedPackage) string) error {
	return editText(u.File.Path, func(text string) string {
		return editLockedPackages(text, func(p lockedPackage) string {
			if original, isStubbed := stubbed[p.getID()]; isStubbed {
				return restore(p, original)
			}
			return p.text
		})
	})
}

// updatePoetryLock relies on Updater.IsSourceArchive, because Poetry has no option that disables builds while it resolves.
func updatePoetryLock(ctx context.Context, u *ecosystem.Update) error {
	env := []string{"POETRY_CACHE_DIR=" + u.GetTempPath("cache"), "POETRY_VIRTUALENVS_CREATE=false"}
	stubbed := readLockedPackages(u.File, hasOnlySourceArchives)
	if _, err := u.RunCommand(ctx, env, "poetry", append([]string{"update", "--lock", "--no-interaction", "--no-ansi"}, u.ListMovedNames()...)...); err != nil {
		return err
	}
	return restoreStubbedPackages(u, stubbed, func(updated, original lockedPackage) string {
		return updated.text[:findPoetrySubtables(updated.text)] + original.text[findPoetrySubtables(original.text):]
	})
}
