package policy

import (
	"testing"
	"time"
)

func TestDecide_Signals(t *testing.T) {
	const maxAge = 90 * 24 * time.Hour
	published := time.Date(2027, 1, 1, 0, 0, 0, 0, time.UTC)
	for name, test := range map[string]struct {
		ids []SignalID
		// waivedRef is the Cause.Ref of an exception, and freshAge the age at Clock.FreshUntil.
		waivedRef string
		freshAge  time.Duration
		fetched   time.Time
		expected  Kind
	}{
		"one weak":                 {ids: []SignalID{SignalSizeJump}, expected: Allowed},
		"one weak, twice":          {ids: []SignalID{SignalSizeJump, SignalSizeJump}, expected: Allowed},
		"two weak":                 {ids: []SignalID{SignalSizeJump, SignalNewPublisher}, expected: Suspicious},
		"old by the wall clock":    {ids: []SignalID{SignalObfuscation}, freshAge: maxAge - time.Second, expected: Suspicious},
		"old by fresh data":        {ids: []SignalID{SignalObfuscation}, freshAge: maxAge, expected: Allowed},
		"delivered":                {ids: []SignalID{SignalObfuscation}, fetched: published, expected: Allowed},
		"added after the delivery": {ids: []SignalID{SignalObfuscation}, fetched: published.Add(-time.Second), expected: Suspicious},
		"fewer than were waived":   {ids: []SignalID{SignalObfuscation}, waivedRef: "install-script,obfuscation", expected: Allowed},
		"another since the waiver": {ids: []SignalID{SignalObfuscation, SignalStartupCode}, waivedRef: "obfuscation", expected: Suspicious},
	} {
		facts := Facts{File: "1.0.0", Version: "1.0.0", Published: published, Fetched: test.fetched}
		for _, id := range test.ids {
			facts.Signals = append(facts.Signals, Signal{ID: id})
		}
		grant := Grant{Version: "1.0.0", Files: map[string]string{"1.0.0": ""}, WaivedCauses: []Cause{{Suspicious, test.waivedRef}}}
		rules := Rules{Inspect: InspectSettings{MaxAge: maxAge}, Applicable: []Rule{{ID: "rule", Action: Allow, Grants: []Grant{grant}}}}
		if verdict := Decide(&facts, &rules, Clock{Now: published.Add(2 * maxAge), FreshUntil: published.Add(test.freshAge)}); verdict.Kind != test.expected {
			t.Errorf("%s: the version is %s, expected %s", name, verdict.FormatReason(), test.expected)
		}
	}
}
