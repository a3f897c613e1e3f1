// Package browsertest starts Chromium for tests.
package browsertest

import (
	"context"
	"os"
	"strings"
	"testing"
	"time"

	"github.com/chromedp/chromedp"

	"offing/internal/testutil/testtool"
)

// NewTab returns the context of a tab in a new headless browser, which can resolve no host name. It ends with the test.
func NewTab(t testing.TB, tabOptions ...chromedp.ContextOption) context.Context {
	ctx, cancel := context.WithTimeout(context.Background(), 5*time.Minute)
	t.Cleanup(cancel)
	options := []chromedp.ExecAllocatorOption{
		chromedp.ExecPath(testtool.RequireProgram(t, "chromium")), chromedp.StartTimeout(2 * time.Minute), chromedp.Flag("no-sandbox", os.Geteuid() == 0),
		chromedp.Env("HOME="+t.TempDir(), "XDG_CONFIG_HOME=", "XDG_CACHE_HOME="), chromedp.Flag("host-resolver-rules", "MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"),
	}
	for name := range strings.FieldsSeq("headless disable-gpu disable-quic no-first-run no-proxy-server disable-background-networking disable-component-update disable-sync disable-dev-shm-usage hide-scrollbars") {
		options = append(options, chromedp.Flag(name, true))
	}
	ctx, cancel = chromedp.NewExecAllocator(ctx, options...)
	t.Cleanup(cancel)
	ctx, cancel = chromedp.NewContext(ctx, tabOptions...)
	t.Cleanup(cancel)
	return ctx
}
