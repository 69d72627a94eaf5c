package leaselock_test

import (
	"cmp"
	"context"
	"errors"
	"flag"
	"net/http"
	"regexp"
	"runtime/debug"
	"strings"
	"sync"
	"syscall"
	"testing"
	"testing/synctest"
	"time"

	"github.com/go-logr/logr"
	"github.com/go-logr/logr/funcr"
	coordinationv1 "k8s.io/api/coordination/v1"
	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/kubernetes"
	clientgofake "k8s.io/client-go/kubernetes/fake"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/util/retry"
	"k8s.io/klog/v2"
	"k8s.io/utils/ptr"
	"sigs.k8s.io/controller-runtime/pkg/client"
	controllerfake "sigs.k8s.io/controller-runtime/pkg/client/fake"
	ctrllog "sigs.k8s.io/controller-runtime/pkg/log"

	"github.com/leaselock/leaselock"
	"github.com/leaselock/leaselock/internal/memstore"
	"github.com/leaselock/leaselock/internal/testing/testenv"
)

func TestMain(m *testing.M) {
	ctrllog.SetLogger(logr.Discard())
	klog.SetLogger(logr.Discard())
	runAsReplicaIfAsked()
	testenv.RunMoreAtOnce()
	debug.SetGCPercent(400) // The heap is small, and nearly all garbage.
	testenv.Main(m)
}

// env is one test's namespace, on a real server or on a fake.
type env struct {
	*testing.T
	key     types.NamespacedName
	admin   leaseAdmin
	connect func(cfg *rest.Config, opts ...leaselock.Option) (*leaselock.Client, error)

	plane *testenv.Plane // nil on a fake, and in memory
	port  *testenv.Port  // set in memory
	ctrl  client.Client  // nil on client-go's fakes
}

// leaseAdmin reaches Leases behind the library's back.
type leaseAdmin interface {
	Get(context.Context, string, metav1.GetOptions) (*coordinationv1.Lease, error)
	Create(context.Context, *coordinationv1.Lease, metav1.CreateOptions) (*coordinationv1.Lease, error)
	Update(context.Context, *coordinationv1.Lease, metav1.UpdateOptions) (*coordinationv1.Lease, error)
	Delete(context.Context, string, metav1.DeleteOptions) error
}

// onServer runs the test in parallel on a real server, with NewForConfig.
func onServer(t *testing.T) *env {
	t.Helper()
	t.Parallel()
	return serverEnv(t)
}

func serverEnv(t *testing.T) *env {
	t.Helper()
	plane := testenv.Shared(t)
	ns := plane.Namespace(t)
	ctrl, err := client.New(plane.Config(), client.Options{})
	must(t, err)
	return &env{
		T: t, plane: plane, ctrl: ctrl, connect: leaselock.NewForConfig,
		key:   types.NamespacedName{Namespace: ns, Name: "pool"},
		admin: plane.Clientset().CoordinationV1().Leases(ns),
	}
}

var constructors = map[string]func(*rest.Config, ...leaselock.Option) (*leaselock.Client, error){
	"NewForConfig": leaselock.NewForConfig,
	"NewForClientset": func(cfg *rest.Config, opts ...leaselock.Option) (*leaselock.Client, error) {
		return leaselock.NewForClientset(kubernetes.NewForConfigOrDie(cfg).CoordinationV1(), opts...)
	},
	"New": func(cfg *rest.Config, opts ...leaselock.Option) (*leaselock.Client, error) {
		c, err := client.New(cfg, client.Options{})
		if err != nil {
			return nil, err
		}
		return leaselock.New(c, opts...)
	},
}

// onServers runs test on a real server, once for each constructor.
func onServers(t *testing.T, test func(*env)) {
	t.Helper()
	t.Parallel()
	eachConstructor(t, test)
}

func eachConstructor(t *testing.T, test func(*env)) {
	t.Helper()
	for name, connect := range constructors {
		t.Run(name, func(t *testing.T) {
			e := onServer(t)
			e.connect = connect
			test(e)
		})
	}
}

var fakes = map[string]func(*testing.T) *env{
	"ControllerFake": func(t *testing.T) *env {
		t.Helper()
		// The fake goes through every type of its scheme on each write, so a small one is several times faster.
		small := runtime.NewScheme()
		must(t, errors.Join(coordinationv1.AddToScheme(small), corev1.AddToScheme(small)))
		return controllerEnv(t, controllerfake.NewClientBuilder().WithScheme(small).Build())
	},
	"Clientset": func(t *testing.T) *env {
		t.Helper()
		return clientsetEnv(t, clientgofake.NewClientset())
	},
	"SimpleClientset": func(t *testing.T) *env {
		t.Helper()
		return clientsetEnv(t, clientgofake.NewSimpleClientset()) //nolint:staticcheck // Still in wide use.
	},
}

var fakeKey = types.NamespacedName{Namespace: "default", Name: "pool"}

func controllerEnv(t *testing.T, c client.Client) *env {
	t.Helper()
	return &env{
		T: t, key: fakeKey, ctrl: c, admin: controllerAdmin{c},
		connect: func(_ *rest.Config, opts ...leaselock.Option) (*leaselock.Client, error) {
			return leaselock.New(c, opts...)
		},
	}
}

func clientsetEnv(t *testing.T, c kubernetes.Interface) *env {
	t.Helper()
	return &env{
		T: t, key: fakeKey, admin: c.CoordinationV1().Leases(fakeKey.Namespace),
		connect: func(_ *rest.Config, opts ...leaselock.Option) (*leaselock.Client, error) {
			return leaselock.NewForClientset(c.CoordinationV1(), opts...)
		},
	}
}

// onFakes runs test on the quickest fake, in a synctest bubble, which fails it if a goroutine is left.
func onFakes(t *testing.T, test func(*env)) {
	t.Helper()
	if *allBackEnds {
		onEachFake(t, test)
		return
	}
	t.Run("SimpleClientset", func(t *testing.T) {
		synctest.Test(t, func(t *testing.T) { test(fakes["SimpleClientset"](t)) })
	})
}

func onEachFake(t *testing.T, test func(*env)) {
	t.Helper()
	for name, newEnv := range fakes {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) { test(newEnv(t)) })
		})
	}
}

// inMemory runs test in a synctest bubble, with NewForConfig, on a store that is as strict as a server.
func inMemory(t *testing.T, test func(*env)) {
	t.Helper()
	synctest.Test(t, func(t *testing.T) {
		port := &testenv.Port{Store: &memstore.Store{}}
		test(&env{
			T: t, key: fakeKey, port: port, connect: leaselock.NewForConfig,
			admin: kubernetes.NewForConfigOrDie(port.Config()).CoordinationV1().Leases(fakeKey.Namespace),
		})
	})
}

// inVirtualTime runs test on a fake and in memory.
func inVirtualTime(t *testing.T, test func(*env)) {
	t.Helper()
	onFakes(t, test)
	t.Run("Memory", func(t *testing.T) { inMemory(t, test) })
}

var allBackEnds = flag.Bool("all-back-ends", false, "run every test of behaviour as part of the conformance suite")

// everywhere runs a test of behaviour in memory and on a real server.
func everywhere(t *testing.T, test func(*env)) {
	t.Helper()
	if *allBackEnds {
		conformance(t, test)
		return
	}
	t.Parallel()
	t.Run("Memory", func(t *testing.T) { inMemory(t, test) })
	t.Run("NewForConfig", func(t *testing.T) { test(onServer(t)) })
}

// conformance runs test on each back end: each constructor on a real server, each fake, and memory. The tests
// that call it are the conformance suite. Between them they send every kind of request that the library has.
func conformance(t *testing.T, test func(*env)) {
	t.Helper()
	t.Parallel()
	onEachFake(t, test)
	t.Run("Memory", func(t *testing.T) { inMemory(t, test) })
	eachConstructor(t, test)
}

type controllerAdmin struct{ c client.Client }

func (a controllerAdmin) Get(ctx context.Context, name string, _ metav1.GetOptions) (*coordinationv1.Lease, error) {
	lease := &coordinationv1.Lease{}
	return lease, a.c.Get(ctx, types.NamespacedName{Namespace: fakeKey.Namespace, Name: name}, lease)
}

func (a controllerAdmin) Create(
	ctx context.Context, lease *coordinationv1.Lease, _ metav1.CreateOptions,
) (*coordinationv1.Lease, error) {
	return lease, a.c.Create(ctx, lease)
}

func (a controllerAdmin) Update(
	ctx context.Context, lease *coordinationv1.Lease, _ metav1.UpdateOptions,
) (*coordinationv1.Lease, error) {
	return lease, a.c.Update(ctx, lease)
}

func (a controllerAdmin) Delete(ctx context.Context, name string, _ metav1.DeleteOptions) error {
	return a.c.Delete(ctx, &coordinationv1.Lease{
		ObjectMeta: metav1.ObjectMeta{Namespace: fakeKey.Namespace, Name: name},
	})
}

// at returns the env for another Lease in the same namespace.
func (e *env) at(name string) *env {
	other := *e
	other.key.Name = name
	return &other
}

// peer is a Client of its own, as another process would have.
type peer struct {
	*leaselock.Client
	e   *env
	tap *testenv.Tap // sees nothing on a fake
}

func (e *env) peer(identity string, opts ...leaselock.Option) *peer {
	e.Helper()
	cfg := &rest.Config{}
	if e.plane != nil {
		cfg = e.plane.Config()
	} else if e.port != nil {
		cfg = e.port.Config()
	}
	return e.peerAs(cfg, identity, opts...)
}

func (e *env) peerAs(cfg *rest.Config, identity string, opts ...leaselock.Option) *peer {
	e.Helper()
	tap := &testenv.Tap{}
	opts = append([]leaselock.Option{leaselock.WithIdentity(identity), leaselock.WithLogger(logr.Discard())}, opts...)
	c, err := e.connect(tap.Wrap(cfg), opts...)
	must(e.T, err)
	return &peer{Client: c, e: e, tap: tap}
}

func (p *peer) lock(opts ...leaselock.Option) *leaselock.Lock {
	p.e.Helper()
	return p.lockOn(p.e.key.Name, opts...)
}

func (p *peer) lockOn(name string, opts ...leaselock.Option) *leaselock.Lock {
	p.e.Helper()
	l, err := p.NewLock(p.e.at(name).key, opts...)
	must(p.e.T, err)
	return l
}

func (p *peer) reader(opts ...leaselock.Option) *leaselock.Lock {
	p.e.Helper()
	l, err := p.NewReadLock(p.e.key, opts...)
	must(p.e.T, err)
	return l
}

func (p *peer) semaphore(limit int, opts ...leaselock.Option) *leaselock.Lock {
	p.e.Helper()
	l, err := p.NewSemaphore(p.e.key, limit, opts...)
	must(p.e.T, err)
	return l
}

// acquire fails the test unless l is granted within a minute. The hold is released when the test ends.
func (e *env) acquire(ctx context.Context, l *leaselock.Lock) context.Context {
	e.Helper()
	return e.granted(e.start(ctx, l))
}

// attempt is an Acquire in progress.
type attempt struct {
	done chan struct{}
	held context.Context //nolint:containedctx // It is the result.
	err  error
}

func (e *env) start(ctx context.Context, l *leaselock.Lock) *attempt {
	a := &attempt{done: make(chan struct{})}
	go func() {
		defer close(a.done)
		a.held, a.err = l.Acquire(ctx)
	}()
	e.Cleanup(func() {
		<-a.done
		if a.err == nil && leaselock.Depth(a.held) > 0 {
			_ = l.Release(a.held)
		}
	})
	return a
}

func (e *env) granted(a *attempt) context.Context {
	e.Helper()
	e.await(a.done, "Acquire")
	must(e.T, a.err)
	return a.held
}

// waiting fails the test if a ends within a short while.
func (e *env) waiting(a *attempt) {
	e.Helper()
	select {
	case <-a.done:
		e.Fatalf("Acquire should still be waiting, but returned %v", a.err)
	case <-time.After(300 * time.Millisecond):
	}
}

func (e *env) await(done <-chan struct{}, what string) {
	e.Helper()
	select {
	case <-done:
	case <-time.After(time.Minute):
		e.Fatalf("gave up waiting for %s", what)
	}
}

// lost waits for held to end, and checks that its cause is ErrLost.
func (e *env) lost(held context.Context) {
	e.Helper()
	e.await(held.Done(), "the hold to end")
	wantErr(e.T, context.Cause(held), leaselock.ErrLost)
}

// busy checks that l is refused because holder has it.
func (e *env) busy(l *leaselock.Lock, holder string) {
	e.Helper()
	_, err := l.TryAcquire(e.Context())
	wantHeld(e.T, err, holder)
}

func (e *env) within(d time.Duration) context.Context {
	ctx, cancel := context.WithTimeout(e.Context(), d)
	e.Cleanup(cancel)
	return ctx
}

// lease returns the stored Lease, or nil.
func (e *env) lease() *coordinationv1.Lease {
	e.Helper()
	lease, err := e.admin.Get(e.Context(), e.key.Name, metav1.GetOptions{})
	if apierrors.IsNotFound(err) {
		return nil
	}
	must(e.T, err)
	return lease
}

func (e *env) holder() string {
	e.Helper()
	if lease := e.lease(); lease != nil {
		return ptr.Deref(lease.Spec.HolderIdentity, "")
	}
	return ""
}

// plant stores a Lease as another implementation would.
func (e *env) plant(spec coordinationv1.LeaseSpec) {
	e.Helper()
	lease := &coordinationv1.Lease{
		ObjectMeta: metav1.ObjectMeta{Namespace: e.key.Namespace, Name: e.key.Name}, Spec: spec,
	}
	_, err := e.admin.Create(e.Context(), lease, metav1.CreateOptions{})
	must(e.T, err)
}

func (e *env) edit(change func(*coordinationv1.Lease)) {
	e.Helper()
	must(e.T, retry.RetryOnConflict(retry.DefaultBackoff, func() error {
		lease := e.lease()
		change(lease)
		_, err := e.admin.Update(e.Context(), lease, metav1.UpdateOptions{})
		return err
	}))
}

// steal replaces the spec and keeps the annotations, as other implementations do.
func (e *env) steal(holder string) {
	e.Helper()
	e.edit(func(l *coordinationv1.Lease) { l.Spec = heldSpec(holder, time.Hour, 0) })
}

func (e *env) remove() {
	e.Helper()
	must(e.T, e.admin.Delete(e.Context(), e.key.Name, metav1.DeleteOptions{}))
}

// untouched runs f, and fails the test if the stored Lease changed meanwhile.
func (e *env) untouched(f func()) {
	e.Helper()
	before := e.lease().String()
	f()
	if after := e.lease().String(); after != before {
		e.Fatalf("the Lease changed\nfrom %s\nto   %s", before, after)
	}
}

func heldSpec(holder string, ttl, age time.Duration) coordinationv1.LeaseSpec {
	return coordinationv1.LeaseSpec{
		HolderIdentity: &holder, LeaseDurationSeconds: ptr.To(int32(ttl.Seconds())),
		AcquireTime: ago(age), RenewTime: ago(age),
	}
}

func ago(d time.Duration) *metav1.MicroTime {
	return &metav1.MicroTime{Time: time.Now().Add(-d).Truncate(time.Microsecond)}
}

func must(tb testing.TB, err error) {
	tb.Helper()
	if err != nil {
		tb.Fatal(err)
	}
}

func equal[T comparable](tb testing.TB, what string, got, want T) {
	tb.Helper()
	if got != want {
		tb.Fatalf("%s = %v, want %v", what, got, want)
	}
}

func above[T cmp.Ordered](tb testing.TB, what string, got, floor T) {
	tb.Helper()
	if got <= floor {
		tb.Fatalf("%s = %v, want more than %v", what, got, floor)
	}
}

func atMost[T cmp.Ordered](tb testing.TB, what string, got, limit T) {
	tb.Helper()
	if got > limit {
		tb.Fatalf("%s = %v, want at most %v", what, got, limit)
	}
}

func sameTime(tb testing.TB, what string, got, want time.Time) {
	tb.Helper()
	if !got.Equal(want) {
		tb.Fatalf("%s = %v, want %v", what, got, want)
	}
}

func matches(tb testing.TB, what, got, pattern string) {
	tb.Helper()
	if !regexp.MustCompile(pattern).MatchString(got) {
		tb.Fatalf("%s = %q, want a match for %s", what, got, pattern)
	}
}

func between(tb testing.TB, what string, got, lowest, highest time.Duration) {
	tb.Helper()
	if got < lowest || got > highest {
		tb.Fatalf("%s = %v, want %v to %v", what, got, lowest, highest)
	}
}

func wantErr(tb testing.TB, err error, targets ...error) {
	tb.Helper()
	for _, target := range targets {
		if !errors.Is(err, target) {
			tb.Fatalf("got the error %v, want one that matches %q", err, target)
		}
	}
}

// wantAPI checks an error with one of apierrors' predicates, and that its text has each phrase.
func wantAPI(tb testing.TB, err error, is func(error) bool, phrases ...string) {
	tb.Helper()
	if !is(err) {
		tb.Fatalf("got the wrong sort of error: %v", err)
	}
	for _, phrase := range phrases {
		if !strings.Contains(err.Error(), phrase) {
			tb.Fatalf("the error %q does not say %q", err, phrase)
		}
	}
}

func wantHeld(tb testing.TB, err error, holder string) leaselock.HeldError {
	tb.Helper()
	var held *leaselock.HeldError
	if !errors.As(err, &held) || !errors.Is(err, leaselock.ErrHeld) || held.Holder != holder {
		tb.Fatalf("got the error %v, want held by %q", err, holder)
	}
	between(tb, "RetryAfter", held.RetryAfter, 100*time.Millisecond, time.Minute)
	return *held
}

func token(ctx context.Context) int64 {
	n, _ := leaselock.Token(ctx)
	return n
}

// together runs f(0) to f(n-1) at once, and waits for them.
func together(n int, f func(i int)) {
	var wg sync.WaitGroup
	begin := make(chan struct{})
	for i := range n {
		wg.Go(func() {
			<-begin
			f(i)
		})
	}
	close(begin)
	wg.Wait()
}

// logBook collects what is logged at V(0).
type logBook struct {
	mu    sync.Mutex
	lines []string
}

func (b *logBook) logger() logr.Logger {
	return funcr.New(func(_, line string) {
		b.mu.Lock()
		defer b.mu.Unlock()
		b.lines = append(b.lines, line)
	}, funcr.Options{})
}

func (b *logBook) String() string {
	b.mu.Lock()
	defer b.mu.Unlock()
	return strings.Join(b.lines, "\n")
}

// await waits for the log to have text n times. A loss is logged only after the holder has been told.
func (b *logBook) await(tb testing.TB, text string, n int) {
	tb.Helper()
	testenv.Eventually(tb, "the log to say "+text, func() bool { return strings.Count(b.String(), text) >= n })
	equal(tb, "lines that say "+text, strings.Count(b.String(), text), n)
}

func says(tb testing.TB, what, text string, phrases ...string) {
	tb.Helper()
	for _, phrase := range phrases {
		if !strings.Contains(text, phrase) {
			tb.Fatalf("%s is %q, which does not say %q", what, text, phrase)
		}
	}
}

func failed(err error) bool { return err != nil }

func nothing(context.Context) error { return nil }

// These are hooks for a peer's tap.

func unreachable(testenv.Call) (*http.Response, error) { return nil, syscall.ECONNREFUSED }

func loseReply(c testenv.Call) (*http.Response, error) {
	c.Land()
	return nil, syscall.ECONNRESET
}

// hang blocks each request until the test ends, whatever its context says.
func (e *env) hang(testenv.Call) (*http.Response, error) {
	<-e.Context().Done()
	return nil, syscall.ECONNRESET
}

func withLogger(ctx context.Context, b *logBook) context.Context {
	return logr.NewContext(ctx, b.logger())
}

// during has hook in the way of the peer's requests for d from now.
func (p *peer) during(d time.Duration, hook testenv.Hook) {
	end := time.Now().Add(d)
	p.tap.Set(func(c testenv.Call) (*http.Response, error) {
		if time.Now().Before(end) {
			return hook(c)
		}
		return c.Send()
	})
}

// forVerb has hook in the way of one verb alone.
func forVerb(verb string, hook testenv.Hook) testenv.Hook {
	return func(c testenv.Call) (*http.Response, error) {
		if c.Verb == verb {
			return hook(c)
		}
		return c.Send()
	}
}

// away has each request and each reply take this long.
func away(oneWay time.Duration) testenv.Hook {
	return func(c testenv.Call) (*http.Response, error) {
		time.Sleep(oneWay)
		defer time.Sleep(oneWay)
		return c.Send()
	}
}

func forbid(c testenv.Call) (*http.Response, error) {
	return c.Fail(apierrors.NewForbidden(coordinationv1.Resource("leases"), "",
		errors.New(`User "u" cannot `+c.Verb+` resource "leases"`)))
}
