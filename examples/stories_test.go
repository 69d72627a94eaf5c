// Package examples_test runs the examples as programs. Those that can share a control plane do, since starting one
// takes longer than most of them.
package examples_test

import (
	"bytes"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"sync"
	"testing"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/leaselock/leaselock/internal/testing/demo"
	"github.com/leaselock/leaselock/internal/testing/testenv"
)

func TestMain(m *testing.M) { testenv.Main(m) }

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// goCommand returns a command that builds or runs an example.
func goCommand(t *testing.T, args ...string) *exec.Cmd {
	t.Helper()
	testenv.NeedServer(t)
	// go test's cache sees a change to the sources only if the test itself has read their folders.
	must(t, filepath.WalkDir("..", func(string, fs.DirEntry, error) error { return nil }))
	cmd := exec.CommandContext(t.Context(), "go", args...)
	cmd.Stderr = os.Stderr
	return cmd
}

// tell checks that an example prints what its file in testdata has. With no kubeconfig it starts its own plane.
func tell(t *testing.T, name, kubeconfig string) {
	t.Helper()
	want, err := os.ReadFile(filepath.Join("testdata", name+".txt"))
	must(t, err)
	cmd := goCommand(t, "run", "./"+name)
	cmd.Env = append(os.Environ(), demo.SharedPlane+"="+kubeconfig)
	got, err := cmd.Output()
	if err != nil || !bytes.Equal(got, want) {
		t.Fatalf("error %v, and the output\n%s\nwant\n%s", err, got, want)
	}
}

func TestStories(t *testing.T) {
	t.Parallel()
	plane := testenv.Shared(t)
	objects := plane.Clientset().CoreV1().ConfigMaps(metav1.NamespaceDefault)
	kubeconfig, err := plane.Kubeconfig()
	must(t, err)
	run := func(name string) {
		t.Run(name, func(t *testing.T) { tell(t, name, kubeconfig) })
	}
	run("controller") // It comes first, as it lists all Leases.
	var wg sync.WaitGroup
	defer wg.Wait()
	wg.Go(func() { run("reboot") }) // It mostly waits, and uses no ConfigMaps.
	for _, name := range []string{"clusterinit", "fencing", "labels", "move", "remediation"} {
		must(t, objects.DeleteCollection(t.Context(), metav1.DeleteOptions{}, metav1.ListOptions{}))
		run(name)
	}
}

func TestWebhookStory(t *testing.T) {
	t.Parallel()
	tell(t, "webhook", "")
}
