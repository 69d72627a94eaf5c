package main

import (
	"context"
	"errors"
	"testing"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/util/workqueue"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/client/fake"
	"sigs.k8s.io/controller-runtime/pkg/client/interceptor"
	"sigs.k8s.io/controller-runtime/pkg/reconcile"

	"github.com/leaselock/leaselock"
	"github.com/leaselock/leaselock/leaselocktest"
)

// These need no binaries and never sleep. leaselocktest fails any of them that leaves the lock held.

var blue = lockKey(namespace, "blue")

func newObjects() client.WithWatch {
	return fake.NewClientBuilder().WithObjects(newPool("blue"), newAllocation("a", "blue"),
		newAllocation("b", "blue")).Build()
}

func newReconciler(cluster *leaselocktest.Cluster, objects client.Client) reconciler {
	return reconciler{Client: leaselock.Guard(objects, objects), locks: cluster.Client()}
}

// expect reconciles an allocation, and checks the error and the address that it has afterwards.
func expect(t *testing.T, r reconciler, name string, wantErr error, wantAddress string) {
	t.Helper()
	key := types.NamespacedName{Namespace: namespace, Name: name}
	if _, err := r.Reconcile(t.Context(), reconcile.Request{NamespacedName: key}); !errors.Is(err, wantErr) {
		t.Fatalf("got the error %v, want %v", err, wantErr)
	}
	if err := r.locks.Flush(t.Context()); err != nil { // So that the next reconcile may be another process's.
		t.Fatal(err)
	}
	var got allocation
	if err := r.Get(t.Context(), key, &got); err != nil || got.Data["address"] != wantAddress {
		t.Fatalf("got the address %q and %v, want %q", got.Data["address"], err, wantAddress)
	}
}

func TestEachGetsItsOwnAddressOnce(t *testing.T) {
	r := newReconciler(leaselocktest.New(t), newObjects())
	expect(t, r, "a", nil, "10.0.0.1")
	expect(t, r, "b", nil, "10.0.0.2")
	expect(t, r, "a", nil, "10.0.0.1")
}

func TestABusyPool(t *testing.T) {
	cluster := leaselocktest.New(t)
	r := newReconciler(cluster, newObjects())
	release := cluster.Hold(blue)
	expect(t, r, "a", leaselock.ErrHeld, "") // Under a manager, the Waitlist turns this into a quiet requeue.
	release()
	expect(t, r, "a", nil, "10.0.0.1")
}

func TestTheServerIsDown(t *testing.T) {
	cluster, down := leaselocktest.New(t), apierrors.NewServiceUnavailable("down")
	r := newReconciler(cluster, newObjects())
	restore := cluster.Fail(down)
	expect(t, r, "a", down, "")
	restore()
	expect(t, r, "a", nil, "10.0.0.1")
}

func TestALockLostMidSectionWritesNothing(t *testing.T) {
	cluster := leaselocktest.New(t)
	objects := interceptor.NewClient(newObjects(), interceptor.Funcs{
		List: func(ctx context.Context, c client.WithWatch, list client.ObjectList, opts ...client.ListOption) error {
			cluster.Lose(blue)
			return c.List(ctx, list, opts...)
		},
	})
	expect(t, newReconciler(cluster, objects), "a", leaselock.ErrLost, "")
}

func TestAWriteThatIsOvertakenConflicts(t *testing.T) {
	cluster, objects := leaselocktest.New(t), newObjects()
	paused := interceptor.NewClient(objects, interceptor.Funcs{
		Update: func(ctx context.Context, c client.WithWatch, obj client.Object, opts ...client.UpdateOption) error {
			cluster.Lose(blue)
			expect(t, newReconciler(cluster, objects), "b", nil, "10.0.0.1")
			err := c.Update(ctx, obj, opts...)
			if !apierrors.IsConflict(err) {
				t.Errorf("the stale Update gave %v, want a conflict", err)
			}
			return err
		},
	})
	expect(t, newReconciler(cluster, paused), "a", leaselock.ErrLost, "")
}

func TestAStaleCacheGivesNoDuplicate(t *testing.T) {
	cluster, server, cache := leaselocktest.New(t), newObjects(), newObjects()
	expect(t, newReconciler(cluster, server), "a", nil, "10.0.0.1")
	r := reconciler{locks: cluster.Client(), Client: leaselock.Guard(interceptor.NewClient(server, interceptor.Funcs{
		Get: func(
			ctx context.Context, _ client.WithWatch, key client.ObjectKey, obj client.Object, _ ...client.GetOption,
		) error {
			return cache.Get(ctx, key, obj)
		},
	}), server)}
	expect(t, r, "b", nil, "") // The cache does not show its address yet.
	expect(t, newReconciler(cluster, server), "b", nil, "10.0.0.2")
}

func TestARequestComesBackOnItsTurn(t *testing.T) {
	cluster, waits := leaselocktest.New(t), leaselock.NewWaitlist()
	queue := workqueue.NewTypedRateLimitingQueue(workqueue.DefaultTypedControllerRateLimiter[reconcile.Request]())
	defer queue.ShutDown()
	if err := waits.Start(t.Context(), queue); err != nil {
		t.Fatal(err)
	}
	r := newReconciler(cluster, newObjects())
	wrapped := waits.Wrap(r)

	release := cluster.Hold(blue)
	request := reconcile.Request{NamespacedName: types.NamespacedName{Namespace: namespace, Name: "a"}}
	if result, err := wrapped.Reconcile(t.Context(), request); err != nil || result.RequeueAfter == 0 {
		t.Fatal("want a quiet requeue, got", result, err)
	}
	release()
	next, _ := queue.Get()
	if result, err := wrapped.Reconcile(t.Context(), next); err != nil || result.RequeueAfter != 0 {
		t.Fatal("want success on its turn, got", result, err)
	}
	expect(t, r, "b", nil, "10.0.0.2")
}
