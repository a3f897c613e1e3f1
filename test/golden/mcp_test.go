package golden

import (
	"bufio"
	"context"
	"encoding/json"
	"fmt"
	"testing"
)

func TestMCP_Tools(t *testing.T) {
	f := newServerFixture(t)
	f.generateTraffic(adminToken)
	f.writeLockfiles()
	ctx, cancel := context.WithTimeout(t.Context(), commandTimeout)
	defer cancel()
	command := f.newCommand(ctx, nil, []string{"mcp"})
	stdin, err := command.StdinPipe()
	assertNoError(t, err)
	stdout, err := command.StdoutPipe()
	assertNoError(t, err)
	assertNoError(t, command.Start())
	responses := json.NewDecoder(bufio.NewReader(stdout))
	requestID := 0
	callMethod := func(method, params string) json.RawMessage {
		requestID++
		fmt.Fprintf(stdin, `{"jsonrpc":"2.0","id":%d,"method":%q,"params":%s}`+"\n", requestID, method, params)
		var response struct{ Result, Error json.RawMessage }
		assertNoError(t, responses.Decode(&response))
		if response.Error != nil {
			t.Fatalf("%s %s: %s", method, params, response.Error)
		}
		return response.Result
	}

	initialized := callMethod("initialize", `{"protocolVersion":"2025-06-18","capabilities":{},"clientInfo":{"name":"golden","version":"1"}}`)
	f.writeLine("server name: %s", getString(t, initialized, "serverInfo", "name"))
	fmt.Fprintln(stdin, `{"jsonrpc":"2.0","method":"notifications/initialized"}`)
	f.writeHeading("tools/list")
	f.writeJSON(callMethod("tools/list", "{}"))
	for _, call := range [][2]string{
		{"explain", `{"package":"npm:lib"}`},
		{"explain", `{"package":"npm:absent"}`},
		{"newest_allowed", `{"package":"npm:lib","range":"^1.0.0"}`},
		{"check", `{"paths":["requirements.txt"],"strict":true}`},
		{"why", `{"since":"1h"}`},
		{"timeline", `{"session":"job-1","limit":2}`},
		{"request", `{"package":"npm:recent@1.0.0","reason":"test"}`},
	} {
		var result struct {
			IsError           bool
			StructuredContent json.RawMessage
		}
		assertNoError(t, json.Unmarshal(callMethod("tools/call", fmt.Sprintf(`{"name":%q,"arguments":%s}`, call[0], call[1])), &result))
		f.registerIDs(result.StructuredContent)
		f.writeHeading("tools/call %s %s", call[0], call[1])
		f.writeLine("isError %t", result.IsError)
		f.writeJSON(result.StructuredContent)
	}
	assertNoError(t, stdin.Close())
	assertNoError(t, command.Wait())
}
