package review

import (
	"bytes"
	"context"
	"encoding/json/jsontext"
	"encoding/json/v2"
	"errors"
	"fmt"
	"io"
	"net/http"
	"strings"
)

const (
	maxTokens       = 2048 // includes the tokens of a model's reasoning
	maxResponseSize = 1 << 20
)

type message struct {
	Role    string `json:"role"`
	Content string `json:"content"`
}

// queryModel returns the text of the model's response. An incomplete response is an error.
func (r *Reviewer) queryModel(ctx context.Context, endpoint Endpoint, p prompt) (string, error) {
	if r.cfg.API == OpenAI {
		return r.queryOpenAI(ctx, endpoint, p)
	}
	return r.queryAnthropic(ctx, endpoint, p)
}

func (r *Reviewer) queryAnthropic(ctx context.Context, endpoint Endpoint, p prompt) (string, error) {
	request := struct {
		Model     string    `json:"model"`
		MaxTokens int       `json:"max_tokens"`
		System    string    `json:"system"`
		Messages  []message `json:"messages"`
	}{r.cfg.Model, maxTokens, p.system, []message{{"user", p.user}}}
	var response struct {
		Content []struct {
			Text string `json:"text"` // absent in a thinking block
		} `json:"content"`
		StopReason string `json:"stop_reason"`
	}
	header := http.Header{"Anthropic-Version": {"2023-06-01"}}
	if endpoint.Key != "" {
		header.Set(endpoint.Header, endpoint.Key)
	}
	if err := postJSON(ctx, endpoint.Base+endpoint.Path, header, request, &response); err != nil {
		return "", err
	}
	if response.StopReason != "end_turn" {
		return "", newStopReasonError(response.StopReason)
	}
	var text strings.Builder
	for _, block := range response.Content {
		text.WriteString(block.Text)
	}
	return text.String(), nil
}

func (r *Reviewer) queryOpenAI(ctx context.Context, endpoint Endpoint, p prompt) (string, error) {
	request := struct {
		Model     string         `json:"model"`
		MaxTokens int            `json:"max_completion_tokens"`
		Messages  []message      `json:"messages"`
		Format    jsontext.Value `json:"response_format"`
	}{r.cfg.Model, maxTokens, []message{{"system", p.system}, {"user", p.user}}, jsontext.Value(responseSchema)}
	var response struct {
		Choices []struct {
			Message      message `json:"message"`
			FinishReason string  `json:"finish_reason"`
		} `json:"choices"`
	}
	header := http.Header{}
	if endpoint.Key != "" {
		header.Set(endpoint.Header, "Bearer "+endpoint.Key)
	}
	if err := postJSON(ctx, endpoint.Base+endpoint.Path, header, request, &response); err != nil {
		return "", err
	}
	if len(response.Choices) != 1 {
		return "", errWrongAPI
	}
	if reason := response.Choices[0].FinishReason; reason != "stop" {
		return "", newStopReasonError(reason)
	}
	return response.Choices[0].Message.Content, nil
}

var errWrongAPI = errors.New("the server's response has an unexpected format; check review.api and review.url")

func newStopReasonError(reason string) error {
	if reason == "" {
		return errWrongAPI
	}
	return fmt.Errorf("the model stopped early (%s)", reason)
}

func postJSON(ctx context.Context, address string, header http.Header, request, response any) error {
	body, err := json.Marshal(request)
	if err != nil {
		return err
	}
	req, err := http.NewRequestWithContext(ctx, http.MethodPost, address, bytes.NewReader(body))
	if err != nil {
		return errors.New("review.url is not a URL")
	}
	req.Header = header
	req.Header.Set("Content-Type", "application/json")
	// Following a redirect would send the key to another server.
	refuseRedirect := func(*http.Request, []*http.Request) error { return http.ErrUseLastResponse }
	resp, err := (&http.Client{CheckRedirect: refuseRedirect}).Do(req)
	if err != nil {
		return fmt.Errorf("connect to %s: %w", req.URL.Host, errors.Unwrap(err))
	}
	defer resp.Body.Close()
	data, err := io.ReadAll(io.LimitReader(resp.Body, maxResponseSize))
	if err != nil {
		return fmt.Errorf("read the response from %s: %w", req.URL.Host, err)
	}
	if resp.StatusCode != http.StatusOK {
		return fmt.Errorf("%s responded %s%s", req.URL.Host, resp.Status, formatErrorDetail(resp.StatusCode, data))
	}
	if json.Unmarshal(data, response) != nil {
		return errWrongAPI
	}
	return nil
}

// formatErrorDetail returns the server's error message as a suffix. It omits the message of a 401 or 403, which may
// quote part of the key.
func formatErrorDetail(status int, body []byte) string {
	if status == http.StatusUnauthorized || status == http.StatusForbidden {
		return "; check the key that review.key_env or review.key_file names"
	}
	var failure struct {
		Error struct {
			Message string `json:"message"`
		} `json:"error"`
	}
	if json.Unmarshal(body, &failure) != nil || failure.Error.Message == "" {
		return ""
	}
	return ": " + failure.Error.Message
}
