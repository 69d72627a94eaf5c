//go:build unix && deep

package chaos_test

import (
	"encoding/json"
	"flag"
	"fmt"
	"io"
	"math/rand/v2"
	"net/http/httptest"
	"os"
	"os/exec"
	"syscall"
	"testing"
	"time"

	"sigs.k8s.io/controller-runtime/pkg/envtest"

	"github.com/leaselock/leaselock/internal/testing/release"
	"github.com/leaselock/leaselock/internal/testing/testenv"
)

var duration = flag.Duration("duration", 0, "keep the faults coming for this long, after one of each")

func TestMain(m *testing.M) {
	if orders := os.Getenv(workerEnv); orders != "" {
		if err := work(orders); err != nil {
			fmt.Fprintln(os.Stderr, err)
			os.Exit(1)
		}
		return
	}
	flag.Parse()
	if !testing.Short() {
		release.Relaunch()
	}
	testenv.Main(m)
}

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// node is a place for a worker process, with its own proxy.
type node struct {
	t      *testing.T
	ledger *ledger
	proxy  *testenv.Proxy
	orders orders

	*life
	cmd       *exec.Cmd
	input     io.Writer
	lingering chan struct{}
	drained   chan struct{}
}

func (n *node) start() {
	text, err := json.Marshal(n.orders)
	must(n.t, err)
	n.cmd = exec.CommandContext(n.t.Context(), os.Args[0])
	n.cmd.Env, n.cmd.Stderr = append(os.Environ(), workerEnv+"="+string(text)), os.Stderr
	n.input, err = n.cmd.StdinPipe()
	must(n.t, err)
	output, err := n.cmd.StdoutPipe()
	must(n.t, err)
	must(n.t, n.cmd.Start())
	n.life, n.lingering, n.drained = &life{format: n.orders.Format}, make(chan struct{}, 1), make(chan struct{})
	go func() {
		defer close(n.drained)
		for events, e := json.NewDecoder(output), (event{}); events.Decode(&e) == nil; {
			n.ledger.add(n.life, e)
			if e.Kind == lingering {
				n.lingering <- struct{}{}
			}
		}
	}()
}

func (n *node) kill() {
	must(n.t, n.cmd.Process.Kill())
	n.died = time.Now()
	<-n.drained
	// Killing one that has already crashed succeeds too.
	err := n.cmd.Wait()
	if status, _ := n.cmd.ProcessState.Sys().(syscall.WaitStatus); status.Signal() != syscall.SIGKILL {
		n.t.Fatalf("a worker ended before it was killed: %v", err)
	}
}

// catch returns once the worker is lingering inside the lock.
func (n *node) catch() {
	fmt.Fprintln(n.input)
	select {
	case <-n.lingering:
	case <-n.drained:
		n.t.Fatalf("a worker ended before it was killed: %v", n.cmd.Wait())
	case <-time.After(2 * time.Minute):
		n.t.Fatal("a worker never got the lock")
	}
}

func (n *node) freeze() {
	from := time.Now()
	must(n.t, n.cmd.Process.Signal(syscall.SIGSTOP))
	time.Sleep(2 * ttl)
	must(n.t, n.cmd.Process.Signal(syscall.SIGCONT))
	n.freezes = append(n.freezes, span{from, time.Now()})
}

func (n *node) cutOff() {
	n.proxy.Gate.Lock()
	defer n.proxy.Gate.Unlock()
	time.Sleep(2 * ttl)
}

type process interface {
	Start() error
	Stop() error
}

func restart(t *testing.T, p process) {
	t.Helper()
	_ = p.Stop() // It fails if it had to kill the process.
	time.Sleep(500 * time.Millisecond)
	must(t, p.Start())
}

// secondServer starts another kube-apiserver on the same etcd, with the same certificates.
func secondServer(t *testing.T, first *envtest.APIServer) *envtest.APIServer {
	t.Helper()
	second := &envtest.APIServer{
		Path: first.Path, EtcdURL: first.EtcdURL, CertDir: first.CertDir,
		StartTimeout: first.StartTimeout, StopTimeout: first.StopTimeout,
		SecureServing: envtest.SecureServing{Authn: first.Authn},
	}
	testenv.OnLoopback(second)
	must(t, second.Start())
	t.Cleanup(func() { _ = second.Stop() })
	return second
}

func TestChaos(t *testing.T) {
	plane := testenv.Shared(t)
	kubeconfig, err := plane.Kubeconfig()
	must(t, err)
	first := plane.Env.ControlPlane.APIServer
	servers := []*envtest.APIServer{first, secondServer(t, first)}
	resource, book := &counter{}, &ledger{holds: map[int64]*hold{}}
	web := httptest.NewServer(resource)
	defer web.Close()

	nodes := make([]*node, 4)
	for i := range nodes {
		p := testenv.StartProxy(t, servers[i%2].HostPort())
		nodes[i] = &node{t: t, ledger: book, proxy: p, orders: orders{kubeconfig, p.Address, web.URL, i % 3}}
		nodes[i].start()
	}
	progress := func() {
		goal := book.acked() + 20
		testenv.Eventually(t, "the workers to carry on", func() bool { return book.acked() >= goal })
	}
	faults := []struct {
		name   string
		inject func(i int)
	}{
		{"kill", func(i int) {
			nodes[i].kill()
			nodes[i].start()
		}},
		{"freeze", func(i int) { nodes[i].freeze() }},
		{"cut-off", func(i int) { nodes[i].cutOff() }},
		{"kube-apiserver restart", func(i int) { restart(t, servers[i%2]) }},
		{"etcd restart", func(int) { restart(t, plane.Env.ControlPlane.Etcd) }},
	}

	counts := map[string]int{}
	for round, start := 0, time.Now(); round < len(faults) || time.Since(start) < *duration; round++ {
		progress()
		fault, i := faults[round%len(faults)], rand.N(len(nodes))
		if round < len(faults) || rand.N(2) == 0 { // The rest strike wherever the worker happens to be.
			nodes[i].catch()
		}
		fault.inject(i)
		counts[fault.name]++
	}
	progress()
	for _, n := range nodes {
		n.kill()
	}
	web.Close()

	book.checkWrites(t, resource)
	overlaps := book.checkHolds(t)
	reads := book.count(func(h *hold) bool { return h.Share && h.key == counterKey })
	permitted := book.count(func(h *hold) bool { return h.key == permitsKey })
	format1 := book.count(func(h *hold) bool { return h.by.format == 1 })
	format2 := book.count(func(h *hold) bool { return h.by.format == 2 })
	t.Logf("faults %v: %d holds (%d reads, %d permits, %d by format 1, %d by format 2), "+
		"%d acknowledged writes, %d losses signalled, "+
		"%d stale accesses refused, %d overlaps under a freeze",
		counts, len(book.holds), reads, permitted, format1, format2, len(book.acks), book.losses,
		resource.refused, overlaps)
	if min(resource.refused, book.losses, overlaps, reads, permitted, format1, format2) == 0 {
		t.Error("the faults are too gentle to show anything")
	}
}
