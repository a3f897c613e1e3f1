package server_test

import (
	"bytes"
	"fmt"
	"math/rand/v2"
	"net/http"
	"testing"

	"offing/internal/testutil/fakenpm"
	"offing/internal/testutil/mirrortest"
)

func TestWriteCoalescer_SizesAroundBufferBoundary(t *testing.T) {
	m, registry := mirrortest.New(t), fakenpm.New()
	content := make([]byte, 130<<10)
	_, _ = rand.NewChaCha8([32]byte{}).Read(content)
	sizes := []int{3800, 4096, 4097, 5000, 7900, 8000, 8192, 8193, 20_000, 128 << 10, len(content)}
	for _, size := range sizes {
		registry.PublishReleases(fakenpm.Release{Name: "lib", Version: fmt.Sprintf("1.0.%d", size), Published: m.Clock.Now().AddDate(-1, 0, 0), Tarball: content[:size]})
	}
	m.AddUpstream("npm", registry, "/")
	m.Start("")
	for _, size := range sizes {
		path := fmt.Sprintf("/npm/lib/-/lib-1.0.%d.tgz", size)
		assertResponse(t, m.Do(newRequest(t, http.MethodHead, path, nil)), http.StatusOK, "")
		if resp := m.Get(path); resp.Err != nil || !bytes.Equal(resp.Body, content[:size]) {
			t.Errorf("%d bytes: got %d, %v", size, len(resp.Body), resp.Err)
		}
	}
}
