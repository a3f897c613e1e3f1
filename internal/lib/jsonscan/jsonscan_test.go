package jsonscan

import (
	"slices"
	"testing"
)

func TestReadMember_ReturnsNamesAndOffsets(t *testing.T) {
	const document = `{"a":1, "\u0061" : {"b":[2]},"c":"x"}`
	var s Scanner
	var actual []string
	s.Reset([]byte(document))
	s.ExpectToken('{')
	for m := (Member{}); s.ReadMember(&m); {
		s.ReadValue()
		actual = append(actual, string(m.Name), document[m.PreviousEnd:m.Start], document[m.Start:s.GetOffset()])
	}
	expected := []string{"a", "", `"a":1`, "a", ", ", `"\u0061" : {"b":[2]}`, "c", ",", `"c":"x"`}
	if err := s.Finish(); err != nil || !slices.Equal(actual, expected) {
		t.Errorf("members = %q, error = %v; expected %q", actual, err, expected)
	}
}

func TestFinish_ReturnsFirstError(t *testing.T) {
	s := Scanner{RequireUTF8: true}
	for _, document := range []string{"", "[]", `{"a":`, `{"a":1]`, `{} {}`, "{\"a\":\"\xff\"}"} {
		s.Reset([]byte(document))
		for s.ExpectToken('{'); s.HasNext(); {
			s.ReadValue()
		}
		if s.Finish() == nil {
			t.Errorf("Finish() = nil for %q, expected an error", document)
		}
	}
}
