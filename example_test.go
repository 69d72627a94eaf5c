package leaselock_test

import (
	"context"
	"errors"
	"fmt"
	"log"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/types"
	"sigs.k8s.io/controller-runtime/pkg/client/fake"

	"github.com/leaselock/leaselock"
)

func check(err error) {
	if err != nil {
		log.Panic(err)
	}
}

// exampleClient stands in for leaselock.NewForConfig(mgr.GetConfig()).
func exampleClient() *leaselock.Client {
	c, err := leaselock.New(fake.NewClientBuilder().Build(), leaselock.WithNamespace("default"), leaselock.WithIdentity("node-a"))
	check(err)
	return c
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
