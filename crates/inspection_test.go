package crates

import (
	"slices"
	"testing"
)

func TestGetReleaseMetadata_OnlyDefaultDependencies(t *testing.T) {
	line := `{"deps":[{"name":"required"},{"name":"tests","kind":"dev"},{"name":"alias","package":"renamed","optional":true},
		{"name":"implicit","optional":true},{"name":"weak","optional":true},{"name":"unused","optional":true}],
		"features":{"default":["std"],"other":["unused"]},"features2":{"std":["default","dep:alias","implicit/std","weak?/std"]}}`
	actual := document{{text: []byte(line)}}.GetReleaseMetadata(0).Dependencies
	if expected := []string{"implicit", "renamed", "required"}; !slices.Equal(actual, expected) {
		t.Errorf("got %q, expected %q", actual, expected)
	}
}
