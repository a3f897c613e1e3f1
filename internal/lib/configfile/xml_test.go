package configfile_test

import (
	"errors"
	"strings"
	"testing"

	"offing/internal/lib/configfile"
)

func newMirrorSetting() configfile.Setting {
	setting := configfile.NewStringSetting("https://m.test/?a&b", "settings", "mirrors", "mirror", configfile.SelectItem("m"), "url")
	setting.First = true
	return setting
}

func TestXML_EditPreservesOtherContent(t *testing.T) {
	const mirror = "\n    <mirror>\n      <id>m</id>\n      <url>https://m.test/?a&amp;b</url>\n    </mirror>"
	const mirrors = "\n  <mirrors>" + mirror + "\n  </mirrors>"
	for name, c := range map[string]struct {
		// The edit replaces "|" in text by inserted.
		text, inserted string
		isReversible   bool
	}{
		"empty file":      {"|", "<settings>" + mirrors + "\n</settings>\n", false},
		"other elements":  {"<?xml version='1.0' encoding='ISO-8859-1'?>\n<settings xmlns='n'>\n  <a>&oslash;</a> <!-- c -->|\n</settings>", mirrors, true},
		"other mirror":    {"<settings>\n  <mirrors>|\n    <mirror><id>o</id><url>u</url></mirror>\n  </mirrors>\n</settings>\n", mirror, true},
		"only a comment":  {"<settings>\n  <mirrors>\n    <!-- <mirror><id>m</id></mirror> -->|\n  </mirrors>\n</settings>\n", mirror, true},
		"CRLF, BOM":       {"\ufeff<settings>\r\n  <a/>|\r\n</settings>\r\n", strings.ReplaceAll(mirrors, "\n", "\r\n"), true},
		"existing mirror": {"<settings><mirrors><mirror><url>|</url><id> m </id></mirror></mirrors></settings>", "https://m.test/?a&amp;b", false},
	} {
		original := strings.Replace(c.text, "|", "", 1)
		document, err := configfile.ParseDocument(configfile.XML, []byte(original))
		if err == nil {
			err = document.ApplySetting(newMirrorSetting())
		}
		if err != nil {
			t.Fatalf("%s: %v", name, err)
		}
		if expected := strings.Replace(c.text, "|", c.inserted, 1); string(document.Bytes()) != expected {
			t.Errorf("%s: edited text = %q, expected %q", name, document.Bytes(), expected)
		}
		if err := document.DeleteKey(newMirrorSetting().Key); err != nil || c.isReversible && string(document.Bytes()) != original {
			t.Errorf("%s: text after DeleteKey = %q, error %v; expected the original", name, document.Bytes(), err)
		}
	}
}

func TestXML_EmptyElementTags(t *testing.T) {
	for _, text := range []string{"<settings/>", "<settings><mirrors /></settings>", "<settings><mirrors><mirror><id>m</id><url/></mirror></mirrors></settings>"} {
		document, _ := configfile.ParseDocument(configfile.XML, []byte(text))
		if err := document.ApplySetting(newMirrorSetting()); err != nil || !document.HasSetting(newMirrorSetting()) {
			t.Errorf("%s: edited text = %q, error %v", text, document.Bytes(), err)
		}
	}
}

func TestXML_RejectsInvalidDocuments(t *testing.T) {
	for _, text := range []string{"<settings>", "<a/><b/>", "key = 1", "<a>&custom;</a>", strings.Repeat("<a>", 200) + strings.Repeat("</a>", 200)} {
		if _, err := configfile.ParseDocument(configfile.XML, []byte(text)); err == nil {
			t.Errorf("ParseDocument accepted %.40q", text)
		}
	}
	document, _ := configfile.ParseDocument(configfile.XML, []byte("<project/>"))
	if err := document.ApplySetting(newMirrorSetting()); !errors.Is(err, configfile.ErrLayout) {
		t.Errorf("error for another root element = %v, expected ErrLayout", err)
	}
}
