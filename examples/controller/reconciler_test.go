package main

import (
	"context"
	"errors"
	"testing"
	"testing/synctest"
	"time"

	"k8s.io/apimachinery/pkg/types"
	"sigs.k8s.io/controller-runtime/pkg/client/fake"
	"sigs.k8s.io/controller-runtime/pkg/reconcile"

	"github.com/leaselock/leaselock"
)

// These run on a fake client inside synctest, where time jumps ahead whenever every goroutine is waiting.

var (
	podKey  = types.NamespacedName{Namespace: namespace, Name: "pod"}
	poolKey = types.NamespacedName{Namespace: namespace, Name: leaselock.SafeName("pool", "blue")}
)

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// setUp returns the reconciler, and a second Client that plays another replica.
func setUp(t *testing.T) (reconciler, *leaselock.Client) {
	t.Helper()
	c := fake.NewClientBuilder().WithObjects(newRequest(podKey.Name, "blue")).Build()
	locks, err := leaselock.New(c)
	must(t, err)
	other, err := leaselock.New(c)
	must(t, err)
	return reconciler{Client: c, locks: locks, inventory: newInventory()}, other
}

func wantAddress(t *testing.T, r reconciler, want string) {
	t.Helper()
	var got request
	must(t, r.Get(t.Context(), podKey, &got))
	if got.Data["address"] != want {
		t.Fatalf("address = %q, want %q", got.Data["address"], want)
	}
}

func TestABusyLockRequeues(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r, other := setUp(t)
		_, err := other.Claim(t.Context(), poolKey, "other", leaselock.WithoutExpiry())
		must(t, err)

		result, err := r.Reconcile(t.Context(), reconcile.Request{NamespacedName: podKey})
		if err != nil || result.RequeueAfter <= 0 {
			t.Fatalf("got %+v and %v, want a requeue", result, err)
		}
		wantAddress(t, r, "")
	})
}

func TestADeadHolderExpires(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r, other := setUp(t)
		_, err := other.Claim(t.Context(), poolKey, "dead", leaselock.WithTTL(10*time.Minute)) // Nothing renews it.
		must(t, err)

		start := time.Now()
		for again := true; again; {
			result, err := r.Reconcile(t.Context(), reconcile.Request{NamespacedName: podKey})
			must(t, err)
			again = result.RequeueAfter > 0
			time.Sleep(result.RequeueAfter)
		}
		if waited := time.Since(start); waited < 10*time.Minute || waited > 11*time.Minute {
			t.Fatalf("took over after %v", waited)
		}
		wantAddress(t, r, "10.0.0.1")
	})
}

// interrupted runs midway between the section's read and its write.
type interrupted struct {
	inventory
	midway func(held context.Context)
}

func (i interrupted) Assign(ctx context.Context, token int64, pool, owner, address string) error {
	i.midway(ctx)
	return i.inventory.Assign(ctx, token, pool, owner, address)
}

func TestALockLostMidSectionWritesNothing(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r, other := setUp(t)
		replica := reconciler{Client: r.Client, locks: other, inventory: r.inventory}
		rival := newRequest("rival", "blue")
		must(t, r.Create(t.Context(), rival))
		r.inventory = interrupted{r.inventory, func(held context.Context) {
			seen, err := other.Inspect(t.Context(), poolKey)
			must(t, err)
			must(t, other.ForceRelease(t.Context(), seen))
			_, err = replica.Reconcile(t.Context(), reconcile.Request{NamespacedName: types.NamespacedName{Namespace: namespace, Name: rival.Name}})
			must(t, err)
			<-held.Done() // The next renewal finds out.
		}}

		_, err := r.Reconcile(t.Context(), reconcile.Request{NamespacedName: podKey})
		if !errors.Is(err, leaselock.ErrLost) || !errors.Is(err, errFenced) {
			t.Fatalf("got %v, want a lost lock and a fenced write", err)
		}
		wantAddress(t, r, "")
	})
}

func TestShutdownMidSectionFreesTheLock(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r, other := setUp(t)
		ctx, shutDown := context.WithCancel(t.Context())
		defer shutDown()
		r.inventory = interrupted{r.inventory, func(context.Context) { shutDown() }}
		_, _ = r.Reconcile(ctx, reconcile.Request{NamespacedName: podKey})

		if seen, err := other.Inspect(t.Context(), poolKey); err != nil || seen.Holder != "" || ctx.Err() == nil {
			t.Fatalf("got %+v and %v, want a free Lease", seen, err)
		}
	})
}
