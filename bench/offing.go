package main

import (
	"cmp"
	"crypto/rand"
	"fmt"
	"log"
	"net/http"
	"os/exec"
	"path/filepath"
	"regexp"
	"strconv"
	"strings"

	"offing/internal/testutil/testtool"
)

const benchRing = "developers"

// An offingServer is a running `offing serve` process.
type offingServer struct {
	*server
	*process
	url, binaryPath string
	config          serverConfig
}

// A serverConfig configures startOffing. The zero value selects a new store and the default configuration.
type serverConfig struct {
	storage    string
	env        []string // additional variables, as NAME=value
	extraText  string   // further sections of the configuration file
	adminToken string
	token      string // a token that already exists in the store
}

func (b *benchmark) getBinaryPath() (string, error) {
	return memoize(b, "program", func() (string, error) {
		if b.binaryPath != "" {
			return filepath.Abs(b.binaryPath)
		}
		log.Print("building offing")
		path := filepath.Join(b.cacheDir, "offing") // go build relinks it only if it is out of date.
		build := exec.CommandContext(b.ctx, "go", "build", "-buildvcs=false", "-o", path, "./cmd/offing")
		build.Dir, build.Env = testtool.FindModuleRoot(), append(build.Environ(), "CGO_ENABLED=0")
		_, err := runCommand(build, 0)
		return path, err
	})
}

func (b *benchmark) getSharedOffing() (*offingServer, error) {
	return memoize(b, "offing", func() (*offingServer, error) { return b.startOffing(serverConfig{}) })
}

// startOffing starts a mirror and waits until it is ready. Pass the config of an earlier server to restart it or to
// start a replica.
func (b *benchmark) startOffing(s serverConfig) (*offingServer, error) {
	program, err := b.getBinaryPath()
	if err != nil {
		return nil, err
	}
	export, err := b.generateOSVExport()
	if err != nil {
		return nil, err
	}
	dir, err := b.createDirectory("offing")
	if err != nil {
		return nil, err
	}
	address, err := findFreeAddress()
	if err != nil {
		return nil, err
	}
	s.storage, s.adminToken = cmp.Or(s.storage, filepath.Join(dir, "store")), cmp.Or(s.adminToken, rand.Text())
	config := fmt.Sprintf("listen = %q\nstorage = %q\nosv.source = %q\ns3.cache_dir = \"cache\"\n"+
		"npm.upstream = \"%[4]s/\"\npypi.upstream = \"%[4]s/simple/\"\ncrates.upstream = \"%[4]s/index/\"\n", address, s.storage, export, b.origin.url)
	if !b.anonymous {
		config += "[rings." + benchRing + "]\nmin_age = \"8d\"\ncan = [\"install\", \"request\"]\n"
	}
	file := filepath.Join(dir, "offing.toml")
	if err := writeFile(file, []byte(config+s.extraText)); err != nil {
		return nil, err
	}
	cmd := b.newCommand(program, "serve", "--config", file)
	cmd.Env = append(append(cmd.Env, "OFFING_ADMIN_TOKEN="+s.adminToken), s.env...)
	o := &offingServer{url: "http://" + address, binaryPath: program, config: s}
	if o.process, err = b.startProcess(cmd, o.url+"/readyz"); err != nil {
		return nil, err
	}
	if !b.anonymous && s.token == "" {
		token, err := runCommand(b.newAdminCommand(o, "token", "create", "bench", "--ring", benchRing), 0)
		if err != nil {
			o.Stop()
			return nil, err
		}
		o.config.token = strings.TrimSpace(token)
	}
	o.server = &server{name: "Offing", token: o.config.token, pid: processID(cmd.Process.Pid), roots: map[string]string{
		npm: o.url + "/npm/", pypi: o.url + "/pypi/simple/", crates: o.url + "/crates/", brew: o.url + "/brew/",
	}}
	return o, nil
}

// newUserCommand returns an offing command that uses the benchmark's unprivileged token.
func (b *benchmark) newUserCommand(o *offingServer, args ...string) *exec.Cmd {
	cmd := b.newCommand(o.binaryPath, args...)
	cmd.Env = append(cmd.Env, "OFFING_SERVER="+o.url, "OFFING_TOKEN="+o.config.token)
	return cmd
}

func (b *benchmark) newAdminCommand(o *offingServer, args ...string) *exec.Cmd {
	cmd := b.newUserCommand(o, args...)
	cmd.Env = append(cmd.Env, "OFFING_TOKEN="+o.config.adminToken)
	return cmd
}

// getRenderCount returns the number of npm indexes that the mirror has rendered.
func (b *benchmark) getRenderCount(o *offingServer) (int, error) {
	response, err := b.sendRequest(request{url: o.url + "/metrics", status: http.StatusOK}.withHeader("Authorization", "Bearer "+o.config.adminToken))
	if err != nil {
		return 0, err
	}
	sample := regexp.MustCompile(`(?m)^offing_index_renders_total\{ecosystem="npm"\} (\S+)`).FindSubmatch(response.body)
	if sample == nil {
		return 0, fmt.Errorf("%s/metrics has no offing_index_renders_total sample for npm", o.url)
	}
	n, err := strconv.ParseFloat(string(sample[1]), 64)
	return int(n), err
}
