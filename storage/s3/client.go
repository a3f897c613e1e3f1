package s3

import (
	"context"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"net/http"
	"net/url"
	"os"
	"slices"
	"strings"
	"time"

	"github.com/aws/aws-sdk-go-v2/aws"
	"github.com/aws/aws-sdk-go-v2/aws/ratelimit"
	"github.com/aws/aws-sdk-go-v2/aws/retry"
	awshttp "github.com/aws/aws-sdk-go-v2/aws/transport/http"
	"github.com/aws/aws-sdk-go-v2/config"
	awss3 "github.com/aws/aws-sdk-go-v2/service/s3"
	"github.com/aws/smithy-go/logging"
	"github.com/aws/smithy-go/middleware"
	smithyhttp "github.com/aws/smithy-go/transport/http"

	"offing/internal/lib/breaker"
	"offing/internal/lib/httpx"
	"offing/storage"
)

const (
	// idleTimeout cancels a request that transfers no data for this long.
	idleTimeout = 10 * time.Second
	// stallTimeout is how long S3 may leave all requests without a response before optional waits for it end.
	stallTimeout = time.Second
)

// timeoutClient is the SDK's HTTP client. It applies an idle timeout and reports stalls.
type timeoutClient struct {
	transport   http.RoundTripper
	idleTimeout time.Duration
	stall       *breaker.Breaker
}

func (c timeoutClient) Do(req *http.Request) (*http.Response, error) {
	timeout := c.idleTimeout
	if req.Method == http.MethodPost || req.ContentLength > 1<<20 {
		// Socket buffers hide the progress of a large upload, and completing a multipart upload is slow.
		timeout *= 6
	} else {
		c.stall.StartTimeout(stallTimeout)
	}
	resp, err := httpx.IdleTimeoutTransport{Next: c.transport, Timeout: timeout}.RoundTrip(req)
	if err == nil {
		c.stall.RecordSuccess()
	}
	return resp, err
}

// denyRetryAfterTimeout keeps the SDK from making the caller wait for another idle timeout.
func denyRetryAfterTimeout(err error) aws.Ternary {
	if errors.Is(err, httpx.ErrIdleTimeout) {
		return aws.FalseTernary
	}
	return aws.UnknownTernary
}

// newClient configures the SDK for the subset of the S3 API that all vendors implement.
func newClient(ctx context.Context, opts storage.Options, stall *breaker.Breaker) (*awss3.Client, error) {
	if opts.Endpoint != "" {
		u, err := url.Parse(opts.Endpoint)
		if err != nil || u.Host == "" || u.User != nil || u.Scheme != "http" && u.Scheme != "https" {
			return nil, errors.New("the S3 endpoint must be a URL without credentials, such as https://s3.example.com")
		}
	}
	transport := http.DefaultTransport
	if opts.HTTPClient != nil && opts.HTTPClient.Transport != nil {
		transport = opts.HTTPClient.Transport
	}
	// The credential providers need the SDK's own client type: the SDK rejects AWS_CA_BUNDLE with any other, and
	// instance roles need link-local addresses.
	credentialClient := awshttp.NewBuildableClient()
	if base, ok := transport.(*http.Transport); ok {
		configured, err := withCABundle(base, os.Getenv("AWS_CA_BUNDLE"))
		if err != nil {
			return nil, fmt.Errorf("AWS_CA_BUNDLE: %w", err)
		}
		configured.MaxIdleConnsPerHost = max(configured.MaxIdleConnsPerHost, 64)
		transport = configured
		credentialClient = credentialClient.WithTransportOptions(func(t *http.Transport) {
			t.Proxy = configured.Proxy
			if roots := configured.TLSClientConfig.RootCAs; roots != nil {
				t.TLSClientConfig.RootCAs = roots.Clone()
			}
		})
	}
	cfg, err := config.LoadDefaultConfig(ctx, config.WithHTTPClient(credentialClient),
		config.WithLogger(logging.Nop{}), config.WithDefaultRegion("us-east-1"))
	if err != nil {
		return nil, fmt.Errorf("AWS configuration: %w", err)
	}
	if _, err := cfg.Credentials.Retrieve(ctx); err != nil {
		return nil, storage.WrapUnavailable(fmt.Errorf("no AWS credentials; set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or AWS_PROFILE: %w", err))
	}
	return awss3.NewFromConfig(cfg, func(o *awss3.Options) {
		if opts.Endpoint != "" {
			o.BaseEndpoint = &opts.Endpoint
		}
		o.UsePathStyle = o.BaseEndpoint != nil
		o.HTTPClient = timeoutClient{transport, idleTimeout, stall}
		// Many S3 implementations reject the checksum headers and trailers that the SDK adds by default. Blobs are
		// verified against their own digests.
		o.RequestChecksumCalculation = aws.RequestChecksumCalculationWhenRequired
		o.ResponseChecksumValidation = aws.ResponseChecksumValidationWhenRequired
		o.ContinueHeaderThresholdBytes = -1
		o.APIOptions = append(o.APIOptions, leaveAcceptEncodingUnsigned, omitOperationID)
		o.Retryer = retry.NewStandard(func(r *retry.StandardOptions) {
			r.Backoff = retry.BackoffDelayerFunc(func(attempt int, _ error) (time.Duration, error) {
				return time.Duration(attempt) * 100 * time.Millisecond, nil
			})
			r.Retryables = slices.Insert(r.Retryables, 0, retry.IsErrorRetryable(retry.IsErrorRetryableFunc(denyRetryAfterTimeout)))
			r.RateLimiter = ratelimit.None // bucket.outage limits requests during an outage.
		})
	}), nil
}

// withCABundle returns a copy of t that also trusts the certificates in the PEM file at path. path may be empty.
func withCABundle(t *http.Transport, path string) (*http.Transport, error) {
	t = t.Clone()
	if t.TLSClientConfig == nil {
		t.TLSClientConfig = &tls.Config{MinVersion: tls.VersionTLS12}
	}
	if path == "" {
		return t, nil
	}
	bundle, err := os.ReadFile(path)
	if err != nil {
		return nil, err
	}
	roots := t.TLSClientConfig.RootCAs
	if roots == nil {
		if roots, err = x509.SystemCertPool(); err != nil {
			return nil, err
		}
	}
	t.TLSClientConfig.RootCAs = roots.Clone()
	if !t.TLSClientConfig.RootCAs.AppendCertsFromPEM(bundle) {
		return nil, fmt.Errorf("%s contains no PEM certificate", path)
	}
	return t, nil
}

// omitOperationID removes the query parameter x-id, which the SDK adds. The S3 API does not define it, and some
// implementations reject it.
func omitOperationID(stack *middleware.Stack) error {
	omit := func(ctx context.Context, in middleware.BuildInput, next middleware.BuildHandler) (middleware.BuildOutput, middleware.Metadata, error) {
		if request, ok := in.Request.(*smithyhttp.Request); ok {
			parameters := slices.DeleteFunc(strings.Split(request.URL.RawQuery, "&"), func(p string) bool { return strings.HasPrefix(p, "x-id=") })
			request.URL.RawQuery = strings.Join(parameters, "&")
		}
		return next.HandleBuild(ctx, in)
	}
	return stack.Build.Add(middleware.BuildMiddlewareFunc("OmitOperationID", omit), middleware.After)
}

// leaveAcceptEncodingUnsigned excludes Accept-Encoding from the signature, because some S3 implementations and proxies
// rewrite it before they verify the signature.
func leaveAcceptEncodingUnsigned(stack *middleware.Stack) error {
	type (
		input  = middleware.FinalizeInput
		output = middleware.FinalizeOutput
	)
	edit := func(id string, change func(http.Header)) middleware.FinalizeMiddleware {
		return middleware.FinalizeMiddlewareFunc(id, func(ctx context.Context, in input, next middleware.FinalizeHandler) (output, middleware.Metadata, error) {
			if request, ok := in.Request.(*smithyhttp.Request); ok {
				change(request.Header)
			}
			return next.HandleFinalize(ctx, in)
		})
	}
	hide := edit("HideAcceptEncoding", func(h http.Header) { h.Del("Accept-Encoding") })
	restore := edit("RestoreAcceptEncoding", func(h http.Header) { h.Set("Accept-Encoding", "identity") })
	return errors.Join(
		stack.Finalize.Insert(hide, "Signing", middleware.Before),
		stack.Finalize.Insert(restore, "Signing", middleware.After),
	)
}
