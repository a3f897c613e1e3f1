package s3

// The conformance and fault tests of a whole store on S3 are in package storage.

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"net/http/httptest"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	awss3 "github.com/aws/aws-sdk-go-v2/service/s3"
	"github.com/aws/smithy-go/middleware"

	"offing/internal/testutil/s3test"
	"offing/storage"
)

func newTestBucket(t *testing.T, location, endpoint string, configure func(*awss3.Options)) *bucket {
	t.Helper()
	s3test.Setenv(t)
	b, err := newBucket(t.Context(), storage.Options{Location: location, Endpoint: endpoint})
	if err != nil {
		t.Fatal(err)
	}
	b.client = awss3.New(b.client.Options(), configure)
	return b
}

func TestGet_IdleTimeoutStartsOutageWithoutRetry(t *testing.T) {
	for _, sendsHeaders := range []bool{false, true} {
		var requestCount atomic.Int32
		server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			if requestCount.Add(1); sendsHeaders {
				fmt.Fprint(w, "partial body")
				_ = http.NewResponseController(w).Flush()
			}
			<-r.Context().Done()
		}))
		t.Cleanup(server.Close)
		b := newTestBucket(t, "s3://bucket", server.URL, func(o *awss3.Options) {
			client := o.HTTPClient.(timeoutClient)
			client.idleTimeout = 100 * time.Millisecond
			o.HTTPClient = client
		})
		_, err := storage.ReadAll(t.Context(), b, "key")
		if !errors.Is(err, storage.ErrUnavailable) || !strings.Contains(err.Error(), "stopped responding") || requestCount.Load() > 1 {
			t.Errorf("ReadAll returned %v after %d requests, expected a timeout and no retry", err, requestCount.Load())
		}
		if err := b.checkReady(nil); !errors.Is(err, storage.ErrUnavailable) {
			t.Errorf("checkReady returned %v, expected an outage", err)
		}
	}
}

func TestList_MultiplePages(t *testing.T) {
	limitPageSize := middleware.InitializeMiddlewareFunc("LimitPageSize",
		func(ctx context.Context, in middleware.InitializeInput, next middleware.InitializeHandler) (middleware.InitializeOutput, middleware.Metadata, error) {
			if list, ok := in.Parameters.(*awss3.ListObjectsV2Input); ok {
				list.MaxKeys = new(int32(2))
			}
			return next.HandleInitialize(ctx, in)
		})
	server := s3test.New(t)
	b := newTestBucket(t, server.Location+"/team", server.Endpoint, func(o *awss3.Options) {
		o.APIOptions = append(o.APIOptions, func(stack *middleware.Stack) error { return stack.Initialize.Add(limitPageSize, middleware.Before) })
	})
	expected := []string{"p/a", "p/b/c", "p/b/d", "p/e", "p/f"}
	for _, key := range expected {
		if err := storage.WriteAll(t.Context(), b, key, nil); err != nil {
			t.Fatal(err)
		}
	}
	actual, err := b.List(t.Context(), "p/")
	if err != nil || !slices.EqualFunc(actual, expected, func(object storage.Object, key string) bool { return object.Key == key }) {
		t.Errorf("List returned %v, %v; expected %q", actual, err, expected)
	}
}
