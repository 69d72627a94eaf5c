package leaselock_test

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/http/httptrace"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/go-logr/logr"
	coordinationv1 "k8s.io/api/coordination/v1"
	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/sets"
	"sigs.k8s.io/controller-runtime/pkg/client"
	controllerfake "sigs.k8s.io/controller-runtime/pkg/client/fake"
	"sigs.k8s.io/controller-runtime/pkg/client/interceptor"
	"sigs.k8s.io/controller-runtime/pkg/manager"

	"github.com/leaselock/leaselock"
	"github.com/leaselock/leaselock/internal/testing/testenv"
)

// These test the library over clients that the caller has mocked or wrapped.

// minimalMock has only the methods that the docs ask of a mock, and notes their calls. Any other panics.
type minimalMock struct {
	client.Client
	store client.Client
	calls *turns
}

func (m minimalMock) Get(ctx context.Context, key client.ObjectKey, obj client.Object, opts ...client.GetOption) error {
	m.calls.note("Get")
	return m.store.Get(ctx, key, obj, opts...)
}

func (m minimalMock) Create(ctx context.Context, obj client.Object, opts ...client.CreateOption) error {
	m.calls.note("Create")
	return m.store.Create(ctx, obj, opts...)
}

func (m minimalMock) Patch(ctx context.Context, obj client.Object, p client.Patch, opts ...client.PatchOption) error {
	m.calls.note("Patch")
	return m.store.Patch(ctx, obj, p, opts...)
}

func (e *env) peerOver(c client.Client) *peer {
	e.Helper()
	locks, err := leaselock.New(c, leaselock.WithIdentity("a"), leaselock.WithLogger(logr.Discard()))
	must(e.T, err)
	return &peer{Client: locks, e: e}
}

// Which methods are called on a caller's client is part of the promise of compatibility.
func TestTheMethodsThatAreCalledOnACallersClient(t *testing.T) {
	for name, wrap := range map[string]func(client.Client) client.Client{
		"bare":             func(c client.Client) client.Client { return c },
		"with field owner": func(c client.Client) client.Client { return client.WithFieldOwner(c, "x") },
		"guarded":          func(c client.Client) client.Client { return leaselock.Guard(c, c) },
	} {
		t.Run(name, func(t *testing.T) {
			e := fakes["ControllerFake"](t)
			mock := minimalMock{store: e.ctrl, calls: &turns{}}
			a := e.peerOver(wrap(mock))
			calls := func(what, want string) {
				t.Helper()
				equal(t, "the calls of "+what, mock.calls.String(), want)
				mock.calls.order = nil
			}
			must(t, leaselock.Do(t.Context(), a.lock(), nothing))
			calls("a first Do", "Get Create Patch")
			must(t, leaselock.TryDo(t.Context(), a.lock(), nothing))
			calls("a later TryDo", "Patch Patch")
			a.claim("a", anHour)
			must(t, a.unclaim("a"))
			calls("Claim and Unclaim", "Patch Patch")
			a.inspect()
			calls("Inspect", "Get")
			must(t, leaselock.Do(t.Context(), e.peer("b").lock(), func(ctx context.Context) error {
				return leaselock.Guard(mock, mock).Get(ctx, e.key, &coordinationv1.Lease{})
			}))
			calls("Guard's Get", "Get")
		})
	}
}

func TestAWrapperThatSendsLeasesElsewhereIsReadThroughItsGet(t *testing.T) {
	e := onServer(t)
	elsewhere := fakes["ControllerFake"](t).ctrl
	wrapper := minimalMock{Client: e.ctrl, store: elsewhere, calls: &turns{}}
	e.peerOver(wrapper).claim("a", anHour)
	equal(t, "holder", e.peerOver(wrapper).inspect().Holder, "a")
	must(t, e.peerOver(wrapper).unclaim("a"))
	equal(t, "holder after Unclaim", e.peerOver(elsewhere).inspect().Holder, "")
}

func TestAnInterceptorSeesReadsAsGets(t *testing.T) {
	e := onServer(t)
	direct, err := client.NewWithWatch(e.plane.Config(), client.Options{})
	must(t, err)
	for _, c := range []client.WithWatch{direct, controllerfake.NewClientBuilder().Build()} {
		var calls turns
		a := e.peerOver(interceptor.NewClient(c, interceptor.Funcs{
			Get: minimalInterceptor(&calls),
			SubResourceGet: func(
				context.Context, client.Client, string, client.Object, client.Object, ...client.SubResourceGetOption,
			) error {
				calls.note("SubResourceGet")
				return nil
			},
		}))
		must(t, leaselock.TryDo(t.Context(), a.lock(), nothing))
		equal(t, "calls", calls.String(), "Get")
	}
}

type getInterceptor = func(
	context.Context, client.WithWatch, client.ObjectKey, client.Object, ...client.GetOption,
) error

func minimalInterceptor(calls *turns) getInterceptor {
	return func(
		ctx context.Context, c client.WithWatch, key client.ObjectKey, obj client.Object, _ ...client.GetOption,
	) error {
		calls.note("Get")
		return c.Get(ctx, key, obj)
	}
}

func TestAManagersClientIsReadLiveUnderControllerRuntimesWrappers(t *testing.T) {
	e := onServer(t)
	var tap testenv.Tap
	mgr := e.manager(tap.Wrap(e.plane.Config()), manager.Options{
		Client: client.Options{Cache: &client.CacheOptions{Unstructured: true}},
	})
	e.run(mgr)
	c := mgr.GetClient()
	for name, wrapped := range map[string]client.Client{
		"owner":      client.WithFieldOwner(c, "x"),
		"validation": client.WithFieldValidation(c, metav1.FieldValidationStrict),
		"namespaced": client.NewNamespacedClient(c, e.key.Namespace),
		"guard":      client.WithFieldOwner(leaselock.Guard(c, mgr.GetAPIReader()), "x"),
		"dry-run":    client.NewDryRunClient(c),
	} {
		at := e.at(name)
		at.peer("b").claim("b", anHour)
		equal(t, "the holder under "+name, at.peerOver(wrapped).inspect().Holder, "b")
	}
	equal(t, "lists and watches", tap.Count("list", "watch"), 0)
}

func TestTheLibrarysRequestsPassAnyGuard(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		e := fakes["ControllerFake"](t)
		a := e.peerOver(client.WithFieldOwner(leaselock.Guard(e.ctrl, e.ctrl), "x"))
		outer := e.acquire(t.Context(), a.lockOn("outer", leaselock.WithoutKeepAlive()))
		inner := a.lock(leaselock.WithDeleteOnRelease())
		held := e.acquire(outer, inner)
		e.lost(outer)
		time.Sleep(time.Minute) // The inner hold must be renewed meanwhile.
		must(t, inner.Release(held))
		equal(t, "the inner Lease", e.lease(), nil)
	})
}

func TestGuardSetsKindsInsideAHoldAsTheCacheDoes(t *testing.T) {
	e := onServer(t)
	must(t, e.ctrl.Create(t.Context(), configMap(e.key.Namespace, "pool")))
	mgr := e.manager(e.plane.Config(), manager.Options{})
	e.run(mgr)
	g := leaselock.Guard(mgr.GetClient(), mgr.GetAPIReader())
	check := func(ctx context.Context) error {
		var one corev1.ConfigMap
		var all corev1.ConfigMapList
		must(t, errors.Join(g.Get(ctx, e.key, &one), g.List(ctx, &all, client.InNamespace(e.key.Namespace))))
		equal(t, "kinds", one.APIVersion+one.Kind+all.Items[0].APIVersion+all.Items[0].Kind, "v1ConfigMapv1ConfigMap")
		return nil
	}
	must(t, check(t.Context()))
	must(t, leaselock.Do(t.Context(), e.peer("a").lock(), check))
}

// From v0.36 on, client-go's fake replays the namespace to a new watch. .ci/deep runs this on such a version.
func TestAWaiterOnAFakeWithManyLeases(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		e := fakes["SimpleClientset"](t)
		for i := range 101 {
			e.at(fmt.Sprint("other-", i)).plant(coordinationv1.LeaseSpec{})
		}
		e.handOver(e.peer("b"), func() {})
	})
}

func TestNewForConfigHasAConnectionOfItsOwn(t *testing.T) {
	e := onServer(t)
	var mu sync.Mutex
	connections := sets.New[net.Conn]()
	traced := httptrace.WithClientTrace(t.Context(), &httptrace.ClientTrace{GotConn: func(info httptrace.GotConnInfo) {
		mu.Lock()
		defer mu.Unlock()
		connections.Insert(info.Conn)
	}})
	_, err := e.admin.Get(traced, e.key.Name, metav1.GetOptions{})
	wantAPI(t, err, apierrors.IsNotFound)
	_, err = e.peer("a").Inspect(traced, e.key)
	must(t, err)
	equal(t, "connections", connections.Len(), 2)
}
