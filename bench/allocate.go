package main

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strconv"
	"sync"
	"time"

	"github.com/go-logr/logr"
	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	corev1client "k8s.io/client-go/kubernetes/typed/core/v1"
	"k8s.io/client-go/rest"
	"sigs.k8s.io/controller-runtime/pkg/reconcile"

	"github.com/leaselock/leaselock"
)

const (
	allocations = 200
	batch       = 250 * time.Millisecond
)

// A way is one way to keep allocations apart. Its guard is made once for each replica.
type way struct {
	name     string
	waitlist bool
	guard    func(t *trial, cfg *rest.Config) (guard, error)
}

type guard func(ctx context.Context, section func(context.Context) error) error

var (
	sharedMutex = way{name: "one sync.Mutex", guard: func(t *trial, _ *rest.Config) (guard, error) {
		return underMutex(&t.mutex), nil
	}}
	retrying = way{name: "retry on conflict", guard: func(*trial, *rest.Config) (guard, error) {
		own := underMutex(&sync.Mutex{})
		return func(ctx context.Context, section func(context.Context) error) error {
			err := own(ctx, section)
			for apierrors.IsConflict(err) {
				err = own(ctx, section)
			}
			return err
		}, nil
	}}
	blocking = way{name: "Do", guard: underLock(leaselock.Do)}
	trying   = way{name: "TryDo on a Waitlist", waitlist: true, guard: underLock(leaselock.TryDo)}
	batched  = way{
		name: "the same, batched", waitlist: true, guard: underLock(leaselock.TryDo, leaselock.WithBatching(batch)),
	}
)

func underMutex(mu *sync.Mutex) guard {
	return func(ctx context.Context, section func(context.Context) error) error {
		mu.Lock()
		defer mu.Unlock()
		return section(ctx)
	}
}

type doFunc func(context.Context, leaselock.Locker, func(context.Context) error) error

func underLock(do doFunc, opts ...leaselock.Option) func(*trial, *rest.Config) (guard, error) {
	return func(t *trial, cfg *rest.Config) (guard, error) {
		c, err := leaselock.NewForConfig(cfg, leaselock.WithLogger(logr.Discard()))
		if err != nil {
			return nil, err
		}
		l, err := c.NewLock(t.key, opts...)
		return func(ctx context.Context, section func(context.Context) error) error { return do(ctx, l, section) }, err
	}
}

// A trial is one run of all the allocations.
type trial struct {
	key   types.NamespacedName // of the pool, and of its lock
	mutex sync.Mutex
	left  sync.WaitGroup

	mu    sync.Mutex
	order []int // the replica that made each allocation
	err   error
}

// allocate takes the next address of the pool.
func (t *trial) allocate(ctx context.Context, pools corev1client.ConfigMapInterface) error {
	pool, err := pools.Get(ctx, t.key.Name, metav1.GetOptions{})
	if err != nil {
		return err
	}
	next, _ := strconv.Atoi(pool.Data["next"]) // An empty pool starts at zero.
	pool.Data = map[string]string{"next": strconv.Itoa(next + 1)}
	_, err = pools.Update(ctx, pool, metav1.UpdateOptions{})
	return err
}

// startReplica starts a controller with a connection of its own, and returns its work queue.
func (t *trial) startReplica(ctx context.Context, r *rig, w way, id, workers int) (workQueue, error) {
	cfg, err := r.connect()
	if err != nil {
		return nil, err
	}
	guarded, err := w.guard(t, cfg)
	if err != nil {
		return nil, err
	}
	pools := corev1client.NewForConfigOrDie(cfg).ConfigMaps(namespace)
	var done sync.Map
	var reconciler reconcile.Reconciler = reconcile.Func(func(
		ctx context.Context, req reconcile.Request,
	) (reconcile.Result, error) {
		if _, again := done.Load(req); again {
			return reconcile.Result{}, nil
		}
		err := guarded(ctx, func(ctx context.Context) error { return t.allocate(ctx, pools) })
		if errors.Is(err, leaselock.ErrHeld) {
			return reconcile.Result{}, err
		}
		done.Store(req, true)
		t.mu.Lock()
		defer t.mu.Unlock()
		t.order, t.err = append(t.order, id), errors.Join(t.err, err)
		t.left.Done()
		return reconcile.Result{}, nil
	})
	waits := leaselock.NewWaitlist()
	if w.waitlist {
		reconciler = waits.Wrap(reconciler)
	}
	return startController(ctx, waits, reconciler, workers)
}

// allocateAll times the allocations, which are spread evenly over the replicas.
func (r *rig) allocateAll(ctx context.Context, w way, replicas, workers int) (result, error) {
	defer r.hangUp()
	ctx, stop := context.WithCancel(ctx)
	defer stop()
	t, pools := &trial{key: r.newKey()}, r.plane.Clientset().CoreV1().ConfigMaps(namespace)
	_, err := pools.Create(ctx, &corev1.ConfigMap{ObjectMeta: metav1.ObjectMeta{Name: t.key.Name}},
		metav1.CreateOptions{})
	queues := make([]workQueue, replicas)
	for i := 0; i < replicas && err == nil; i++ {
		queues[i], err = t.startReplica(ctx, r, w, i, workers)
	}
	if err != nil {
		return result{}, err
	}
	t.left.Add(allocations)
	requests, start := r.tap.Count(), time.Now()
	for i := range allocations {
		queues[i%replicas].Add(reconcile.Request{NamespacedName: types.NamespacedName{Name: fmt.Sprint("pod-", i)}})
	}
	t.left.Wait()
	res := result{took: time.Since(start), requests: r.tap.Count() - requests, mostTurns: mostRunsBetween(t.order)}
	pool, err := pools.Get(ctx, t.key.Name, metav1.GetOptions{})
	if err == nil && pool.Data["next"] != strconv.Itoa(allocations) {
		err = fmt.Errorf("the pool has given out %s addresses", pool.Data["next"])
	}
	return res, errors.Join(t.err, err)
}

// mostRunsBetween returns the most runs of allocations that any replica had while another was waiting for its next.
func mostRunsBetween(order []int) (most int) {
	runs := slices.Compact(order)
	waitingSince := map[int]int{}
	for i, replica := range runs {
		counts := map[int]int{}
		for _, other := range runs[waitingSince[replica]:i] {
			counts[other]++
			most = max(most, counts[other])
		}
		waitingSince[replica] = i + 1
	}
	return most
}

// besideEtcd has 4 Clients of 8 goroutines take one lock in a loop. Each goroutine needs an etcd session of its
// own, since that mutex does not exclude those who share one.
func besideEtcd(ctx context.Context, r *rig) error {
	const clients, goroutines, rounds = 4, 8, 25
	ourBatched := lock{"leaselock, batched", 1,
		joinWith(func(c *leaselock.Client, key types.NamespacedName) (*leaselock.Lock, error) {
			return c.NewLock(key, leaselock.WithBatching(batch))
		})}
	results := map[string][]result{}
	for range *runs {
		for l, perClient := range map[*lock]int{&ourBatched: goroutines, &etcdMutex: 1} {
			all, err := l.contenders(ctx, r, clients*goroutines/perClient)
			if err != nil {
				return err
			}
			res, err := r.play(*l, slices.Repeat(all, perClient), holdTime,
				func(_ int, c contender, section func()) (err error) {
					for i := 0; i < rounds && err == nil; i++ {
						err = c(ctx, section)
					}
					return err
				})
			r.hangUp()
			if err != nil {
				return err
			}
			results[l.name] = append(results[l.name], res)
		}
	}
	for _, l := range []lock{ourBatched, etcdMutex} {
		row(l.name, median(results[l.name]).describe(clients*goroutines*rounds))
	}
	atMost("time over that of etcd's mutex",
		ratio(median(results[ourBatched.name]).took, median(results[etcdMutex.name]).took), 1)
	return nil
}

// allocate is the library's main job, end to end.
func allocate(ctx context.Context, r *rig) error {
	ways := []way{sharedMutex, retrying, blocking, trying, batched}
	for _, shape := range []struct {
		replicas, workers int
		batchedLimit      float64
	}{{1, 1, 1.15}, {1, 8, 1.15}, {4, 8, 1.4}, {20, 4, 1.7}} {
		results := map[string][]result{}
		for range *runs {
			for _, w := range ways {
				res, err := r.allocateAll(ctx, w, shape.replicas, shape.workers)
				if err != nil {
					return fmt.Errorf("%s: %w", w.name, err)
				}
				results[w.name] = append(results[w.name], res)
			}
		}
		of := func(w way) result { return median(results[w.name]) }
		fmt.Printf("  %d x %d:\n", shape.replicas, shape.workers)
		for _, w := range ways {
			row(w.name, fmt.Sprintf("%.2fx the mutex; %s", ratio(of(w).took, of(sharedMutex).took),
				of(w).describe(allocations)))
		}
		atMost("TryDo's time over Do's", ratio(of(trying).took, of(blocking).took), 1.15)
		atMost("TryDo's requests over Do's", per(of(trying).requests, of(blocking).requests), 1)
		atMost("batched time over the mutex's", ratio(of(batched).took, of(sharedMutex).took), shape.batchedLimit)
		if shape.replicas == 1 {
			atMost("batched requests for each allocation", per(of(batched).requests, allocations), 0.1)
			continue
		}
		atMost("batched time over that of retrying", ratio(of(batched).took, of(retrying).took), 1)
		atMost("batches of one replica that another waited for", float64(of(batched).mostTurns), 1)
	}
	return nil
}
