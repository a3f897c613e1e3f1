package maintenance_test

import (
	"errors"
	"fmt"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"offing/internal/api"
	"offing/internal/testutil/fakenpm"
	"offing/internal/testutil/mirrortest"
	"offing/internal/testutil/testtool"
	"offing/internal/testutil/wait"
)

// mountSmallDisk runs the test again in a new mount namespace. There it returns a tmpfs of 8 MiB; in the original
// process it returns "".
func mountSmallDisk(t *testing.T) string {
	const variable = "OFFING_TEST_DISK"
	if dir := os.Getenv(variable); dir != "" {
		panicOnError(syscall.Mount("tmpfs", dir, "tmpfs", 0, "size=8m"))
		return dir
	}
	unshare := testtool.RequireProgram(t, "unshare")
	if output, err := exec.Command(unshare, "-Urm", "true").CombinedOutput(); err != nil {
		testtool.SkipOrFail(t, "user namespaces are unavailable: %s", output)
	}
	command := exec.Command(unshare, "-Urm", os.Args[0], "-test.run=^"+t.Name()+"$")
	command.Env = append(os.Environ(), variable+"="+t.TempDir())
	if output, err := command.CombinedOutput(); err != nil {
		t.Errorf("%v\n%s", err, output)
	}
	return ""
}

func TestServe_FullOrReadOnlyDisk(t *testing.T) {
	disk := mountSmallDisk(t)
	if disk == "" {
		return
	}
	ctx := t.Context()
	f := &fixture{Mirror: mirrortest.New(t), t: t, npm: fakenpm.New()}
	f.AddUpstream("npm", f.npm, "/")
	for _, name := range []string{"lib", "worm"} {
		f.npm.PublishReleases(fakenpm.Release{Name: name, Version: "1.0.0", Published: f.Clock.Now().Add(-100 * day)})
	}
	f.Start(fmt.Sprintf("storage = '%s/store'\nanonymous = 'default'\nstate_dir = '%[1]s/state'\nrings.security.can = ['approve']", disk))
	admin, token := f.NewAPIClient(mirrortest.AdminToken), f.CreateToken("agent", "default")
	approver := f.NewAPIClient(f.CreateToken("approver", "security"))
	f.assertStatus(http.StatusOK, getTarballPath("lib", "1.0.0"))
	f.assertStatus(http.StatusOK, getTarballPath("worm", "1.0.0"))
	f.Stop()

	filling := make([]byte, 8<<20)
	// fillDisk takes all free space, as a writer that competes for it would.
	fillDisk := func() {
		file := must(os.CreateTemp(disk, "filler"))
		defer file.Close()
		if _, err := file.Write(filling); !errors.Is(err, syscall.ENOSPC) {
			t.Fatalf("Write returned %v, expected ENOSPC", err)
		}
	}
	fillDisk()
	f.Restart()
	f.assertStatus(http.StatusOK, getTarballPath("worm", "1.0.0"))
	if _, err := f.NewAPIClient(token).CreateChildToken(ctx, api.NewToken{Name: "job"}); err == nil {
		t.Error("a child token used the reserved space")
	}
	blockCount := 0
	for ; ; blockCount++ { // An approver exhausts its own reserve, and not that of the admins.
		if _, err := approver.CreateBlock(ctx, newBlock("other")); err != nil {
			break
		}
		fillDisk()
	}
	if blockCount < 64 {
		t.Errorf("an approver made %d blocks on a full disk, expected at least 64", blockCount)
	}
	largeBlock := newBlock("worm") // It exceeds one reserved file.
	for i := range 1000 {
		largeBlock.Targets = append(largeBlock.Targets, newBlock(fmt.Sprint("worm-", i)).Targets...)
	}
	must(admin.CreateBlock(ctx, largeBlock))
	fillDisk()
	must(admin.CreateFreeze(ctx, api.NewFreeze{}))
	fillDisk()
	must(admin.RevokeToken(ctx, api.Revocation{ID: "agent"}))
	wait.UntilTrue(t, "the alert is logged", func() bool { return strings.Contains(f.GetLog(), "kind=store") })
	fillers := must(filepath.Glob(filepath.Join(disk, "filler*")))
	for _, filler := range fillers {
		panicOnError(os.Remove(filler))
	}
	wait.UntilTrue(t, "the reserve is complete", func() bool { return len(must(os.ReadDir(disk+"/store/#reserve"))) == 128 })
	f.Stop()

	panicOnError(syscall.Mount("", disk, "", syscall.MS_REMOUNT|syscall.MS_BIND|syscall.MS_RDONLY, ""))
	f.Restart()
	f.assertStatus(http.StatusOK, getTarballPath("lib", "1.0.0"))
	f.assertStatus(http.StatusForbidden, getTarballPath("worm", "1.0.0"))
	if _, err := f.NewAPIClient(token).GetIdentity(ctx); !errors.Is(err, api.ErrNoToken) {
		t.Errorf("the revoked token returned %v, expected ErrNoToken", err)
	}
	if metrics := f.Get("/metrics", "Authorization", mirrortest.AdminToken).Body; !strings.Contains(string(metrics), "offing_store_up 0") {
		t.Error("offing_store_up is not 0")
	}
	panicOnError(syscall.Mount("", disk, "", syscall.MS_REMOUNT|syscall.MS_BIND, ""))
}
