package jsonscan

import (
	"encoding/json/v2"
	"slices"
	"strings"
	"testing"

	"offing/internal/testutil/alloctest"
)

func TestElementVisitor_VisitsArraysAndObjectsOfArrays(t *testing.T) {
	for document, expected := range map[string][]int{
		`[{"N":1},{},{"N":3}]`:                   {1, 0, 3},
		`{"a":[{"N":1}],"b":null,"c":[{"N":2}]}`: {1, 2},
		`null`:                                   nil,
	} {
		var actual []int
		visit := ElementVisitor[struct{ N int }](func(element *struct{ N int }) error {
			actual = append(actual, element.N)
			return nil
		})
		if err := json.Unmarshal([]byte(document), &visit); err != nil || !slices.Equal(actual, expected) {
			t.Errorf("%s: elements = %v, error = %v; expected %v", document, actual, err, expected)
		}
	}
	for _, document := range []string{`1`, `[1,`, `{"a":{}}`, `["a"]`} {
		if json.Unmarshal([]byte(document), new(ElementVisitor[int])) == nil {
			t.Errorf("%s: expected an error", document)
		}
	}
}

func TestCheckElementCount_LimitsLengthAndDensity(t *testing.T) {
	for document, isValid := range map[string]bool{
		`{"a":[1,[2,3,4],{"b":1,"c":2,"d":3,"e":4}]}`: true,
		`{"a":[[1,2,3,4]]}`:                           false,
		`{` + strings.Repeat(`"a":[1,2,3],`, 1000):    false,
	} {
		if err := CheckElementCount([]byte(document), 3); (err == nil) != isValid {
			t.Errorf("%.50s: error = %v, expected isValid = %t", document, err, isValid)
		}
	}
}

func FuzzScanner(f *testing.F) {
	f.Add(`{"a":[1,{"b":"\u00e9"}],"a":null}`)
	f.Add(alloctest.RepeatElement(`{`, `"\n#":[{}],`, `"":0}`))
	f.Fuzz(func(t *testing.T, text string) {
		document := []byte(text)
		// The decoder's state for the maximum nesting depth is a constant, which inputSize includes.
		alloctest.AssertProportional(t, len(document)+256<<10, 4, func() {
			_ = CheckElementCount(document, len(document))
			var s Scanner
			if s.Reset(document); s.EnterObject() {
				for m := (Member{}); s.ReadMember(&m); {
					s.ReadString()
				}
			}
		})
	})
}
