package configfile_test

import (
	"testing"

	"offing/internal/lib/configfile"
)

func FuzzApplySetting(f *testing.F) {
	formats := []configfile.Format{configfile.TOML, configfile.YAML, configfile.INI, configfile.XML, configfile.Npmrc, configfile.Yarnrc, configfile.Env, configfile.Curlrc}
	for i, seed := range []string{"[a]\nb = 'x' # c\nd = {e = 1}\n", "a:\n  b: x\nc: [1]\n", "[a]\nb =\n  x\n", "<a><!-- c --><b/></a>", "; c\r\nb=x", "b \"x\"\n", "export b=x\n", "b = \"x\"\n"} {
		f.Add(uint(i), []byte(seed))
	}
	f.Fuzz(func(t *testing.T, kind uint, data []byte) {
		kind %= uint(len(formats))
		setting := configfile.Setting{Key: configfile.Key{"b"}, Value: configfile.NewString("https://m.test/")}
		if kind < 4 {
			setting.Key = configfile.Key{"a", "b"}
		}
		doc, err := configfile.ParseDocument(formats[kind], data)
		if err != nil || doc.ApplySetting(setting) != nil {
			return
		}
		if reparsed, err := configfile.ParseDocument(formats[kind], doc.Bytes()); err != nil || !reparsed.HasSetting(setting) {
			t.Errorf("the setting is not in %q (%v)", doc.Bytes(), err)
		}
	})
}
