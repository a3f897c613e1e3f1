package fakemodel_test

import (
	"encoding/json/jsontext"
	"net/http"
	"net/http/httptest"
	"slices"
	"strings"
	"testing"

	"offing/internal/testutil/fakemodel"
)

func postRequest(model *fakemodel.Model, path, members string) string {
	r := httptest.NewRequest(http.MethodPost, path, strings.NewReader(`{"model":"m",`+members+`}`))
	r.Header.Set("Anthropic-Version", "2023-06-01")
	w := httptest.NewRecorder()
	model.ServeHTTP(w, r)
	return w.Body.String()
}

func TestModel_ToolCallWaitsForRequestWithTools(t *testing.T) {
	const messages = `"messages":[{"role":"user","content":"hi"}]`
	for _, c := range [][3]string{
		{"/v1/messages", "false", `"name":"Bash","input":{"command":"ls"}`},
		{"/v1/messages", "true", `"partial_json":"{\"command\":\"ls\"}"`},
		{"/v1/chat/completions", "false", `"arguments":"{\"command\":\"ls\"}"`},
		{"/v1/chat/completions", "true", `"delta":{"role":"assistant","content":null,"tool_calls"`},
	} {
		model := fakemodel.New(fakemodel.NewBashReply("ls"))
		withoutTools, call := postRequest(model, c[0], messages), postRequest(model, c[0], messages+`,"tools":[{}],"stream":`+c[1])
		if !strings.Contains(withoutTools, "Done.") || !strings.Contains(call, c[2]) {
			t.Errorf("%q:\n%s\n%s", c, withoutTools, call)
		}
		for line := range strings.Lines(call) {
			if data := strings.TrimPrefix(line, "data: "); data[0] == '{' && !jsontext.Value(data).IsValid() {
				t.Errorf("not JSON: %s", line)
			}
		}
	}
}

func TestGetToolResults(t *testing.T) {
	model := fakemodel.New()
	postRequest(model, "/v1/chat/completions", `"messages":[{"role":"assistant","content":null},{"role":"tool","content":"a.go"}]`)
	if actual := model.GetToolResults(); !slices.Equal(actual, []fakemodel.ToolResult{{Text: "a.go"}}) {
		t.Errorf("%+v", actual)
	}
}
