// Package s3test gives tests a bucket on a real S3 server, SeaweedFS, which verifies every signature.
//
// If OFFING_TEST_S3 is the URL of a running server, tests share it. It must allow AccessKey and SecretKey to create and
// delete buckets, as a server started by start.sh in this directory does. Otherwise each call of New starts a server,
// which takes about 20 seconds; call Bucket.NewBucket for additional buckets.
package s3test

import (
	"context"
	"crypto/rand"
	"fmt"
	mathrand "math/rand/v2"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/aws/aws-sdk-go-v2/aws"
	"github.com/aws/aws-sdk-go-v2/credentials"
	"github.com/aws/aws-sdk-go-v2/service/s3"

	"offing/internal/testutil/testtool"
)

// The credentials that the server accepts.
const (
	AccessKey = "offing-test"
	SecretKey = "offing-test-secret" //nolint:gosec // For a temporary server on loopback.
)

const (
	region       = "us-east-1"
	readyKey     = "s3test-ready-"
	portCount    = 8 // the number of ports that start.sh uses
	startTimeout = 2 * time.Minute
)

// Bucket exists until its test ends. It initially contains no store, only a few objects named s3test-ready-*.
type Bucket struct {
	Endpoint string // http://127.0.0.1:port
	Location string // s3://name
}

// GetEnv returns the variables, as NAME=value, that make the AWS SDK use the test credentials, ignore the user's
// configuration and never contact a metadata service.
func GetEnv() []string {
	return []string{
		"AWS_ACCESS_KEY_ID=" + AccessKey,
		"AWS_SECRET_ACCESS_KEY=" + SecretKey,
		"AWS_SESSION_TOKEN=",
		"AWS_PROFILE=",
		"AWS_CA_BUNDLE=",
		"AWS_REGION=" + region,
		"AWS_CONFIG_FILE=" + os.DevNull,
		"AWS_SHARED_CREDENTIALS_FILE=" + os.DevNull,
		"AWS_EC2_METADATA_DISABLED=true",
	}
}

// Setenv applies GetEnv to this process until the test ends.
func Setenv(t testing.TB) {
	t.Helper()
	for _, variable := range GetEnv() {
		name, value, _ := strings.Cut(variable, "=")
		t.Setenv(name, value)
	}
}

// GetEnv calls the package-level GetEnv.
func (Bucket) GetEnv() []string { return GetEnv() }

// Setenv calls the package-level Setenv.
func (Bucket) Setenv(t testing.TB) { Setenv(t) }

// New returns a new bucket. If there is no shared server and the program weed is missing, it ends the test as package
// testtool does for a missing program.
func New(t testing.TB) Bucket {
	t.Helper()
	endpoint := os.Getenv("OFFING_TEST_S3")
	if endpoint == "" {
		endpoint = startServer(t)
	}
	return Bucket{Endpoint: endpoint}.NewBucket(t)
}

// NewBucket returns a new bucket on the same server.
func (b Bucket) NewBucket(t testing.TB) Bucket {
	t.Helper()
	client := s3.New(s3.Options{
		BaseEndpoint: &b.Endpoint,
		Region:       region,
		UsePathStyle: true,
		Credentials:  credentials.NewStaticCredentialsProvider(AccessKey, SecretKey, ""),
		Retryer:      aws.NopRetryer{},
	})
	name := "test-" + strings.ToLower(rand.Text())
	ctx, cancel := context.WithTimeout(t.Context(), startTimeout)
	defer cancel()
	retryUntilReady(ctx, t, func() error {
		_, err := client.CreateBucket(ctx, &s3.CreateBucketInput{Bucket: &name})
		return err
	})
	// A new server accepts one write and then blocks all others until its master is ready, so wait for a second write.
	for range 2 {
		retryUntilReady(ctx, t, func() error {
			// A blocked write backs off inside the server, so send a new request each second.
			attempt, cancel := context.WithTimeout(ctx, time.Second)
			defer cancel()
			_, err := client.PutObject(attempt, &s3.PutObjectInput{Bucket: &name, Key: new(readyKey + rand.Text()), Body: strings.NewReader("ready")})
			return err
		})
	}
	t.Cleanup(func() {
		ctx, cancel := context.WithTimeout(context.Background(), 10*time.Second)
		defer cancel()
		// SeaweedFS deletes a bucket together with its objects.
		if _, err := client.DeleteBucket(ctx, &s3.DeleteBucketInput{Bucket: &name}); err != nil {
			t.Logf("cannot delete the bucket %s: %v", name, err)
		}
	})
	return Bucket{Endpoint: b.Endpoint, Location: "s3://" + name}
}

func retryUntilReady(ctx context.Context, t testing.TB, try func() error) {
	t.Helper()
	for err := try(); err != nil; err = try() {
		select {
		case <-ctx.Done():
			t.Fatalf("the S3 server is not ready: %v", err)
		case <-time.After(100 * time.Millisecond):
		}
	}
}

// startServer runs a server until the test ends, and returns its URL.
func startServer(t testing.TB) string {
	t.Helper()
	testtool.RequireProgram(t, "weed")
	shell := testtool.RequireProgram(t, "sh")
	dir := t.TempDir()
	log, err := os.Create(filepath.Join(dir, "weed.log"))
	if err != nil {
		t.Fatal(err)
	}
	defer log.Close()
	port := findFreePorts(t)
	script := filepath.Join(testtool.FindModuleRoot(), "internal", "testutil", "s3test", "start.sh")
	server := exec.Command(shell, script, dir, strconv.Itoa(port))
	server.Stdout, server.Stderr = log, log
	if err := server.Start(); err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() {
		_ = server.Process.Kill()
		_ = server.Wait()
		for i, role := range []string{"s3", "master", "volume", "filer"} { // SeaweedFS creates these sockets at fixed paths.
			_ = os.Remove(fmt.Sprintf("/tmp/seaweedfs-%s-grpc-%d.sock", role, port+1+2*i))
		}
		if output, err := os.ReadFile(log.Name()); err == nil && t.Failed() {
			t.Logf("the end of the S3 server's log:\n%s", output[max(0, len(output)-2000):])
		}
	})
	return fmt.Sprintf("http://127.0.0.1:%d", port)
}

// findFreePorts returns the first of portCount consecutive free ports below the kernel's ephemeral range.
func findFreePorts(t testing.TB) int {
	t.Helper()
	for range 100 {
		if first := 20000 + portCount*mathrand.IntN(1500); arePortsFree(first) { //nolint:gosec // Not a secret.
			return first
		}
	}
	t.Fatal("no free ports for the S3 server")
	return 0
}

func arePortsFree(first int) bool {
	for port := first; port < first+portCount; port++ {
		listener, err := net.Listen("tcp", "127.0.0.1:"+strconv.Itoa(port))
		if err != nil {
			return false
		}
		_ = listener.Close()
	}
	return true
}
