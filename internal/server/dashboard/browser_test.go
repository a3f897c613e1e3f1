package dashboard_test

import (
	"context"
	"flag"
	"fmt"
	"net/url"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"offing/internal/testutil/browsertest"
	"offing/internal/testutil/wait"

	"github.com/chromedp/cdproto/emulation"
	"github.com/chromedp/cdproto/log"
	"github.com/chromedp/cdproto/network"
	"github.com/chromedp/cdproto/page"
	"github.com/chromedp/cdproto/runtime"
	"github.com/chromedp/chromedp"

	"offing/internal/api"
	"offing/internal/testutil/osvtest"
	"offing/internal/testutil/testtool"
	"offing/registry/policy"
)

var screenshots = flag.String("screenshots", "", "output directory for screenshots of every page")

// browser is a Chromium tab that records every error, dialog and cross-origin request.
type browser struct {
	*fixture
	ctx     context.Context
	axePath string

	mu            sync.Mutex
	errorMessages []string
}

func newBrowser(f *fixture) *browser {
	b := &browser{fixture: f, axePath: testtool.RequireNodeModule(f.t, "axe-core/axe.min.js")}
	b.ctx = browsertest.NewTab(f.t, chromedp.WithListener(b.handleEvent))
	return b
}

func (b *browser) handleEvent(event any) {
	b.mu.Lock()
	defer b.mu.Unlock()
	switch e := event.(type) {
	case *log.EventEntryAdded:
		b.errorMessages = append(b.errorMessages, e.Entry.Text+" "+e.Entry.URL)
	case *runtime.EventExceptionThrown, *runtime.EventConsoleAPICalled, *page.EventJavascriptDialogOpening:
		b.errorMessages = append(b.errorMessages, fmt.Sprintf("%T", e))
	case *network.EventRequestWillBeSent:
		// Chromium loads the search field's clear button from a data: URL.
		if to, err := url.Parse(e.Request.URL); err != nil || to.Scheme != "data" && "http://"+to.Host != b.URL {
			b.errorMessages = append(b.errorMessages, "cross-origin request: "+e.Request.URL)
		}
	}
}

func (b *browser) takeErrors() (messages []string) {
	b.mu.Lock()
	defer b.mu.Unlock()
	messages, b.errorMessages = b.errorMessages, nil
	return messages
}

func (b *browser) runActions(steps ...chromedp.Action[chromedp.Void]) {
	b.t.Helper()
	b.assertNoError(nil, chromedp.Do(b.ctx, steps...))
}

func (b *browser) signIn(identity string) {
	b.assertNoError(chromedp.Call(b.ctx, network.SetExtraHTTPHeaders, network.SetExtraHTTPHeadersParams{Headers: network.Headers{"Authorization": b.getBasicAuth(identity)}}))
}

func (b *browser) evaluateScript(script string) string {
	b.t.Helper()
	result, err := chromedp.Run(b.ctx, chromedp.Evaluate[string]("String("+script+")"))
	b.assertNoError(nil, err)
	return result
}

func (b *browser) waitUntil(script string) {
	b.t.Helper()
	defer func() {
		if b.t.Failed() {
			b.t.Logf("browser errors: %q", b.takeErrors())
		}
	}()
	wait.UntilTrue(b.t, script, func() bool { return b.evaluateScript(script) == "true" })
}

func (b *browser) setColorScheme(scheme string) {
	features := []*emulation.MediaFeature{{Name: "prefers-color-scheme", Value: scheme}}
	b.assertNoError(chromedp.Call(b.ctx, emulation.SetEmulatedMedia, emulation.SetEmulatedMediaParams{Features: features}))
}

// checkAccessibility runs axe-core on the current page, with all its default rules, which include WCAG 2 AA.
func (b *browser) checkAccessibility(description string) {
	b.t.Helper()
	if b.evaluateScript("typeof axe") == "undefined" {
		source, err := os.ReadFile(b.axePath)
		b.assertNoError(nil, err)
		b.assertNoError(chromedp.Run(b.ctx, chromedp.Evaluate[string](string(source)+`;""`)))
	}
	b.evaluateScript(`window.violations = null, axe.run({preload: false}).then(r => violations = r.violations.map(v => v.id + ": " + v.nodes[0].html + " " + v.nodes[0].failureSummary))`)
	b.waitUntil("violations != null")
	if violations := b.evaluateScript(`violations.join("\n")`); violations != "" {
		b.t.Errorf("%s:\n%s", description, violations)
	}
}

const (
	hostileMarkup = `"'><img id=pwn src=/pwn onerror=alert(1)></title><script>alert(2)</script>`
	// refreshNow simulates the user's return to the tab, which triggers a refresh.
	refreshNow = `document.dispatchEvent(new Event("visibilitychange"))`
)

// injectHostileText puts markup and very long words into every field that accepts untrusted text. It returns the paths
// of the pages that it adds.
func (f *fixture) injectHostileText() []string {
	ctx, long := f.t.Context(), strings.Repeat("w", 200)
	text := hostileMarkup + long
	f.publishVersion(long, "1.0.0-"+long[:100], time.Hour)
	f.publishVersion(long, "0.1.0", 90*day)
	f.assertDownloadStatus("night-agent", text, long, "0.1.0", ok)
	record := osvtest.NewVulnerability("GHSA-test-0002", "npm", long, "0", "", "LOW")
	record.Summary = text
	f.OSV.AddRecords(record)
	f.SyncOSV()
	f.assertNoError(f.getClient("night-agent").CreateRequest(ctx, api.NewRequest{Package: "npm:" + long + "@0.1.0", Reason: text}))
	f.assertNoError(f.getClient("night-agent").SubmitCall(ctx, api.NewCall{Tool: hostileMarkup, Summary: text, Digest: strings.Repeat("cd", 32), Reason: text}))
	f.assertNoError(f.getClient("on-call").CreateBlock(ctx, api.NewBlock{Targets: []policy.Target{newTarget(long + "x")}, Reason: text}))
	f.assertNoError(f.getClient("on-call").CreateFreeze(ctx, api.NewFreeze{Ring: "agents", Reason: text}))
	for _, session := range []string{hostileMarkup, long} {
		f.reportAgentEvent(session, api.Event{Kind: api.EventCall, Action: text, Subject: text, Verdict: text, Reason: text, Package: text, Version: text})
	}
	f.reportMachine("night-agent", text, text, text)
	query := url.QueryEscape(hostileMarkup)
	return []string{"/dashboard/package?name=npm:" + long, "/dashboard/session?name=" + query, "/dashboard/session?name=" + long, "/dashboard/rules?q=" + query, "/dashboard/search?q=" + query}
}

func TestDashboard_Browser(t *testing.T) {
	t.Parallel()
	b := newBrowser(newFixture(t, ""))
	b.publishSuspiciousVersion()
	b.simulateDay()

	t.Log("a token in the URL authenticates, and the page refreshes its content")
	b.runActions(chromedp.Navigate(strings.Replace(b.URL, "//", "//any:"+b.tokens["on-call"]+"@", 1) + "/dashboard/quarantine"))
	const clock = `document.querySelector("[data-countdown]").textContent`
	before := b.evaluateScript(clock)
	b.waitUntil(fmt.Sprintf("%s < %q", clock, before))
	if after := b.evaluateScript(clock); !regexp.MustCompile(`^1d \d\d:\d\d:\d\d$`).MatchString(after) {
		t.Errorf("the countdown changed from %q to %q", before, after)
	}
	pages := append(b.injectHostileText(), paths...)
	b.evaluateScript(refreshNow)
	b.waitUntil(`document.querySelector("table").textContent.includes("wwww")`)

	t.Log("untrusted text is escaped, no page overflows horizontally, and every page is accessible")
	b.signIn("on-call")
	b.takeErrors() // Discard the 401 response of the Basic authentication challenge.
	quoted := 0
	for _, path := range pages {
		b.runActions(chromedp.Navigate(b.URL + path))
		for scheme, width := range map[string]int64{"light": 1100, "dark": 390} {
			b.setColorScheme(scheme)
			b.runActions(chromedp.EmulateViewport(width, 800))
			if actual := b.evaluateScript("document.documentElement.scrollWidth"); actual != fmt.Sprint(width) {
				t.Errorf("%s is %s px wide in a viewport of %d px", path, actual, width)
			}
			if slices.Contains(paths, path) {
				b.checkAccessibility(path + " in the " + scheme + " theme")
			}
		}
		if b.evaluateScript(`document.querySelectorAll("#pwn, body script").length`) != "0" {
			t.Errorf("%s rendered untrusted text as markup", path)
		}
		if strings.Contains(b.evaluateScript("document.body.innerText"), hostileMarkup) {
			quoted++
		}
		if messages := b.takeErrors(); messages != nil {
			t.Errorf("%s: %q", path, messages)
		}
	}
	if quoted < 7 {
		t.Errorf("only %d pages show hostileMarkup as text, expected at least 7", quoted)
	}

	t.Log("the dark colour scheme changes the background")
	const background = "getComputedStyle(document.body).backgroundColor"
	b.setColorScheme("light")
	light := b.evaluateScript(background)
	b.setColorScheme("dark")
	b.waitUntil(fmt.Sprintf("%s != %q", background, light))

	t.Log("the button copies the command")
	b.runActions(chromedp.Navigate(b.URL + "/dashboard/requests"))
	b.evaluateScript(`navigator.clipboard.writeText = async text => { window.copied = text }`)
	b.evaluateScript(`document.querySelector(".command button").click()`)
	b.waitUntil(`/^offing approve \w+$/.test(window.copied)`)

	t.Log("a refresh keeps the focus, and the skip link leads to the content of the same page")
	b.evaluateScript(`(window.before = document.querySelectorAll(".command button")[1]).focus()`)
	b.evaluateScript(refreshNow)
	b.waitUntil(`!before.isConnected && document.activeElement == document.querySelectorAll(".command button")[1]`)
	b.evaluateScript(`document.querySelector(".skip").click()`)
	b.waitUntil(`window.before != null && document.activeElement.id == "main"`)

	t.Log("a package-limited ring sees only its packages")
	b.signIn("partner")
	b.runActions(chromedp.Navigate(b.URL + "/dashboard/quarantine"))
	if actual := b.evaluateScript(`[...document.querySelectorAll("td a.name")].map(a => a.textContent)`); actual != "npm:@acme/billing" {
		t.Errorf("partner sees %s, expected npm:@acme/billing", actual)
	}

	t.Log("a page that cannot be refreshed shows a banner")
	b.waitUntil(`!document.querySelector("#stale").checkVisibility()`)
	b.evaluateScript(`history.replaceState(null, "", "/dashboard/missing")`)
	b.evaluateScript(refreshNow)
	b.waitUntil(`document.querySelector("#stale").checkVisibility()`)

	if *screenshots != "" {
		saveScreenshots(t)
	}
}

// saveScreenshots saves a screenshot of each page, for visual review and for the README.
func saveScreenshots(t *testing.T) {
	b := newBrowser(newFixture(t, ""))
	b.signIn("on-call")
	saveScreenshot := func(name, path string) {
		b.runActions(chromedp.Navigate(b.URL + path))
		for scheme, width := range map[string]int64{"light": 1280, "dark": 390} {
			b.setColorScheme(scheme)
			b.runActions(chromedp.EmulateViewport(width, 500))
			image, err := chromedp.Run(b.ctx, chromedp.FullScreenshot(100))
			b.assertNoError(nil, err)
			b.assertNoError(nil, os.WriteFile(filepath.Join(*screenshots, name+"-"+scheme+".png"), image, 0o600))
		}
	}
	saveScreenshot("empty", "/")
	b.simulateWeek(420)
	b.publishSuspiciousVersion()
	b.simulateDay()
	b.reportMachine("web-team", "ana@laptop", api.DoctorBypassed, "1.0.7")
	b.reportMachine("ci", "runner@build-3", api.DoctorConfigured)
	b.uploadTranscript()
	saveScreenshot("run", "/dashboard/run?name=run-test&page=2")
	for i, path := range paths {
		saveScreenshot(fmt.Sprintf("%02d", i), path)
	}
}
