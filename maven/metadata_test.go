package maven

import "testing"

func TestParseMetadata_RejectsInvalidUTF8OnlyInVersions(t *testing.T) {
	for body, isValid := range map[string]bool{
		"<metadata><versioning><versions><version>1.\xcb.0</version></versions></versioning></metadata>":              false,
		"<metadata><!-- J\xf6rg --><versioning><versions><version>1.4.0</version></versions></versioning></metadata>": true,
	} {
		if _, err := parseMetadata("test.group:lib", []byte(body)); (err == nil) != isValid {
			t.Errorf("parseMetadata(%q) returned the error %v", body, err)
		}
	}
}
