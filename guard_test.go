package leaselock_test

import (
	"context"
	"errors"
	"fmt"
	"strconv"
	"testing"
	"testing/synctest"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	coreapply "k8s.io/client-go/applyconfigurations/core/v1"
	"k8s.io/client-go/rest"
	"sigs.k8s.io/controller-runtime/pkg/cache"
	"sigs.k8s.io/controller-runtime/pkg/client"
	controllerfake "sigs.k8s.io/controller-runtime/pkg/client/fake"
	"sigs.k8s.io/controller-runtime/pkg/client/interceptor"
	"sigs.k8s.io/controller-runtime/pkg/manager"

	"github.com/leaselock/leaselock"
	"github.com/leaselock/leaselock/internal/testing/testenv"
)

func configMap(namespace, name string) *corev1.ConfigMap {
	return &corev1.ConfigMap{ObjectMeta: metav1.ObjectMeta{Namespace: namespace, Name: name}}
}

// Each manager's watches deliver nothing, so its cache is certain to lag.
func TestTwoManagersWithLaggingCachesNeedGuard(t *testing.T) {
	for guarded, want := range map[bool]string{false: "0 0 0 0", true: "0 1 2 3"} {
		t.Run(fmt.Sprint("guarded=", guarded), func(t *testing.T) {
			e := onServer(t)
			proxy := testenv.StartProxy(t, e.plane.Env.ControlPlane.APIServer.HostPort())
			var clients []client.Client
			for range 2 {
				clients = append(clients, e.clientWithCacheBehind(proxy, guarded))
			}
			proxy.Gate.Lock()
			defer proxy.Gate.Unlock()
			var addresses turns
			for n := range 4 {
				c := clients[n%2]
				must(t, leaselock.Do(e.Context(), e.peer("manager").lock(anHour), func(ctx context.Context) error {
					var all corev1.ConfigMapList
					if err := c.List(ctx, &all, client.InNamespace(e.key.Namespace)); err != nil {
						return err
					}
					addresses.note(strconv.Itoa(len(all.Items)))
					return c.Create(ctx, configMap(e.key.Namespace, fmt.Sprint("pod-", n)))
				}))
			}
			equal(t, "addresses", addresses.String(), want)
		})
	}
}

// clientWithCacheBehind returns a running manager's client, whose cache of ConfigMaps is filled through proxy.
func (e *env) clientWithCacheBehind(proxy *testenv.Proxy, guarded bool) client.Client {
	mgr := e.manager(e.plane.Config(), manager.Options{
		NewCache: func(cfg *rest.Config, opts cache.Options) (cache.Cache, error) {
			cfg = rest.CopyConfig(cfg)
			cfg.Host, opts.HTTPClient = "https://"+proxy.Address, nil
			return cache.New(cfg, opts)
		},
	})
	e.run(mgr)
	must(e.T, mgr.GetClient().List(e.Context(), &corev1.ConfigMapList{}))
	if guarded {
		return leaselock.Guard(mgr.GetClient(), mgr.GetAPIReader())
	}
	return mgr.GetClient()
}

func TestGuardNamesTheFixForACacheIndex(t *testing.T) {
	e := onServer(t)
	mgr := e.manager(e.plane.Config(), manager.Options{})
	must(t, mgr.GetFieldIndexer().IndexField(e.Context(), &corev1.ConfigMap{}, "pool", func(client.Object) []string {
		return nil
	}))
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
		errs = append(errs, sub.Create(ctx, obj, obj), sub.Update(ctx, obj), sub.Patch(ctx, obj, client.Merge),
			sub.Apply(ctx, apply))
	}
	return errs
}

func TestGuardFollowsTheHoldsInTheContext(t *testing.T) {
	inMemory(t, func(e *env) {
		cached, live := controllerfake.NewClientBuilder().Build(), controllerfake.NewClientBuilder().
			WithObjects(configMap("default", "new")).Build()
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
		wantErr(t, g.Update(context.WithoutCancel(held), configMap("default", "x")), leaselock.ErrLost,
			context.Canceled)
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
