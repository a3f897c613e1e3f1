package builtin_test

import (
	"cmp"
	"testing"

	"offing/internal/testutil/alloctest"
	"offing/internal/testutil/builtin"
	"offing/registry"
)

func FuzzSpec(f *testing.F) {
	for _, seed := range []string{"npm:@s/n@^1.2", "pypi:A_b@>=1,<2", "crates:serde@1.0.0", "brew:python@3.12@3.12.1", "pkg:npm/%40s/n@1.0.0", "npm:@acme*"} {
		f.Add(seed)
	}
	f.Add(alloctest.RepeatElement("pypi:a@", ">=#,", "<1"))
	all := builtin.Ecosystems.ListDescriptors()
	f.Fuzz(func(t *testing.T, text string) {
		// The length limit bounds the cost of a range, so the limit is constant: 1 MiB.
		alloctest.AssertProportional(t, registry.MaxSpecLength, 1024, func() { _, _ = registry.ParseTarget(all, text) })
		spec, err := registry.ParseSpec(all, text)
		if err != nil {
			return
		}
		for _, p := range all {
			if name, err := p.CanonicalizeName(spec.Name); p.ID == spec.Ecosystem && (err != nil || name != spec.Name) {
				t.Errorf("%q gives %q, which is not canonical: %q, %v", text, spec.Name, name, err)
			}
		}
	})
}

func FuzzVersions(f *testing.F) {
	f.Add(">=1.0.0, <2", "1.2.3", "1.2.3-rc.1+b", "1.10")
	f.Add("~=1.4.* || ^0.1", "1!2.0.post1.dev3+local.1", "1.0_1", "v2.0.0a")
	all := builtin.Ecosystems.ListDescriptors()
	f.Fuzz(func(t *testing.T, versionRange, a, b, c string) {
		for _, p := range all {
			if covers, err := p.ParseRange(versionRange); err == nil {
				covers(a)
			}
			p.IsPrerelease(a)
			if p.CompareVersions(a, a) != 0 || cmp.Compare(p.CompareVersions(a, b), 0) != cmp.Compare(0, p.CompareVersions(b, a)) {
				t.Errorf("%s does not order %q and %q", p.ID, a, b)
			}
			if p.CompareVersions(a, b) < 0 && p.CompareVersions(b, c) < 0 && p.CompareVersions(a, c) >= 0 {
				t.Errorf("%s orders %q, %q and %q in a circle", p.ID, a, b, c)
			}
		}
	})
}
