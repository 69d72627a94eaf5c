//go:build unix

package main

import (
	"bufio"
	"context"
	"encoding/json"
	"fmt"
	"io"
	"os"
	"os/exec"
	"os/signal"
	"path/filepath"
	"regexp"
	"runtime"
	"strconv"
	"strings"
	"syscall"
	"testing"
	"time"
	"unicode"

	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/tools/clientcmd"

	"github.com/leaselock/leaselock"
	"github.com/leaselock/leaselock/internal/testing/testenv"
)

// The tests run their own binary as the plugin, with a home and a KUBECONFIG of their own.
const asPlugin = "LEASELOCK_TEST_AS_PLUGIN"

func TestMain(m *testing.M) {
	if os.Getenv(asPlugin) != "" {
		main()
		os.Exit(0)
	}
	// Under nohup, or in a script's background, children would inherit these as ignored. Caught ones are not inherited.
	for _, s := range []os.Signal{syscall.SIGHUP, syscall.SIGINT} {
		if signal.Ignored(s) {
			signal.Notify(make(chan os.Signal, 1), s)
		}
	}
	testenv.RunMoreAtOnce()
	testenv.Main(m)
}

// cluster is a namespace on a real server, and a kubeconfig whose current context has it.
type cluster struct {
	*testing.T
	namespace, kubeconfig string
	plane                 *testenv.Plane
	locks                 *leaselock.Client
}

func newCluster(t *testing.T) *cluster {
	t.Helper()
	t.Parallel()
	c := &cluster{T: t, plane: testenv.Shared(t)}
	c.namespace = c.plane.Namespace(t)
	c.reach(c.plane.Config().Host)
	var err error
	c.locks, err = leaselock.NewForConfig(c.plane.Config(), leaselock.WithNamespace(c.namespace),
		leaselock.WithIdentity("node"))
	c.must(err)
	return c
}

func (c *cluster) reach(server string) {
	file, err := clientcmd.Load(c.plane.Env.KubeConfig)
	c.must(err)
	current := file.Contexts[file.CurrentContext]
	file.Contexts["elsewhere"] = current.DeepCopy()
	current.Namespace = c.namespace
	file.Clusters[current.Cluster].Server = server
	c.kubeconfig = filepath.Join(c.TempDir(), "kubeconfig")
	c.must(clientcmd.WriteToFile(*file, c.kubeconfig))
}

func (c *cluster) must(err error) {
	c.Helper()
	if err != nil {
		c.Fatal(err)
	}
}

func (c *cluster) claim(name, holder string, opts ...leaselock.Option) {
	c.Helper()
	_, err := c.locks.Claim(c.Context(), types.NamespacedName{Name: name}, holder,
		append(opts, leaselock.WithTTL(time.Hour))...)
	c.must(err)
}

func (c *cluster) inspect(name string) leaselock.Status {
	c.Helper()
	s, err := c.locks.Inspect(c.Context(), types.NamespacedName{Name: name})
	c.must(err)
	return s
}

func (c *cluster) command(program string, args ...string) *exec.Cmd {
	cmd := exec.CommandContext(c.Context(), program, args...)
	cmd.Env = []string{asPlugin + "=1", "KUBECONFIG=" + c.kubeconfig, "HOME=" + c.TempDir(), "GORACE=atexit_sleep_ms=0",
		"PATH=" + os.Getenv("PATH")}
	cmd.WaitDelay = time.Second
	cmd.SysProcAttr = &syscall.SysProcAttr{Setsid: true} // So that it has no terminal, wherever the test runs.
	return cmd
}

// expect runs the plugin, and checks its exit code, and that its output matches each pattern.
func (c *cluster) expect(code int, line string, patterns ...string) string {
	c.Helper()
	cmd := c.command(os.Args[0], strings.Fields(line)...)
	out, _ := cmd.CombinedOutput()
	c.check(cmd, string(out), code, patterns...)
	return string(out)
}

func (c *cluster) check(cmd *exec.Cmd, out string, code int, patterns ...string) {
	c.Helper()
	for _, pattern := range append(patterns, "") {
		if cmd.ProcessState.ExitCode() != code || !regexp.MustCompile(pattern).MatchString(out) {
			c.Fatalf("%v ended with %v, and printed\n%s\nwant the code %d and %q",
				cmd.Args[1:], cmd.ProcessState, out, code, pattern)
		}
	}
	if strings.ContainsFunc(out, func(r rune) bool { return r != '\n' && !unicode.IsGraphic(r) }) {
		c.Fatalf("%v printed a control character: %q", cmd.Args[1:], out)
	}
}

// running is a plugin process that the test talks to.
type running struct {
	*cluster
	cmd    *exec.Cmd
	input  io.WriteCloser
	output *bufio.Reader
}

func (c *cluster) start(line string, more ...string) running {
	c.Helper()
	cmd := c.command(os.Args[0], append(strings.Fields(line), more...)...)
	input, err := cmd.StdinPipe()
	c.must(err)
	output, err := cmd.StdoutPipe()
	c.must(err)
	cmd.Stderr = cmd.Stdout
	c.must(cmd.Start())
	return running{c, cmd, input, bufio.NewReader(output)}
}

// until reads up to the end of text, and returns all that.
func (r running) until(text string) string {
	r.Helper()
	var read []byte
	for !strings.HasSuffix(string(read), text) {
		b, err := r.output.ReadByte()
		read = append(read, b)
		if err != nil {
			r.Fatalf("it printed %q, and never %q", read, text)
		}
	}
	return string(read)
}

// ends waits until the plugin and all that it started have closed their output.
func (r running) ends(code int, patterns ...string) {
	r.Helper()
	out, _ := io.ReadAll(r.output)
	_ = r.cmd.Wait()
	r.check(r.cmd, string(out), code, patterns...)
}

const hostile = "a\x1b[2J\u009b\u202e\t\n\x7fb"

func TestListAndDescribe(t *testing.T) {
	c := newCluster(t)
	c.expect(0, "list", "no Leases")
	c.claim("pool", hostile, leaselock.WithReason(hostile),
		leaselock.WithLabels(map[string]string{"team": c.namespace}))
	c.claim("reboot", "n0", leaselock.WithLimit(2), leaselock.WithReason("kernel"))
	c.claim("reboot", "n1", leaselock.WithLimit(2))
	c.expect(0, "run free -- true")
	l, err := c.locks.NewLock(types.NamespacedName{Name: "reboot"})
	c.must(err)
	go func() { _ = leaselock.Do(c.Context(), l, func(context.Context) error { return nil }) }()
	testenv.Eventually(t, "a waiter", func() bool { return len(c.inspect("reboot").Waiters) == 1 })

	c.expect(0, "list", `^NAME +HOLDER`, `free +<none>`, `pool +a\\x1b\[2J`,
		`reboot +n0 +0/2 +\d+s +in \d+m +1 +kernel`, `reboot +n1 +1/2`)
	c.expect(0, "list -A -n default -l team="+c.namespace, `^NAMESPACE.*\n`+c.namespace+` +pool.*\n$`)
	c.expect(0, "describe reboot", `shared by 2, of at most 2`, `Holder: +n0\n +Slot/limit: +0/2\n +Reason: +kernel`,
		`Waiter 1: +node`)
	c.expect(0, "describe pool", "held exclusively")
	c.expect(0, "describe free", "free")
	c.expect(1, "--context elsewhere describe free", `no Lease "free" in the namespace "default"`)
	c.expect(0, "describe free --context elsewhere -n "+c.namespace, "free")

	var listed leaseList
	c.must(json.Unmarshal([]byte(c.expect(0, "list -o json")), &listed))
	if len(listed.Items) != 3 || listed.Items[1].Holds[0].Reason != hostile || *listed.Items[2].Holds[1].Slot != 1 {
		t.Fatalf("the JSON is %+v", listed)
	}
}

func TestEachMistakeGetsOneLine(t *testing.T) {
	c := newCluster(t)
	for line, want := range map[string]struct {
		code int
		text string
	}{
		"lost":                    {2, "no command"},
		"list --bogus":            {2, "unknown flag"},
		"list -o xml":             {2, "-o json"},
		"run jobs/backup -- true": {2, "as in .jobs-backup"},
		"claim pool --ttl 1h":     {2, "--holder"},
		"claim pool --holder a":   {2, "--ttl and --no-expiry"},
		"claim pool --holder a --ttl 1h --data x":  {2, "KEY=VALUE"},
		"claim pool --holder a --ttl 1h --limit 0": {2, "--limit: the limit is 0"},
		"list --max-clock-skew -1s":                {2, "--max-clock-skew: -1s is negative"},
		"list --as nobody":                         {1, "forbidden"},
		"list -l =,":                               {2, "bad selector"},
		"list pool":                                {2, "unexpected"},
		"describe":                                 {2, "name one Lease"},
		"describe Bad":                             {2, "cannot name a Lease"},
		"describe absent":                          {1, "no Lease"},
		"release absent --yes":                     {1, "no Lease"},
		"prune":                                    {2, "--idle"},
		"prune --idle soon":                        {2, "invalid"},
		"run pool true":                            {2, "NAME -- COMMAND"},
		"run --read --limit 2 pool -- true":        {2, "not both"},
		"run --limit 65 pool -- true":              {2, "1 to 64"},
		"run --ttl 0s pool -- true":                {2, "--ttl: 0s is not positive"},
		"run pool -- no-such-program":              {127, "not found"},
		"run pool -- /":                            {126, "/"},
		"run -n nowhere pool -- true":              {125, "namespace is missing"},
		"list --context nowhere":                   {1, "nowhere"},
		"list --kubeconfig /no/such/file.yml":      {1, "no such file"},
	} {
		c.expect(want.code, line, `^kubectl leaselock: .*`+want.text+`.*\n$`)
	}
	c.expect(0, "--help", "describe NAME")
	c.expect(0, "run --help", "--ttl")

	closed := testenv.StartProxy(t, "127.0.0.1:0") // It hangs up on everyone.
	c.reach("https://" + closed.Address)
	c.expect(125, "run pool -- true", `^kubectl leaselock: cannot reach .*127.0.0.1.*\n$`)
	c.kubeconfig = filepath.Join(t.TempDir(), "absent")
	c.expect(1, "list", `^kubectl leaselock: no cluster.*\n$`)
}

func TestReleaseEndsOnlyTheHoldThatItShowed(t *testing.T) {
	c := newCluster(t)
	c.claim("pool", "first", leaselock.WithReason(hostile))
	c.expect(1, "release pool", `Holder: +first`, "fencing", "nothing was released")
	c.expect(1, "release pool --holder second --yes", "no such hold")

	r := c.start("release pool")
	r.until("[y/N] ")
	c.must(c.locks.ForceRelease(t.Context(), c.inspect("pool")))
	c.claim("pool", "first")
	fmt.Fprintln(r.input, "y")
	r.ends(0)
	c.expect(0, "release pool --yes -o json", `"holder": "first"`)
	c.expect(0, "release pool", "is not held")

	c.claim("pool", "n0", leaselock.WithLimit(2))
	c.claim("pool", "n1", leaselock.WithLimit(2))
	c.expect(1, "release pool --yes", "--holder")
	c.expect(0, "release pool --yes --holder n0")
	if shares := c.inspect("pool").Shares; len(shares) != 1 || shares[0].Holder != "n1" {
		t.Fatalf("the shares are %+v, want n1's", shares)
	}
}

func TestPrune(t *testing.T) {
	c := newCluster(t)
	c.claim("held", "a")
	c.expect(0, "run free -- true")
	c.expect(0, "prune --idle 1h", "pruned 0")
	time.Sleep(2 * time.Second)
	c.expect(0, "prune --idle 0s -o json", `"pruned": 1`)
}

func TestRunHoldsTheLockUntilTheCommandHasEnded(t *testing.T) {
	c := newCluster(t)
	first := c.start("run --reason backup pool -- sh -c",
		`echo "token $LEASELOCK_TOKEN slot ${LEASELOCK_SLOT-none}."; read -r _; exit 7`)
	if line := first.until(".\n"); !regexp.MustCompile(`^token \d+ slot none`).MatchString(line) {
		t.Fatalf("the command printed %q", line)
	}
	c.expect(124, "run --timeout 0 pool -- true", "gave up waiting")
	c.expect(124, "run --timeout 2s --read pool -- true", "gave up waiting")

	interrupted, second := c.start("run pool -- true"), c.start("run --limit 2 pool -- sh -c",
		`echo "slot $LEASELOCK_SLOT"`)
	interrupted.until("(backup)\n")
	second.until("(backup)\n")
	c.must(interrupted.cmd.Process.Signal(syscall.SIGINT))
	interrupted.ends(130)
	fmt.Fprintln(first.input)
	first.ends(7)
	second.ends(0, "slot 0")
	c.expect(0, "describe pool", `State: +free\n$`)
}

func TestRunPassesOnSignals(t *testing.T) {
	c := newCluster(t)
	r := c.start("run pool -- sh -c",
		`trap 'echo stopping; read -r _; exit 3' TERM; echo ready; while :; do sleep 0.1; done`)
	r.until("ready\n")
	c.must(r.cmd.Process.Signal(syscall.SIGTERM))
	r.until("stopping\n")
	c.expect(0, "describe pool", "held exclusively")
	fmt.Fprintln(r.input)
	r.ends(3)

	r = c.start("run pool -- sh -c", "echo ready; exec sleep 600")
	r.until("ready\n")
	c.must(r.cmd.Process.Signal(syscall.SIGHUP))
	r.ends(129)
}

func alive(pid int) bool {
	stat, err := os.ReadFile(fmt.Sprintf("/proc/%d/stat", pid))
	return syscall.Kill(pid, 0) == nil && (err != nil || !strings.Contains(string(stat), ") Z "))
}

func TestRunKillsTheGroupBeforeTheLeaseCanExpire(t *testing.T) {
	c := newCluster(t)
	proxy := testenv.StartProxy(t, c.plane.Env.ControlPlane.APIServer.HostPort())
	c.reach("https://" + proxy.Address)
	r := c.start("run --ttl 9s pool -- sh -c",
		`(trap '' TERM; exec sleep 600) & echo $!; trap 'echo told' TERM; while :; do sleep 0.1; done`)
	child, err := strconv.Atoi(strings.TrimSpace(r.until("\n")))
	c.must(err)
	proxy.Gate.Lock()
	l, err := c.locks.NewLock(types.NamespacedName{Name: "pool"})
	c.must(err)
	c.must(leaselock.Do(t.Context(), l, func(context.Context) error {
		if alive(child) {
			t.Error("the command's child outlived the lock")
		}
		return nil
	}))
	proxy.Gate.Unlock()
	r.ends(123, "told", "lock lost")
}

func TestTheCommandDiesWithThePlugin(t *testing.T) {
	if runtime.GOOS != "linux" {
		t.Skip("only Linux can do this")
	}
	c := newCluster(t)
	r := c.start("run --ttl 3s pool -- sh -c", "echo ready; exec sleep 600")
	r.until("ready\n")
	c.must(r.cmd.Process.Kill())
	r.ends(-1)
	c.expect(0, "run pool -- true", "took over from")
}
