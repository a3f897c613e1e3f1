package alert

import (
	"bytes"
	"cmp"
	"context"
	"crypto/hmac"
	"crypto/sha256"
	"encoding/hex"
	"encoding/json/jsontext"
	"encoding/json/v2"
	"errors"
	"fmt"
	"io"
	"net/http"
	"regexp"
	"strconv"
	"strings"
	"sync"
	"time"

	"offing/internal/api"
)

// The headers of a webhook request. The signature is "sha256=" followed by the hex-encoded HMAC-SHA256 of
// TIMESTAMP.BODY.
const (
	TimestampHeader = "Offing-Timestamp"
	SignatureHeader = "Offing-Signature"
)

const postTimeout = 10 * time.Second

// Webhook is the receiver of alerts. An empty URL disables delivery.
type Webhook struct {
	URL string
	// Secret is the HMAC key. If it is empty, requests are not signed.
	Secret    string
	Transport http.RoundTripper
	UserAgent string
}

// message is the stored and posted form of an alert.
type message struct {
	Alert
	Time time.Time `json:"time"`
}

func (m *message) buildEvent() *api.Event {
	return &api.Event{Time: m.Time, Kind: api.EventAlert, Action: m.Kind, ID: m.ID, Subject: m.Key, Package: m.Package, Version: m.Version, Reason: m.Text}
}

// payload adds the severity, and the fields that disable Slack's parsing of markup, mentions and links in the text.
type payload struct {
	message
	Severity string `json:"severity"`
	Markup   bool   `json:"mrkdwn"`
	Parse    string `json:"parse"`
	Unfurl   bool   `json:"unfurl_links"`
}

var broadcastMentionPattern = sync.OnceValue(func() *regexp.Regexp { return regexp.MustCompile(`(?i)@(all|channel|everyone|here)\b`) })

// escapeChatMarkup applies Slack's escaping. It also inserts a zero-width space into links and broadcast mentions, for
// chat services that accept Slack's format but ignore the fields of payload.
func escapeChatMarkup(text string) string {
	text = strings.NewReplacer("&", "&amp;", "<", "&lt;", ">", "&gt;", "://", ":\u200b//", "](", "]\u200b(").Replace(text)
	return broadcastMentionPattern().ReplaceAllString(text, "@\u200b$1")
}

func marshalJSON(value any) ([]byte, error) {
	return json.Marshal(value, jsontext.AllowInvalidUTF8(true))
}

// errRejected means that the receiver rejected the content of one alert. Other alerts may still succeed.
var errRejected = errors.New("the receiver rejected the alert")

// postMessage sends m to the webhook. Its errors never contain the URL, which is a secret.
func (w *Webhook) postMessage(ctx context.Context, m message, now time.Time) error {
	m.Text = escapeChatMarkup(m.Text)
	body, err := marshalJSON(payload{message: m, Severity: GetSeverity(m.buildEvent()).String(), Parse: "none"})
	if err != nil {
		return err
	}
	req, err := http.NewRequestWithContext(ctx, http.MethodPost, w.URL, bytes.NewReader(body))
	if err != nil {
		return errors.New("webhook.url is not a URL")
	}
	timestamp := strconv.FormatInt(now.Unix(), 10)
	req.Header.Set("Content-Type", "application/json")
	req.Header.Set("User-Agent", w.UserAgent)
	req.Header.Set(TimestampHeader, timestamp)
	if w.Secret != "" {
		mac := hmac.New(sha256.New, []byte(w.Secret))
		mac.Write(append([]byte(timestamp+"."), body...))
		req.Header.Set(SignatureHeader, "sha256="+hex.EncodeToString(mac.Sum(nil)))
	}
	// Following a redirect would change the POST to a GET, and its success would discard the undelivered alert.
	rejectRedirect := func(*http.Request, []*http.Request) error { return http.ErrUseLastResponse }
	resp, err := (&http.Client{Transport: w.Transport, Timeout: postTimeout, CheckRedirect: rejectRedirect}).Do(req)
	if err != nil {
		return cmp.Or(errors.Unwrap(err), errors.New("no response")) // The outer *url.Error contains the URL.
	}
	defer resp.Body.Close()
	_, _ = io.CopyN(io.Discard, resp.Body, 4096) // Drain the body, so that the connection can be reused.
	switch status := resp.StatusCode; {
	case status/100 == 2:
		return nil
	case status == http.StatusBadRequest || status == http.StatusRequestEntityTooLarge || status == http.StatusUnprocessableEntity:
		return fmt.Errorf("%w with status %d", errRejected, status)
	default:
		return fmt.Errorf("the receiver responded with status %d", status)
	}
}
