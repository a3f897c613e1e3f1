package main

import (
	"bytes"
	"errors"
	"fmt"
	"maps"
	"net/http"
	"os"
	"path/filepath"
	"runtime"
	"strings"
	"sync"
	"syscall"
	"time"

	"github.com/gorilla/mux"
)

// referenceServers are nginx and a bare Go server. They apply no policy, and serve a directory of responses recorded
// from Offing.
type referenceServers struct {
	nginx, bare *server
	urls        map[*server]string
	root        string
}

// nginx serves files below /refused/ with status 403, and acts as an npm registry below /npm/.
const nginxConfig = `daemon off;
worker_processes %d;
worker_rlimit_nofile %d;
pid nginx.pid;
error_log stderr;
events { worker_connections 1024; }
http {
	access_log off;
	sendfile on;
	tcp_nopush on;
	keepalive_requests 1000000000;
	open_file_cache max=%d;
	gzip_static on;
	default_type application/octet-stream;
	client_body_temp_path temp; proxy_temp_path temp; fastcgi_temp_path temp; uwsgi_temp_path temp; scgi_temp_path temp;
	map $http_accept $form { ~install-v1 abbreviated; default full; }
	server {
		listen %s reuseport;
		root www;
		location ~ ^/refused(/.*) { error_page 403 $1; return 403; }
		location ~ ^/npm/[^/]+$ { default_type application/json; try_files $uri/$form =404; }
	}
}
`

func (b *benchmark) getReferenceServers() (*referenceServers, error) {
	return memoize(b, "static", func() (*referenceServers, error) {
		dir, err := b.createDirectory("static")
		if err != nil {
			return nil, err
		}
		self, err := os.Executable()
		if err != nil {
			return nil, err
		}
		s := &referenceServers{root: filepath.Join(dir, "www"), urls: map[*server]string{}}
		start := func(name, address, program string, args ...string) (*server, error) {
			cmd, url := b.newCommand(program, args...), "http://"+address
			cmd.Dir = s.root
			if _, err := b.startProcess(cmd, url+"/file/ready"); err != nil {
				return nil, err
			}
			started := &server{name: name, pid: processID(cmd.Process.Pid), roots: map[string]string{npm: url + "/npm/"}}
			s.urls[started] = url
			return started, nil
		}
		address, err := findFreeAddress()
		file := filepath.Join(dir, "nginx.conf")
		// nginx returns errors once its open file cache reaches the file descriptor limit.
		var files syscall.Rlimit
		if err := syscall.Getrlimit(syscall.RLIMIT_NOFILE, &files); err != nil {
			return nil, err
		}
		maxOpenFiles := min(files.Max, 50_000)
		err = errors.Join(err, writeFile(file, fmt.Appendf(nil, nginxConfig, runtime.NumCPU(), maxOpenFiles, maxOpenFiles-200, address)), writeFile(filepath.Join(s.root, "file", "ready"), nil))
		if err != nil {
			return nil, err
		}
		if s.nginx, err = start("nginx", address, "nginx", "-p", dir, "-c", file, "-e", "stderr"); err != nil {
			return nil, err
		}
		if address, err = findFreeAddress(); err != nil {
			return nil, err
		}
		s.bare, err = start("Bare Go", address, self, "-serve-bare", address)
		return s, err
	})
}

// saveResponse stores the body of response at path, and also its compressed form if it has one.
func (s *referenceServers) saveResponse(path string, response *httpResponse) error {
	file := filepath.Join(s.root, path)
	if response.isGzipped() {
		return errors.Join(writeFile(file, response.body), writeFile(file+".gz", response.raw))
	}
	return writeFile(file, response.body)
}

// buildReferenceRequest returns r redirected to path on a reference server, after verifying that the response body
// equals expected byte for byte.
func (b *benchmark) buildReferenceRequest(s *referenceServers, reference *server, path string, r request, expected *httpResponse) (request, error) {
	if r.status == http.StatusForbidden {
		path = "/refused" + path
	}
	r.url = s.urls[reference] + path
	response, err := b.sendRequest(r)
	if err == nil && !bytes.Equal(response.raw, expected.raw) {
		err = fmt.Errorf("%s differs from Offing's response", r.url)
	}
	return r, err
}

// serveBare runs the bare Go reference, which uses only net/http and gorilla/mux. It serves /file/ from disk and all
// other paths from memory.
func serveBare(address string) error {
	type cachedResponse struct {
		body   []byte
		header http.Header
	}
	var responses sync.Map
	fromMemory := func(status int) http.HandlerFunc {
		return func(w http.ResponseWriter, r *http.Request) {
			found, ok := responses.Load(r.URL.Path)
			if !ok {
				a, file := &cachedResponse{header: http.Header{"Etag": {`"bare"`}, "Content-Type": {"application/json"}}}, strings.TrimPrefix(r.URL.Path, "/refused")[1:]
				var err error
				if a.body, err = os.ReadFile(file + ".gz"); err == nil {
					a.header.Set("Content-Encoding", "gzip")
				} else if a.body, err = os.ReadFile(file); err != nil {
					http.NotFound(w, r)
					return
				}
				a.header.Set("Content-Length", fmt.Sprint(len(a.body)))
				found, _ = responses.LoadOrStore(r.URL.Path, a)
			}
			a := found.(*cachedResponse)
			maps.Copy(w.Header(), a.header)
			if r.Header.Get("If-None-Match") == `"bare"` {
				w.WriteHeader(http.StatusNotModified)
				return
			}
			w.WriteHeader(status)
			w.Write(a.body)
		}
	}
	router := mux.NewRouter()
	router.Handle("/index/{name}", fromMemory(http.StatusOK))
	router.HandleFunc("/file/{name}", func(w http.ResponseWriter, r *http.Request) {
		w.Header().Set("Content-Type", "application/octet-stream")
		http.ServeFile(w, r, r.URL.Path[1:])
	})
	router.Handle("/refused/index/{name}", fromMemory(http.StatusForbidden))
	return (&http.Server{Addr: address, Handler: router, ReadHeaderTimeout: time.Minute}).ListenAndServe()
}
