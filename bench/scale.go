package main

import (
	"context"
	"errors"
	"fmt"
	"math"
	"runtime"
	"slices"
	"time"

	coordinationv1 "k8s.io/api/coordination/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/uuid"
	coordinationv1client "k8s.io/client-go/kubernetes/typed/coordination/v1"

	"github.com/leaselock/leaselock"
)

// liveBytes returns the size of the live heap and the stacks.
func liveBytes() (heap, stacks float64) {
	runtime.GC()
	runtime.GC() // The second collection empties the pools.
	var m runtime.MemStats
	runtime.ReadMemStats(&m)
	return float64(m.HeapAlloc), float64(m.StackInuse)
}

func manyHeld(ctx context.Context, r *rig) error {
	defer r.hangUp()
	const n = 1000
	holder, holderErr := r.newClient()
	rival, rivalErr := r.newClient()
	if err := errors.Join(holderErr, rivalErr); err != nil {
		return err
	}
	heapBefore, stacksBefore := liveBytes()
	keys, locks, holds := make([]types.NamespacedName, n), make([]*leaselock.Lock, n), make([]context.Context, n)
	for i := range n {
		var err error
		keys[i] = r.newKey()
		if locks[i], err = holder.NewLock(keys[i]); err != nil {
			return err
		}
		if holds[i], err = locks[i].Acquire(ctx); err != nil {
			return err
		}
	}
	perSecond, first := make([]int, 60), r.tap.Count()
	for i := range perSecond {
		count := r.tap.Count()
		time.Sleep(time.Second)
		if ctx.Err() != nil {
			return ctx.Err()
		}
		perSecond[i] = r.tap.Count() - count
	}
	heap, stacks := liveBytes()
	mean, each := per(r.tap.Count()-first, len(perSecond)), (heap+stacks-heapBefore-stacksBefore)/n/1024

	if each <= 0 {
		return errors.New("the heap shrank during the measurement, so it shows nothing")
	}

	lost := 0
	for i := range n {
		_, err := rival.Claim(ctx, keys[i], "rival", leaselock.WithTTL(time.Second))
		if locks[i].Release(holds[i]) != nil {
			lost++
		} else if !errors.Is(err, leaselock.ErrHeld) {
			return errors.Join(errors.New("a rival was not refused"), err)
		}
	}
	row(ours.name, fmt.Sprintf("%.0f renewals a second on average, %d at the peak", mean, slices.Max(perSecond)))
	atMost("holds lost", float64(lost), 0)
	atMost("busiest second over the mean", float64(slices.Max(perSecond))/mean, 2)
	atMost("KiB per lock", each, 32)
	return nil
}

// stub keeps only the Lease that was created last, so that all growth is the Client's.
type stub struct {
	coordinationv1client.LeaseInterface
	last *coordinationv1.Lease
}

func (s *stub) Leases(string) coordinationv1client.LeaseInterface { return s }

func (s *stub) Get(_ context.Context, name string, _ metav1.GetOptions) (*coordinationv1.Lease, error) {
	return nil, apierrors.NewNotFound(coordinationv1.Resource("leases"), name)
}

func (s *stub) Create(
	_ context.Context, lease *coordinationv1.Lease, _ metav1.CreateOptions,
) (*coordinationv1.Lease, error) {
	s.last = lease.DeepCopy()
	s.last.UID, s.last.ResourceVersion = uuid.NewUUID(), "1"
	return s.last, nil
}

// Patch takes every patch for a release.
func (s *stub) Patch(
	context.Context, string, types.PatchType, []byte, metav1.PatchOptions, ...string,
) (*coordinationv1.Lease, error) {
	free := s.last.DeepCopy()
	free.Spec.HolderIdentity, free.Spec.AcquireTime, free.Spec.RenewTime = nil, nil, nil
	return free, nil
}

// keptAfter returns the MiB that are freed by dropping a Client that has used n keys. That leaves out what
// the runtime keeps for itself, such as the stacks of goroutines that have ended.
func keptAfter(ctx context.Context, n int) (float64, error) {
	c, err := leaselock.NewForClientset(&stub{}, leaselock.WithNamespace(namespace))
	if err != nil {
		return 0, err
	}
	for i := range n {
		l, err := c.NewLock(types.NamespacedName{Name: fmt.Sprintf("key-%06d", i)})
		if err != nil {
			return 0, err
		}
		if err := leaselock.Do(ctx, l, func(context.Context) error { return nil }); err != nil {
			return 0, err
		}
	}
	with, _ := liveBytes()
	runtime.KeepAlive(c)
	without, _ := liveBytes()
	kept := (with - without) / (1 << 20)
	row(fmt.Sprint("after ", n), fmt.Sprintf("%.3f MiB", kept))
	return kept, nil
}

func manyKeys(ctx context.Context, _ *rig) error {
	few, fewErr := keptAfter(ctx, 10_000)
	many, manyErr := keptAfter(ctx, 100_000)
	if err := errors.Join(fewErr, manyErr); err != nil {
		return err
	}
	atMost("MiB kept", many, 10)
	// Two readings of one heap differ by a few KiB, so the ratio is taken to two places.
	atMost("100,000 over 10,000", math.Round(100*many/few)/100, 1)
	return nil
}

// manyReentries re-enters one hold from under another, as a long reconcile that calls helpers does.
func manyReentries(ctx context.Context, _ *rig) error {
	var locks [2]*leaselock.Lock
	held := ctx
	for i := range locks {
		c, err := leaselock.NewForClientset(&stub{}, leaselock.WithTTL(time.Hour),
			leaselock.WithRenewBelow(time.Second))
		if err == nil {
			locks[i], err = c.NewLock(types.NamespacedName{Namespace: namespace, Name: fmt.Sprint("key-", i)})
		}
		if err == nil {
			held, err = locks[i].Acquire(held)
		}
		if err != nil {
			return err
		}
	}
	before, _ := liveBytes()
	for range 100_000 {
		for _, from := range []context.Context{held, context.WithoutCancel(held)} {
			if err := leaselock.Do(from, locks[0], func(context.Context) error { return nil }); err != nil {
				return err
			}
		}
	}
	after, _ := liveBytes()
	atMost("MiB kept", max(after-before, 0)/(1<<20), 0.1)
	return errors.Join(locks[1].Release(held), locks[0].Release(held))
}
