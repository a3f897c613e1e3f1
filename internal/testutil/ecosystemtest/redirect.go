package ecosystemtest

import (
	"bytes"
	"errors"
	"net/http"
	"slices"
	"strings"
	"testing"

	"offing/internal/agent/sandbox"
	"offing/internal/agent/session"
	"offing/internal/ecosystem"
	"offing/internal/testutil/testtool"
)

// testRedirect requests the index and both files from every redirected host, in a sandbox.
func (s *suite) testRedirect(t *testing.T) {
	redirect := s.Ecosystem.Redirect
	if redirect == nil {
		if len(s.Ecosystem.LockfileFormats) > 0 {
			t.Error("an ecosystem with lockfiles must have a Redirect, or its lockfiles would record the gateway's URL")
		}
		return
	}
	hosts := redirect.ListHosts()
	if host := ecosystem.GetHostname(s.Ecosystem.Descriptor.GetDefaultUpstream()); !slices.Contains(hosts, host) {
		t.Errorf("Redirect.ListHosts returns %q, which lacks the default upstream's host %s", hosts, host)
	}
	testtool.RequireProgram(t, "curl")
	sh := enterShell(t)
	command := []string{"sh", "-c", `for url; do curl --silent --write-out '%{stderr}%{http_code} ' "$url" >> bodies 2>> statuses; done`, "sh"}
	for _, host := range hosts {
		if !s.set.IsPublicHost(host) {
			t.Errorf("the redirected host %s is not in the domain of one of ListPublicHosts", host)
		}
		for _, path := range []string{s.PublicIndexPath, s.PublicFilePath, strings.ReplaceAll(s.PublicFilePath, AllowedVersion, HeldVersion)} {
			command = append(command, "https://"+host+path)
		}
	}
	var messages bytes.Buffer
	_, err := session.RunCommand(t.Context(), session.Options{
		Command: command, Ecosystems: s.set, Config: &session.Config{}, HookConfig: s.newHookConfig(),
		Mirror: s.mirror.NewAPIClient(""), Transport: http.DefaultTransport, OnStart: func() {}, Messages: &messages,
	})
	if errors.Is(err, sandbox.ErrUnavailable) {
		testtool.SkipOrFail(t, "%v", err)
	}
	requireNoError(t, err)
	if actual, expected := sh.ReadFile("statuses"), strings.Repeat("200 200 403 ", len(hosts)); actual != expected {
		t.Errorf("statuses = %q, expected %q; session messages:\n%s", actual, expected, &messages)
	}
	if bodies := sh.ReadFile("bodies"); strings.Contains(bodies, "//127.0.0.1") {
		t.Errorf("a redirected response contains a loopback URL:\n%q", bodies)
	}
}
