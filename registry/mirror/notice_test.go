package mirror_test

import (
	"fmt"
	"net/http"
	"testing"
	"time"

	"offing/internal/testutil/osvtest"
)

func TestNotice_GroupsVersionsByReason(t *testing.T) {
	f := newFixture(t)
	for patch := range 10 {
		f.publishVersion(fmt.Sprintf("1.2.%d", patch), 90*day)
		f.publishVersion(fmt.Sprintf("3.0.0-nightly.%d", patch), time.Duration(patch+1)*time.Hour)
	}
	f.publishVersion("0.2.2", 20*day)
	f.publishVersion("0.2.3", 10*day)
	f.publishVersion("1.3.0", 80*day)
	f.publishVersion("2.0.0", 2*day)
	f.OSV.AddRecords(osvtest.NewMalware("MAL-2027-1", "npm", "lib", "0.2.2", "0.2.3"))
	f.OSV.AddRecords(osvtest.NewMalware("MAL-2027-2", "npm", "lib", "1.2.0", "1.2.1", "1.2.2", "1.2.3", "1.2.4", "1.2.5", "1.2.6", "1.2.7", "1.2.8", "1.2.9"))
	f.Start("")
	f.assertResponse("/npm/lib", http.StatusOK,
		"versions of npm:lib. 2.0.0 is held until",
		"10 versions from 1.2.0 to 1.2.9 are flagged as malware (MAL-2027-2). 0.2.2, 0.2.3 are flagged as malware (MAL-2027-1). 3.0.0-nightly.9 is held",
		"For the other 5: offing explain npm:lib. Newest allowed version: 1.3.0. To ask for an exception: offing request npm:lib@2.0.0 ")
}

func TestExplainVersion_TagOrRangeIsNotMalware(t *testing.T) {
	f := newFixture(t)
	f.publishVersion("1.1.0", 20*day)
	f.OSV.AddRecords(osvtest.NewMalware("MAL-2027-1", "npm", "lib", "1.1.0", "1.2.0"), osvtest.NewMalware("MAL-2027-2", "npm", "removed", "1.0.0"))
	f.Start("")
	const explain = "/api/v1/explain?package="
	f.assertResponse(explain+"npm:lib@latest", http.StatusNotFound, "one exact version")
	f.assertResponse(explain+"npm:lib@%5E1", http.StatusNotFound, "one exact version")
	f.assertResponse(explain+"npm:lib@1.2.0", http.StatusOK, "MAL-2027-1")
	f.assertResponse(explain+"npm:lib==1.1.0", http.StatusOK, "MAL-2027-1")
	f.assertResponse(explain+"npm:removed@latest", http.StatusOK, "MAL-2027-2")
}
