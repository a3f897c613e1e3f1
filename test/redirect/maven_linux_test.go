package redirect

import (
	"strings"
	"testing"
	"time"

	"offing/internal/testutil/fakemaven"
	"offing/internal/testutil/mirrortest"
	"offing/internal/testutil/testtool"
	"offing/internal/testutil/texttest"
)

// Maven resolves a parent POM before it needs any plugin. In a sandbox it uses the gateway, and under exec the proxy.
func TestMaven_UsesMirrorWithoutSetup(t *testing.T) {
	t.Parallel()
	testtool.RequireProgram(t, "mvn")
	m, repository := &testMirror{Mirror: mirrortest.New(t)}, fakemaven.New()
	formatParent := func(coordinates string) string {
		return "<parent>" + fakemaven.FormatCoordinates(coordinates) + "</parent>"
	}
	repository.PublishReleases(
		fakemaven.Release{Name: "org.demo:old", Version: "1", Published: time.Now().AddDate(0, 0, -30), IsPOMOnly: true, POMContent: formatParent("org.demo:new:1")},
		fakemaven.Release{Name: "org.demo:new", Version: "1", Published: time.Now(), IsPOMOnly: true})
	m.AddUpstream("maven", repository, "/")
	m.Start("[rings.devs]")
	pom := fakemaven.FormatPOM(fakemaven.Release{Name: "org.demo:app", Version: "1", IsPOMOnly: true, POMContent: formatParent("org.demo:old:1")})
	token := m.CreateToken("ada", "default")
	for _, command := range []string{"run", "exec"} {
		u := m.newUser(t, token, map[string]string{"pom.xml": pom})
		output := u.requireSuccess(command, `MAVEN_OPTS="$MAVEN_OPTS -XX:TieredStopAtLevel=1 -XX:+UseSerialGC -Duser.home=$HOME" mvn --batch-mode validate || echo "$MAVEN_OPTS"`)
		texttest.AssertContains(t, output, "Downloaded from", "Offing refused maven:org.demo:new@1: it is held")
		if strings.Contains(output, "proxyPassword") {
			t.Errorf("the proxy's password is on Maven's command line:\n%s", output)
		}
	}
}
