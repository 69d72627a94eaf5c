package leaselock_test

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"
	"strconv"
	"testing"
	"testing/synctest"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/sets"
	coreapply "k8s.io/client-go/applyconfigurations/core/v1"
	"k8s.io/client-go/transport"
	"sigs.k8s.io/controller-runtime/pkg/client"
	controllerfake "sigs.k8s.io/controller-runtime/pkg/client/fake"
	"sigs.k8s.io/controller-runtime/pkg/client/interceptor"
	"sigs.k8s.io/controller-runtime/pkg/manager"

	"github.com/leaselock/leaselock"
)

// laggingWatches delays all that a watch delivers by 20 ms.
type laggingWatches struct{ next http.RoundTripper }

type laggingBody struct{ io.ReadCloser }

func (b laggingBody) Read(p []byte) (int, error) {
	defer time.Sleep(20 * time.Millisecond)
	return b.ReadCloser.Read(p)
}

func (l laggingWatches) RoundTrip(req *http.Request) (*http.Response, error) {
	resp, err := l.next.RoundTrip(req)
	if err == nil && req.URL.Query().Has("watch") {
		resp.Body = laggingBody{resp.Body}
	}
	return resp, err
}

func configMap(namespace, name string) *corev1.ConfigMap {
	return &corev1.ConfigMap{ObjectMeta: metav1.ObjectMeta{Namespace: namespace, Name: name}}
}

func TestTwoManagersWithLaggingCachesNeedGuard(t *testing.T) {
	const allocations = 60
	for _, guarded := range []bool{false, true} {
		t.Run(fmt.Sprint("guarded=", guarded), func(t *testing.T) {
			e := onServer(t)
			cfg := e.plane.Config()
			cfg.WrapTransport = transport.WrapperFunc(func(next http.RoundTripper) http.RoundTripper { return laggingWatches{next} })
			var clients []client.Client
			for range 2 {
				mgr := e.manager(cfg, manager.Options{})
				e.run(mgr)
				c := mgr.GetClient()
				if guarded {
					c = leaselock.Guard(c, mgr.GetAPIReader())
				}
				must(t, c.List(e.Context(), &corev1.ConfigMapList{}))
				clients = append(clients, c)
			}
			given := sets.New[int]()
			together(2, func(i int) {
				l := e.peer("manager").lock(anHour)
				for n := range allocations / 2 {
					if err := leaselock.Do(e.Context(), l, func(ctx context.Context) error {
						var all corev1.ConfigMapList
						if err := clients[i].List(ctx, &all, client.InNamespace(e.key.Namespace)); err != nil {
							return err
						}
						pod := configMap(e.key.Namespace, fmt.Sprint("pod-", i, "-", n))
						pod.Data = map[string]string{"address": strconv.Itoa(len(all.Items))}
						return clients[i].Create(ctx, pod)
					}); err != nil {
						t.Error(err)
					}
				}
			})
			var all corev1.ConfigMapList
			must(t, e.ctrl.List(e.Context(), &all, client.InNamespace(e.key.Namespace)))
			for _, pod := range all.Items {
				address, _ := strconv.Atoi(pod.Data["address"])
				given.Insert(address)
			}
			t.Logf("%d duplicates in %d", allocations-given.Len(), allocations)
			equal(t, "there are no duplicates", given.Len() == allocations, guarded)
		})
	}
}

func TestGuardNamesTheFixForACacheIndex(t *testing.T) {
	e := onServer(t)
	mgr := e.manager(e.plane.Config(), manager.Options{})
	must(t, mgr.GetFieldIndexer().IndexField(e.Context(), &corev1.ConfigMap{}, "pool", func(client.Object) []string { return nil }))
	e.run(mgr)
	g := leaselock.Guard(mgr.GetClient(), mgr.GetAPIReader())
	list := func(ctx context.Context) error {
		return g.List(ctx, &corev1.ConfigMapList{}, client.MatchingFields{"pool": "blue"})
	}
	must(t, list(e.Context()))
	wantAPI(t, leaselock.Do(e.Context(), e.peer("a").lock(), list), failed, "select by label")
}

// everyCall returns the error of each method that sends a request.
func everyCall(ctx context.Context, c client.Client) []error {
	obj, apply := configMap("default", "x"), coreapply.ConfigMap("x", "default")
	errs := []error{
		c.Get(ctx, client.ObjectKeyFromObject(obj), obj), c.List(ctx, &corev1.ConfigMapList{}),
		c.Create(ctx, obj), c.Update(ctx, obj), c.Patch(ctx, obj, client.Merge), c.Apply(ctx, apply),
		c.Delete(ctx, obj), c.DeleteAllOf(ctx, obj), c.SubResource("scale").Get(ctx, obj, obj),
	}
	for _, sub := range []client.SubResourceWriter{c.Status(), c.SubResource("scale")} {
		errs = append(errs, sub.Create(ctx, obj, obj), sub.Update(ctx, obj), sub.Patch(ctx, obj, client.Merge), sub.Apply(ctx, apply))
	}
	return errs
}

func TestGuardFollowsTheHoldsInTheContext(t *testing.T) {
	inMemory(t, func(e *env) {
		cached, live := controllerfake.NewClientBuilder().Build(), controllerfake.NewClientBuilder().WithObjects(configMap("default", "new")).Build()
		g := leaselock.Guard(cached, live)
		readsLive := func(ctx context.Context) bool {
			return g.Get(ctx, client.ObjectKey{Namespace: "default", Name: "new"}, &corev1.ConfigMap{}) == nil
		}
		a := e.peer("a")
		outer, inner := a.lockOn("outer", leaselock.WithoutKeepAlive()), a.lockOn("inner")
		equal(e.T, "it reads live without a hold", readsLive(e.Context()), false)
		held := e.acquire(e.Context(), inner)
		equal(e.T, "it reads live in a hold", readsLive(held), true)
		must(e.T, inner.Release(held))
		equal(e.T, "it reads live after the release", readsLive(context.WithoutCancel(held)), false)

		held = context.WithoutCancel(e.acquire(e.acquire(e.Context(), outer), inner))
		time.Sleep(10 * time.Second) // This is the very moment of the outer hold's deadline.
		for _, err := range everyCall(held, g) {
			wantAPI(e.T, err, func(err error) bool { return errors.Is(err, leaselock.ErrLost) }, "outer")
		}
	})
}

func TestGuardCancelsAWriteInFlight(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		c := controllerfake.NewClientBuilder().WithInterceptorFuncs(interceptor.Funcs{
			Update: func(ctx context.Context, _ client.WithWatch, _ client.Object, _ ...client.UpdateOption) error {
				<-ctx.Done()
				return ctx.Err()
			},
		}).Build()
		g := leaselock.Guard(c, c)
		e := controllerEnv(t, g) // The Client itself must still be able to release.
		l := e.peer("a").lock(leaselock.WithoutKeepAlive())
		held := e.acquire(e.Context(), l)
		wantErr(t, g.Update(context.WithoutCancel(held), configMap("default", "x")), leaselock.ErrLost, context.Canceled)
		wantErr(t, l.Release(held), leaselock.ErrLost)
		equal(t, "holder", e.holder(), "")
	})
}

func TestGuardOfNilIsInvalid(t *testing.T) {
	c := controllerfake.NewClientBuilder().Build()
	for _, g := range []client.Client{leaselock.Guard(nil, c), leaselock.Guard(c, nil)} {
		_, err := g.GroupVersionKindFor(&corev1.ConfigMap{})
		for _, err := range append(everyCall(t.Context(), g), err) {
			wantAPI(t, err, isInvalid, "GetAPIReader")
		}
	}
}
