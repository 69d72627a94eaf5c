package main

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"sync/atomic"
	"time"

	"github.com/go-logr/logr"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/wait"
	"k8s.io/client-go/util/workqueue"
	"k8s.io/utils/ptr"
	"sigs.k8s.io/controller-runtime/pkg/controller"
	"sigs.k8s.io/controller-runtime/pkg/reconcile"
	"sigs.k8s.io/controller-runtime/pkg/source"

	"github.com/leaselock/leaselock"
)

type workQueue = workqueue.TypedRateLimitingInterface[reconcile.Request]

// waitlist has a real controller wait for keys that a rival has claimed, and then frees them.
func waitlist(ctx context.Context, r *rig) error {
	defer r.hangUp()
	const requests, keyCount = 10_000, 100
	locks, locksErr := r.newClient(leaselock.WithLogger(logr.Discard()))
	rival, rivalErr := r.newClient()
	if err := errors.Join(locksErr, rivalErr); err != nil {
		return err
	}
	keys := map[string]types.NamespacedName{}
	for i := range keyCount {
		key := r.newKey()
		if _, err := rival.Claim(ctx, key, "rival", leaselock.WithoutExpiry()); err != nil {
			return err
		}
		keys[fmt.Sprint(i)] = key
	}

	var asked, served atomic.Int32
	var done sync.Map
	waits := leaselock.NewWaitlist()
	reconciler := waits.Wrap(reconcile.Func(func(ctx context.Context, req reconcile.Request) (reconcile.Result, error) {
		defer asked.Add(1)
		if _, again := done.Load(req); again {
			return reconcile.Result{}, nil // It is the requeue that Wrap leaves as a net.
		}
		l, err := locks.NewLock(keys[req.Namespace])
		if err != nil {
			return reconcile.Result{}, err
		}
		return reconcile.Result{}, leaselock.TryDo(ctx, l, func(context.Context) error {
			done.Store(req, true)
			served.Add(1)
			return nil
		})
	}))
	ctx, stop := context.WithTimeout(ctx, 10*time.Minute)
	defer stop()
	queue, err := startController(ctx, waits, reconciler, 16)
	if err != nil {
		return err
	}
	until := func(done func() bool) error {
		return wait.PollUntilContextCancel(ctx, 50*time.Millisecond, true, func(context.Context) (bool, error) {
			return done(), nil
		})
	}

	watches := r.tap.Count("watch")
	heapBefore, stacksBefore := liveBytes()
	for i := range requests {
		queue.Add(reconcile.Request{
			NamespacedName: types.NamespacedName{Namespace: fmt.Sprint(i % keyCount), Name: fmt.Sprint("pod-", i)},
		})
	}
	if err := until(func() bool {
		return asked.Load() >= requests && r.tap.Count("watch")-watches >= keyCount
	}); err != nil {
		return err
	}
	heap, stacks := liveBytes()

	start, before := time.Now(), r.tap.Count()
	for _, key := range keys {
		if err := rival.Unclaim(ctx, key, "rival"); err != nil {
			return err
		}
	}
	if err := until(func() bool { return served.Load() == requests }); err != nil {
		return fmt.Errorf("%d were served: %w", served.Load(), err)
	}
	row(ours.name, fmt.Sprintf("all served in %.0f s, on %.1f requests each",
		time.Since(start).Seconds(), per(r.tap.Count()-before, requests)))
	atMost("watches for each key", per(r.tap.Count("watch")-watches, keyCount), 1)
	atMost("KiB for each waiting request", (heap+stacks-heapBefore-stacksBefore)/requests/1024, 2.2)
	return nil
}

// startController runs a real controller until ctx ends, and returns its work queue.
func startController(
	ctx context.Context, waits *leaselock.Waitlist, r reconcile.Reconciler, workers int,
) (workQueue, error) {
	c, err := controller.NewUnmanaged("bench", controller.Options{
		MaxConcurrentReconciles: workers, Logger: logr.Discard(), Reconciler: r, SkipNameValidation: ptr.To(true),
	})
	if err != nil {
		return nil, err
	}
	queues := make(chan workQueue, 1)
	grab := source.Func(func(_ context.Context, q workQueue) error {
		queues <- q
		return nil
	})
	if err := errors.Join(c.Watch(waits), c.Watch(grab)); err != nil {
		return nil, err
	}
	go func() { _ = c.Start(ctx) }()
	return <-queues, nil
}
