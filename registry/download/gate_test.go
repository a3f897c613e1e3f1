package download

import (
	"bytes"
	"context"
	"errors"
	"net/http"
	"net/http/httptest"
	"testing"
	"testing/synctest"
	"time"
)

func TestGate_WithholdsTheTailUntilTheCheckPasses(t *testing.T) {
	errDenied := errors.New("denied")
	for name, test := range map[string]struct {
		size          int
		rangeHeader   string
		checkDuration time.Duration
		checkErr      error
		isAborted     bool
	}{
		"small and slow":          {maxBufferedSize, "", time.Hour, errDenied, false},
		"medium and fast":         {maxBufferedSize + 1, "", gateDelay / 2, errDenied, false},
		"medium and slow":         {maxBufferedSize + 1, "", time.Hour, errDenied, true},
		"medium, slow and passed": {maxBufferedSize + 1, "", time.Minute, nil, false},
		"large":                   {maxDelayedSize + 1, "", time.Millisecond, errDenied, true},
		"large range":             {maxDelayedSize + 1, "bytes=0-", time.Hour, errDenied, false},
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				body := bytes.Repeat([]byte("0123456"), test.size/7+1)[:test.size]
				recorder, request, isStarted := httptest.NewRecorder(), httptest.NewRequest(http.MethodGet, "/", nil), false
				if test.rangeHeader != "" {
					request.Header.Set("Range", test.rangeHeader)
				}
				gate := Gate{OnStart: func() { isStarted = true }, Check: func(context.Context) error {
					time.Sleep(test.checkDuration)
					return test.checkErr
				}}
				var err error
				isAborted := func() (isAborted bool) {
					defer func() { isAborted = recover() != nil }()
					err = gate.ServeResponse(recorder, request, func(w http.ResponseWriter) error {
						http.ServeContent(w, request, "", time.Time{}, bytes.NewReader(body))
						return nil
					})
					return false
				}()
				switch withheld := test.size - recorder.Body.Len(); {
				case isAborted != test.isAborted || !bytes.HasPrefix(body, recorder.Body.Bytes()):
					t.Errorf("isAborted = %t after %d bytes", isAborted, recorder.Body.Len())
				case isAborted && (withheld < withheldTailSize/2 || test.checkDuration == time.Hour && withheld != withheldTailSize/2):
					t.Errorf("%d bytes were withheld", withheld)
				case !isAborted && test.checkErr == nil && (err != nil || withheld != 0):
					t.Errorf("%d bytes were withheld after the check passed: %v", withheld, err)
				case !isAborted && test.checkErr != nil && (!errors.Is(err, errDenied) || isStarted || withheld != test.size || len(recorder.Header()) > 0):
					t.Errorf("the response started, with headers %v and error %v", recorder.Header(), err)
				}
			})
		})
	}
}
