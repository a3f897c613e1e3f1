package archive

import (
	"bytes"
	"crypto/rsa"
	"encoding/json/v2"
	"io"
	"strings"
	"testing"

	"offing/internal/testutil/alloctest"
)

// FuzzEnvelope checks that the verified payload equals the payload that a JSON parser, such as brew's, reads.
func FuzzEnvelope(f *testing.F) {
	f.Add([]byte(`{"payload":"{\"a\":\"\\u00e9 \u00e9 \ud83d\ude00 \/\n\"}","signatures":[{"protected":"e30","header":{"kid":"k"},"signature":""}]}`))
	f.Add([]byte(alloctest.RepeatElement(`{"payload":"`, `\n,`, `","signatures":[`+strings.Repeat("{},", 20_000)+`{}]}`)))
	f.Fuzz(func(t *testing.T, data []byte) {
		alloctest.AssertProportional(t, len(data), 16, func() {
			_, _ = verifySignature(io.NewSectionReader(bytes.NewReader(data), 0, int64(len(data))), &rsa.PublicKey{})
		})
		text, from, to, err := splitEnvelope(bytes.NewReader(data))
		if err != nil || json.Unmarshal(text, new(envelope)) != nil {
			return
		}
		actual, err := io.ReadAll(newUnquoter(bytes.NewReader(data[from:to])))
		var decoded struct {
			Payload string `json:"payload"`
		}
		if err == nil && json.Unmarshal(data, &decoded) == nil && decoded.Payload != string(actual) {
			t.Errorf("streamed payload = %q, expected %q", actual, decoded.Payload)
		}
	})
}

func FuzzPayload(f *testing.F) {
	f.Add([]byte(`{"metadata":{"bottle_tag":"arm64_linux","generated_at":1700000000},"casks":{"c":{"version":"1","disable_args":{":date":"2020-01-01"}}},` +
		`"formulae":{"a":{"stable_version":"1.0","revision":1,"stable_dependencies":["b",{"c":":build"}],"bottle_checksum":"` + strings.Repeat("ab", 32) + `"}},` +
		`"formula_renames":{"old":"a"}}`))
	const prefix = `{"metadata":{"bottle_tag":"arm64_linux","generated_at":1},"formulae":{`
	f.Add([]byte(alloctest.RepeatElement(prefix, `"#":{},`, `"":{}}}`)))
	f.Add([]byte(alloctest.RepeatElement(prefix+`"a":{"stable_dependencies":[`, `"",`, `""]}}}`)))
	f.Add([]byte(prefix + `"a":{"stable_dependencies":[` + strings.Repeat("[", 5000) + strings.Repeat("]", 5000) + `]}}}`))
	f.Fuzz(func(t *testing.T, data []byte) {
		// The factor can be high, because a payload is parsed only after its signature has been verified.
		alloctest.AssertProportional(t, len(data), 48, func() { _, _, _ = parsePayload(bytes.NewReader(data)) })
		_, first, err := parsePayload(bytes.NewReader(data))
		if err != nil {
			return
		}
		_, second, _ := parsePayload(bytes.NewReader(data))
		second.Head.GeneratedAt++
		if merged := mergeHistories(first, second, 0); len(merged.Formulae) != len(second.Formulae) {
			t.Errorf("merging changed the formula count from %d to %d", len(second.Formulae), len(merged.Formulae))
		}
	})
}
