package exposure

import (
	"testing"
	"time"

	"offing/registry/policy"
)

func TestDeduplicateAdvisories_KeepsOldestOfAliases(t *testing.T) {
	now := time.Now()
	distinct := deduplicateAdvisories([]policy.Advisory{
		{ID: "CVE-1", Aliases: []string{"GHSA-1"}, Since: now},
		{ID: "GHSA-1", Aliases: []string{"CVE-1"}, Since: now.Add(-time.Hour)},
		{ID: "GHSA-2", Since: now},
	})
	if len(distinct) != 2 || distinct[0].ID != "GHSA-1" || distinct[1].ID != "GHSA-2" {
		t.Errorf("got %+v, expected GHSA-1 and GHSA-2", distinct)
	}
}

func TestEvaluateAdvisory_SourceThresholdReplacesRingThreshold(t *testing.T) {
	ring, advisory := &policy.Ring{}, policy.Advisory{ID: "GHSA-1", Fixed: "2"}
	if actual := (Source{}).evaluateAdvisory(ring, "1", advisory).Kind; actual != policy.Vulnerable {
		t.Errorf("with the ring's threshold: got %s, expected %s", actual, policy.Vulnerable)
	}
	if actual := (Source{Threshold: new(policy.BlockMalware)}).evaluateAdvisory(ring, "1", advisory).Kind; actual != policy.Allowed {
		t.Errorf("with the malware threshold: got %s, expected %s", actual, policy.Allowed)
	}
}
