package leaselock_test

import (
	"context"
	"fmt"
	"runtime"
	"strings"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/go-logr/logr/funcr"
	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/watch"
	"sigs.k8s.io/controller-runtime/pkg/client"
	controllerfake "sigs.k8s.io/controller-runtime/pkg/client/fake"
	"sigs.k8s.io/controller-runtime/pkg/client/interceptor"

	"github.com/leaselock/leaselock"
)

// These test clients, loggers and contexts that are not what the library might expect.

func TestANamespacedClientPrunesNothingElse(t *testing.T) {
	e := onServer(t)
	e.blocked()()
	c, err := leaselock.New(client.NewNamespacedClient(e.ctrl, e.key.Namespace))
	must(t, err)
	n, err := c.Prune(e.Context(), "kube-public", nil, 0)
	wantAPI(t, err, failed, "confined to the namespace")
	equal(t, "pruned", n, 0)
	equal(t, "the Lease is there", e.lease() != nil, true)
}

func TestNamespaceAllMeansTheClients(t *testing.T) {
	everywhere(t, func(e *env) {
		a := e.peer("a", leaselock.WithNamespace(e.key.Namespace))
		a.claim("a", anHour)
		var listed []string
		for s, err := range a.List(e.Context(), metav1.NamespaceAll, nil) {
			must(e.T, err)
			listed = append(listed, s.Key.String())
		}
		equal(e.T, "listed", strings.Join(listed, " "), e.key.String())
	})
}

func panics(t *testing.T, what string, f func()) {
	t.Helper()
	defer func() {
		t.Helper()
		if got := recover(); got != "boom" {
			t.Fatalf("%s panicked with %v, want boom", what, got)
		}
	}()
	f()
}

func TestAPanicInTheClientReachesTheCaller(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var inPatch, inWatch atomic.Bool
		e := controllerEnv(t, controllerfake.NewClientBuilder().WithInterceptorFuncs(interceptor.Funcs{
			Patch: func(
				ctx context.Context, c client.WithWatch, obj client.Object, p client.Patch, opts ...client.PatchOption,
			) error {
				if inPatch.Load() {
					panic("boom")
				}
				return c.Patch(ctx, obj, p, opts...)
			},
			Watch: func(
				ctx context.Context, c client.WithWatch, list client.ObjectList, opts ...client.ListOption,
			) (watch.Interface, error) {
				if inWatch.Load() {
					panic("boom")
				}
				return c.Watch(ctx, list, opts...)
			},
		}).Build())
		a := e.peer("a")
		l := a.lock()
		held := e.acquire(e.Context(), l)
		inWatch.Store(true)
		panics(t, "a waiter", func() { _, _ = e.peer("b").lock().Acquire(e.Context()) })
		e.queued()

		inPatch.Store(true)
		panics(t, "Renew", func() { _ = l.Renew(held) })
		e.lost(held) // The background renewal has no caller, so the panic waits for Release.
		panics(t, "Release", func() { _ = l.Release(held) })
		panics(t, "Acquire", func() { _, _ = l.Acquire(e.Context()) })
		panics(t, "Claim", func() { _ = a.tryClaim("a", anHour) })

		inPatch.Store(false)
		must(t, leaselock.TryDo(e.Context(), l, nothing))
	})
}

func TestAQuotaIsNotBlamedOnTheRole(t *testing.T) {
	e := onServer(t)
	none := corev1.ResourceList{"count/leases.coordination.k8s.io": resource.MustParse("0")}
	quota := &corev1.ResourceQuota{
		ObjectMeta: metav1.ObjectMeta{Namespace: e.key.Namespace, Name: "q"}, Spec: corev1.ResourceQuotaSpec{
			Hard: none,
		},
	}
	must(t, e.ctrl.Create(e.Context(), quota))
	quota.Status = corev1.ResourceQuotaStatus{Hard: none, Used: none}
	must(t, e.ctrl.Status().Update(e.Context(), quota))
	e.untilCreateFails(nil)
	_, err := e.peer("a").lock().Acquire(e.Context())
	wantAPI(t, err, apierrors.IsForbidden, "a ResourceQuota refuses it")
}

func TestABlockedLoggerBlocksNobodyElse(t *testing.T) {
	inVirtualTime(t, func(e *env) {
		blocked := funcr.New(func(_, _ string) { <-e.Context().Done() }, funcr.Options{})
		l := e.peer("a", leaselock.WithLogger(blocked)).lock()
		held := e.acquire(e.Context(), l)
		e.remove()
		e.lost(held)
		synctest.Wait()
		wantErr(e.T, l.Renew(held), leaselock.ErrLost)
		wantErr(e.T, l.Release(held), leaselock.ErrLost)
		must(e.T, leaselock.TryDo(e.Context(), l, nothing))
	})
}

func liveObjects() int64 {
	runtime.GC()
	var m runtime.MemStats
	runtime.ReadMemStats(&m)
	return int64(m.HeapObjects) //nolint:gosec // There are far fewer than 2^63.
}

// It counts objects, and is not parallel, so that it tells growth from noise on any machine.
func TestReentryKeepsNothing(t *testing.T) {
	const n = 20_000
	e := fakes["SimpleClientset"](t)
	p := e.peer("a", anHour, leaselock.WithRenewBelow(time.Second))
	a, b, shared := p.lockOn("a"), p.lockOn("b"), p.lockOn("shared", leaselock.WithSharedCount())
	held := e.acquire(e.acquire(e.Context(), a), b)
	e.acquire(e.Context(), shared)
	chained := held
	for name, reenter := range map[string]func() error{
		"under another hold": func() error { return leaselock.Do(held, a, nothing) },
		"without cancel":     func() error { return leaselock.Do(context.WithoutCancel(held), a, nothing) },
		"by a shared count":  func() error { return leaselock.Do(e.Context(), shared, nothing) },
		"with a time-out": func() error {
			ctx, cancel := context.WithTimeout(e.Context(), time.Hour)
			defer cancel()
			return leaselock.Do(ctx, shared, nothing)
		},
		"from the last re-entry": func() error {
			a, b = b, a
			return leaselock.Do(chained, a, func(ctx context.Context) error {
				chained = ctx
				return nil
			})
		},
	} {
		before := liveObjects()
		for range n {
			must(t, reenter())
		}
		if kept := liveObjects() - before; kept > n/10 {
			t.Errorf("%d re-entries %s kept %d objects", n, name, kept)
		}
	}
}

func TestReenteredContextsKeepTheirOwnValuesAndCauses(t *testing.T) {
	type key struct{}
	inMemory(t, func(e *env) {
		l := e.peer("a").lock()
		held := e.acquire(e.Context(), l)
		parent, cancel := context.WithCancelCause(context.WithoutCancel(held))
		one, two := e.acquire(context.WithValue(parent, key{}, 1), l), e.acquire(context.WithValue(parent, key{}, 2), l)
		equal(e.T, "values", fmt.Sprint(one.Value(key{}), two.Value(key{})), "1 2")
		child, stop := context.WithCancel(two)
		defer stop()
		cancel(leaselock.ErrOverdue)
		wantErr(e.T, context.Cause(child), leaselock.ErrOverdue)
		must(e.T, context.Cause(held))
	})
}
