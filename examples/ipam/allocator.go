package main

import (
	"context"
	"errors"
	"net/netip"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	corev1client "k8s.io/client-go/kubernetes/typed/core/v1"

	"github.com/leaselock/leaselock"
)

const addressLabel = "ipam.example.com/address"

var pool = netip.MustParsePrefix("10.42.0.0/24")

// allocator hands out addresses as a CNI does. Each pod's record is a ConfigMap of its own, so the server
// sees no conflict when two pods choose one address: only the lock prevents that, which is what this example shows.
//
// That leaves one gap: a Create that timed out, or whose sender was paused, can land after the next holder has
// listed. Production code names each record after its address, or records the choice in an Update of the pool, as
// examples/controller does.
type allocator struct {
	lock    leaselock.Locker
	records corev1client.ConfigMapInterface
}

// allocate gives pod the lowest free address.
func (a allocator) allocate(ctx context.Context, pod string) (address netip.Addr, token int64, err error) {
	err = leaselock.Do(ctx, a.lock, func(ctx context.Context) error {
		token, _ = leaselock.Token(ctx)
		taken, err := a.taken(ctx)
		if err != nil {
			return err
		}
		for address = pool.Addr().Next(); taken[address.String()] > 0; {
			address = address.Next()
		}
		if !pool.Contains(address) {
			return errors.New("the pool is full")
		}
		return a.reserve(ctx, pod, address)
	})
	return address, token, err
}

// reserve records an address. It takes the lock itself; called from allocate, that only counts up and renews.
func (a allocator) reserve(ctx context.Context, pod string, address netip.Addr) error {
	return leaselock.Do(ctx, a.lock, func(ctx context.Context) error {
		record := &corev1.ConfigMap{
			ObjectMeta: metav1.ObjectMeta{Name: pod, Labels: map[string]string{addressLabel: address.String()}},
		}
		_, err := a.records.Create(ctx, record, metav1.CreateOptions{})
		return err
	})
}

// taken counts the server's records of each address.
func (a allocator) taken(ctx context.Context) (map[string]int, error) {
	list, err := a.records.List(ctx, metav1.ListOptions{LabelSelector: addressLabel})
	if err != nil {
		return nil, err
	}
	counts := map[string]int{}
	for _, record := range list.Items {
		counts[record.Labels[addressLabel]]++
	}
	return counts, nil
}

// noLock lets everyone in, to show what the lock is for.
type noLock struct{}

func (noLock) Acquire(ctx context.Context) (context.Context, error)    { return ctx, nil }
func (noLock) TryAcquire(ctx context.Context) (context.Context, error) { return ctx, nil }
func (noLock) Release(context.Context) error                           { return nil }
