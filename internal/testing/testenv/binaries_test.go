package testenv_test

import (
	"archive/tar"
	"bytes"
	"compress/gzip"
	"crypto/sha512"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"strings"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/leaselock/leaselock/internal/testing/testenv"
)

// freshMachine has an empty cache, no micromamba, and index as envtest's only source.
func freshMachine(t *testing.T, index string) {
	t.Helper()
	for _, name := range []string{"XDG_CACHE_HOME", "HOME", "PATH"} {
		t.Setenv(name, t.TempDir())
	}
	t.Setenv("KUBEBUILDER_ASSETS", "")
	t.Setenv("LEASELOCK_K8S_VERSION", "")
	t.Setenv("LEASELOCK_ENVTEST_INDEX", index)
}

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// releaseOf returns an envtest archive of scripts that run the binaries in dir.
func releaseOf(t *testing.T, dir string) []byte {
	t.Helper()
	var buf bytes.Buffer
	zipper := gzip.NewWriter(&buf)
	archive := tar.NewWriter(zipper)
	for _, name := range []string{"kube-apiserver", "etcd", "kubectl"} {
		script := fmt.Sprintf("#!/bin/sh\nexec '%s' \"$@\"\n", filepath.Join(dir, name))
		must(t, archive.WriteHeader(&tar.Header{
			Name: "controller-tools/envtest/" + name, Mode: 0o755, Size: int64(len(script)),
		}))
		_, err := io.WriteString(archive, script)
		must(t, err)
	}
	must(t, archive.Close())
	must(t, zipper.Close())
	return buf.Bytes()
}

func TestParallelFirstUsesDownloadOnce(t *testing.T) {
	testenv.NeedServer(t)
	installed, err := testenv.Binaries(t.Context(), os.Stderr)
	must(t, err)
	release := releaseOf(t, installed)
	var downloads atomic.Int32
	mux := http.NewServeMux()
	server := httptest.NewServer(mux)
	defer server.Close()
	mux.HandleFunc("/index", func(w http.ResponseWriter, _ *http.Request) {
		fmt.Fprintf(w,
			"releases:\n  v1.34.1:\n    envtest-v1.34.1-%s-%s.tar.gz:\n      hash: %x\n      selfLink: %s/release\n",
			runtime.GOOS, runtime.GOARCH, sha512.Sum512(release), server.URL)
	})
	mux.HandleFunc("/release", func(w http.ResponseWriter, _ *http.Request) {
		downloads.Add(1)
		_, _ = w.Write(release)
	})
	freshMachine(t, server.URL+"/index")

	var wg sync.WaitGroup
	var progress [3]strings.Builder
	for i := range progress {
		wg.Go(func() {
			dir, err := testenv.Binaries(t.Context(), &progress[i])
			if err == nil {
				err = exec.CommandContext(t.Context(), filepath.Join(dir, "etcd"), "--version").Run()
			}
			if err != nil {
				t.Error(err)
			}
		})
	}
	wg.Wait()
	said := progress[0].String() + progress[1].String() + progress[2].String()
	if downloads.Load() != 1 || strings.Count(said, "Installing") != 1 {
		t.Fatalf("%d downloads, and the progress %q; want one of each", downloads.Load(), said)
	}
}

func TestNoBinariesIsAnErrorThatSaysWhatToDo(t *testing.T) {
	server := httptest.NewServer(http.NotFoundHandler())
	defer server.Close()
	freshMachine(t, server.URL)
	for _, assets := range []string{"", t.TempDir()} {
		t.Setenv("KUBEBUILDER_ASSETS", assets)
		if _, err := testenv.Binaries(t.Context(), io.Discard); err == nil ||
			!strings.Contains(err.Error(), "Set KUBEBUILDER_ASSETS") {
			t.Fatalf("with KUBEBUILDER_ASSETS=%q got %v", assets, err)
		}
	}
}
