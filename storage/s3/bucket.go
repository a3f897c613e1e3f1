// Package s3 is the storage backend for S3-compatible services. It is the only production package that imports the AWS SDK.
package s3

import (
	"cmp"
	"context"
	"crypto/x509"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"net/http"
	"strings"

	"github.com/aws/aws-sdk-go-v2/aws"
	awss3 "github.com/aws/aws-sdk-go-v2/service/s3"
	"github.com/aws/smithy-go"
	smithyhttp "github.com/aws/smithy-go/transport/http"

	"offing/internal/lib/breaker"
	"offing/internal/lib/httpx"
	"offing/storage"
)

// OpenStore opens the store at opts.Location, which is s3://bucket/prefix or a directory.
func OpenStore(ctx context.Context, opts storage.Options) (*storage.Store, error) {
	if !strings.HasPrefix(opts.Location, "s3://") {
		return storage.Open(ctx, opts)
	}
	return storage.OpenRemote(ctx, opts, func() (storage.Remote, error) {
		b, err := newBucket(ctx, opts)
		if err != nil {
			return storage.Remote{}, err
		}
		identity := strings.TrimSuffix(aws.ToString(b.client.Options().BaseEndpoint), "/") + " " + b.name + "/" + b.prefix
		return storage.Remote{Bucket: b, Identity: identity, Health: &b.health, Stall: &b.stall, ProbeOutage: b.probeOutage}, nil
	})
}

// bucket is a storage.Bucket under a prefix of an S3 bucket.
type bucket struct {
	client *awss3.Client
	name   string
	prefix string // empty, or ends in "/"
	health storage.Health
	stall  breaker.Breaker
	// outage is failing while S3 is unreachable, and calls then fail immediately. An error response, such as for an
	// exceeded quota, is not an outage.
	outage breaker.Breaker
}

func newBucket(ctx context.Context, opts storage.Options) (*bucket, error) {
	name, prefix, _ := strings.Cut(strings.TrimPrefix(opts.Location, "s3://"), "/")
	if prefix = strings.Trim(prefix, "/"); prefix != "" {
		prefix += "/"
	}
	if storage.ValidateKey(name) != nil || prefix != "" && storage.ValidatePrefix(prefix) != nil {
		return nil, errors.New("expected s3://bucket/prefix, consisting of letters, digits and ._-")
	}
	b := &bucket{name: name, prefix: prefix}
	var err error
	b.client, err = newClient(ctx, opts, &b.stall)
	return b, err
}

// checkReady returns keyErr if it is not nil, and otherwise the error of the current outage, if any.
func (b *bucket) checkReady(keyErr error) error {
	return cmp.Or(keyErr, b.outage.Err())
}

// recordFailure converts an SDK error to one that wraps storage.ErrUnavailable, and records it in health and, if
// applicable, in outage. It does not record a cancellation of ctx.
func (b *bucket) recordFailure(ctx context.Context, err error) error {
	switch {
	case errors.Is(ctx.Err(), context.Canceled):
		return ctx.Err()
	case ctx.Err() != nil:
		// The caller's deadline expired. The health probe determines whether S3 is down.
		return b.health.RecordFailure(fmt.Errorf("S3 did not respond before the deadline: %w", ctx.Err()))
	}
	if unknown, ok := errors.AsType[x509.UnknownAuthorityError](err); ok && unknown.Cert != nil {
		err = fmt.Errorf("the certificate of S3 was issued by %q; to trust it, add its CA file to ca_files or to AWS_CA_BUNDLE: %w", unknown.Cert.Issuer, err)
	}
	if errors.Is(err, httpx.ErrIdleTimeout) {
		err = fmt.Errorf("S3 stopped responding: %w", err)
	}
	switch getErrorCode(err) {
	case "NoSuchBucket":
		err = fmt.Errorf("the bucket %q does not exist; create it, or correct its name", b.name)
	case "InvalidAccessKeyId", "SignatureDoesNotMatch":
		err = fmt.Errorf("S3 rejected the credentials; check AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or the profile: %w", err)
	case "AccessDenied":
		err = fmt.Errorf("the credentials must allow listing the bucket, and getting, putting and deleting objects: %w", err)
	case "PermanentRedirect", "AuthorizationHeaderMalformed":
		err = fmt.Errorf("set AWS_REGION to the bucket's region: %w", err)
	default:
		if isOutage(err) {
			err = b.health.RecordFailure(err)
			b.outage.RecordError(err)
			return err
		}
	}
	return b.health.RecordFailure(err)
}

func getErrorCode(err error) string {
	if apiError, ok := errors.AsType[smithy.APIError](err); ok {
		return apiError.ErrorCode()
	}
	return ""
}

// isOutage reports whether err, which remained after the SDK's retries, means that S3 is unreachable.
func isOutage(err error) bool {
	if _, unsent := errors.AsType[*smithyhttp.RequestSendError](err); unsent || errors.Is(err, httpx.ErrIdleTimeout) {
		return true
	}
	response, ok := errors.AsType[*smithyhttp.ResponseError](err)
	return ok && response.HTTPStatusCode() >= http.StatusBadGateway && response.HTTPStatusCode() <= http.StatusGatewayTimeout
}

// probeOutage ends the current outage, if any, once S3 responds to a HEAD request.
func (b *bucket) probeOutage(ctx context.Context) {
	if !b.outage.IsFailing() {
		return
	}
	_, err := b.client.HeadObject(ctx, &awss3.HeadObjectInput{Bucket: &b.name, Key: new(b.prefix + storage.FormatKey)})
	if err == nil || !isOutage(err) {
		b.outage.RecordSuccess()
	}
}

func (b *bucket) Get(ctx context.Context, key string) (io.ReadCloser, error) {
	if err := b.checkReady(storage.ValidateKey(key)); err != nil {
		return nil, err
	}
	out, err := b.client.GetObject(ctx, &awss3.GetObjectInput{Bucket: &b.name, Key: new(b.prefix + key)})
	if getErrorCode(err) == "NoSuchKey" { // Any other 404 may come from a deleted bucket or a misconfigured gateway.
		return nil, &fs.PathError{Op: "get", Path: key, Err: fs.ErrNotExist}
	}
	if err != nil {
		return nil, b.recordFailure(ctx, err)
	}
	return &storage.ObjectReader{ReadCloser: out.Body, Size: aws.ToInt64(out.ContentLength), WrapError: func(err error) error {
		return b.recordFailure(ctx, fmt.Errorf("reading %s from S3: %w", key, err))
	}}, nil
}

func (b *bucket) Put(ctx context.Context, key string, body io.ReadSeeker) error {
	if err := b.checkReady(storage.ValidateKey(key)); err != nil {
		return err
	}
	size, err := body.Seek(0, io.SeekEnd)
	if err != nil {
		return fmt.Errorf("put %s: %w", key, err)
	}
	source := &revocableReader{body: body}
	defer source.revokeAccess()
	if size > partSize {
		err = b.putParts(ctx, b.prefix+key, source, size)
	} else {
		_, err = b.client.PutObject(ctx, &awss3.PutObjectInput{
			Bucket: &b.name, Key: new(b.prefix + key), Body: io.NewSectionReader(source, 0, size), ContentLength: &size,
		})
	}
	if err != nil {
		return b.recordFailure(ctx, err)
	}
	return nil
}

func (b *bucket) List(ctx context.Context, prefix string) ([]storage.Object, error) {
	if err := b.checkReady(storage.ValidatePrefix(prefix)); err != nil {
		return nil, err
	}
	var objects []storage.Object
	pages := awss3.NewListObjectsV2Paginator(b.client, &awss3.ListObjectsV2Input{Bucket: &b.name, Prefix: new(b.prefix + prefix)})
	for pages.HasMorePages() {
		page, err := pages.NextPage(ctx)
		if err != nil {
			return nil, b.recordFailure(ctx, err)
		}
		for _, object := range page.Contents {
			// Validation omits the directory markers that S3 consoles create.
			if key := strings.TrimPrefix(aws.ToString(object.Key), b.prefix); storage.ValidateKey(key) == nil {
				objects = append(objects, storage.Object{Key: key, Size: aws.ToInt64(object.Size), Modified: aws.ToTime(object.LastModified)})
			}
		}
	}
	storage.SortByKey(objects) // Not every S3 implementation sorts its listings.
	return objects, nil
}

func (b *bucket) Delete(ctx context.Context, key string) error {
	if err := b.checkReady(storage.ValidateKey(key)); err != nil {
		return err
	}
	_, err := b.client.DeleteObject(ctx, &awss3.DeleteObjectInput{Bucket: &b.name, Key: new(b.prefix + key)})
	if err != nil && getErrorCode(err) != "NoSuchKey" {
		return b.recordFailure(ctx, err)
	}
	return nil
}
