// Package examples_test runs the examples that can share a control plane, since starting one takes longer than
// any of them does. The others have tests of their own.
package examples_test

import (
	"bytes"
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

// Each example prints what its file in testdata has. The controller comes first, as it lists all Leases.
func TestStories(t *testing.T) {
	plane := testenv.Shared(t)
	objects := plane.Clientset().CoreV1().ConfigMaps(metav1.NamespaceDefault)
	kubeconfig, err := plane.Kubeconfig()
	must(t, err)
	tell := func(name string) {
		t.Run(name, func(t *testing.T) {
			_, err := os.ReadDir(name) // So that go test's cache sees a change to the example.
			must(t, err)
			want, err := os.ReadFile(filepath.Join("testdata", name+".txt"))
			must(t, err)
			cmd := exec.CommandContext(t.Context(), "go", "run", "./"+name)
			cmd.Env = append(os.Environ(), demo.SharedPlane+"="+kubeconfig)
			cmd.Stderr = os.Stderr
			got, err := cmd.Output()
			if err != nil || !bytes.Equal(got, want) {
				t.Fatalf("error %v, and the output\n%s\nwant\n%s", err, got, want)
			}
		})
	}
	tell("controller")
	var wg sync.WaitGroup
	defer wg.Wait()
	wg.Go(func() { tell("reboot") }) // It mostly waits, and uses no ConfigMaps.
	for _, name := range []string{"clusterinit", "fencing", "labels", "move", "remediation"} {
		must(t, objects.DeleteCollection(t.Context(), metav1.DeleteOptions{}, metav1.ListOptions{}))
		tell(name)
	}
}
