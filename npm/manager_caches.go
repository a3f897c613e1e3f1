package npm

import (
	"archive/zip"
	"bytes"
	"cmp"
	"context"
	"encoding/base64"
	"encoding/hex"
	"encoding/json/v2"
	"errors"
	"net/url"
	"path"
	"path/filepath"
	"regexp"
	"slices"
	"strings"

	"offing/internal/ecosystem"
	"offing/internal/lib/ascii"
	"offing/npm/lockfiles"
)

// appendTarballURL appends the package that tarballURL names, if any, to packages. It is cached at paths.
func appendTarballURL(packages []ecosystem.CachedPackage, tarballURL string, paths ...string) []ecosystem.CachedPackage {
	if u, err := url.Parse(tarballURL); err == nil {
		if name, version, ok := lockfiles.ParseTarballPath(u.Path); ok {
			return append(packages, ecosystem.NewCachedPackage(Protocol.ID, name, version, paths))
		}
	}
	return packages
}

// appendUnpackedPackage appends the package whose manifest is in packageDir, if any, to packages. It is cached at paths.
func appendUnpackedPackage(packages []ecosystem.CachedPackage, packageDir string, paths ...string) []ecosystem.CachedPackage {
	var manifest struct {
		Name    string `json:"name"`
		Version string `json:"version"`
	}
	if json.Unmarshal(ecosystem.ReadCacheFile(packageDir, "package.json"), &manifest) != nil || manifest.Name == "" || manifest.Version == "" {
		return packages
	}
	return append(packages, ecosystem.NewCachedPackage(Protocol.ID, manifest.Name, manifest.Version, paths))
}

// listNpmCache reads cacache's index, and the installations that npx reuses. The last line of a bucket is the current
// record, and has no integrity if the entry was deleted.
func listNpmCache(dir string) (packages []ecosystem.CachedPackage) {
	for _, bucket := range ecosystem.GlobCacheFiles(dir, "_cacache/index-v5/*/*/*") {
		data := bytes.TrimSpace(ecosystem.ReadCacheFile(dir, bucket))
		var lastRecord struct {
			Key       string `json:"key"`
			Integrity string `json:"integrity"`
		}
		if json.Unmarshal(data[bytes.LastIndexByte(data, '\t')+1:], &lastRecord) == nil && lastRecord.Integrity != "" {
			paths := append(listContentPaths(dir, lastRecord.Integrity), filepath.Join(dir, bucket))
			packages = appendTarballURL(packages, strings.TrimPrefix(lastRecord.Key, "make-fetch-happen:request-cache:"), paths...)
		}
	}
	for _, manifest := range ecosystem.GlobCacheFiles(dir, "_npx/*/node_modules/*/package.json", "_npx/*/node_modules/@*/*/package.json") {
		installation, _, _ := strings.Cut(manifest, "/node_modules/")
		packages = appendUnpackedPackage(packages, filepath.Join(dir, path.Dir(manifest)), filepath.Join(dir, installation))
	}
	return packages
}

// listContentPaths returns cacache's files for integrity. npm installs a locked version from them without the index.
func listContentPaths(dir, integrity string) (paths []string) {
	for hash := range strings.FieldsSeq(integrity) {
		algorithm, encoded, _ := strings.Cut(hash, "-")
		sum, _ := base64.StdEncoding.DecodeString(encoded) // An invalid digest names no file.
		if name := hex.EncodeToString(sum); len(name) > 4 && ascii.IsToken(algorithm, "") {
			paths = append(paths, filepath.Join(dir, "_cacache", "content-v2", algorithm, name[:2], name[2:4], name[4:]))
		}
	}
	return paths
}

// pnpmStore lists and evicts the packages in pnpm's store.
type pnpmStore struct {
	runner ecosystem.CommandRunner
	// evictedIDs has each NAME@VERSION that commitEvictions must delete, by the path of its database.
	evictedIDs map[string][]string
}

// listPackages reads the index file names of pnpm 10, and the keys in the SQLite database of later releases. It also
// reads the siblings of versionedDir, because a project may pin a release of pnpm that has another store version.
func (s *pnpmStore) listPackages(versionedDir string) (packages []ecosystem.CachedPackage) {
	const version = `@(\d+\.\d+\.\d+(?:-[\w.-]+)?)`
	root := filepath.Dir(versionedDir)
	namePattern := regexp.MustCompile(`^[0-9a-f]+-(.+)` + version + `\.(?:json|mpk)$`)
	for _, file := range ecosystem.GlobCacheFiles(root, "v[0-9]*/index/*/*") {
		if match := namePattern.FindStringSubmatch(path.Base(file)); match != nil {
			packages = append(packages, ecosystem.NewCachedPackage(Protocol.ID, strings.Replace(match[1], "+", "/", 1), match[2], []string{filepath.Join(root, file)}))
		}
	}
	// A key is a base64 digest, a tab and NAME@VERSION. In a table row, binary data follows it.
	keyPattern := regexp.MustCompile(`^((?:@[\w.-]+/)?[\w.-]+)` + version)
	for _, file := range ecosystem.GlobCacheFiles(root, "v[0-9]*/index.db", "v[0-9]*/index.db-wal") {
		database := filepath.Join(root, strings.TrimSuffix(file, "-wal"))
		for chunk := range bytes.SplitSeq(ecosystem.ReadCacheFile(root, file), []byte("=\t")) {
			if match := keyPattern.FindStringSubmatch(string(chunk[:min(len(chunk), 512)])); match != nil {
				cached := ecosystem.NewCachedPackage(Protocol.ID, match[1], match[2], nil)
				cached.Evict = func(context.Context) error {
					s.evictedIDs[database] = append(s.evictedIDs[database], match[0])
					return nil
				}
				packages = append(packages, cached)
			}
		}
	}
	// With enableGlobalVirtualStore, projects link to links/SCOPE/NAME/VERSION, where SCOPE is "@" if there is none.
	for _, dir := range ecosystem.GlobCacheFiles(root, "v[0-9]*/links/@*/*/[0-9]*") {
		name := strings.TrimPrefix(strings.SplitN(path.Dir(dir), "/", 3)[2], "@/")
		packages = append(packages, ecosystem.NewCachedPackage(Protocol.ID, name, path.Base(dir), []string{filepath.Join(root, dir)}))
	}
	return packages
}

// deleteRowsScript takes the path of pnpm's database and a list of NAME@VERSION. VACUUM erases the deleted keys, which
// listPackages would otherwise still find.
const deleteRowsScript = `const [file, ...ids] = process.argv.slice(1);
const db = new (require("node:sqlite").DatabaseSync)(file, {timeout: 10000});
db.prepare("DELETE FROM package_index WHERE substr(key, instr(key, char(9)) + 1) IN (SELECT value FROM json_each(?))").run(JSON.stringify(ids));
db.exec("VACUUM; PRAGMA wal_checkpoint(TRUNCATE)");`

// commitEvictions deletes s.evictedIDs with the SQLite module of Node.js, because no pnpm command removes one package.
// If that fails, it deletes the database, after which pnpm downloads every package again.
func (s *pnpmStore) commitEvictions(ctx context.Context) (err error) {
	node := s.runner
	node.Executable = "node"
	for database, ids := range s.evictedIDs {
		if _, nodeErr := node.RunCommand(ctx, nil, append([]string{"--eval", deleteRowsScript, "--", database}, ids...)...); nodeErr != nil {
			err = errors.Join(err, cmp.Or(ctx.Err(), ecosystem.RemoveCachePaths(database+"-wal", database+"-shm", database)))
		}
	}
	return err
}

func listYarnCache(dir string) (packages []ecosystem.CachedPackage) {
	for _, file := range ecosystem.GlobCacheFiles(dir, "npm-*/node_modules/*/.yarn-metadata.json", "npm-*/node_modules/@*/*/.yarn-metadata.json") {
		var metadata struct {
			Manifest struct {
				Name    string `json:"name"`
				Version string `json:"version"`
			} `json:"manifest"`
		}
		if entry, _, _ := strings.Cut(file, "/"); json.Unmarshal(ecosystem.ReadCacheFile(dir, file), &metadata) == nil {
			packages = append(packages, ecosystem.NewCachedPackage(Protocol.ID, metadata.Manifest.Name, metadata.Manifest.Version, []string{filepath.Join(dir, entry)}))
		}
	}
	return packages
}

// listYarnBerryCache lists the archives named NAME-npm-VERSION-HASH-KEY.zip. A file name has a hyphen
// for the slash of a scoped name, so such a name is read from the archive.
func listYarnBerryCache(dirs ...string) (packages []ecosystem.CachedPackage) {
	namePattern := regexp.MustCompile(`^(.+)-npm-(\d.*)-[0-9a-f]{10}-\w+\.zip$`)
	for _, dir := range slices.Compact(dirs) {
		for _, file := range ecosystem.GlobCacheFiles(dir, "*.zip") {
			match := namePattern.FindStringSubmatch(file)
			if match == nil {
				continue
			}
			name := match[1]
			if strings.HasPrefix(name, "@") {
				name = readScopedName(filepath.Join(dir, file))
			}
			packages = append(packages, ecosystem.NewCachedPackage(Protocol.ID, name, match[2], []string{filepath.Join(dir, file)}))
		}
	}
	return packages
}

func readScopedName(file string) string {
	archive, err := zip.OpenReader(file)
	if err != nil {
		return ""
	}
	defer archive.Close()
	for _, member := range archive.File {
		if parts := strings.Split(member.Name, "/"); len(parts) > 3 { // node_modules/@SCOPE/NAME/
			return parts[1] + "/" + parts[2]
		}
	}
	return ""
}

// listBunCache lists the directories named NAME@VERSION@@HOST__HASH@@@N, each of which has a link NAME/VERSION@@HOST__HASH@@@N.
// The host part is absent for the public registry.
func listBunCache(dir string) (packages []ecosystem.CachedPackage) {
	namePattern := regexp.MustCompile(`^(.+?)@((\d[^@]*)(?:@@[^@]+)?@@@\d+.*)$`)
	for _, name := range ecosystem.GlobCacheFiles(dir, "[^@]*@@@*", "@*/*@@@*") {
		match := namePattern.FindStringSubmatch(name)
		if match == nil {
			continue
		}
		paths := []string{filepath.Join(dir, name), filepath.Join(dir, match[1], match[2])}
		if strings.ContainsAny(match[3], "-+") { // The name has a hash in place of a prerelease or build label.
			packages = appendUnpackedPackage(packages, paths[0], paths...)
		} else {
			packages = append(packages, ecosystem.NewCachedPackage(Protocol.ID, match[1], match[3], paths))
		}
	}
	return packages
}
