package archive

import (
	"bytes"
	"cmp"
	"fmt"
	"io"
	"strings"
	"testing"

	gocmp "github.com/google/go-cmp/cmp"
	"pgregory.net/rapid"

	"offing/brew/syntax"
	"offing/internal/testutil/fakebrew"
)

func verifyBytes(t interface{ Fatal(...any) }, pem, index []byte) ([]byte, error) {
	key, err := ParseKey(pem)
	if err != nil {
		t.Fatal(err)
	}
	payload, err := verifySignature(io.NewSectionReader(bytes.NewReader(index), 0, int64(len(index))), key)
	if err != nil {
		return nil, err
	}
	return io.ReadAll(payload)
}

func TestVerifySignature_ReturnsSignedPayload(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		chunk := rapid.StringOf(rapid.RuneFrom([]rune("\\\",{}:\n\x01é😀a"))).Draw(t, "chunk") + ","
		payload := strings.Repeat(chunk, rapid.IntRange(1, 200_000/len(chunk)).Draw(t, "count"))
		if actual, err := verifyBytes(t, fakebrew.PublicKey(), fakebrew.SignPayload([]byte(payload))); err != nil || string(actual) != payload {
			t.Fatalf("read %d of %d payload bytes: %v", len(actual), len(payload), err)
		}
	})
}

func TestVerifySignature_RejectsAmbiguousEnvelope(t *testing.T) {
	signed := string(fakebrew.SignPayload([]byte("text")))
	signatures := signed[strings.Index(signed, `"signatures"`) : len(signed)-1]
	if actual, err := verifyBytes(t, fakebrew.PublicKey(), []byte(`{ "x": {"payload": "no"}, `+signatures+",\r\n \"payload\" : \"t\\u0065xt\" }\n")); string(actual) != "text" {
		t.Errorf("reordered envelope: payload %q, error %v", actual, err)
	}
	for _, index := range []string{
		`{"payload":"text",` + signatures + `,"payload":"other"}`,
		`{"payload":"text",` + signatures + `,"p\u0061yload":"other"}`,
		`{"a\"payload":"text",` + signatures + `,"p\u0061yload":"other"}`,
		`{"payload":"text","signatures":[]}`,
		strings.Replace(signed, "homebrew-1", "homebrew-2", 1),
		signed + "{}", "",
	} {
		if _, err := verifyBytes(t, fakebrew.PublicKey(), []byte(index)); err == nil {
			t.Errorf("%.60s…%s was accepted, expected an error", index, index[max(0, len(index)-30):])
		}
	}
	if _, err := verifyBytes(t, HomebrewKey, []byte(signed)); err == nil {
		t.Error("Homebrew's key accepts the test key's signature")
	}
}

func TestParsePayload_KeepsOnlyRuntimeDependencies(t *testing.T) {
	_, history, err := parsePayload(strings.NewReader(`{"metadata":{"bottle_tag":"arm64_linux","generated_at":5},"formulae":{"a":{
		"stable_version":"1","bottle_checksum":"` + strings.Repeat("ab", 32) + `",
		"stable_dependencies":["b",{"c":":build"},{"d":":recommended"},":macos",{":xcode":["12"]},{"e":[":build",":test"]}],
		"stable_uses_from_macos":[["f"],["g",{":since":":sonoma"}],[{"h":":build"}]]}}}`))
	if err != nil || history.Formulae["a"].Bottles[0].Dependencies != "b d f g" {
		t.Fatalf("formula = %+v, error = %v", history.Formulae["a"], err)
	}
}

// However the indexes are distributed between two replicas, the merged history records the first index that lists each
// bottle, and the withdrawals do not depend on the merge order.
func TestMergeHistories_IsOrderIndependent(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		var replicas [2]*bottleHistory
		first, last := map[string]int64{}, 0
		for i, version := range rapid.SliceOfN(rapid.IntRange(1, 5), 1, 12).Draw(t, "versions") {
			_, history, err := parsePayload(strings.NewReader(fmt.Sprintf(
				`{"metadata":{"bottle_tag":"t","generated_at":%d},"formulae":{"a":{"stable_version":"%d","bottle_checksum":"%064[2]d"}}}`, i+1, version)))
			if err != nil {
				t.Fatal(err)
			}
			replica := &replicas[rapid.IntRange(0, 1).Draw(t, "replica")]
			*replica, last = mergeHistories(*replica, history, 0), version
			first[fmt.Sprint(version)] = cmp.Or(first[fmt.Sprint(version)], int64(i+1))
		}
		outcome := func(history *bottleHistory) map[string]bool {
			withdrawn := map[string]bool{}
			for _, b := range history.Formulae["a"].Bottles {
				order := syntax.CompareVersions(b.Version, fmt.Sprint(last))
				if withdrawn[b.Version] = b.WithdrawnAt > 0; b.FirstListedAt != first[b.Version] || order > 0 && b.WithdrawnAt == 0 || order == 0 && b.WithdrawnAt > 0 {
					t.Fatalf("unexpected bottle for newest version %d: %+v", last, b)
				}
			}
			return withdrawn
		}
		if replicas[0] == nil || replicas[1] == nil {
			outcome(cmp.Or(replicas[0], replicas[1]))
			return
		}
		one, other := outcome(mergeHistories(replicas[0], replicas[1].cloneHistory(), 0)), outcome(mergeHistories(replicas[1], replicas[0].cloneHistory(), 0))
		if diff := gocmp.Diff(one, other); diff != "" || len(one) != len(first) {
			t.Fatal(one, diff)
		}
	})
}
