package leaselock_test

import (
	"context"
	"errors"
	"fmt"
	"log"
	"time"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/util/workqueue"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/client/fake"
	"sigs.k8s.io/controller-runtime/pkg/reconcile"

	"github.com/leaselock/leaselock"
	"github.com/leaselock/leaselock/internal/memstore"
	"github.com/leaselock/leaselock/internal/testing/testenv"
)

func check(err error) {
	if err != nil {
		log.Panic(err)
	}
}

// exampleClient stands in for leaselock.NewForConfig(mgr.GetConfig()).
func exampleClient() *leaselock.Client {
	c, err := leaselock.New(fake.NewClientBuilder().Build(), leaselock.WithNamespace("default"),
		leaselock.WithIdentity("node-a"))
	check(err)
	return c
}

// exampleConfig stands in for mgr.GetConfig(). It leads to a store in memory.
func exampleConfig() *rest.Config { return testenv.Port{Store: &memstore.Store{}}.Config() }

func ExampleNewForConfig() {
	locks, err := leaselock.NewForConfig(exampleConfig(), leaselock.WithNamespace("default"))
	check(err)
	pool, err := locks.NewLock(types.NamespacedName{Name: "ipam"})
	check(err)

	check(leaselock.Do(context.Background(), pool, func(context.Context) error {
		fmt.Println("inside the lock")
		return nil
	}))
	// Output: inside the lock
}

func ExampleTryDo() {
	ctx, c, key := context.Background(), exampleClient(), types.NamespacedName{Name: "ipam"}
	_, err := c.Claim(ctx, key, "maintenance", leaselock.WithTTL(time.Hour))
	check(err)
	pool, err := c.NewLock(key)
	check(err)

	err = leaselock.TryDo(ctx, pool, func(context.Context) error { panic("this does not run") })
	fmt.Println(errors.Is(err, leaselock.ErrHeld), err)
	// Output: true leaselock: acquire default/ipam: held by "maintenance"
}

func ExampleGuard() {
	// These stand in for mgr.GetClient(), whose cache is behind, and mgr.GetAPIReader().
	record := &corev1.ConfigMap{ObjectMeta: metav1.ObjectMeta{Namespace: "default", Name: "10.0.0.1"}}
	cached, live := fake.NewClientBuilder().Build(), fake.NewClientBuilder().WithObjects(record).Build()
	guarded := leaselock.Guard(cached, live)
	count := func(ctx context.Context) error {
		var records corev1.ConfigMapList
		err := guarded.List(ctx, &records, client.InNamespace("default")) // Give the scope in the call.
		fmt.Println("records:", len(records.Items))
		return err
	}
	pool, err := exampleClient().NewLock(types.NamespacedName{Name: "ipam"})
	check(err)

	check(count(context.Background()))
	check(leaselock.Do(context.Background(), pool, count))
	// Output:
	// records: 0
	// records: 1
}

// A controller does the work of Start and of the calls after it, if it is built with
// WatchesRawSource(waits) and Complete(waits.Wrap(r)).
func ExampleWaitlist() {
	ctx, stop := context.WithCancel(context.Background())
	defer stop()
	pool, err := exampleClient().NewLock(types.NamespacedName{Name: "ipam"})
	check(err)
	r := reconcile.Func(func(ctx context.Context, req reconcile.Request) (reconcile.Result, error) {
		return reconcile.Result{}, leaselock.TryDo(ctx, pool, func(context.Context) error {
			fmt.Println("allocating for", req.Name)
			return nil
		})
	})
	waits := leaselock.NewWaitlist()
	queue := workqueue.NewTypedRateLimitingQueue(workqueue.DefaultTypedControllerRateLimiter[reconcile.Request]())
	defer queue.ShutDown()
	check(waits.Start(ctx, queue))

	rival, err := pool.Acquire(ctx)
	check(err)
	result, err := waits.Wrap(r).Reconcile(ctx, reconcile.Request{NamespacedName: types.NamespacedName{Name: "pod-a"}})
	fmt.Println("requeued:", result.RequeueAfter > 0, err)

	check(pool.Release(rival))
	req, _ := queue.Get() // Its turn has come.
	_, err = waits.Wrap(r).Reconcile(ctx, req)
	check(err)
	// Output:
	// requeued: true <nil>
	// allocating for pod-a
}

func ExampleAll() {
	c := exampleClient()
	blue, err := c.NewLock(types.NamespacedName{Name: "pool-blue"})
	check(err)
	green, err := c.NewLock(types.NamespacedName{Name: "pool-green"})
	check(err)

	// Another caller may name them in the other order.
	check(leaselock.Do(context.Background(), leaselock.All(green, blue), func(context.Context) error {
		fmt.Println("moving an address between the pools")
		return nil
	}))
	// Output: moving an address between the pools
}

func ExampleClient_NewSemaphore() {
	backups, err := exampleClient().NewSemaphore(types.NamespacedName{Name: "backups"}, 2)
	check(err)

	for range 3 {
		held, err := backups.TryAcquire(context.Background())
		if errors.Is(err, leaselock.ErrHeld) {
			fmt.Println("full")
			break
		}
		check(err)
		defer func() { check(backups.Release(held)) }()
		slot, _ := backups.Slot(held)
		fmt.Println("slot", slot)
	}
	// Output:
	// slot 0
	// slot 1
	// full
}

func ExampleWithBatching() {
	ctx, c := context.Background(), exampleClient()
	pool, err := c.NewLock(types.NamespacedName{Name: "ipam"}, leaselock.WithBatching(250*time.Millisecond))
	check(err)

	allocated := 0
	for range 100 { // These share one acquisition of the Lease, or a few.
		check(leaselock.Do(ctx, pool, func(context.Context) error {
			allocated++
			return nil
		}))
	}
	check(c.Flush(ctx)) // Before the process exits.
	fmt.Println(allocated)
	// Output: 100
}

func ExampleDo() {
	pool, err := exampleClient().NewLock(types.NamespacedName{Name: "ipam"})
	check(err)

	err = leaselock.Do(context.Background(), pool, func(ctx context.Context) error {
		fmt.Println("depth", leaselock.Depth(ctx))
		return leaselock.Do(ctx, pool, func(ctx context.Context) error { // The same ctx re-enters.
			fmt.Println("depth", leaselock.Depth(ctx))
			return nil
		})
	})
	fmt.Println(err)
	// Output:
	// depth 1
	// depth 2
	// <nil>
}

func ExampleLock_TryAcquire() {
	pool, err := exampleClient().NewLock(types.NamespacedName{Name: "ipam"})
	check(err)
	held, err := pool.Acquire(context.Background())
	check(err)

	_, err = pool.TryAcquire(context.Background()) // Any other context contends.
	var busy *leaselock.HeldError
	if errors.As(err, &busy) {
		fmt.Println("held by", busy.Holder)
	}
	check(pool.Release(held))
	// Output: held by node-a
}

func ExampleToken() {
	pool, err := exampleClient().NewLock(types.NamespacedName{Name: "ipam"})
	check(err)

	var highest int64 // The guarded resource keeps this, and refuses anything lower.
	for range 2 {
		check(leaselock.Do(context.Background(), pool, func(ctx context.Context) error {
			token, _ := leaselock.Token(ctx)
			fmt.Println("rose:", token > highest)
			highest = token
			return nil
		}))
	}
	// Output:
	// rose: true
	// rose: true
}

func ExampleClient_Claim() {
	ctx, c, node := context.Background(), exampleClient(), types.NamespacedName{Name: "node-worker1"}

	status, err := c.Claim(ctx, node, "remediation", leaselock.WithTTL(10*time.Minute))
	check(err)
	fmt.Println("requeue after", status.RenewAfter.Round(time.Minute))

	_, err = c.Claim(ctx, node, "maintenance", leaselock.WithTTL(time.Hour))
	fmt.Println(err)
	check(c.Unclaim(ctx, node, "remediation"))
	// Output:
	// requeue after 5m0s
	// leaselock: claim default/node-worker1: held by "remediation"
}

func ExampleClient_ForceRelease() {
	ctx, c, key := context.Background(), exampleClient(), types.NamespacedName{Name: "cluster-init"}
	_, err := c.Claim(ctx, key, "machine-0", leaselock.WithoutExpiry())
	check(err)

	seen, err := c.Inspect(ctx, key)
	check(err)
	check(c.ForceRelease(ctx, seen))
	now, err := c.Inspect(ctx, key)
	check(err)
	fmt.Printf("%q, then %q\n", seen.Holder, now.Holder)
	// Output: "machine-0", then ""
}

func ExampleClient_List() {
	ctx, c := context.Background(), exampleClient()
	_, err := c.Claim(ctx, types.NamespacedName{Name: "node-worker1"}, "remediation", leaselock.WithTTL(time.Hour))
	check(err)

	for status, err := range c.List(ctx, "default", nil) {
		check(err)
		fmt.Println(status.Key, status.Holder)
	}
	// Output: default/node-worker1 remediation
}

func ExampleRegistry() {
	ctx, first, second := context.Background(), types.NamespacedName{Name: "app-1"}, types.NamespacedName{Name: "app-2"}
	names, err := exampleClient().NewRegistry("app")
	check(err)

	check(names.Register(ctx, "default", "My Shop", first))
	fmt.Println("taken:", apierrors.IsAlreadyExists(names.Register(ctx, "default", "My Shop", second)))
	check(names.Rename(ctx, "default", "My Shop", "My Store", first))
	fmt.Println("taken:", apierrors.IsAlreadyExists(names.Register(ctx, "default", "My Shop", second)))
	// Output:
	// taken: true
	// taken: false
}

func ExampleLabelLease() {
	east, err := leaselock.NewLabelLease("east", leaselock.WithTTL(40*time.Minute))
	check(err)
	west, err := leaselock.NewLabelLease("west", leaselock.WithTTL(40*time.Minute))
	check(err)

	labels := map[string]string{}
	fmt.Println(east.SoftObtain(labels)) // Save the labels now, with a conditional write.
	fmt.Println(west.SoftObtain(labels))
	// Output:
	// true <nil>
	// false leaselock: obtain label lease: held by "east"
}

func ExampleSafeName() {
	fmt.Println(leaselock.SafeName("Router-A"))
	// Output: router-a-91fc898e22e1848fbf35542b558856d6
}
