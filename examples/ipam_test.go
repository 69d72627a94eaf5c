//go:build unix

package examples_test

import (
	"bufio"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"syscall"
	"testing"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/leaselock/leaselock/internal/testing/testenv"
)

// addressLabel is on each record that the example makes.
const addressLabel = "ipam.example.com/address"

func TestIPAM(t *testing.T) {
	program := filepath.Join(t.TempDir(), "ipam")
	must(t, goCommand(t, "build", "-ldflags=-w", "-o", program, "./ipam").Run())
	for name, test := range map[string]func(*testing.T, string){
		"the lock prevents duplicates through a kill":                        ipamWithTheLock,
		"without the lock there are duplicates, and a cluster is left clean": ipamWithoutTheLock,
		"Ctrl-C leaves nothing behind":                                       ipamInterrupted,
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			test(t, program)
		})
	}
}

// isolated runs program in a process group of its own, and checks afterwards that it left no file or process.
func isolated(t *testing.T, program string, args ...string) *exec.Cmd {
	t.Helper()
	tmp := t.TempDir()
	cmd := exec.CommandContext(t.Context(), program, args...)
	cmd.Env = append(os.Environ(), "TMPDIR="+tmp)
	cmd.SysProcAttr = &syscall.SysProcAttr{Setpgid: true}
	t.Cleanup(func() {
		if files, err := os.ReadDir(tmp); err != nil || len(files) > 0 {
			t.Errorf("files are left: %v %v", files, err)
		}
		if syscall.Kill(-cmd.Process.Pid, 0) == nil {
			t.Error("a worker is left")
		}
		//nolint:noctx // The test's context has ended.
		if pids, _ := exec.Command("pgrep", "-f", regexp.QuoteMeta(tmp)).Output(); len(pids) > 0 {
			t.Errorf("servers are left: %s", pids)
		}
	})
	return cmd
}

func expect(t *testing.T, cmd *exec.Cmd, pattern string) {
	t.Helper()
	out, err := cmd.CombinedOutput()
	if err != nil || !regexp.MustCompile(pattern).Match(out) {
		t.Fatalf("%v: the output does not match %s:\n%s", err, pattern, out)
	}
}

func ipamWithTheLock(t *testing.T, program string) {
	expect(t, isolated(t, program), `(?s)SIGKILL.*takes over.*21 records of 21 addresses: 0 duplicates`)
}

func ipamWithoutTheLock(t *testing.T, program string) {
	plane := testenv.Shared(t)
	kubeconfig, err := plane.Kubeconfig()
	if err != nil {
		t.Fatal(err)
	}
	expect(t, isolated(t, program, "-no-lock", "-kubeconfig", kubeconfig), `: [1-9]\d* duplicates`)

	core := plane.Clientset().CoreV1()
	records, err := core.ConfigMaps("").List(t.Context(), metav1.ListOptions{LabelSelector: addressLabel})
	if err != nil || len(records.Items) > 0 {
		t.Fatalf("records are left: %v %v", records, err)
	}
	namespaces, err := core.Namespaces().List(t.Context(), metav1.ListOptions{
		FieldSelector: "status.phase=Terminating",
	})
	if err != nil || len(namespaces.Items) != 1 {
		t.Fatalf("want one deleted namespace, got %v %v", namespaces, err)
	}
}

func ipamInterrupted(t *testing.T, program string) {
	cmd := isolated(t, program)
	out, err := cmd.StdoutPipe()
	if err == nil {
		err = cmd.Start()
	}
	if err != nil {
		t.Fatal(err)
	}
	for lines := bufio.NewScanner(out); lines.Scan(); {
		if strings.Contains(lines.Text(), "SIGKILL") {
			_ = syscall.Kill(-cmd.Process.Pid, syscall.SIGINT) // As a terminal sends it.
		}
	}
	_ = cmd.Wait()
	if cmd.ProcessState.ExitCode() != 130 {
		t.Fatalf("it ended with %v", cmd.ProcessState)
	}
}
