package httpapi

import (
	"context"
	"encoding/json/v2"
	"errors"
	"fmt"
	"io"
	"net/http"
	"slices"
	"strconv"
	"time"

	"github.com/gorilla/mux"

	"offing/internal/api"
	"offing/internal/lib/jsonscan"
	"offing/internal/server/approval"
	"offing/internal/server/audit"
	"offing/internal/server/exposure"
	"offing/internal/server/identity"
	"offing/internal/server/runs"
	"offing/registry"
	"offing/registry/policy"
)

// batchTimeout limits the work on a batch of versions, so that the partial result arrives before the client times out.
const batchTimeout = api.CallTimeout * 3 / 4

// QueryService evaluates packages for the API's read-only routes.
type QueryService interface {
	ExplainVersion(context.Context, *registry.Caller, registry.Spec) (*registry.Explanation, error)
	DiffRelease(context.Context, *registry.Caller, registry.DiffRequest) (*registry.ReleaseDiff, error)
	FindNewestVersion(context.Context, *registry.Caller, policy.Target) (*registry.NewestVersion, error)
	CheckVersions(ctx context.Context, caller *registry.Caller, specs []registry.Spec, mayBePrivate bool) []registry.CheckResult
	LocateVersions(context.Context, *registry.Caller, []registry.Spec) ([]registry.VersionLocation, error)
	ListAllowedVersions(context.Context, *registry.Caller, policy.Package) ([]string, error)
	ListDependencies(context.Context, *registry.Caller, []registry.Spec) ([]registry.VersionDependencies, error)
	WarmVersion(ctx context.Context, caller *registry.Caller, spec registry.Spec, isGraphOnly bool, includesFile func(string) bool) registry.WarmResult
}

// Services implement the routes of the JSON API. Every field is required.
type Services struct {
	Protocols        []*registry.Descriptor
	Queries          QueryService
	Approvals        *approval.Service
	AuditLog         *audit.Log
	Identity         *identity.Service
	Runs             *runs.Service
	Exposure         *exposure.Finder
	AcceptAdvisories func(context.Context, *registry.Caller, api.AdvisoryAcceptance) (api.AcceptedAdvisories, error)
	// PublicUpstreams is the value of api.Locations.Upstreams.
	PublicUpstreams map[string]string
	// GetHookSection returns the body of api.HookConfigPath for a ring.
	GetHookSection func(ring string) (any, error)
}

// route is one API operation.
type route struct {
	method string
	// path is relative to api.Root, in gorilla/mux syntax.
	path string
	// requiredRights are checked before the body is read. If they are zero, the service restricts its result to
	// what the caller may see.
	requiredRights policy.Rights
	// handle returns the value to encode as the response body.
	handle func(*registry.Request) (any, error)
}

func (s *Services) listRoutes() []route {
	const get, post = http.MethodGet, http.MethodPost
	return []route{
		{get, api.ExplainPath, policy.Install, s.explainPackage},
		{get, api.DiffPath, policy.Install, s.diffRelease},
		{get, api.NewestPath, policy.Install, s.findNewestVersion},
		{post, api.CheckPath, policy.Install, decodeBody(s.checkVersions)},
		{post, api.LocatePath, policy.Install, s.locateVersions},
		{get, api.VersionsPath, policy.Install, s.listAllowedVersions},
		{post, api.DependenciesPath, policy.Install, decodeBody(s.listDependencies)},
		{post, api.WarmPath, policy.Install, decodeBody(s.warmVersion)},

		{get, api.WhoamiPath, 0, s.getIdentity},
		{get, api.LoginPath, 0, func(r *registry.Request) (any, error) { return s.Identity.GetLogin(r.Context()) }},
		{get, api.HookConfigPath, 0, func(r *registry.Request) (any, error) { return s.GetHookSection(r.Caller.Ring.Name) }},
		{get, api.TokensPath, 0, func(r *registry.Request) (any, error) { return s.Approvals.ListTokens(r.Context(), r.Caller) }},
		{post, api.TokensPath, policy.Admin, decodeBody(s.Approvals.CreateTokens)},
		{post, api.RotateTokenPath, policy.Admin, decodeBody(s.Approvals.RotateToken)},
		{post, api.AcceptAdvisoriesPath, policy.Admin, decodeBody(s.AcceptAdvisories)},
		{post, api.ChildTokenPath, 0, decodeBody(s.Approvals.CreateChildToken)},
		{post, api.RevokeTokenPath, 0, s.revokeToken},

		{get, api.RulesPath, 0, s.listRules},
		{get, api.PreviewPath, policy.Approve, s.previewException},
		{post, api.AllowPath, policy.Approve, decodeBody(s.Approvals.CreateException)},
		{post, api.AdoptPath, policy.Approve, decodeBody(s.Approvals.AdoptVersions)},
		{post, api.BlockPath, policy.Approve, decodeBody(s.Approvals.CreateBlock)},
		{post, api.FreezePath, policy.Approve, decodeBody(s.Approvals.CreateFreeze)},
		{post, api.ThawPath, policy.Approve, decodeBody(s.Approvals.RevokeFreezes)},
		{post, api.RenewPath, policy.Approve, decodeBody(s.Approvals.RenewException)},
		{post, api.RevokeRulePath, policy.Approve, decodeBody(s.Approvals.RevokeRule)},

		{get, api.RequestsPath, 0, s.listRequests},
		{get, api.RequestsPath + "/{id}", 0, s.getRequest},
		{post, api.RequestsPath, policy.Request, decodeBody(s.Approvals.CreateRequest)},
		{post, api.SubmitCallPath, policy.Request, decodeBody(s.Approvals.SubmitCall)},
		{post, api.ApprovePath, policy.Approve, decodeBody(s.Approvals.ApproveRequest)},
		{post, api.DenyPath, policy.Approve, decodeBody(s.Approvals.DenyRequest)},

		{post, api.EventsPath, 0, s.recordEvents},
		{post, api.TranscriptsPath, policy.Install, decodeBody(s.Runs.SavePart)},
		{get, api.TranscriptsPath + "/{id}", 0, func(r *registry.Request) (any, error) {
			return s.Runs.GetTimeline(r.Context(), r.Caller, mux.Vars(r.Request)["id"])
		}},
		{post, api.LogPath, 0, decodeBody(s.getEventPage)},
		{post, api.FollowPath, 0, decodeBody(s.followEvents)},
		{get, api.WhyPath, 0, s.listRecentDenials},
		{post, api.ExposurePath, policy.Audit, decodeBody(s.Exposure.FindExposure)},
	}
}

// deferredResult is a result of route.handle whose operation follows the response. The request stays admitted until then.
type deferredResult struct {
	value     any
	operation func()
}

// serveRequest checks the caller's rights, runs the operation and writes its result as JSON.
func (rt route) serveRequest(w http.ResponseWriter, r *registry.Request) error {
	if err := r.Caller.RequireRight(rt.requiredRights); err != nil {
		return err
	}
	value, err := rt.handle(r)
	if err != nil {
		return err
	}
	if result, isDeferred := value.(deferredResult); isDeferred {
		defer result.operation()
		defer http.NewResponseController(w).Flush()
		value = result.value
	}
	body, err := api.MarshalIndented(value)
	if err != nil {
		return fmt.Errorf("encode the response: %w", err)
	}
	w.Header().Set("Content-Type", "application/json")
	w.Header().Set("Content-Length", strconv.Itoa(len(body)))
	w.Header().Set("Cache-Control", "no-store")
	w.Header().Set("X-Content-Type-Options", "nosniff")
	_, err = w.Write(body)
	return err
}

// readBody decodes the request body, and rejects unknown members. It counts array elements before it allocates them.
func readBody[In any](r *registry.Request) (in In, err error) {
	maxArrayLength := api.MaxBatchSize
	if _, isEventList := any(in).(api.EventList); isEventList {
		maxArrayLength = api.MaxReportedEvents
	}
	body, err := io.ReadAll(r.Body)
	if _, isTooLarge := errors.AsType[*http.MaxBytesError](err); isTooLarge {
		return in, err
	} else if err != nil {
		return in, registry.NewInvalidInputError("read the request body: %v", err)
	}
	if err := jsonscan.CheckElementCount(body, maxArrayLength); err != nil {
		return in, registry.NewInvalidInputError("%v; send them in several requests", err)
	}
	if err := json.Unmarshal(body, &in, json.RejectUnknownMembers(true), api.DurationOptions); err != nil {
		return in, registry.NewInvalidInputError("the body is not the JSON that this route takes: %.500s", err)
	}
	return in, nil
}

// decodeBody adapts a service method to a handler that passes it the decoded request body.
func decodeBody[In, Out any](operation func(context.Context, *registry.Caller, In) (Out, error)) func(*registry.Request) (any, error) {
	return func(r *registry.Request) (any, error) {
		in, err := readBody[In](r)
		if err != nil {
			return nil, err
		}
		return operation(r.Context(), r.Caller, in)
	}
}

func (s *Services) parsePackageParameter(r *registry.Request) (registry.Spec, error) {
	text := r.URL.Query().Get("package")
	if text == "" {
		return registry.Spec{}, registry.NewInvalidInputError("name a package, as in ?package=npm:axios@1.14.1")
	}
	return registry.ParseSpec(s.Protocols, text)
}

func (s *Services) explainPackage(r *registry.Request) (any, error) {
	spec, err := s.parsePackageParameter(r)
	if err != nil {
		return nil, err
	}
	return s.Queries.ExplainVersion(r.Context(), r.Caller, spec)
}

func (s *Services) diffRelease(r *registry.Request) (any, error) {
	spec, err := s.parsePackageParameter(r)
	if err != nil {
		return nil, err
	}
	ctx, cancel := context.WithTimeout(r.Context(), batchTimeout)
	defer cancel()
	query := r.URL.Query()
	return s.Queries.DiffRelease(ctx, r.Caller, registry.DiffRequest{Spec: spec, BaselineVersion: query.Get("baseline"), File: query.Get("file"), PathPattern: query.Get("path")})
}

func (s *Services) findNewestVersion(r *registry.Request) (any, error) {
	spec, err := registry.ParseSpec(s.Protocols, r.URL.Query().Get("package"))
	if err != nil {
		return nil, err
	}
	return s.Queries.FindNewestVersion(r.Context(), r.Caller, policy.Target{Package: spec.Package, Range: spec.Version})
}

func (s *Services) checkVersions(ctx context.Context, caller *registry.Caller, in api.CheckInput) (api.CheckResponse, error) {
	ctx, cancel := context.WithTimeout(ctx, batchTimeout)
	defer cancel()
	return api.CheckResponse{Results: s.Queries.CheckVersions(ctx, caller, in.Versions, in.MayBePrivate)}, nil
}

func (s *Services) locateVersions(r *registry.Request) (any, error) {
	in, err := readBody[api.VersionList](r)
	if err != nil {
		return nil, err
	}
	ctx, cancel := context.WithTimeout(r.Context(), batchTimeout)
	defer cancel()
	versions, err := s.Queries.LocateVersions(ctx, r.Caller, in.Versions)
	return api.Locations{Mirror: r.BaseURL, Upstreams: s.PublicUpstreams, Versions: versions}, err
}

func (s *Services) listAllowedVersions(r *registry.Request) (any, error) {
	spec, err := registry.ParseSpec(s.Protocols, r.URL.Query().Get("package"))
	if err != nil {
		return nil, err
	}
	return s.Queries.ListAllowedVersions(r.Context(), r.Caller, spec.Package)
}

func (s *Services) listDependencies(ctx context.Context, caller *registry.Caller, in api.VersionList) ([]registry.VersionDependencies, error) {
	ctx, cancel := context.WithTimeout(ctx, batchTimeout)
	defer cancel()
	return s.Queries.ListDependencies(ctx, caller, in.Versions)
}

func (s *Services) warmVersion(ctx context.Context, caller *registry.Caller, in api.WarmInput) (registry.WarmResult, error) {
	ctx, cancel := context.WithTimeout(ctx, batchTimeout)
	defer cancel()
	return s.Queries.WarmVersion(ctx, caller, in.Spec, in.GraphOnly, in.IncludesFile), nil
}

func (s *Services) getIdentity(r *registry.Request) (any, error) {
	caller, ring := r.Caller, r.Caller.Ring
	result := api.Identity{
		Name: caller.Name, Ring: ring.Name, Rights: caller.Rights, MinAge: policy.FormatDuration(ring.MinAge), Contact: ring.Contact,
		IsOIDC: caller.OIDC != nil, CanCreateChild: caller.CanCreateChild,
	}
	if token := s.Approvals.ChangeLog.GetState().GetToken(caller.TokenID); token != nil {
		result.Token = token.ToAPI()
	}
	return result, nil
}

func (s *Services) revokeToken(r *registry.Request) (any, error) {
	in, err := readBody[api.Revocation](r)
	if err != nil {
		return nil, err
	} else if r.URL.Query().Get("async") != "true" {
		return s.Approvals.RevokeToken(r.Context(), r.Caller, in)
	}
	return deferredResult{[]api.Token{}, func() {
		_, _ = s.Approvals.RevokeToken(context.WithoutCancel(r.Context()), r.Caller, in) // A failed write is an audit event.
	}}, nil
}

func (s *Services) listRules(r *registry.Request) (any, error) {
	rules := s.Approvals.ListRules(r.Context(), r.Caller)
	if r.URL.Query().Get("expiring") == "true" {
		rules = slices.DeleteFunc(rules, func(rule *api.Rule) bool { return !s.Approvals.IsExpiring(rule) })
	}
	return rules, nil
}

func (s *Services) previewException(r *registry.Request) (any, error) {
	query := r.URL.Query()
	if query.Has("request") {
		return s.Approvals.PreviewRequest(r.Context(), r.Caller, query.Get("request"), query.Get("ring"))
	}
	spec, err := registry.ParseSpec(s.Protocols, query.Get("package"))
	if err != nil {
		return nil, err
	}
	return s.Approvals.PreviewException(r.Context(), r.Caller, []registry.Spec{spec}, query.Get("ring"))
}

func (s *Services) listRequests(r *registry.Request) (any, error) {
	return s.Approvals.ListRequests(r.Context(), r.Caller, r.URL.Query().Get("all") == "true"), nil
}

func (s *Services) getRequest(r *registry.Request) (any, error) {
	return s.Approvals.GetRequest(r.Context(), r.Caller, mux.Vars(r.Request)["id"])
}

// recordEvents checks the quota before it reads the body, so that a refusal is cheap.
func (s *Services) recordEvents(r *registry.Request) (any, error) {
	if err := s.AuditLog.CheckReportQuota(r.Caller); err != nil {
		return nil, err
	}
	in, err := readBody[api.EventList](r)
	if err != nil {
		return nil, err
	}
	if err := s.AuditLog.RecordReportedEvents(r.Caller, in.Events); err != nil {
		return nil, err
	}
	s.Runs.RaiseDenialAlerts(r.Caller, in.Events)
	return struct{}{}, nil
}

func (s *Services) getEventPage(ctx context.Context, caller *registry.Caller, filter api.EventFilter) (api.EventPage, error) {
	return s.AuditLog.ViewFor(caller).GetTimeline(ctx, filter)
}

func (s *Services) followEvents(ctx context.Context, caller *registry.Caller, in api.FollowInput) (api.EventPage, error) {
	return s.AuditLog.ViewFor(caller).FollowEvents(ctx, in.EventFilter, in.After)
}

func (s *Services) listRecentDenials(r *registry.Request) (_ any, err error) {
	window := api.DefaultWhyWindow
	if text := r.URL.Query().Get("since"); text != "" {
		if window, err = time.ParseDuration(text); err != nil || window < 0 {
			return nil, registry.NewInvalidInputError("since must be a duration such as 15m or 2h")
		}
	}
	return s.AuditLog.ListRecentDenials(r.Context(), r.Caller, window)
}
