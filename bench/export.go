package main

import (
	"crypto/sha256"
	"fmt"
	"log"
	"net/http"
	"time"

	"offing/internal/testutil/osvtest"
)

// flaggedPackageCounts is the number of packages with advisories in each ecosystem. Their names are fixed, so one
// export works for any selection of rows.
var flaggedPackageCounts = map[string]int{npm: 400, pypi: 100, crates: 100}

func formatFlaggedName(n int) string { return fmt.Sprintf("bench-%03d", n) }

// generateOSVExport returns a directory of generated advisories in the layout of the OSV export.
func (b *benchmark) generateOSVExport() (string, error) {
	return memoize(b, "export", func() (string, error) {
		var records []osvtest.Record
		for _, ecosystem := range [][2]string{{npm, "npm"}, {pypi, "PyPI"}, {crates, "crates.io"}} {
			for n := range flaggedPackageCounts[ecosystem[0]] {
				id := fmt.Sprintf("BENCH-%s-%d", ecosystem[0], n)
				records = append(records,
					osvtest.NewMalware("MAL-"+id, ecosystem[1], formatFlaggedName(n), malwareVersion),
					osvtest.NewVulnerability(id, ecosystem[1], formatFlaggedName(n), vulnerableVersion, fixedVersion, "HIGH"))
			}
		}
		// The name changes every five days, so that a cached export never exceeds osv.max_age.
		period := time.Now().Unix() / (5 * 24 * 60 * 60)
		name := fmt.Sprintf("osv-%d-%d-%d-%.4x", b.seed, b.advisories, period, sha256.Sum256(fmt.Append(nil, records)))
		dir, err := b.getCachedDirectory(name, func(dir string) error {
			log.Printf("generating %d advisories in the cache directory %s", b.advisories, b.cacheDir)
			export := osvtest.NewExport()
			export.GenerateRecords(b.seed, b.advisories)
			export.AddRecords(records...)
			return export.WriteDir(dir)
		})
		b.origin.osv.Store(new(http.Dir(dir)))
		return dir, err
	})
}
