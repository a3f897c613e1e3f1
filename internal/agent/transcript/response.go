package transcript

import (
	"bytes"
	"cmp"
	"maps"
	"slices"
	"strings"

	"offing/internal/api"
)

// responseParser assembles a model's response from its JSON body, or from its server-sent events.
type responseParser struct {
	entries []api.Entry
	usage   api.TokenUsage
	// hasFinalUsage is false until the response has reported its output tokens.
	hasFinalUsage bool
	// blocks are the blocks that are being streamed, by position.
	blocks map[int64]*streamedBlock
}

// streamedBlock is a block whose string members arrive in fragments.
type streamedBlock struct {
	start     object
	fragments map[string][]string
}

// Positions in responseParser.blocks of the blocks that have no index, in OpenAI's APIs.
const thinkingPosition, textPosition = -2, -1

// parseResponse returns a parser that has read body. An incomplete stream yields the content that it has.
func parseResponse(body []byte, isStream bool) *responseParser {
	p := &responseParser{blocks: map[int64]*streamedBlock{}}
	if !isStream {
		if response, err := decodeObject(body); err == nil {
			p.addResponse(response)
		} else {
			p.entries = appendContent(nil, api.EntryError, string(body))
		}
		return p
	}
	var data []byte
	dispatchEvent := func() {
		if event, err := decodeObject(data); err == nil { // The last event of a chat completion is not JSON.
			p.addEvent(event)
		}
		data = data[:0]
	}
	for line := range bytes.Lines(body) {
		if value, isData := bytes.CutPrefix(line, []byte("data:")); isData {
			data = append(data, value...)
		} else if len(bytes.TrimSpace(line)) == 0 {
			dispatchEvent()
		}
	}
	dispatchEvent()
	for _, position := range slices.Sorted(maps.Keys(p.blocks)) {
		block := p.blocks[position]
		for member, fragments := range block.fragments {
			block.start[member] = block.start.getString(member) + strings.Join(fragments, "")
		}
		p.entries = appendBlock(p.entries, api.EntryText, block.start)
	}
	return p
}

// addResponse adds a complete response, or one chunk of a chat completion.
func (p *responseParser) addResponse(response object) {
	p.entries = appendContent(p.entries, api.EntryText, []any{response["content"], response["output"]})
	for _, item := range response.getList("choices") {
		choice := toObject(item)
		p.entries = appendContent(p.entries, api.EntryText, choice["message"])
		delta := choice.getObject("delta")
		p.addFragment(thinkingPosition, object{"type": "thinking"}, "thinking", cmp.Or(delta.getString("reasoning_content"), delta.getString("reasoning")))
		p.addFragment(textPosition, object{"type": "text"}, "text", delta.getString("content")+delta.getString("refusal"))
		for _, item := range delta.getList("tool_calls") {
			call := toObject(item)
			for _, member := range []string{"name", "arguments"} {
				p.addFragment(call.getCount("index"), object{"type": "function_call", "id": call["id"]}, member, call.getObject("function").getString(member))
			}
		}
	}
	p.addError(response["error"])
	p.addUsage(response.getObject("usage"))
}

func (p *responseParser) addEvent(event object) {
	switch eventType := event.getString("type"); eventType {
	case "message_start":
		p.addUsage(event.getObject("message").getObject("usage"))
		p.hasFinalUsage = false
	case "content_block_start":
		if start := event.getObject("content_block"); start != nil {
			p.blocks[event.getCount("index")] = &streamedBlock{start, map[string][]string{}}
		}
	case "content_block_delta":
		for field, member := range map[string]string{"text": "text", "thinking": "thinking", "partial_json": "arguments"} {
			p.addFragment(event.getCount("index"), object{"type": "text"}, member, event.getObject("delta").getString(field))
		}
	case "response.output_text.delta":
		p.addFragment(textPosition, object{"type": "text"}, "text", event.getString("delta"))
	case "response.reasoning_summary_text.delta", "response.reasoning_text.delta":
		p.addFragment(thinkingPosition, object{"type": "thinking"}, "thinking", event.getString("delta"))
	case "response.output_item.done":
		clear(p.blocks) // The item repeats its fragments.
		p.entries = appendContent(p.entries, api.EntryText, event["item"])
	case "response.completed", "response.incomplete", "response.failed":
		response := event.getObject("response")
		if len(p.entries) > 0 || len(p.blocks) > 0 {
			delete(response, "output")
		}
		p.addResponse(response)
	case "error":
		p.addError([]any{event["error"], event["message"]})
	case "message_delta", "":
		p.addResponse(event)
	}
}

// addFragment appends text to a member of the block at position. If there is no such block, it is initialized to start.
func (p *responseParser) addFragment(position int64, start object, member, text string) {
	if text == "" {
		return
	}
	if p.blocks[position] == nil {
		p.blocks[position] = &streamedBlock{start, map[string][]string{}}
	}
	p.blocks[position].fragments[member] = append(p.blocks[position].fragments[member], text)
}

func (p *responseParser) addError(value any) {
	p.entries = appendContent(p.entries, api.EntryError, value)
}

// addUsage merges usage, whose counts are cumulative. Anthropic reports cached tokens in addition to input_tokens, and
// OpenAI as a part of them.
func (p *responseParser) addUsage(usage object) {
	if usage == nil {
		return
	}
	cacheReads := usage.getCount("cache_read_input_tokens")
	p.usage.Input = max(p.usage.Input, usage.getCount("prompt_tokens"), usage.getCount("input_tokens")+usage.getCount("cache_creation_input_tokens")+cacheReads)
	p.usage.CachedInput = max(p.usage.CachedInput, cacheReads,
		usage.getObject("input_tokens_details").getCount("cached_tokens"), usage.getObject("prompt_tokens_details").getCount("cached_tokens"))
	p.usage.Output = max(p.usage.Output, usage.getCount("output_tokens"), usage.getCount("completion_tokens"))
	p.hasFinalUsage = true
}

// getUsage returns the reported usage. If the response ended without one, it estimates the missing counts, so that a
// client cannot evade the token limit by closing each stream early.
func (p *responseParser) getUsage(requestSize int) api.TokenUsage {
	const bytesPerToken = 4
	if p.hasFinalUsage {
		return p.usage
	}
	usage, outputSize := p.usage, 0
	for _, entry := range p.entries {
		outputSize += len(entry.Text)
	}
	usage.Input = cmp.Or(usage.Input, int64(requestSize/bytesPerToken))
	usage.Output, usage.IsEstimated = max(usage.Output, int64(outputSize/bytesPerToken)), true
	return usage
}
