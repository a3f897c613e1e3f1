// Package fakemodel is a scripted language model. It implements enough of the Anthropic Messages API and of
// OpenAI's chat and Responses APIs to drive a real agent.
package fakemodel

import (
	"encoding/json/jsontext"
	"encoding/json/v2"
	"io"
	"net/http"
	"slices"
	"strings"
	"sync"
)

// Reply is one scripted response of the model.
type Reply struct {
	Text string
	// Thinking, if set, precedes the reply in a stream of the Messages API.
	Thinking string
	// Tool, if set, is called with Input. Such a reply is used only for a request that offers tools, so that an
	// agent's auxiliary requests do not consume it. In the Responses API it is a custom tool, whose input is Text.
	Tool  string
	Input map[string]string
	// Truncated ends the reply with the token-limit stop reason.
	Truncated bool
	// Status, if set, makes the reply an HTTP error whose message is Text.
	Status int
	// Hang blocks the request until the client cancels it.
	Hang bool
}

// NewTextReply returns a reply of text.
func NewTextReply(text string) Reply { return Reply{Text: text} }

// NewBashReply returns a reply that makes Claude Code run a command.
func NewBashReply(command string) Reply {
	return Reply{Tool: "Bash", Input: map[string]string{"command": command}}
}

// NewCodexCommandReply returns a reply that makes Codex run a command, through the JavaScript tool of its default model.
func NewCodexCommandReply(command string) Reply {
	return Reply{Tool: "exec", Text: string(formatJSON(`text(await tools.exec_command({cmd: %s}))`, command))}
}

// Request is a request that the model received.
type Request struct {
	Path   string
	Header http.Header
	Body   []byte
	Model  string
	// System and User join the text of all messages in that role.
	System, User string
	// Results has the result of every tool call in the conversation.
	Results []ToolResult
}

// ToolResult is the outcome of a tool call, as the agent reports it.
type ToolResult struct {
	Text   string
	Failed bool
}

// Model is an http.Handler. After the script is exhausted, it replies "Done.".
type Model struct {
	mu       sync.Mutex
	script   []Reply
	requests []Request
}

// New returns a model that gives these replies in order.
func New(script ...Reply) *Model { return &Model{script: script} }

// AddReplies extends the script.
func (m *Model) AddReplies(replies ...Reply) {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.script = append(m.script, replies...)
}

// GetRequests returns the requests so far, oldest first.
func (m *Model) GetRequests() []Request {
	m.mu.Lock()
	defer m.mu.Unlock()
	return slices.Clone(m.requests)
}

// GetToolResults returns the tool results in the latest request that has any.
func (m *Model) GetToolResults() []ToolResult {
	for _, request := range slices.Backward(m.GetRequests()) {
		if len(request.Results) > 0 {
			return request.Results
		}
	}
	return nil
}

// conversation is the subset of a request body that the model reads, in any of the APIs.
type conversation struct {
	Model    string           `json:"model"`
	Stream   bool             `json:"stream"`
	System   content          `json:"system"`
	Tools    []jsontext.Value `json:"tools"`
	Messages []message        `json:"messages"`
	// Input replaces Messages in the Responses API.
	Input []message `json:"input"`
}

type message struct {
	Role    string  `json:"role"`
	Content content `json:"content"`
	// Output is the result of a tool call in the Responses API.
	Output content `json:"output"`
	// Tools is set in the item that offers tools in the Responses API.
	Tools []jsontext.Value `json:"tools"`
}

// content is a list of blocks. A JSON string is decoded as one text block.
type content []block

type block struct {
	Type    string  `json:"type"`
	Text    string  `json:"text"`
	Content content `json:"content"`
	IsError bool    `json:"is_error"`
}

// UnmarshalJSON implements json.Unmarshaler.
func (c *content) UnmarshalJSON(data []byte) error {
	if jsontext.Value(data).Kind() != '"' {
		return json.Unmarshal(data, (*[]block)(c))
	}
	*c = content{{Type: "text"}}
	return json.Unmarshal(data, &(*c)[0].Text)
}

func (c content) joinText() string {
	var all strings.Builder
	for _, b := range c {
		all.WriteString(b.Text)
	}
	return all.String()
}

func (m *Model) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	anthropic, responses := strings.HasSuffix(r.URL.Path, "/v1/messages"), strings.HasSuffix(r.URL.Path, "/responses")
	if r.Method != http.MethodPost || !anthropic && !responses && !strings.HasSuffix(r.URL.Path, "/chat/completions") {
		writeError(w, http.StatusNotFound, "no such route")
		return
	}
	var c conversation
	body, err := io.ReadAll(r.Body)
	if err != nil || json.Unmarshal(body, &c) != nil || c.Model == "" || len(c.Messages)+len(c.Input) == 0 {
		writeError(w, http.StatusBadRequest, "a request needs a model and messages")
		return
	}
	if anthropic && r.Header.Get("Anthropic-Version") == "" {
		writeError(w, http.StatusBadRequest, "the anthropic-version header is required")
		return
	}
	offersTools := len(c.Tools) > 0 || slices.ContainsFunc(c.Input, func(item message) bool { return len(item.Tools) > 0 })
	reply, number := m.takeNextReply(parseRequest(r, body, c), offersTools)
	switch renderer := (replyRenderer{reply, c.Model, number}); {
	case reply.Hang:
		<-r.Context().Done()
	case reply.Status != 0:
		writeError(w, reply.Status, reply.Text)
	case responses:
		renderer.streamResponse(w)
	case anthropic && c.Stream:
		renderer.streamMessage(w)
	case anthropic:
		writeJSON(w, renderer.renderMessage())
	default:
		renderer.writeChatCompletion(w, c.Stream)
	}
}

func parseRequest(r *http.Request, body []byte, c conversation) Request {
	request := Request{Path: r.URL.Path, Header: r.Header.Clone(), Body: body, Model: c.Model, System: c.System.joinText()}
	for _, message := range slices.Concat(c.Messages, c.Input) {
		if message.Output != nil {
			request.Results = append(request.Results, ToolResult{Text: message.Output.joinText()})
		}
		switch message.Role {
		case "system", "developer":
			request.System += message.Content.joinText()
		case "user":
			request.User += message.Content.joinText()
		case "tool":
			request.Results = append(request.Results, ToolResult{Text: message.Content.joinText()})
		}
		for _, b := range message.Content {
			if b.Type == "tool_result" {
				request.Results = append(request.Results, ToolResult{b.Content.joinText(), b.IsError})
			}
		}
	}
	return request
}

func (m *Model) takeNextReply(request Request, offersTools bool) (reply Reply, number int) {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.requests = append(m.requests, request)
	reply = NewTextReply("Done.")
	if len(m.script) > 0 && (offersTools || m.script[0].Tool == "") {
		reply, m.script = m.script[0], m.script[1:]
	}
	return reply, len(m.requests)
}
