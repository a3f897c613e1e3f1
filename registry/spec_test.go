package registry

import (
	"errors"
	"regexp"
	"testing"
)

func TestParseTarget_WildcardSuppliesRequiredSeparator(t *testing.T) {
	newDescriptor := func(id, namePattern string) *Descriptor {
		return &Descriptor{ID: id, CanonicalizeName: func(name string) (string, error) {
			if !regexp.MustCompile("^(" + namePattern + ")$").MatchString(name) {
				return "", errors.New("invalid name")
			}
			return name, nil
		}}
	}
	descriptors := []*Descriptor{newDescriptor("npm", `(@\w+/)?\w+`), newDescriptor("go", `\w+\.\w+(/\w+)*`), newDescriptor("maven", `[\w.]+:\w+`)}
	for pattern, isValid := range map[string]bool{
		"npm:@acme*": true, "go:*": true, "go:example.test/*": true, "go:*/lib": true, "maven:*": true, "maven:org.acme*": true, "maven:*:lib*": true,
		"npm:a b*": false, "go:example/*": false, "maven:a:b:*": false,
	} {
		if target, err := ParseTarget(descriptors, pattern); (err == nil) != isValid || isValid && target.String() != pattern {
			t.Errorf("ParseTarget(%q) = %v, %v", pattern, target, err)
		}
	}
}
