package main

import (
	"fmt"
	"log"
	"os/exec"
	"path/filepath"
)

const verdaccioVersion = "6.10.4"

// startVerdaccio starts Verdaccio with the fake upstream as its only uplink, and with package filter rules that block
// the flagged versions.
func (b *benchmark) startVerdaccio() (*server, *process, error) {
	installed, err := b.getCachedDirectory("verdaccio-"+verdaccioVersion, func(dir string) error {
		log.Printf("installing Verdaccio in the cache directory %s", b.cacheDir)
		// Only this npm command inherits the user's environment, because it needs the user's registry.
		_, err := runCommand(exec.CommandContext(b.ctx, "npm", "install", "--prefix", dir, "--ignore-scripts", "--no-audit", "verdaccio@"+verdaccioVersion), 0)
		return err
	})
	if err != nil {
		return nil, nil, err
	}
	dir, err := b.createDirectory("verdaccio")
	if err != nil {
		return nil, nil, err
	}
	address, err := findFreeAddress()
	if err != nil {
		return nil, nil, err
	}
	config := fmt.Appendf(nil, `storage: ./storage
web: {enable: false}
log: {type: stdout, format: json, level: error}
auth: {htpasswd: {file: ./htpasswd, max_users: -1}}
uplinks: {origin: {url: "%s/", maxage: 5m}}
packages: {"**": {access: $all, proxy: origin}}
filters:
  "@verdaccio/package-filter":
    minAgeDays: 7
    block:
`, b.origin.url)
	for n := range flaggedPackageCounts[npm] {
		config = fmt.Appendf(config, "      - {package: %s, versions: \"%s || %s\"}\n", formatFlaggedName(n), malwareVersion, vulnerableVersion)
	}
	file := filepath.Join(dir, "config.yaml")
	if err := writeFile(file, config); err != nil {
		return nil, nil, err
	}
	cmd := b.newCommand("node", filepath.Join(installed, "node_modules", "verdaccio", "bin", "verdaccio"), "--config", file, "--listen", address)
	cmd.Env = append(cmd.Env, "NODE_ENV=production")
	root := "http://" + address + "/"
	running, err := b.startProcess(cmd, root+"-/ping")
	if err != nil {
		return nil, nil, err
	}
	return &server{name: "Verdaccio", roots: map[string]string{npm: root}, pid: processID(cmd.Process.Pid), isPeer: true}, running, nil
}
