package approval_test

import (
	"fmt"
	"net/http"
	"slices"
	"testing"

	"offing/internal/api"
	"offing/internal/testutil/osvtest"
)

func TestApproveRequest_AppliesToRequesterRing(t *testing.T) {
	f := newFixture(t, "")
	f.publishRelease("lib@2.0.0", day)
	request := f.createRequest(f.agent, "lib@2.0.0")
	if again := f.createRequest(f.agent, "lib@2.0.0"); again.ID != request.ID || request.State != api.RequestOpen {
		t.Errorf("got %+v and %+v, expected one open request", request, again)
	}
	assertAPIError(f.NewAPIClient(f.human).GetRequest(t.Context(), request.ID))(t, http.StatusNotFound, "no request")
	assertAPIError(f.NewAPIClient(f.agent).ApproveRequest(t.Context(), api.Approval{ID: request.ID}))(t, http.StatusForbidden, "lacks the right")

	requireValue(f.NewAPIClient(f.approver).ApproveRequest(t.Context(), api.Approval{ID: request.ID}))(t)
	f.assertServed(f.agent, "lib@2.0.0")
	f.assertDenied(f.human, "lib@2.0.0", "held")
	if resolved := requireValue(f.NewAPIClient(f.agent).GetRequest(t.Context(), request.ID))(t); resolved.State != api.RequestApproved || resolved.ResolvedBy != "approver" {
		t.Errorf("got %+v, expected an approved request", resolved)
	}

	requireValue(f.NewAPIClient(f.approver).DenyRequest(t.Context(), api.Revocation{ID: request.ID}))(t)
	f.assertDenied(f.agent, "lib@2.0.0", "held")
	assertAPIError(f.NewAPIClient(f.approver).ApproveRequest(t.Context(), api.Approval{ID: request.ID}))(t, http.StatusConflict, "denied")
}

func TestApproveRequest_RejectsOwnRequest(t *testing.T) {
	f := newFixture(t, "")
	f.publishRelease("lib@2.0.0", day)
	child := requireValue(f.NewAPIClient(f.approver).CreateChildToken(t.Context(), api.NewToken{Name: "job-1"}))(t)
	for _, author := range []string{f.approver, child.Secret} {
		assertAPIError(f.NewAPIClient(f.approver).ApproveRequest(t.Context(), api.Approval{ID: f.createRequest(author, "lib@2.0.0").ID}))(t, http.StatusForbidden, "own request")
	}
}

func TestCreateRequest_LimitIncludesChildTokens(t *testing.T) {
	f := newFixture(t, "")
	for i := range 21 {
		f.publishRelease(fmt.Sprintf("lib@2.0.%d", i), day)
	}
	for i := range 20 {
		f.createRequest(f.agent, fmt.Sprintf("lib@2.0.%d", i))
	}
	child := requireValue(f.NewAPIClient(f.agent).CreateChildToken(t.Context(), api.NewToken{Name: "again"}))(t)
	assertAPIError(f.NewAPIClient(child.Secret).CreateRequest(t.Context(), api.NewRequest{Package: "npm:lib@2.0.20", Reason: "r"}))(t, http.StatusTooManyRequests, "20 open")
	f.createRequest(f.human, "lib@2.0.20")

	f.AdvanceClock(14 * day)
	if open := requireValue(f.NewAPIClient(f.approver).ListRequests(t.Context(), false))(t); len(open) != 0 {
		t.Errorf("%d requests are open for versions that have reached the minimum age", len(open))
	}
	if request := f.createRequest(f.agent, "lib@2.0.20"); request.State != api.RequestUnnecessary {
		t.Errorf("a request for an allowed version is %s", request.State)
	}
}

func TestSubmitCall_ApprovalIsConsumedOnce(t *testing.T) {
	f := newFixture(t, "")
	other := f.startReplica()
	call := api.NewCall{Tool: "Bash", Summary: "npm install ./x.tgz", Digest: "d1"}
	submitCall := func(at *fixture, token string, call api.NewCall) api.PendingCall {
		return requireValue(at.NewAPIClient(token).SubmitCall(t.Context(), call))(t)
	}

	first := submitCall(f, f.agent, call)
	if first.Pass || submitCall(f, f.agent, call) != first {
		t.Fatalf("got %+v, expected a stable pending status", first)
	}
	requireValue(f.NewAPIClient(f.approver).ApproveRequest(t.Context(), api.Approval{ID: first.ID}))(t)
	similar := call
	similar.Digest = "d2"
	if submitCall(f, f.agent, similar).Pass || submitCall(f, f.human, call).Pass {
		t.Error("the approval applied to a different call or caller")
	}
	if !submitCall(other, f.agent, call).Pass {
		t.Error("the approved call did not pass")
	}
	second := submitCall(f, f.agent, call)
	if second.Pass || second.ID == first.ID {
		t.Errorf("got %+v, expected a new request after the approval was consumed", second)
	}
	requireValue(f.NewAPIClient(f.approver).DenyRequest(t.Context(), api.Revocation{ID: second.ID}))(t)
	if !submitCall(f, f.agent, call).Denied {
		t.Error("the denial is not reported")
	}
}

func TestCreateRequest_SeveralVersions(t *testing.T) {
	f := newFixture(t, "[rings.limited]\npackages = ['npm:other']\n[rings.auditors]\ncan = ['audit']\n")
	f.publishRelease("lib@2.0.0", day, "part@^2.0.0", "extra@^1.0.0")
	f.publishRelease("part@2.0.0", 2*day)
	f.publishRelease("part@2.1.0", day)
	f.publishRelease("extra@1.0.0", day)
	agent, approver := f.NewAPIClient(f.agent), f.NewAPIClient(f.approver)
	input := api.NewRequest{Package: "npm:lib@2.0.0", OtherPackages: []string{"npm:part@2.1.0"}, Reason: "the lockfile"}
	request := requireValue(agent.CreateRequest(t.Context(), input))(t)
	if request.FormatSubject() != "npm:lib@2.0.0 and 1 more" || requireValue(agent.CreateRequest(t.Context(), input))(t).ID != request.ID {
		t.Fatalf("got %+v, expected one request for two versions", request)
	}
	input.OtherPackages = []string{"npm:part@2.0.0"}
	if requireValue(agent.CreateRequest(t.Context(), input))(t).ID == request.ID {
		t.Error("a request for other versions has the same ID")
	}

	approve := func(approval api.Approval, expectedRings ...string) {
		t.Helper()
		approval.ID = request.ID
		approval.PreviewHash = requireValue(approver.PreviewRequest(t.Context(), request.ID, approval.GetExceptionRing(request)))(t).Hash
		if actual := requireValue(approver.ApproveRequest(t.Context(), approval))(t).RefusedRings; !slices.Equal(actual, expectedRings) {
			t.Errorf("%+v: the refused rings are %q, expected %q", approval, actual, expectedRings)
		}
	}
	approve(api.Approval{}, "default", "humans", "security")
	f.assertServed(f.agent, "lib@2.0.0", "part@2.1.0", "extra@1.0.0")
	f.assertDenied(f.agent, "part@2.0.0", "held")
	f.assertDenied(f.human, "part@2.1.0", "held")
	assertAPIError(approver.ApproveRequest(t.Context(), api.Approval{ID: request.ID}))(t, http.StatusConflict, "approved")
	approve(api.Approval{Ring: "humans"}, "default", "security")
	f.assertServed(f.human, "lib@2.0.0", "part@2.1.0")
	approve(api.Approval{Everyone: true})
	requireValue(approver.DenyRequest(t.Context(), api.Revocation{ID: request.ID}))(t)
	if rules := f.listRules(); len(rules) != 0 {
		t.Errorf("%d rules remain after the denial", len(rules))
	}
}

func TestApproveRequest_ChecksEveryVersionForMalware(t *testing.T) {
	f := newFixture(t, "")
	f.publishRelease("lib@2.0.0", day)
	f.publishRelease("part@2.0.0", day)
	f.OSV.AddRecords(osvtest.NewMalware("MAL-2027-1", "npm", "part", "2.0.0"))
	f.SyncOSV()
	input := api.NewRequest{Package: "npm:lib@2.0.0", OtherPackages: []string{"npm:part@2.0.0"}, Reason: "the lockfile"}
	request := requireValue(f.NewAPIClient(f.agent).CreateRequest(t.Context(), input))(t)
	assertAPIError(f.NewAPIClient(f.approver).ApproveRequest(t.Context(), api.Approval{ID: request.ID}))(t, http.StatusForbidden, "npm:part@2.0.0 is flagged as malware")
	f.assertDenied(f.agent, "lib@2.0.0", "held")
}
