package fakemodel

import (
	"encoding/json/jsontext"
	"encoding/json/v2"
	"fmt"
	"net/http"
)

// replyRenderer renders a Reply in the documented wire format of each API.
type replyRenderer struct {
	Reply
	model  string
	number int
}

// formatJSON replaces each %s in template with the JSON encoding of the corresponding value.
func formatJSON(template string, values ...any) jsontext.Value {
	encoded := make([]any, len(values))
	for i, value := range values {
		text, err := json.Marshal(value)
		if err != nil {
			panic(err)
		}
		encoded[i] = text
	}
	return fmt.Appendf(nil, template, encoded...)
}

func writeJSON(w http.ResponseWriter, body jsontext.Value) {
	w.Header().Set("Content-Type", "application/json")
	w.Write(body)
}

func writeError(w http.ResponseWriter, status int, message string) {
	w.Header().Set("Content-Type", "application/json")
	w.WriteHeader(status)
	w.Write(formatJSON(`{"type":"error","error":{"type":"invalid_request_error","message":%s}}`, message))
}

func (r replyRenderer) formatID(kind string) string { return fmt.Sprintf("%s_%06d", kind, r.number) }

func (r replyRenderer) encodeArguments() string { return string(formatJSON("%s", r.Input)) }

// selectStopReason returns the argument that describes how the reply ends.
func (r replyRenderer) selectStopReason(done, tool, truncated string) string {
	switch {
	case r.Truncated:
		return truncated
	case r.Tool != "":
		return tool
	}
	return done
}

const (
	messageTemplate = `{"id":%s,"type":"message","role":"assistant","model":%s,"content":%s,"stop_reason":%s,"stop_sequence":null,"usage":{"input_tokens":1,"output_tokens":1}}`
	textTemplate    = `{"type":"text","text":%s}`
	toolTemplate    = `{"type":"tool_use","id":%s,"name":%s,"input":%s}`
)

func (r replyRenderer) getStopReason() string {
	return r.selectStopReason("end_turn", "tool_use", "max_tokens")
}

func (r replyRenderer) renderMessage() jsontext.Value {
	block := formatJSON(textTemplate, r.Text)
	if r.Tool != "" {
		block = formatJSON(toolTemplate, r.formatID("toolu"), r.Tool, r.Input)
	}
	return formatJSON(messageTemplate, r.formatID("msg"), r.model, []jsontext.Value{block}, r.getStopReason())
}

// startEventStream returns a function that writes one server-sent event. members is a formatJSON template for the
// members that follow "type".
func startEventStream(w http.ResponseWriter) func(name, members string, values ...any) {
	w.Header().Set("Content-Type", "text/event-stream")
	return func(name, members string, values ...any) {
		fmt.Fprintf(w, "event: %s\ndata: {\"type\":%[1]q%s}\n\n", name, []byte(formatJSON(members, values...)))
	}
}

func (r replyRenderer) streamResponse(w http.ResponseWriter) {
	event := startEventStream(w)
	item := formatJSON(`{"type":"message","id":%s,"role":"assistant","content":[{"type":"output_text","text":%s}]}`, r.formatID("msg"), r.Text)
	if r.Tool != "" {
		item = formatJSON(`{"type":"custom_tool_call","call_id":%s,"name":%s,"input":%s}`, r.formatID("call"), r.Tool, r.Text)
	}
	event("response.created", `,"response":{"id":%s}`, r.formatID("resp"))
	event("response.output_item.done", `,"output_index":0,"item":%s`, item)
	event("response.completed", `,"response":{"id":%s,"usage":{"input_tokens":1,"output_tokens":1,"total_tokens":2}}`, r.formatID("resp"))
}

func (r replyRenderer) streamMessage(w http.ResponseWriter) {
	event := startEventStream(w)
	start, delta := formatJSON(textTemplate, ""), formatJSON(`{"type":"text_delta","text":%s}`, r.Text)
	if r.Tool != "" {
		start = formatJSON(toolTemplate, r.formatID("toolu"), r.Tool, struct{}{})
		delta = formatJSON(`{"type":"input_json_delta","partial_json":%s}`, r.encodeArguments())
	}
	event("message_start", `,"message":%s`, formatJSON(messageTemplate, r.formatID("msg"), r.model, []string{}, nil))
	index := 0
	writeBlock := func(start, delta jsontext.Value) {
		event("content_block_start", `,"index":%s,"content_block":%s`, index, start)
		event("content_block_delta", `,"index":%s,"delta":%s`, index, delta)
		event("content_block_stop", `,"index":%s`, index)
		index++
	}
	if r.Thinking != "" {
		writeBlock(formatJSON(`{"type":"thinking","thinking":"","signature":"signature"}`), formatJSON(`{"type":"thinking_delta","thinking":%s}`, r.Thinking))
	}
	writeBlock(start, delta)
	event("message_delta", `,"delta":{"stop_reason":%s,"stop_sequence":null},"usage":{"output_tokens":1}`, r.getStopReason())
	event("message_stop", "")
}

func (r replyRenderer) writeChatCompletion(w http.ResponseWriter, stream bool) {
	const template = `{"id":%s,"object":%s,"created":0,"model":%s,"choices":[{"index":0,%s:%s,"finish_reason":%s}]}`
	message := formatJSON(`{"role":"assistant","content":%s}`, r.Text)
	if r.Tool != "" {
		message = formatJSON(`{"role":"assistant","content":null,"tool_calls":[{"index":0,"id":%s,"type":"function","function":{"name":%s,"arguments":%s}}]}`,
			r.formatID("call"), r.Tool, r.encodeArguments())
	}
	reason := r.selectStopReason("stop", "tool_calls", "length")
	if !stream {
		writeJSON(w, formatJSON(template, r.formatID("chatcmpl"), "chat.completion", r.model, "message", message, reason))
		return
	}
	w.Header().Set("Content-Type", "text/event-stream")
	chunk := formatJSON(template, r.formatID("chatcmpl"), "chat.completion.chunk", r.model, "delta", message, reason)
	fmt.Fprintf(w, "data: %s\n\ndata: [DONE]\n\n", []byte(chunk))
}
