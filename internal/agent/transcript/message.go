package transcript

import (
	"cmp"
	"encoding/json/jsontext"
	"encoding/json/v2"
	"fmt"
	"maps"
	"slices"
	"strings"

	"offing/internal/api"
)

// object is a decoded JSON object. Its getters return a zero value for a member of another type, because the APIs
// define many variants, and add more over time.
type object map[string]any

func toObject(value any) object {
	result, _ := value.(map[string]any)
	return result
}

func (o object) getObject(name string) object { return toObject(o[name]) }

func (o object) getString(name string) string {
	text, _ := o[name].(string)
	return text
}

func (o object) getCount(name string) int64 {
	number, _ := o[name].(float64)
	return int64(min(max(number, 0), 1e12))
}

func (o object) getList(name string) []any {
	list, _ := o[name].([]any)
	return list
}

// decodeObject rejects duplicate members, of which the model's server might use another than the transcript.
func decodeObject(data []byte) (result object, err error) {
	err = json.Unmarshal(data, &result, jsontext.AllowInvalidUTF8(true))
	return result, err
}

func encodeValue(value any) string {
	data, _ := json.Marshal(value, json.Deterministic(true), jsontext.AllowInvalidUTF8(true)) // value was decoded from JSON.
	return string(data)
}

// parseRequest returns the conversation in a request of the Messages, Chat Completions or Responses API.
func parseRequest(request object) []api.Entry {
	entries := appendContent(nil, api.EntrySystem, request["system"])
	entries = appendContent(entries, api.EntrySystem, request["instructions"])
	entries = appendContent(entries, api.EntryPrompt, request["messages"])
	return appendContent(entries, api.EntryPrompt, request["input"])
}

// appendContent appends the entries of content, which is a string, a message, a block, or a list of those. textKind is
// the kind of plain text, unless a message's role replaces it.
func appendContent(entries []api.Entry, textKind api.EntryKind, content any) []api.Entry {
	switch content := content.(type) {
	case string:
		if content != "" {
			return append(entries, api.Entry{Kind: textKind, Text: content})
		}
	case []any:
		for _, item := range content {
			entries = appendContent(entries, textKind, item)
		}
	case map[string]any:
		if item := object(content); item["role"] != nil && cmp.Or(item.getString("type"), "message") == "message" {
			return appendMessage(entries, item)
		}
		return appendBlock(entries, textKind, content)
	}
	return entries
}

func appendMessage(entries []api.Entry, message object) []api.Entry {
	kind := api.EntryPrompt
	switch message.getString("role") {
	case "tool", "function":
		return append(entries, api.Entry{Kind: api.EntryToolResult, CallID: message.getString("tool_call_id"), Text: joinContent(message["content"])})
	case "system", "developer":
		kind = api.EntrySystem
	case "assistant":
		kind = api.EntryText
	}
	entries = appendContent(entries, api.EntryThinking, cmp.Or(message.getString("reasoning_content"), message.getString("reasoning")))
	entries = appendContent(entries, kind, []any{message["content"], message["refusal"]})
	for _, item := range message.getList("tool_calls") {
		call := toObject(item)
		details := call.getObject(cmp.Or(call.getString("type"), "function"))
		entries = append(entries, newToolCall(call.getString("id"), details.getString("name"), details))
	}
	return entries
}

// appendBlock appends a content block of the Messages API, or an item or content part of OpenAI's APIs. A block of an
// unknown type is kept as JSON.
func appendBlock(entries []api.Entry, textKind api.EntryKind, block object) []api.Entry {
	blockType := block.getString("type")
	callID := cmp.Or(block.getString("call_id"), block.getString("tool_use_id"), block.getString("id"))
	switch source := block.getObject("source"); {
	case strings.HasSuffix(blockType, "text") || blockType == "refusal":
		return appendContent(entries, textKind, []any{block["text"], block["refusal"]})
	case blockType == "thinking" || blockType == "reasoning":
		return appendContent(entries, api.EntryThinking, []any{block["thinking"], block["summary"], block["content"]})
	case blockType == "redacted_thinking":
		return appendContent(entries, api.EntryThinking, "[encrypted by the provider]")
	case strings.HasSuffix(blockType, "tool_use") || strings.HasSuffix(blockType, "_call"):
		return append(entries, newToolCall(callID, cmp.Or(block.getString("name"), blockType), block))
	case strings.HasSuffix(blockType, "tool_result") || strings.HasSuffix(blockType, "_call_output"):
		return append(entries, api.Entry{
			Kind: api.EntryToolResult, CallID: callID, Text: joinContent([]any{block["content"], block["output"]}), IsFailure: block["is_error"] == true,
		})
	case source.getString("type") == "text":
		return appendContent(entries, textKind, source["data"])
	case source.getString("type") == "base64" || strings.Contains(blockType, "image") || blockType == "input_audio" || strings.HasSuffix(blockType, "file"):
		return appendContent(entries, textKind, fmt.Sprintf("[%s, not stored]", blockType))
	case block["tools"] != nil: // Tool definitions are not part of the conversation.
		return entries
	}
	delete(block, "cache_control") // A client moves this marker between requests.
	delete(block, "encrypted_content")
	return appendContent(entries, textKind, encodeValue(block))
}

func joinContent(content any) string {
	var texts []string
	for _, entry := range appendContent(nil, api.EntryText, content) {
		texts = append(texts, entry.Text)
	}
	return strings.Join(texts, "\n")
}

// newToolCall formats the arguments in details with one line for each, so that a search finds them without escapes.
func newToolCall(id, name string, details object) api.Entry {
	var input any
	for _, member := range []string{"action", "input", "arguments"} {
		if details[member] != nil {
			input = details[member]
		}
	}
	entry, arguments := api.Entry{Kind: api.EntryToolCall, CallID: id, Subject: name}, toObject(input)
	if text, isText := input.(string); isText {
		var err error
		if arguments, err = decodeObject([]byte(text)); err != nil {
			entry.Text = text
			return entry
		}
	}
	var lines []string
	for _, key := range slices.Sorted(maps.Keys(arguments)) {
		text, isText := arguments[key].(string)
		if !isText {
			text = encodeValue(arguments[key])
		}
		lines = append(lines, key+": "+text)
	}
	entry.Text = strings.Join(lines, "\n")
	return entry
}
