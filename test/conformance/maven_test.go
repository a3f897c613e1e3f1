package conformance_test

import (
	"net/url"
	"testing"

	"offing/internal/testutil/ecosystemtest"
	"offing/internal/testutil/fakemaven"
	"offing/internal/testutil/mirrortest"
	"offing/maven"
)

func TestConformance_Maven(t *testing.T) {
	const name = "org.example:" + packageName
	publicRoot, _ := url.Parse(maven.Protocol.GetDefaultUpstream())
	ecosystemtest.RunSuite(t, ecosystemtest.Fixture{
		Ecosystem: maven.New(),
		StartMirror: func(_ *testing.T, m *mirrortest.Mirror) ecosystemtest.Routes {
			upstream := fakemaven.New()
			for version, published := range listPublishTimes(m) {
				upstream.PublishReleases(fakemaven.Release{Name: name, Version: version, Published: published})
			}
			m.AddUpstream("maven", upstream, "/")
			m.Start("")
			return newRoutes("/maven/"+fakemaven.MetadataPath(name), "/maven/"+fakemaven.FilePath(name, "%[1]s", ".jar"))
		},
		IndexEntryPattern: `>%s<`,
		Executable:        "mvn",
		InstallCommand:    "mvn dependency:get -Dartifact=" + name + ":1.0.0 -DremoteRepositories=other::default::%s",
		LockfileName:      "gradle.lockfile",
		LockfileText:      name + ":%s=runtimeClasspath\nempty=\n",
		PublicFilePath:    publicRoot.Path + fakemaven.FilePath(name, allowedVersion, ".jar"),
		PublicIndexPath:   publicRoot.Path + fakemaven.MetadataPath(name),
	})
}
