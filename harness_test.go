package leaselock_test

import (
	"context"
	"errors"
	"flag"
	"runtime/debug"
	"testing"
	"testing/synctest"

	"github.com/go-logr/logr"
	coordinationv1 "k8s.io/api/coordination/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/kubernetes"
	clientgofake "k8s.io/client-go/kubernetes/fake"
	"k8s.io/client-go/rest"
	"k8s.io/klog/v2"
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
		inBubble(t, fakes["SimpleClientset"], test)
	})
}

func onEachFake(t *testing.T, test func(*env)) {
	t.Helper()
	for name, newEnv := range fakes {
		t.Run(name, func(t *testing.T) {
			inBubble(t, newEnv, test)
		})
	}
}

// inMemory runs test in a synctest bubble, with NewForConfig, on a store that is as strict as a server.
func inMemory(t *testing.T, test func(*env)) {
	t.Helper()
	inBubble(t, newMemoryEnv, test)
}

func newMemoryEnv(t *testing.T) *env {
	port := &testenv.Port{Store: &memstore.Store{}}
	return &env{
		T: t, key: fakeKey, port: port, connect: leaselock.NewForConfig,
		admin: kubernetes.NewForConfigOrDie(port.Config()).CoordinationV1().Leases(fakeKey.Namespace),
	}
}

// inBubble runs test in a synctest bubble, and lets its last instant settle before its controllers are stopped.
// controller-runtime's priority queue leaks a goroutine if it is shut down while it hands a request to a worker.
func inBubble(t *testing.T, newEnv func(*testing.T) *env, test func(*env)) {
	t.Helper()
	synctest.Test(t, func(t *testing.T) {
		test(newEnv(t))
		synctest.Wait()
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
